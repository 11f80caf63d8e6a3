"""Runs a model for the target tosa, and carries its state from each call's outputs to the next."""

from collections.abc import Sequence

import numpy as np

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle, Status
from rushlight.bundle.tosa import INITIAL_STATE, TosaPort
from rushlight.errors import RushlightError, describe
from rushlight.ir.types import INT64, UINT8, Array
from rushlight.runtime.runner import Call, CallFailed, Runner
from rushlight.runtime.tosa.reference_model import ReferenceModel

_STATE_SURVIVES = "The state is as it was before this call."


class TosaRunner(Runner):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._reference = ReferenceModel(bundle)
        self._initial = bytes_of(bundle.files.get(INITIAL_STATE, b""))
        if len(self._initial) != bundle.manifest.report.state_bytes:
            raise RushlightError(f"The manifest is damaged: it does not describe {INITIAL_STATE}.")

    def reset(self, state: Array) -> None:
        state[...] = np.frombuffer(self._initial, UINT8)

    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        for call in calls:
            self._step(method, state, call)

    def _step(self, method: int, state: Array, call: Call) -> None:
        manifest = self.bundle.manifest
        file, inputs = manifest.tosa_files[method], manifest.signatures[method].inputs
        arrays = {
            "input": call[: len(inputs)],
            "output": call[len(inputs) :],
            "state": [each.view(state) for each in manifest.states],
        }

        def narrowed(port: TosaPort) -> Array:
            wide = arrays[port.role][port.number]
            narrow = wide.astype(port.dtype, copy=False)  # uint8 keeps its bits
            if wide.dtype == INT64 and (lost := wide[narrow != wide]).size:
                is_input = port.role == "input"
                name = (
                    inputs[port.number].name
                    if is_input
                    else manifest.states[port.number].format.names[0]
                )
                raise RushlightError(
                    f"`{name}` holds {lost[0]}, which does not fit in int32, TOSA's widest "
                    f"integer. {_STATE_SURVIVES}"
                )
            return narrow.reshape(port.shape)

        results = self._reference.run(file, [*map(narrowed, file.inputs)])
        if file.checks and (status := results.pop().item()):
            check = file.checks[status - 1]
            message = describe(check.origin, check.message, _STATE_SURVIVES)
            raise CallFailed(message, Status.of(check.fault))
        for port, result in zip(file.outputs, results, strict=False):
            destination = arrays[port.role][port.number]
            destination[...] = result.reshape(destination.shape)
