"""The callback that runs a model's TOSA partitions on the reference model, when its C asks."""

import ctypes
import threading
from typing import Any

import numpy as np

from rushlight.bundle.manifest import Bundle
from rushlight.runtime.tosa.reference_model import ReferenceModel

_ADDRESSES = ctypes.POINTER(ctypes.c_void_p)
_HOOK = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int), ctypes.c_int, _ADDRESSES, _ADDRESSES)


class Delegate:
    def __init__(self, bundle: Bundle) -> None:
        self._files, self._reference = bundle.manifest.tosa_files, ReferenceModel(bundle)
        self._raised = threading.local()
        self.hook = _HOOK(self._run)

    def take_error(self) -> BaseException | None:
        """The exception that made the hook fail on this thread. None can propagate through C."""
        error: BaseException | None = vars(self._raised).pop("error", None)
        return error

    def _run(self, succeeded: Any, partition: int, inputs: Any, outputs: Any) -> None:
        try:
            file = self._files[partition]
            given = [
                np.frombuffer(ctypes.string_at(inputs[n], port.type.nbytes), port.dtype)
                for n, port in enumerate(file.inputs)
            ]
            shaped = [x.reshape(port.shape) for x, port in zip(given, file.inputs, strict=True)]
            for number, result in enumerate(self._reference.run(file, shaped)):
                ctypes.memmove(outputs[number], result.ctypes.data, result.nbytes)
            succeeded[0] = 1
        except BaseException as error:
            self._raised.error = error
