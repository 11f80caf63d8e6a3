"""Converts between a module's Python arguments and results, and the flat arrays of a runner."""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from rushlight.errors import RushlightError
from rushlight.ir.interface import Port, Signature, Structure
from rushlight.ir.types import Array, Shape

_FIXED = "Shapes are fixed when a model is compiled, unless dynamic_shapes lets them vary."
_NUMBER_KINDS = {bool: "bif", int: "iuf", float: "f"}


def is_tensor(value: object) -> bool:
    """Checks without importing torch, since a caller who has a tensor has already imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """A NumPy view of a tensor or array. bfloat16, which NumPy lacks, is copied to float32."""
    try:
        if not is_tensor(value):
            return np.asarray(value)
        tensor = _dense(value).detach().resolve_conj().resolve_neg()
        array: Array = (tensor.float() if type_name(value) == "bfloat16" else tensor).numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise RushlightError(
            f"This {type(value).__name__} is not an array of numbers: {error}"
        ) from None
    return array


def _dense(tensor: Any) -> Any:
    if tensor.device.type != "cpu":
        raise RushlightError(f"Expected a dense tensor on the CPU, and got one on {tensor.device}.")
    if tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
        raise RushlightError("Expected a dense tensor on the CPU, and got a sparse or nested one.")
    return tensor


def type_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.") if is_tensor(value) else str(value.dtype.name)


class BoundCall:
    """One call's arguments, checked and laid out for a runner, with room for its outputs."""

    def __init__(
        self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.signature = signature
        self.given = list(_leaves(signature.arguments, _named(signature, args, kwargs), ""))
        pairs = list(zip(signature.tensor_inputs, self.given, strict=True))
        self.sizes = _sizes(signature, pairs)
        self.inputs = [_input(port, value, self.sizes) for port, value in pairs]
        self._counts = [np.array(self.sizes[port.name], port.dtype) for port in signature.sizes]
        self._room = [np.empty(port.shape, port.dtype) for port in signature.outputs]
        self._refuse_overlaps()

    @property
    def arrays(self) -> list[Array]:
        return [*self._counts, *self.inputs, *self._room]

    @property
    def outputs(self) -> list[Array]:
        """After the call: its tensors, at their actual sizes."""
        pairs = list(zip(self.signature.outputs, self._room, strict=True))
        sizes = self.sizes | {port.name: int(array) for port, array in pairs if port.bounds}
        return [_packed(array, port.shape_at(sizes)) for port, array in pairs if not port.bounds]

    @property
    def results_in_c(self) -> list[Array]:
        """After the call: those tensors, and then the sizes that depended on data."""
        return [*self.outputs, *self._room[len(self.signature.tensor_outputs) :]]

    def mutated(self) -> Iterator[tuple[int, Port]]:
        return ((n, port) for n, port in enumerate(self.signature.tensor_inputs) if port.mutated)

    def _refuse_overlaps(self) -> None:
        for number, port in self.mutated():
            own = as_array(self.given[number])
            for other, value in zip(self.signature.tensor_inputs, self.given, strict=True):
                if other is not port and np.shares_memory(own, as_array(value)):
                    raise RushlightError(
                        f"The model changes its input `{port.name}`, which shares memory with "
                        f"`{other.name}`. Pass a copy of one of them."
                    )

    def write_back(self) -> None:
        for number, _ in self.mutated():
            given, array = self.given[number], self.inputs[number]
            if np.may_share_memory(array, as_array(given)):
                continue
            if is_tensor(given):
                given.detach().copy_(sys.modules["torch"].from_numpy(array))
            else:
                given[...] = array

    def results(self) -> Any:
        """The results as tensors, or as arrays if the arguments were, or torch is not loaded."""
        torch = sys.modules.get("torch")
        arrays = any(isinstance(value, np.ndarray | np.generic) for value in self.given)
        if torch is None or (arrays and not any(map(is_tensor, self.given))):
            return assemble(self.signature.results, iter(self.outputs))
        tensors = (
            torch.from_numpy(array).to(getattr(torch, port.torch_dtype or port.dtype))
            for port, array in zip(self.signature.tensor_outputs, self.outputs, strict=True)
        )
        return assemble(self.signature.results, tensors)


def _named(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    names = signature.arguments.keys
    named: dict[Any, Any] = dict(zip(names, args, strict=False))
    named.update(kwargs)
    if len(args) + len(kwargs) != len(names) or named.keys() != set(names):
        expected = f"{len(names)} argument{'s' * (len(names) != 1)} ({', '.join(map(str, names))})"
        got = ", ".join([f"{len(args)} positional", *(f"`{name}`" for name in kwargs)])
        raise RushlightError(f"{signature.name} takes {expected}, and got {got}.")
    return named


def _leaves(structure: Structure, value: Any, path: str) -> Iterator[Any]:
    """Flattens `value` in the order of the ports, and checks that it has this structure."""
    kind, children = structure.kind, structure.children
    if kind in ("tensor", "number"):
        yield value
        return
    if kind == "complex":
        yield _as_pairs(value, path)
        return
    if kind == "constant":
        fixed, found = structure.value, value.item() if isinstance(value, np.generic) else value
        found = str(found) if isinstance(found, Enum) else found
        if not isinstance(found, bool | int | float | str | None) or repr(found) != repr(fixed):
            raise RushlightError(
                f"`{path}` was fixed at {fixed!r} when the model was compiled, and got {value!r}. "
                "To vary it, make it a tensor."
            )
        return
    keys = structure.keys if kind in ("dict", "record") else tuple(range(len(children)))
    if isinstance(value, tuple | list) and kind != "dict" and len(value) == len(children):
        items = list(value)
    elif isinstance(value, Mapping) and kind in ("dict", "record") and value.keys() == set(keys):
        items = [value[key] for key in keys]
    elif kind == "record" and all(hasattr(value, str(key)) for key in keys):
        items = [getattr(value, str(key)) for key in keys]
    else:
        holds = f"the keys {list(keys)}" if structure.keys else f"{len(children)} items"
        raise RushlightError(f"`{path}` must be a {kind} with {holds}, and got {_brief(value)}.")
    for key, child, item in zip(keys, children, items, strict=True):
        yield from _leaves(child, item, f"{path}[{key!r}]" if path else str(key))


def _as_pairs(value: Any, path: str) -> Any:
    if not hasattr(value, "dtype") or type_name(value) != "complex64":
        found = type_name(value) if hasattr(value, "dtype") else _brief(value)
        raise RushlightError(f"`{path}` must have type complex64, and got {found}.")
    if is_tensor(value):
        return sys.modules["torch"].view_as_real(_dense(value).resolve_conj())
    return np.asarray(value)[..., None].view(np.float32)


def _brief(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    size = f" of {len(value)} items" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{size}"


def _sizes(signature: Signature, given: Sequence[tuple[Port, Any]]) -> dict[str, int]:
    """Each size, from the first axis that has it. Such a length is linear in the size."""
    sizes = {}
    for size in signature.sizes:
        assert size.bounds
        (low, high), others = size.bounds, dict.fromkeys((p.name for p in signature.sizes), 0)
        for port, value in given:
            lengths = zip(port.lengths or (), getattr(value, "shape", ()), strict=False)
            for axis, (formula, length) in enumerate(lengths):
                offset = formula.value(others)
                if size.name in sizes or not (
                    step := formula.value(others | {size.name: 1}) - offset
                ):
                    continue
                sizes[size.name] = found = (length - offset) // step
                if not low <= found <= high:
                    raise RushlightError(
                        f"Axis {axis} of `{port.name}` is {length} long, which is out of range: "
                        f"its shape is {port.shape_text}, "
                        f"and `{size.name}` must be {low} to {high}."
                    )
        sizes.setdefault(size.name, low)
    return sizes


def _packed(room: Array, shape: Shape) -> Array:
    return room if room.shape == shape else room.reshape(-1)[: prod(shape)].reshape(shape).copy()


def _input(port: Port, value: Any, sizes: Mapping[str, int]) -> Array:
    dtype = np.dtype(port.dtype)
    if dtype.kind in _NUMBER_KINDS.get(type(value), "") and not port.shape and not port.mutated:
        try:
            return np.array(value, dtype)
        except OverflowError:
            raise RushlightError(f"`{port.name}` is {value}, which is no {port.dtype}.") from None
    if not is_tensor(value) and not isinstance(value, np.ndarray | np.generic):
        raise RushlightError(
            f"`{port.name}` must be a tensor or an array, and got {_brief(value)}."
        )
    if tuple((_dense(value) if is_tensor(value) else value).shape) != port.shape_at(sizes):
        found = ", ".join(f"`{name}` is {size}" for name, size in sizes.items())
        raise RushlightError(
            f"`{port.name}` must have shape {port.shape_text}, and got {list(value.shape)}. "
            + (f"In this call {found}." if port.lengths else _FIXED)
        )
    if type_name(value) not in (port.dtype, port.torch_dtype):
        wanted = port.torch_dtype or port.dtype
        raise RushlightError(f"`{port.name}` must have type {wanted}, and got {type_name(value)}.")
    array = as_array(value)
    repeats = any(step == 0 and n > 1 for step, n in zip(array.strides, array.shape, strict=True))
    if (
        port.mutated
        and array.size
        and (isinstance(value, np.generic) or repeats or not array.flags.writeable)
    ):
        raise RushlightError(
            f"The model changes its input `{port.name}`, which is read-only or repeats its "
            "elements. Pass a copy."
        )
    return np.require(array, dtype, ["C", "A"])


def assembler(structure: Structure) -> Callable[[list[Any]], Any]:
    """Specialises `assemble` to one structure, with fast paths for a tensor and a tuple of them."""
    if structure.kind == "tensor":
        return itemgetter(0)
    if structure.kind == "tuple" and all(child.kind == "tensor" for child in structure.children):
        return tuple
    return lambda outputs: assemble(structure, iter(outputs))


def assemble(structure: Structure, outputs: Iterator[Any]) -> Any:
    """Builds the Python structure, taking its leaves from `outputs` in order."""
    kind = structure.kind
    if kind == "tensor":
        return next(outputs)
    if kind == "complex":
        if is_tensor(pairs := next(outputs)):
            return sys.modules["torch"].complex(*pairs.unbind(-1))
        return pairs.view(np.complex64)[..., 0]
    if kind == "number":
        return next(outputs).item()
    if kind == "constant":
        return structure.rebuild([]) if structure.rebuild else structure.value
    items = [assemble(child, outputs) for child in structure.children]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        return dict(zip(structure.keys, items, strict=True))
    if structure.rebuild:
        return structure.rebuild(items)
    names = tuple(map(str, structure.keys))
    return _record_class(str(structure.value), names)(**dict(zip(names, items, strict=True)))


@cache
def _record_class(qualified: str, names: tuple[str, ...]) -> Any:
    """The module's own class if the program has imported it, and otherwise a named tuple."""
    module, _, name = qualified.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    if isinstance(found, type) and (dataclasses.is_dataclass(found) or hasattr(found, "_fields")):
        return found
    try:
        return namedtuple(name, names)
    except ValueError:  # a name is no identifier
        return dict
