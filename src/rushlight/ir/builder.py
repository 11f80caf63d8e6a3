"""Builds IR. Each operation is type-checked, constant-folded, simplified and CSEd as it is made."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from rushlight.errors import Origin
from rushlight.ir import kinds
from rushlight.ir.encoded_views import view_of
from rushlight.ir.evaluator import evaluate
from rushlight.ir.inference import infer
from rushlight.ir.kinds import Combiner, Fault, Kind
from rushlight.ir.program import Operation, Region, Value, types_of
from rushlight.ir.simplify import simplify
from rushlight.ir.sizes import Size, at_bounds, broadcast_shapes, varies
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import (
    BOOL,
    INDEX,
    Array,
    DType,
    Scalar,
    Shape,
    TensorType,
    compact,
    resized,
)

Body = Callable[..., Sequence[Value]]
"""Fills a region: takes its parameters and returns its results."""

_SMALL_CONSTANT_BYTES = 1024


class Builder:
    """Its methods accept negative axes. Each new operation gets `origin` as its source location."""

    def __init__(self) -> None:
        self.origin = Origin()
        self._constants: dict[Hashable, Value] = {}
        self._open: list[dict[Hashable, Operation]] = []

    # ---- Regions ----

    def region(self, parameters: Sequence[TensorType], body: Body) -> Region:
        """The region that `body` builds, without the operations that nothing needs."""
        values = tuple(Value(type_) for type_ in parameters)
        origin = self.origin
        self._open.append({})
        try:
            results = tuple(body(*values))
        finally:
            made, self.origin = self._open.pop(), origin
        needed, kept = set(results), []
        for operation in reversed(made.values()):
            if operation.must_run or not needed.isdisjoint(operation.results):
                needed.update(operation.uses)
                kept.append(operation)
        return Region(values, tuple(reversed(kept)), results)

    def branch(self, predicate: Value, then: Body, otherwise: Body) -> tuple[Value, ...]:
        if predicate.data is not None:
            return tuple(then() if predicate.data else otherwise())
        arms = (self.region((), then), self.region((), otherwise))
        return self.emit_all(kinds.If(), [predicate], arms)

    def loop(
        self, starts: Sequence[Value], test: Callable[..., Value], body: Body
    ) -> tuple[Value, ...]:
        """Runs `body` on the carries for as long as `test` of them is true."""
        carries = types_of(starts)
        regions = (
            self.region(carries, lambda *values: [test(*values)]),
            self.region(carries, body),
        )
        return self.emit_all(kinds.While(), starts, regions)

    def repeat(self, trips: int, starts: Sequence[Value], body: Body) -> tuple[Value, ...]:
        """Runs `body(trip, *carries)` so many times. `trip` is an int32 of rank 0."""
        first = self.constant(0, INDEX)
        if trips in (0, 1):
            return tuple(body(first, *starts) if trips else starts)
        return self.loop(
            [first, *starts],
            lambda trip, *_: self.apply("less", trip, trips),
            lambda trip, *carries: [self.apply("add", trip, 1), *body(trip, *carries)],
        )[1:]

    # ---- Any operation ----

    def emit(self, kind: Kind, *operands: Value) -> Value:
        (result,) = self.emit_all(kind, operands)
        return result

    def emit_all(
        self, kind: Kind, operands: Sequence[Value], regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        types = infer(kind, types_of(operands), regions)
        if not has_trait(kind, Trait.OPAQUE):
            sums = has_trait(kind, Trait.CONTRACTION) or isinstance(kind, kinds.Attention)
            is_empty = not types[0].size and not varies(types[0].shape)
            if is_empty or (sums and not operands[1].size):
                return (self.full(types[0].shape, 0, types[0].dtype),)
            known = all(value.is_constant or not value.size for value in operands)
            lengths = (n for each in (*types_of(operands), *types) for n in each.shape)
            if known and not varies(lengths):
                return (self._fold(kind, operands, types[0]),)
        if len(types) == 1 and (simpler := simplify(self.emit, kind, operands, types[0])):
            return (simpler,)
        key: Hashable = (repr(kind), *operands, *regions)  # by `repr`, 0.0 and -0.0 differ
        if has_trait(kind, Trait.EFFECTS):
            key = object()  # which equals no other, so CSE never merges it
        for made in self._open:
            if key in made:
                return made[key].results
        operation = Operation(kind, tuple(operands), types, tuple(regions), self.origin)
        self._open[-1][key] = operation
        return operation.results

    def _fold(self, kind: Kind, operands: Sequence[Value], result: TensorType) -> Value:
        if encoded := operands[0].encoded:
            if isinstance(kind, kinds.Cast | kinds.Reshape) and operands[0].type == result:
                return operands[0]
            if has_trait(kind, Trait.VIEW):
                return self.encoded(view_of(encoded, kind, result.shape))
        arrays = [np.zeros(v.shape, v.dtype) if v.data is None else v.data for v in operands]
        ranks = ((compact(a).size, v.is_learned) for a, v in zip(arrays, operands, strict=True))
        _, learned = max(ranks)  # the largest operand decides, so a windowed table stays a table
        return self.constant(evaluate(kind, arrays, result), learned=learned)

    # ---- Constants ----

    def constant(self, data: Any, dtype: DType | None = None, *, learned: bool = False) -> Value:
        """Does not copy an array, which must therefore never change."""
        if isinstance(data, Size):
            return self.cast(self.emit(kinds.Measure(data)), dtype or INDEX)
        array = np.asarray(data, dtype)
        return self._intern((_array_key(array), learned), kinds.Constant(array, learned))

    def encoded(self, kind: kinds.EncodedConstant) -> Value:
        key = (_array_key(kind.codes), kind.scales.shape, kind.scales.tobytes(), kind.bits)
        zero_points = None if kind.zero_points is None else kind.zero_points.tobytes()
        return self._intern((key, zero_points), kind)

    def copy_constant(self, value: Value) -> Value:
        """This builder's own value for a constant of another program."""
        if encoded := value.encoded:
            return self.encoded(encoded)
        return self.constant(value.data, learned=value.is_learned)

    def _intern(self, key: Hashable, kind: Kind) -> Value:
        if key not in self._constants:
            self._constants[key] = Operation(kind, (), infer(kind, ()), (), self.origin).result
        return self._constants[key]

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Value:
        if varies(shape):
            return self.broadcast(self.constant(value, dtype), shape)
        return self.constant(np.broadcast_to(np.asarray(value, dtype), shape))

    def arange(self, stop: int) -> Value:
        return self.slice(self.constant(np.arange(*at_bounds([stop])), INDEX), 0, 0, stop)

    # ---- Pointwise ----

    def apply(self, function: str, *operands: Value | Scalar) -> Value:
        """Broadcasts the operands. A Python number takes the type of the tensors beside it."""
        alike = operands[1:] if function == "select" else operands
        dtype = next(operand.dtype for operand in alike if isinstance(operand, Value))
        values = [v if isinstance(v, Value) else self.constant(v, dtype) for v in operands]
        shape = broadcast_shapes(*(value.shape for value in values))
        return self.emit(kinds.Elementwise(function), *(self.broadcast(v, shape) for v in values))

    def clamp(self, x: Value, low: Value | Scalar, high: Value | Scalar) -> Value:
        return self.apply("minimum", self.apply("maximum", x, low), high)

    def cast(self, x: Value, dtype: DType) -> Value:
        return self.emit(kinds.Cast(dtype), x)

    # ---- Movement ----

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit(kinds.Reshape(tuple(shape)), x)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        return self.emit(kinds.Transpose(tuple(axis % x.rank for axis in permutation)), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(x.rank) if axis != source % x.rank]
        order.insert(destination % x.rank, source)
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        """Adds leading axes as NumPy does."""
        if x.shape == tuple(shape):
            return x
        ranked = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        return self.emit(kinds.Broadcast(tuple(shape)), ranked)

    def slice(self, x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
        if varies([start, step]):
            return self.gather(x, axis, self._places(start, size, step))
        return self.emit(kinds.Slice(axis % x.rank, start, size, 1 if size in (0, 1) else step), x)

    def _places(self, start: int, size: int, step: int) -> Value:
        return self.apply("add", self.apply("multiply", self.arange(size), step), start)

    def truncate(self, x: Value, axis: int, count: Value, fill: Scalar | None = None) -> Value:
        kind = kinds.Truncate(axis % x.rank, None if fill is None else x.dtype.type(fill).item())
        if fill is None and x.is_constant:
            return x
        return self.emit(kind, x, self.reshape(count, (1,) * x.rank))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self.emit(kinds.Concat(axis % parts[0].rank), *parts)

    def pad(self, x: Value, axis: int, before: int, after: int, value: Scalar = 0) -> Value:
        if varies([before, after]):
            shapes = (resized(x.shape, axis % x.rank, size) for size in (before, after))
            first, last = (self.full(shape, value, x.dtype) for shape in shapes)
            return self.concat([first, x, last], axis)
        return self.emit(kinds.Pad(axis % x.rank, before, after, x.dtype.type(value).item()), x)

    def gather(self, x: Value, axis: int, indices: Value) -> Value:
        return self.emit(kinds.Gather(axis % x.rank), x, indices)

    def update_slice(self, x: Value, axis: int, start: int, update: Value, step: int = 1) -> Value:
        if varies([start, update.shape[axis]]) and (update.shape, step) != (x.shape, 1):
            places = self._places(start, update.shape[axis], step)
            return self.scatter(x, axis, places, update, unique=True)
        step = 1 if update.shape[axis] in (0, 1) else step
        return self.emit(kinds.UpdateSlice(axis % x.rank, start, step), x, update)

    def scatter(
        self,
        x: Value,
        axis: int,
        indices: Value,
        updates: Value,
        combine: Combiner | None = None,
        *,
        unique: bool = False,
    ) -> Value:
        kind = kinds.Scatter(axis % x.rank, combine, unique or indices.size == 1)
        return self.emit(kind, x, indices, updates)

    # ---- The rest ----

    def reduce(self, function: Combiner, x: Value, axes: Sequence[int]) -> Value:
        return self.emit(kinds.Reduce(function, tuple(sorted({a % x.rank for a in axes}))), x)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.emit(kinds.MatMul(), a, b)

    def guard(self, x: Value, ok: Value, fault: Fault, message: str) -> Value:
        assert ok.dtype == BOOL
        return self.emit(kinds.Guard(fault, message), x, ok)


def _array_key(array: Array) -> Hashable:
    """Equal for small arrays with the same contents, and for large ones in the same memory."""
    if (small := compact(array)).nbytes <= _SMALL_CONSTANT_BYTES:
        return array.dtype, array.shape, small.shape, small.tobytes()
    return array.dtype, array.shape, array.strides, array.ctypes.data
