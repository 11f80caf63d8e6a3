"""What a model file's own runtime gives for each call: ONNX Runtime, or LiteRT."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rushlight.errors import RushlightError, missing_extra
from rushlight.graph.quiet import first_line
from rushlight.importers.exporting import buffer_names
from rushlight.importers.graph import Names
from rushlight.ir.interface import Signature
from rushlight.ir.types import Array
from rushlight.verification.reference import EagerResult

Arrays = dict[str, Array]
Outputs = list[tuple[str, Array]]
"""Each with its name. A file may give one twice."""
Session = tuple[dict[str, Any], Callable[[Arrays], Outputs]]
"""The type of each input, in order, and a function from the inputs by name to the outputs."""


def _onnx_runtime(path: Path) -> Session:
    try:
        import onnxruntime
    except ImportError:
        raise missing_extra("Comparing with ONNX Runtime", "onnx") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Its optimised int8 kernels may saturate, where the operators as written do not.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]
    types = {each.name: each.type[len("tensor(") : -1] for each in session.get_inputs()}
    dtypes = {name: "float32" if type_ == "float" else type_ for name, type_ in types.items()}
    return dtypes, lambda inputs: list(zip(names, session.run(names, inputs), strict=True))


def _litert(path: Path) -> Session:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()

    def by_name(ports: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
        names = Names()  # the file's own may be missing or repeated
        return {names.claim(port["name"]): port for port in ports}

    taken, given = map(by_name, (interpreter.get_input_details(), interpreter.get_output_details()))

    def run(inputs: Arrays) -> Outputs:
        shapes = [tuple(port["shape"]) for port in interpreter.get_input_details()]
        if shapes != [inputs[name].shape for name in taken]:
            for name, port in taken.items():
                interpreter.resize_tensor_input(port["index"], inputs[name].shape)
            interpreter.allocate_tensors()
        for name, port in taken.items():
            interpreter.set_tensor(port["index"], inputs[name])
        interpreter.invoke()
        return [(name, interpreter.get_tensor(port["index"])) for name, port in given.items()]

    return {name: port["dtype"] for name, port in taken.items()}, run


_RUNTIMES = {".onnx": ("ONNX Runtime", _onnx_runtime), ".tflite": ("LiteRT", _litert)}


def runtime_of(path: str | os.PathLike[str]) -> str:
    return _RUNTIMES[Path(path).suffix.lower()][0]


class FileReference:
    """Makes successive calls of a file, with the state and constants that it was imported with."""

    def __init__(self, path: Any, options: Mapping[str, Any], initial: Mapping[str, Array]) -> None:
        """`initial` is the compiled model's first state dict."""
        self._name, start = _RUNTIMES[Path(path).suffix.lower()]
        dtypes, self._run = self._attempt(start, Path(path))
        self._following: Mapping[str, str] = options.get("state", {})
        held = [name for name in dtypes if name in self._following]
        self._buffers = dict(zip(held, buffer_names(held), strict=True))
        fixed = {name: initial[buffer] for name, buffer in self._buffers.items()}
        fixed |= options.get("constants", {})
        self._fixed = {name: np.asarray(value, dtypes[name]) for name, value in fixed.items()}
        self._taken = {name: dtype for name, dtype in dtypes.items() if name not in fixed}

    def call(
        self, signature: Signature, args: tuple[Any, ...], names: Collection[str]
    ) -> EagerResult:
        pairs = zip(self._taken.items(), args, strict=False)
        given = {name: np.asarray(value).astype(dtype) for (name, dtype), value in pairs}
        outputs = self._attempt(self._run, self._fixed | given)
        self._fixed |= {name: dict(outputs)[output] for name, output in self._following.items()}
        results = [torch.tensor(y) for n, y in outputs if n not in self._following.values()]
        state = {buffer: torch.tensor(self._fixed[name]) for name, buffer in self._buffers.items()}
        return EagerResult(results, args, state, has_all_state=False)

    def _attempt(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except RushlightError:
            raise
        except Exception as error:  # each runtime has errors of its own
            raise RushlightError(f"{self._name} itself fails: {first_line(error)}") from error
