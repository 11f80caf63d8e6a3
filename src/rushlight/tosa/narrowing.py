"""Keeps int64 in int32 and uint8 in the bits of int8, with a guard wherever a result may not fit.

%1: i64 = add %0, 1     ->     %1: i32 = minimum %0, 2147483646
                               %2: i32 = add (guard %1, (equal %1, %0)), 1
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType, TensorType, compact
from rushlight.tosa.bounds import Bounds, limits, within
from rushlight.tosa.expansion import ExpandingBuilder
from rushlight.tosa.graph import Problems

TOO_LARGE = "an integer does not fit in int32, which is TOSA's widest"
_LEAST, _MOST = limits(INT32)
_LONGEST_SUM = 2**15
"""The most 16-bit halves that an int32 can sum without overflow."""


def narrowed(dtype: DType) -> DType:
    return {INT64: INT32, UINT8: INT8}.get(dtype, dtype)


def narrow(region: Region, problems: Problems) -> Region:
    b = ExpandingBuilder()
    narrower = _IntegerNarrower(b, Bounds(region, int64_as=INT32), problems)
    types = [TensorType(narrowed(value.dtype), value.shape) for value in region.parameters]
    return b.region(types, lambda *parameters: narrower.inline(region, parameters))


def require_fit(b: Builder, x: Value, low: Value | int, high: Value | int) -> Value:
    """Clamps `x` to the limits, with a guard that fails if that changes it."""
    inside = b.clamp(x, low, high)
    return b.guard(inside, b.apply("equal", inside, x), "assertion", TOO_LARGE)


class _IntegerNarrower(Rewriter):
    def __init__(self, b: Builder, bounds: Bounds, problems: Problems) -> None:
        super().__init__(b=b)
        self.bounds, self.problems = bounds, problems

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        return [self.constant(value) for value in super().inline(region, arguments)]

    def constant(self, value: Value) -> Value:
        if value.data is None or narrowed(value.dtype) == value.dtype:
            return value
        if not self.bounds.fits_int32(value):
            self.refuse(max(self.bounds[value], key=abs))
        small = compact(value.data).astype(narrowed(value.dtype))
        return self.b.constant(np.broadcast_to(small, value.shape))

    def refuse(self, number: int) -> None:
        problem = f"the constant {number} does not fit in int32, which is TOSA's widest integer"
        self.problems.append((self.b.origin, problem))

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if (settled := self.settled(operation, operands)) is not None:
            return [self.constant(settled)]
        b, kind = self.b, operation.kind
        operands = [self.constant(operand) for operand in operands]
        match kind:
            case kinds.Cast(dtype):
                return [_cast(b, operands[0], operation.operands[0].dtype, dtype)]
            case kinds.Pad(axis, before, after, value) if operation.result.dtype.kind != "f":
                if not _LEAST <= value <= _MOST:
                    self.refuse(int(value))
                stored = np.array(value).astype(operands[0].dtype).item()
                return [b.pad(operands[0], axis, before, after, stored)]
            case kinds.Call(returned=returned):
                types = tuple(replace(each, dtype=narrowed(each.dtype)) for each in returned)
                return b.emit_all(replace(kind, returned=types), operands)
            case kinds.Elementwise() | kinds.Reduce() if operation.result.dtype == INT64:
                if operation.result in self.bounds.overflowing:
                    return [_checked(b, kind, operands)]
        return super().copy(operation, operands)

    def settled(self, operation: Operation, operands: list[Value]) -> Value | None:
        """The result, if value ranges decide it. So a limit such as 2**63 - 1 need not fit."""
        if not isinstance(kind := operation.kind, kinds.Elementwise):
            return None
        if any(value.dtype.kind == "f" for value in operation.operands):
            return None
        result = operation.result
        if (ends := self.bounds[result])[0] == ends[1]:
            return self.b.full(result.shape, ends[0], result.dtype)
        if kind.function in ("minimum", "maximum"):
            first, second = (self.bounds[value] for value in operation.operands)
            if first[1] <= second[0] or second[1] <= first[0]:
                return operands[(first[1] <= second[0]) == (kind.function == "maximum")]
        return None


def _cast(b: Builder, x: Value, old: DType, new: DType) -> Value:
    if old == UINT8:
        x = b.apply("and", b.cast(x, INT32), 255)
    if old == FLOAT32:  # TOSA's CAST rounds and saturates, and is undefined for NaN
        fits = b.apply("and", b.apply("less_equal", _LEAST, x), b.apply("less", x, _MOST + 1))
        if not within(limits(new), limits(INT16)):
            x = b.guard(x, fits, "assertion", TOO_LARGE)
        x = b.cast(b.apply("trunc", b.apply("select", fits, x, 0)), INT32)
    return b.cast(x, narrowed(new))


def _checked(b: Builder, kind: kinds.Elementwise | kinds.Reduce, operands: list[Value]) -> Value:
    """An int64 operation in int32, with a guard that fails where it would overflow."""
    x, y = operands[0], operands[-1]
    if isinstance(kind, kinds.Reduce):
        return _sum(b, x, kind.axes) if kind.function == "add" else b.emit(kind, x)
    if kind.function in ("add", "multiply") and x.data is not None:
        x, y = y, x
    above, below = b.apply("maximum", y, 0), b.apply("minimum", y, 0)
    match kind.function:
        case "add":
            low, high = b.apply("subtract", _LEAST, below), b.apply("subtract", _MOST, above)
            x = require_fit(b, x, low, high)
        case "subtract":
            x = require_fit(b, x, b.apply("add", above, _LEAST), b.apply("add", below, _MOST))
        case "multiply":
            size = b.apply("maximum", b.apply("abs", b.apply("maximum", y, -_MOST)), 1)
            high = b.apply("quotient", _MOST, size)
            low = b.apply("select", b.apply("equal", y, _LEAST), 0, b.apply("negate", high))
            x = b.apply("select", b.apply("equal", y, 0), 0, x)
            x = require_fit(b, x, b.apply("select", b.apply("equal", y, 1), _LEAST, low), high)
        case "quotient":
            low = b.apply("add", b.cast(b.apply("equal", y, -1), INT32), _LEAST)
            x = require_fit(b, x, low, _MOST)
        case "shift_left":
            back = b.apply("shift_right", b.apply("shift_left", x, y), y)
            x = b.guard(x, b.apply("equal", back, x), "assertion", TOO_LARGE)
        case _:
            return b.emit(kind, *operands)
    return b.emit(kind, x, y)


def _sum(b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
    """Sums the upper and the lower 16 bits separately, to detect overflow."""
    if prod(x.shape[axis] for axis in axes) > _LONGEST_SUM:
        axis = max(axes, key=x.shape.__getitem__)
        half = x.shape[axis] // 2
        parts = b.slice(x, axis, 0, half), b.slice(x, axis, half, x.shape[axis] - half)
        return _checked(b, kinds.Elementwise("add"), [_sum(b, part, axes) for part in parts])
    low = b.reduce("add", b.apply("and", x, 0xFFFF), axes)
    high = b.reduce("add", b.apply("shift_right", x, 16), axes)
    carry = b.apply("shift_right", low, 16)
    high = require_fit(b, b.apply("add", high, carry), *limits(INT16))
    return b.apply("or", b.apply("shift_left", high, 16), b.apply("and", low, 0xFFFF))
