"""Turns values of the IR into index expressions. A view only changes indices, so it is free."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from rushlight.c.index.constant_reader import ConstantReader
from rushlight.c.index.expression import (
    ZERO,
    Apply,
    Expression,
    GemmResult,
    Index,
    Indices,
    Iota,
    Load,
    Reduction,
    Variable,
    Weight,
    as_index,
    flatten,
    literal,
    unflatten,
    weight,
    when,
)
from rushlight.ir import kinds
from rushlight.ir.elementwise import identity_of
from rushlight.ir.grouped_weights import batch_axes, is_grouped
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, INDEX, INT16, INT32, Shape


class Indexer:
    """Expands values for one kernel. `buffer_of` gives the buffer that holds a stored value."""

    def __init__(
        self, buffer_of: Callable[[Value], Value | None], constants: ConstantReader
    ) -> None:
        self._buffer_of = buffer_of
        self._constants = constants
        self._numbers = count()
        self._elements: dict[tuple[Value, Indices], Expression] = {}
        self.gemms: list[Value] = []
        """The GEMMs that were met, in the order of their `GemmResult` numbers."""
        self.reduced: dict[Variable, tuple[Value, int, Any]] = {}
        """For each variable of a reduction: the operand, its axis, and what changes no result."""

    def variables(self, shape: Sequence[int]) -> tuple[Variable, ...]:
        return tuple(Variable(next(self._numbers), 0, size) for size in shape)

    def element(self, value: Value, indices: Sequence[Index]) -> Expression:
        key = value, tuple(indices)
        if key not in self._elements:
            if not value.size:
                self._elements[key] = literal(0, value.dtype)
            elif value.is_constant:
                self._elements[key] = self._constants.element(*key)
            elif buffer := self._buffer_of(value):
                self._elements[key] = Load(value.dtype, buffer, flatten(indices, value.shape))
            else:
                self._elements[key] = self.compute(*key)
        return self._elements[key]

    def compute(self, value: Value, at: Indices) -> Expression:
        """The expression that computes an element, where `element` would load a stored one."""
        if value.is_constant:
            return self.element(value, at)
        kind, operands, dtype = value.kind, value.operands, value.dtype
        x = operands[0]
        match kind:
            case kinds.Elementwise(function):
                return Apply(dtype, function, tuple(self.element(v, at) for v in operands))
            case kinds.Cast() | kinds.Bitcast():
                return Apply(dtype, type(kind).__name__.lower(), (self.element(x, at),))
            case kinds.Table(entries):
                table = weight(np.frombuffer(entries, dtype))
                return Load(dtype, table, as_index(self.element(x, at)) + 128)
            case kinds.Interpolate(entries):
                return _interpolated(weight(np.frombuffer(entries, INT16)), self.element(x, at))
            case kinds.Guard() | kinds.Truncate(fill=None):
                return self.element(x, at)
            case kinds.Truncate(axis, fill):
                count = self.element(operands[1], [ZERO] * x.rank)
                kept = Apply(BOOL, "less", (Iota(INDEX, at[axis]), count))
                return Apply(dtype, "select", (kept, self.element(x, at), literal(fill, dtype)))
            case kinds.Reshape():
                return self.element(x, reindex(at, value.shape, x.shape))
            case kinds.Transpose(permutation):
                return self.element(x, [at[permutation.index(axis)] for axis in range(x.rank)])
            case kinds.Broadcast():
                pairs = zip(at, x.shape, strict=True)
                return self.element(x, [index if size > 1 else ZERO for index, size in pairs])
            case kinds.Slice(axis, start, _, step):
                return self.element(x, with_index(at, axis, at[axis] * step + start))
            case kinds.Concat(axis):
                return self._concat(operands, axis, at)
            case kinds.Pad(axis, before, _, number):
                inner = with_index(at, axis, at[axis] - before)
                return self._padded(x, inner, [axis], literal(number, dtype))
            case kinds.Gather(axis):
                stop = axis + operands[1].rank
                chosen = as_index(self.element(operands[1], at[axis:stop]))
                return self.element(x, (*at[:axis], chosen, *at[stop:]))
            case kinds.Reduce(function, axes):
                return self._reduce(function, x, axes, at, locates=False)
            case kinds.ArgReduce(function, axis):
                return self._reduce(function, x, (axis,), at, locates=True)
            case kinds.Pool():
                return self._pool(kind, x, at)
            case kinds.MatMul() | kinds.Convolution():
                return self._gemm(value, at)
            case kinds.SparseMatMul():
                return self._sparse_product(kind, operands, at)
        raise InvalidProgram(f"{kind} has no index expression")

    def _gemm(self, value: Value, at: Indices) -> Expression:
        """The kernel sums the codes of encoded weights, and a column's scale is in its epilogue."""
        if value not in self.gemms:
            self.gemms.append(value)
        total, weights = GemmResult(value.dtype, self.gemms.index(value)), value.operands[1]
        if not (encoded := weights.encoded) or is_grouped(value):
            return total
        batch = at[: batch_axes(value.kind, weights.shape)]
        summed = [ZERO] * (weights.rank - len(batch) - 1)
        return self._constants.scaled(total, encoded, (*batch, *summed, at[-1]))

    def _sparse_product(
        self, kind: kinds.SparseMatMul, operands: Sequence[Value], at: Indices
    ) -> Expression:
        """Fusion has stored the input, so no view can change the loop over a panel's rows."""
        (x, weights, offsets, places, *finite), axis = operands, kind.axis
        buffer = self._buffer_of(x.operands[0] if isinstance(x.kind, kinds.Reshape) else x)
        assert buffer is not None

        def looked_up(table: Value, index: Index) -> Index:
            return as_index(self.element(table, [index]))

        def input_at(place: Index) -> Expression:
            return Load(x.dtype, buffer, flatten(with_index(at, axis, place), x.shape))

        panel, column = at[axis] // kind.panel, at[axis] % kind.panel
        first, stop = (looked_up(offsets, panel + n) * kind.step for n in (0, 1))
        kept, every = self.variables([kind.most_rows, x.shape[axis]])
        row = first + kept.index
        met = input_at(
            looked_up(places, panel) + kept.index if kind.banded else looked_up(places, row)
        )
        factors = met, self.element(weights, [row * kind.panel + column])
        if not finite:
            factors = Apply(INT32, "cast", factors[:1]), Apply(INT32, "cast", factors[1:])
        dtype = factors[0].dtype
        term = Apply(dtype, "multiply", factors)
        total = Reduction(dtype, "add", (kept,), term, False, stop - first)
        if not finite:
            return total
        inside = Reduction(INT32, "add", (kept,), _is_not_finite(met), False, stop - first)
        anywhere = Reduction(INT32, "add", (every,), _is_not_finite(input_at(every.index)), False)
        nan, zero = literal(np.nan, dtype), literal(0, dtype)
        by_zeros = Apply(dtype, "select", (Apply(BOOL, "less", (inside, anywhere)), nan, zero))
        all_finite = as_index(self.element(finite[0], with_index(at, axis, ZERO)))
        return Apply(dtype, "add", (total, when(all_finite - 1, lambda: by_zeros, lambda: zero)))

    def _concat(self, parts: Sequence[Value], axis: int, at: Indices) -> Expression:
        if len(parts) == 1:
            return self.element(parts[0], at)
        beyond = at[axis] - parts[0].shape[axis]
        return when(
            beyond,
            lambda: self.element(parts[0], at),
            lambda: self._concat(parts[1:], axis, with_index(at, axis, beyond)),
        )

    def _padded(self, x: Value, at: Indices, axes: Sequence[int], fill: Expression) -> Expression:
        if not axes:
            return self.element(x, at)
        index, length = at[axes[0]], x.shape[axes[0]]

        def inside() -> Expression:
            return when(index - length, lambda: self._padded(x, at, axes[1:], fill), lambda: fill)

        return when(index, lambda: fill, inside)

    def _reduce(
        self, function: str, x: Value, axes: Shape, at: Indices, locates: bool
    ) -> Expression:
        over = self.variables([x.shape[axis] for axis in axes])
        for axis, variable in zip(axes, over, strict=True):
            self.reduced[variable] = x, axis, identity_of(function, x.dtype)
            at = with_index(at, axis, variable.index)
        return Reduction(
            INDEX if locates else x.dtype, function, over, self.element(x, at), locates
        )

    def _pool(self, kind: kinds.Pool, x: Value, at: Indices) -> Expression:
        taps = self.variables([window.size for window in kind.windows])
        for axis, (window, tap) in enumerate(zip(kind.windows, taps, strict=True), start=1):
            at = with_index(at, axis, tap_position(window, at[axis], tap.index))
        nothing = literal(identity_of(kind.function, x.dtype), x.dtype)
        body = self._padded(x, at, range(1, x.rank - 1), nothing)
        return Reduction(x.dtype, kind.function, taps, body, False)


def _interpolated(table: Weight, codes: Expression) -> Expression:
    def apply(function: str, *operands: Expression | int) -> Expression:
        given = (literal(each, INT32) if isinstance(each, int) else each for each in operands)
        return Apply(INT32, function, tuple(given))

    spacing, wide = kinds.Interpolate.SPACING, apply("cast", codes)
    place = as_index(apply("shift_right", wide, spacing.bit_length() - 1)) + 256
    first, second = (apply("cast", Load(INT16, table, place + step)) for step in (0, 1))
    rise = apply("multiply", apply("subtract", second, first), apply("and", wide, spacing - 1))
    return apply("add", apply("multiply", first, spacing), rise)


def _is_not_finite(x: Expression) -> Expression:
    """As an int32."""
    finite = Apply(BOOL, "less", (Apply(x.dtype, "abs", (x,)), literal(np.inf, x.dtype)))
    return Apply(INT32, "cast", (Apply(BOOL, "not", (finite,)),))


def indices_of(variables: Sequence[Variable]) -> Indices:
    return tuple(variable.index for variable in variables)


def tap_position(window: kinds.Window, position: Index, tap: Index) -> Index:
    """Where in the input one tap of the window reads, for one position in the result."""
    return position * window.stride + tap * window.dilation - window.before


def with_index(indices: Indices, axis: int, index: Index) -> Indices:
    return (*indices[:axis], index, *indices[axis + 1 :])


def reindex(indices: Sequence[Index], shape: Shape, other: Shape) -> Indices:
    """The same element after a reshape. Axes that do not merge or split keep their indices."""
    result: list[Index] = []
    start = stop = other_start = other_stop = 0
    size = other_size = 1
    while stop < len(shape) or other_stop < len(other):
        if stop < len(shape) and (size <= other_size or other_stop == len(other)):
            size, stop = size * shape[stop], stop + 1
        else:
            other_size, other_stop = other_size * other[other_stop], other_stop + 1
        if size == other_size:
            position = flatten(indices[start:stop], shape[start:stop])
            result += unflatten(position, other[other_start:other_stop])
            start, other_start = stop, other_stop
    return tuple(result)
