"""Applies the options of `import_model` to a file's inputs and outputs."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from torch.export import Dim

from rushlight.errors import RushlightError
from rushlight.graph.torch_internals import root_of
from rushlight.importers.graph import BadFile, Graph, Input, Variable, check_size
from rushlight.ir.types import DType

Length = int | Any
"""An integer or a `Dim`."""

_AFFIXES = re.compile(
    r"in(put)?|out(put)?|past|present|prev(ious)?|next|new|old|key_?values|[\W_]|n$"
)
"""What tells an input's name from that of the output that feeds it."""


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: DType
    shape: tuple[Length, ...]

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(n if isinstance(n, int) else _example_length(n) for n in self.shape)


def _example_length(dim: Any) -> int:
    _, low, high, factor, offset = root_of(dim)
    return factor * max((low + (high or low + 2) + 1) // 2, min(2, high or 2)) + offset


def apply_options(
    graph: Graph, shapes: Mapping[str, Any], state: Mapping[str, str], constants: Mapping[str, Any]
) -> tuple[Graph, list[Argument]]:
    """The graph with its state and constants, and the inputs that remain."""
    inputs = {each.name: each for each in graph.inputs}
    for option, names in {"shapes": shapes, "state": state, "constants": constants}.items():
        _check_names(option, "input", names, inputs)
    _check_names("state", "output", state.values(), graph.outputs)
    if both := state.keys() & constants.keys():
        raise RushlightError(f"The input `{min(both)}` cannot be both state and a constant.")
    fixed = {name: _constant(inputs[name], value) for name, value in constants.items()}
    given = {name: array.shape for name, array in fixed.items()}
    given |= {name: _given_shape(inputs[name], shape) for name, shape in shapes.items()}
    symbols = {
        symbol: length
        for name, shape in given.items()
        for symbol, length in zip(inputs[name].shape or (), shape, strict=False)
        if symbol and isinstance(symbol, str)
    }
    arguments = [_argument(each, given, symbols) for each in graph.inputs if each.name not in fixed]
    held = {each.name: _zeros(each, state[each.name]) for each in arguments if each.name in state}
    graph = replace(
        graph,
        inputs=tuple(each for each in graph.inputs if each.name not in {*fixed, *state}),
        outputs=tuple(name for name in graph.outputs if name not in state.values()),
        constants={**graph.constants, **fixed},
        variables={**graph.variables, **held},
    )
    return graph, [each for each in arguments if each.name not in state]


def _check_names(option: str, kind: str, names: Collection[Any], known: Collection[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise RushlightError(
                f"{option} names {name!r}, and the model has no such {kind}. "
                f"It has: {', '.join(known) or 'none'}."
            )


def _constant(port: Input, value: Any) -> Any:
    try:
        given = np.asarray(value)
        if given.dtype.kind in "Oc" and not all(isinstance(n, Real) for n in given.flat):
            raise TypeError  # NumPy would make NaN of None, and drop an imaginary part
        with np.errstate(over="ignore"):
            array = given.astype(port.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise RushlightError(f"The constant for `{port.name}` must be numbers.") from None
    overflows = given.dtype.kind == "f" and (np.isinf(array) & np.isfinite(given)).any()
    if overflows or (array.dtype.kind != "f" and not np.array_equal(array, given)):
        raise RushlightError(f"The constant for `{port.name}` does not fit its type, {port.dtype}.")
    if not array.ndim and port.shape and set(port.shape) == {1}:
        array = array.reshape([1] * len(port.shape))
    _given_shape(port, array.shape)
    return array


def _given_shape(port: Input, shape: Any) -> tuple[Length, ...]:
    def is_length(each: Any) -> bool:
        return isinstance(each, Dim) or (isinstance(each, int | np.integer) and int(each) >= 0)

    if not isinstance(shape, Sequence) or not all(map(is_length, shape)):
        raise RushlightError(
            f"The shape of `{port.name}` must be lengths and Dims, as in (1, Dim('n', max=256)), "
            f"and is {shape!r}."
        )
    lengths = tuple(each if isinstance(each, Dim) else int(each) for each in shape)
    own = lengths if port.shape is None else port.shape
    pairs = zip(own, lengths, strict=False)
    if len(own) != len(lengths) or any(isinstance(n, int) and n != m for n, m in pairs):
        raise RushlightError(
            f"The input `{port.name}` has the shape {_text(own)} in the file, which "
            f"{_text(lengths)} does not fit."
        )
    return lengths


def _text(shape: Sequence[Any]) -> str:
    return f"[{', '.join(str(getattr(n, '__name__', n)) or '?' for n in shape)}]"


def _argument(port: Input, given: Mapping[str, Any], symbols: Mapping[str, Length]) -> Argument:
    if port.dtype is None:
        raise BadFile(f"cannot be imported: the input `{port.name}` is not a tensor of numbers.")
    filled = port.shape and tuple(symbols.get(str(n), n) for n in port.shape)
    shape = given.get(port.name, port.default or filled)
    if shape is None or any(isinstance(length, str) for length in shape):
        example = [1 if isinstance(n, str) else n for n in port.shape or (1,)]
        raise BadFile(
            f"leaves the shape of the input `{port.name}` open, as {_text(shape or ['?'])}. Give "
            f"it, as in shapes={{{port.name!r}: {tuple(example)}}} or "
            f"--shape {port.name}={','.join(map(str, example))}."
        )
    argument = Argument(port.name, port.dtype, shape)
    check_size(argument.example_shape, f"the input `{port.name}`")
    return argument


def _zeros(argument: Argument, following: str) -> Variable:
    if argument.shape != argument.example_shape:
        raise RushlightError(
            f"State has a fixed size, so the shape of `{argument.name}` takes no Dim."
        )
    return Variable(np.zeros(argument.example_shape, argument.dtype), following)


def point_out_pairs(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """Warns of inputs and outputs that look like state. Each maps a name to its type and shape."""

    def stem(name: str) -> str:
        return _AFFIXES.sub("", name.lower())

    pairs = {
        name: other
        for name, type_ in inputs.items()
        for other, own in outputs.items()
        if own == type_ and stem(name) == stem(other) != "" and name != other
    }
    if pairs:
        flags = " ".join(f"--state {name}={other}" for name, other in pairs.items())
        warnings.warn(
            "Some outputs look like the next call's inputs. If they are, the model can keep them "
            f"itself, in less time and memory: pass state={pairs} or {flags}.",
            stacklevel=4,
        )
