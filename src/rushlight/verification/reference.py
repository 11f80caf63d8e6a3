"""What eager PyTorch gives for each call, under the names that a compiled model uses."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from rushlight.capture import Methods, capture
from rushlight.capture.heap.eager import EagerModel
from rushlight.capture.heap.python_model import signature_of
from rushlight.capture.sources import is_python, split_method
from rushlight.capture.tracing.counters import dtype_of
from rushlight.errors import RushlightError
from rushlight.graph.quiet import first_line, quiet
from rushlight.graph.torch_internals import pytree
from rushlight.ir.interface import Signature

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


@dataclass(frozen=True)
class EagerResult:
    result: Any
    arguments: tuple[Any, ...]
    """As the call left them."""
    state: dict[str, torch.Tensor]
    """Of the names that were asked for, those that the source has after this call."""
    has_all_state: bool = True
    """Whether the source can show all of its state."""


def functions_of(methods: Methods, trust: bool) -> dict[str, Callable[..., Any]]:
    """Something to call for each method, be it Python code, a program or a file."""
    functions = {}
    for name, method in methods.items():
        source, _, _ = split_method(name, method)
        with quiet():
            functions[name] = source if is_python(source) else capture(source, trust=trust).module()
    return functions


def programs_of(
    methods: Methods, calls: Mapping[str, tuple[Any, ...]], trust: bool
) -> dict[str, ExportedProgram]:
    """The methods that are graphs, as a quantised one is. `calls` has arguments for each."""
    programs = {}
    for name, method in methods.items():
        source, _, _ = split_method(name, method)
        if not is_python(source):
            programs[name] = capture(source, trust=trust)
        elif isinstance(source, torch.fx.GraphModule) and name in calls:
            programs[name] = capture(source, calls[name])
    return programs


class Reference:
    """Makes successive calls of the source, which it leaves as it is."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        self._eager = EagerModel(functions, self._convert)

    def call(
        self, signature: Signature, args: tuple[Any, ...], names: Collection[str]
    ) -> EagerResult:
        function, keys = self._functions[signature.name], list(map(str, signature.arguments.keys))
        count = _positional_count(function, keys)
        keywords = dict(zip(keys[count:], args[count:], strict=True))
        try:
            result, after = self._eager.call(self._wrap(function), args[:count], keywords)
        except Exception as error:
            raise RushlightError(f"PyTorch itself fails: {first_line(error)}") from error
        return EagerResult(
            result, (*after[0], *after[1].values()), self._state(signature.name, names)
        )

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _state(self, method: str, names: Collection[str]) -> dict[str, torch.Tensor]:
        """Also hands each buffer on to the other methods that share it by name."""
        model, heap = self._eager.model, self._eager.heap
        paths: dict[str, list[str]] = {}
        for path in [*heap.tensors, *heap.numbers]:
            paths.setdefault(model.name(path), []).append(path)
            paths.setdefault(model.qualified_name(path), []).append(path)
        for alias, path in model.buffers.items():
            if alias != path and path in heap.tensors:
                paths[model.name(alias)] = paths[model.qualified_name(alias)] = [path]
        state = {}
        for name in paths.keys() & names:
            own, *others = sorted(paths[name], key=lambda p: model.owner(p) != model.owners[method])
            if own in heap.numbers:
                state[name] = torch.tensor(heap.numbers[own], dtype=dtype_of(heap.numbers[own]))
                continue
            state[name] = heap.tensors[own]
            for other in (heap.tensors.get(path) for path in others if model.owner(path)):
                if other is not None and other.shape == state[name].shape:
                    other.detach().copy_(state[name])
        return state


class ExactReference(Reference):
    """The same in float64, which shows how much of a difference is PyTorch's own rounding."""

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        return _widened(tensor)  # type: ignore[no-any-return]

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def widened(*args: Any, **kwargs: Any) -> Any:
            with _Widening():
                return function(*args, **kwargs)

        return widened


class _Widening(TorchFunctionMode):
    """Gives float64 wherever the model asks for float32."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = torch.Tensor.double if function is torch.Tensor.float else function
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return _widened(result) if isinstance(result, torch.Tensor) else result


def _widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and item.dtype in _WIDER:
        return item.to(_WIDER[item.dtype])
    return _WIDER.get(item, item) if isinstance(item, torch.dtype) else item


def _positional_count(function: Callable[..., Any], names: list[str]) -> int:
    """How many of the arguments the function takes by position."""
    if spec := getattr(function, "_in_spec", None):
        return int(spec.child(0).num_children)
    parameters = signature_of(function).parameters
    in_order = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((name for name, p in parameters.items() if p.kind is p.VAR_POSITIONAL), None)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    in_order += [f"{rest}_{number}" for number in range(len(names))] if rest else []
    by_keyword = (
        position
        for position, name in enumerate(names)
        if in_order[position : position + 1] != [name] and (name in parameters or takes_any)
    )
    return next(by_keyword, len(names))
