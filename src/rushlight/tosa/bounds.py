"""The least and the greatest value that each integer or bool can take.

They show which arithmetic fits in int32 and which indices are in range, so that only the rest is
checked. A guard is never trusted, since a TOSA graph goes on after one has failed.
"""

from collections.abc import Callable, Iterable
from itertools import product
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import BOOL, INT8, INT32, INT64, DType, compact

Interval = tuple[int, int]

_EXTREME_AT_CORNERS: dict[str, Callable[..., int]] = {
    "negate": lambda a: -a,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "maximum": max,
    "minimum": min,
    "less": lambda a, b: int(a < b),
    "less_equal": lambda a, b: int(a <= b),
    "rescale": lambda x, m, s: ((x * m >> max(s - 1, 0)) + 1) >> 1,
}


def limits(dtype: DType) -> Interval:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(numbers: Iterable[int]) -> Interval:
    listed = list(numbers)
    return min(listed), max(listed)


class Bounds:
    def __init__(self, region: Region, int64_as: DType = INT64) -> None:
        """`int64_as` is the type that every int64 other than a constant is known to fit."""
        self._int64_as = int64_as
        self._known: dict[Value, Interval] = {}
        self.overflowing: set[Value] = set()
        """The values whose exact result may lie outside their type."""
        for operation in region.walk():
            if len(operation.types) == 1 and operation.result.dtype.kind != "f":
                self._note(operation.result, self._exact(operation))

    def __getitem__(self, value: Value) -> Interval:
        if value.data is not None and value.size and value not in self._known:
            self._known[value] = int(compact(value.data).min()), int(compact(value.data).max())
        return self._known.get(value) or self._limits(value.dtype)

    def fits_int32(self, value: Value) -> bool:
        return value.dtype != INT64 or within(self[value], limits(INT32))

    def _limits(self, dtype: DType) -> Interval:
        return limits(self._int64_as if dtype == INT64 else dtype)

    def _note(self, value: Value, exact: Interval | None) -> None:
        if exact and within(exact, self._limits(value.dtype)):
            self._known[value] = exact
        elif exact:
            self.overflowing.add(value)

    def _exact(self, operation: Operation) -> Interval | None:
        kind, operands = operation.kind, operation.operands
        if operation.regions or isinstance(kind, kinds.Call | kinds.Bitcast | kinds.Table):
            return None
        x = operands[0]
        if isinstance(kind, kinds.ArgReduce | kinds.ArgSort):
            return 0, x.shape[kind.axis] - 1
        if x.dtype.kind == "f":
            return (-(2**64), 2**64) if isinstance(kind, kinds.Cast) else None
        match kind:
            case kinds.Elementwise(function):
                return self._elementwise(function, x.dtype, [self[v] for v in operands])
            case kinds.Requantize(_, low, high):
                return min(low, high), high
            case kinds.Interpolate(entries):
                return _hull(int(n) * kind.SPACING for n in np.frombuffer(entries, np.int16))
            case kinds.Concat() | kinds.UpdateSlice():
                return _hull(end for operand in operands for end in self[operand])
            case kinds.Scatter(combine=None):
                return _hull([*self[x], *self[operands[2]]])
            case kinds.Scatter(combine="add" | "multiply"):
                return -(2**64), 2**64
            case kinds.Pad(value=value):
                return _hull([*self[x], int(value)])
            case kinds.Reduce(function, axes):
                return self._combined(function, x, prod(x.shape[axis] for axis in axes))
            case kinds.Cumulate(function, axis):
                return self._combined(function, x, x.shape[axis])
            case kinds.Pool("add", windows):
                return self._combined("add", x, prod(window.size for window in windows))
            case kinds.MatMul() | kinds.Convolution():
                return self._product(kind, operands[1]) if x.dtype == INT8 else None
        moves = has_trait(kind, Trait.VIEW | Trait.GATHER)
        return self[x] if moves or isinstance(kind, kinds.Cast | kinds.Guard) else None

    def _combined(self, function: str, x: Value, count: int) -> Interval:
        if function == "multiply":
            largest = max(map(abs, self[x])) ** min(count, 65)
            return -largest, largest
        return _hull([0, *(end * count for end in self[x])]) if function == "add" else self[x]

    def _product(self, kind: kinds.MatMul | kinds.Convolution, weights: Value) -> Interval:
        """The range of an int8 product. `lower_quantized` has proved that it fits in int32."""
        is_matrix = isinstance(kind, kinds.MatMul)
        terms = weights.shape[-2] if is_matrix else weights.size // weights.shape[-1]
        largest = min(terms * 255 * 255, 2**30)
        return (-largest, largest) if largest < 2**30 else limits(INT32)

    def _elementwise(self, function: str, dtype: DType, ends: list[Interval]) -> Interval | None:
        first, last = ends[0], ends[-1]
        if dtype == BOOL:
            function = {"and": "minimum", "or": "maximum"}.get(function, function)
        if function in _EXTREME_AT_CORNERS:
            return _hull(_EXTREME_AT_CORNERS[function](*corner) for corner in product(*ends))
        size = max(map(abs, first))
        match function:
            case "select":
                return _hull([*ends[1], *last])
            case "not" if dtype == BOOL:
                return 1 - first[1], 1 - first[0]
            case "equal" if first[1] < last[0] or last[1] < first[0]:
                return 0, 0
            case "abs":
                return 0, size
            case "and" if last[0] >= 0:
                return 0, last[1]
            case "shift_round" if last[0] == last[1]:
                return _hull((2 * end >> last[0]) + 1 >> 1 for end in first)
            case "shift_right" | "shift_round":
                return _hull([*first, 0])
            case "shift_left":
                return _hull([0, *(end << min(max(last[1], 0), 64) for end in first)])
            case "quotient":
                return _hull([*first, 0]) if last[0] >= 0 else (-size, size)
            case "fmod":
                rest = max(*map(abs, last), 1) - 1
                return -rest * (first[0] < 0), rest
        return None
