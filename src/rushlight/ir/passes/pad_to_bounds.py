"""Holds each tensor whose size varies at its bounds, with its elements at the start of each axis.

    %1: f32[n] = exp %x              ->     %1: f32[64] = exp %x
    %2: f32[1] = reduce %1                  %2: f32[1] = reduce (truncate %1, %n fill=0)

What lies beyond the actual size is unspecified, and is masked wherever it could reach a result.
A `Truncate` also tells the back end that it need not be computed.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from math import prod

from rushlight.errors import refusal
from rushlight.ir import kinds
from rushlight.ir.elementwise import identity_of
from rushlight.ir.program import Operation, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.sizes import Named, Size, at_bounds, fold, varies
from rushlight.ir.types import BOOL, FLOAT32, INDEX, Scalar, Shape, compact, resized


class Padder(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.counts: dict[Named, Value] = {}
        """The checked int32 that each named size has in this call."""

    def count(self, size: int) -> Value:
        b = self.b
        return fold(size, self.counts.__getitem__, b.apply, lambda n: b.constant(n, INDEX))

    def declare(self, named: Named, count: Value, fault: kinds.Fault, what: str) -> Value:
        b, message = self.b, f"{what} is out of range: it must be {named.low} to {named.high}"
        ok = b.apply("less_equal", named.low, count), b.apply("less_equal", count, named.high)
        return b.guard(b.cast(count, INDEX), b.apply("and", *ok), fault, message)

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        match operation.kind:
            case kinds.Declare(named):
                what = "a size that depends on data"
                self.counts[named] = self.declare(named, operands[0], "assertion", what)
                return [self.counts[named]]
            case kinds.Measure(size):
                return [self.count(size)]
        if operation.regions or not any(
            varies(value.shape) for value in (*operation.operands, *operation.results)
        ):
            return super().copy(operation, operands)
        if isinstance(operation.kind, kinds.Call):
            problem = "a custom operator is given a tensor whose size varies."
            raise refusal(operation.origin, problem, "Pad it, and pass its length in a tensor.")
        return [self.fitted(self.padded(operation, operands), operation.result.shape)]

    def padded(self, operation: Operation, operands: list[Value]) -> Value:
        b, kind, x = self.b, operation.kind, operands[0]
        shapes, result = [each.shape for each in operation.operands], operation.result.shape
        match kind:
            case kinds.Resize():
                return x
            case kinds.Reshape():
                return self.reshaped(x, shapes[0], result)
            case kinds.Broadcast():
                return b.broadcast(x, at_bounds(result))
            case kinds.Slice(axis, start, _, step):
                room = len(range(start, x.shape[axis] if step > 0 else -1, step))
                return b.slice(x, axis, start, min(at_bounds(result)[axis], room), step)
            case kinds.Concat(axis) if varies(shape[axis] for shape in shapes[:-1]):
                return self.joined(operands, shapes, axis, result)
            case kinds.Scatter(axis) if varies(shapes[1]):
                flat = (prod(shapes[1]),)
                indices = self.masked(self.reshaped(operands[1], shapes[1], flat), flat, -1)
                rows = self.reshaped(operands[2], shapes[2], resized(shapes[0], axis, *flat))
                return b.emit(kind, x, indices, rows)
            case kinds.Softmax(axis) if varies([result[axis]]):
                peak = b.reduce("maximum", self.masked(x, result, -math.inf, [axis]), [axis])
                powers = b.apply("exp", b.apply("subtract", x, peak))
                total = b.reduce("add", self.masked(powers, result, 0, [axis]), [axis])
                return b.apply("divide", powers, total)
            case kinds.Attention() if varies([shapes[3][3]]):
                operands[3] = self.without_empty_slots(operands[3], shapes[3])
        for number, fill, axes in _masks(operation):
            operands[number] = self.masked(operands[number], shapes[number], fill, axes)
        return b.emit(kind, *operands)

    def masked(
        self, x: Value, shape: Shape, fill: Scalar | None, axes: Sequence[int] | None = None
    ) -> Value:
        """Puts `fill` beyond the actual size, along these axes or else along all."""
        for axis in range(len(shape)) if axes is None else axes:
            if isinstance(shape[axis], Size):
                x = self.truncated(x, axis % x.rank, self.count(shape[axis]), fill)
        return x

    def truncated(self, x: Value, axis: int, count: Value, fill: Scalar | None) -> Value:
        """Truncates one axis. A quantised tensor is masked in its codes, so it stays quantised."""
        match x.kind:
            case kinds.Transpose(order):
                inner = self.truncated(x.operands[0], order[axis], count, fill)
                return self.b.emit(x.kind, inner)
            case kinds.Dequantize(codes) if not fill:
                code = None if fill is None else codes.zero_point
                return self.b.emit(x.kind, self.truncated(x.operands[0], axis, count, code))
        return self.b.truncate(x, axis, count, fill)

    def fitted(self, x: Value, shape: Shape) -> Value:
        """Crops or pads `x` to the bounds of `shape`."""
        for axis, length in enumerate(at_bounds(shape)):
            if length < x.shape[axis]:
                x = self.b.slice(x, axis, 0, length)
            elif length > x.shape[axis]:
                x = self.b.pad(x, axis, 0, length - x.shape[axis])
        return x

    def reshaped(self, x: Value, old: Shape, new: Shape) -> Value:
        """A view if only the outermost of the axes that merge or split varies, or else copies."""
        b = self.b
        starts = {prod(new[:stop]): stop for stop in range(len(new) + 1)}
        ends = {prod(old[:stop]): stop for stop in range(len(old) + 1)}
        cuts = [(0, 0), *((stop, starts[size]) for size, stop in ends.items() if size in starts)]
        groups = [(old[i:k], new[j:m]) for (i, j), (k, m) in pairwise(cuts)]
        if any(varies([n for n in side if n != 1][1:]) for group in groups for side in group):
            packed = b.emit(kinds.Pack((x.size,)), x, *map(self.count, old))
            return b.emit(kinds.Unpack(at_bounds(new)), packed, *map(self.count, new))
        merged, wanted = ([prod(at_bounds(group[side])) for group in groups] for side in (0, 1))
        return b.reshape(self.fitted(b.reshape(x, merged), tuple(wanted)), at_bounds(new))

    def joined(self, parts: list[Value], shapes: list[Shape], axis: int, result: Shape) -> Value:
        """A concatenation in which some part starts at a place that varies."""
        b, start = self.b, shapes[0][axis]
        whole = self.fitted(self.masked(parts[0], shapes[0], None, [axis]), result)
        for part, shape in zip(parts[1:], shapes[1:], strict=True):
            places = b.apply("add", self.count(start), b.arange(part.shape[axis]))
            whole = b.scatter(
                whole, axis, self.masked(places, (shape[axis],), -1), part, unique=True
            )
            start += shape[axis]
        return whole

    def without_empty_slots(self, mask: Value, shape: Shape) -> Value:
        """Hides the slots beyond the actual size, before the mask is broadcast over heads."""
        b, small = self.b, mask
        if isinstance(mask.kind, kinds.Broadcast):
            small = mask.operands[0]
        elif mask.data is not None:
            small = b.constant(compact(mask.data))
        small = b.broadcast(small, (*small.shape[:3], mask.shape[3]))
        hidden = False if mask.dtype == BOOL else -math.inf
        return b.broadcast(self.masked(small, shape, hidden, [3]), mask.shape)


def _masks(operation: Operation) -> list[tuple[int, Scalar | None, Sequence[int] | None]]:
    """The operands to mask, each with its fill and its axes."""
    dtype = operation.operands[0].dtype
    match operation.kind:
        case kinds.Elementwise("quotient" | "fmod") if dtype != FLOAT32:
            return [(1, 1, None)]
        case kinds.Guard():
            return [(1, True, None)]
        case kinds.Gather(axis):
            return [(0, None, [axis]), (1, 0, None)]
        case kinds.Pad(axis, _, after, value) if after:
            return [(0, value, [axis])]
        case kinds.Reduce(function, axes):
            return [(0, identity_of(function, dtype), axes)]
        case kinds.ArgReduce(function, axis):
            return [(0, identity_of(function, dtype), [axis])]
        case kinds.ArgSort(axis, descending):
            last = identity_of("maximum" if descending else "minimum", dtype)
            return [(0, math.nan if last == math.inf else last, [axis])]
        case kinds.MatMul():
            return [(0, 0, [-1]), (1, 0, [-2])]
        case kinds.Convolution(windows):
            return [(0, 0, [*_padded_axes(windows), -1]), (1, 0, [-2])]
        case kinds.Pool(function, windows):
            return [(0, identity_of(function, dtype), _padded_axes(windows))]
        case kinds.Attention():
            return [(0, 0, [3]), (1, 0, [3]), (1, None, [2]), (2, None, [2])]
    return []


def _padded_axes(windows: Sequence[kinds.Window]) -> list[int]:
    return [axis for axis, window in enumerate(windows, start=1) if window.after]
