"""Requantises the sums of an integer GEMM before they are rearranged, so that none is stored.

    %1 = convolution %x, weights           %1 = convolution %x, weights
    %2 = transpose %1                ->    %2 = requantize %1
    %3 = requantize %2                     %3 = transpose %2

A transposed convolution is such a case: it interleaves its phases, and then adds its bias.
"""

from collections.abc import Sequence

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.integer.sums import minimal
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INT32, Array, Shape, inverse

_LEAST_KEPT = 0.75
"""The share that a slice must keep, since what it drops is requantised for nothing."""

_View = tuple[kinds.Kind, Shape]
"""A view operation and the shape of its operand."""


def requantize_first(program: Program) -> Program:
    return _Hoister().program(program) if any(map(_sums_integers, program.walk())) else program


def _sums_integers(operation: Operation) -> bool:
    return has_trait(operation.kind, Trait.CONTRACTION) and operation.result.dtype == INT32


class _Hoister(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.sums: set[Value] = set()
        """The new values that follow pointwise from sums, and are not yet codes."""

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if not has_trait(operation.kind, Trait.POINTWISE):
            results = super().copy(operation, operands)
            self.sums.update(results if _sums_integers(operation) else ())
            return results
        views, operands = self.before_views(operands) or ((), operands)
        result = self.b.emit(operation.kind, *operands)
        if result.dtype not in CODE_TYPES and not self.sums.isdisjoint(operands):
            self.sums.add(result)
        for kind, _ in reversed(views):
            result = self.b.emit(kind, result)
        return [result]

    def before_views(self, operands: list[Value]) -> tuple[Sequence[_View], list[Value]] | None:
        """The views of sums that all the operands went through, and the operands before them."""
        found = {v: _without_views(v) for v in operands if v.data is None}
        paths = {views for _, views in found.values()}
        if len(paths) != 1 or self.sums.isdisjoint(source for source, _ in found.values()):
            return None
        views, sources = paths.pop(), []
        if all(isinstance(kind, kinds.Reshape) for kind, _ in views):
            return None  # these keep the order, so the epilogue reaches through them
        for value in operands:
            if value.data is None:
                sources.append(found[value][0])
            elif (columns := _by_column(value.data, views)) is not None:
                sources.append(self.b.constant(columns))
            else:
                return None
        return views, sources


def _without_views(value: Value) -> tuple[Value, tuple[_View, ...]]:
    """The value behind a chain of views, and those views from the last to the first."""
    if not isinstance(kind := value.kind, kinds.Reshape | kinds.Transpose | kinds.Slice):
        return value, ()
    (x,) = value.operands
    if value.size < _LEAST_KEPT * x.size:
        return value, ()
    source, views = _without_views(x)
    return source, ((kind, x.shape), *views)


def _by_column(constant: Array, views: Sequence[_View]) -> Array | None:
    """The constant as it would be before the views, if it then varies only by column."""
    for kind, shape in views:
        if isinstance(kind, kinds.Transpose):
            constant = constant.transpose(inverse(kind.permutation))
        elif isinstance(kind, kinds.Slice):
            if minimal(constant).shape[kind.axis] > 1:
                return None
            constant = np.broadcast_to(minimal(constant), shape)
        else:
            constant = constant.reshape(shape)
    small = minimal(constant)
    return np.broadcast_to(small.copy(), constant.shape) if small.size == small.shape[-1] else None
