"""Leaves out the zeros of a constant matrix that is mostly zeros, such as a mel filter bank.

    %1 = mat_mul %x, constant:f32[513,40]    ->    %1 = sparse_mat_mul %x, constant:f32[984], ...

The matrix may be either operand. Of the ways to store it, the pass takes the cheapest, and it
leaves the product as it is unless that halves the weights and takes no longer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.passes.encode_weights import WeightType
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32, INDEX, INT8, INT16, INT32, Array, compact
from rushlight.targets import Target

_FEWEST_ELEMENTS = 256
_SAMPLED = 61
"""So many rows and columns tell that a matrix is dense, without a pass over all of it."""
_BITS = {"float32": 32, "float16": 16, "int8": 8, "int4": 4}
_UNROLLED = 4
"""Without vectors, a band of a multiple of so many rows lets the C compiler unroll its loop."""
# Rough counts of instructions.
_STEP, _PLACE, _PANEL, _UNEVEN_PANEL, _SUM_OF_LANES = 4, 2, 12, 30, 8
_MATVEC_STEP, _GEMM_STEP, _INT8_STEP = 2.5, 1.5, 0.9


@dataclass(frozen=True)
class _Product:
    """`matrix` is `[depth, columns]`, and its depth runs along `axis` of `x`."""

    x: Value
    axis: int
    zero_point: int
    matrix: Array
    is_learned: bool


@dataclass(frozen=True)
class _Layout:
    """One way to store a matrix. The fields are those of `kinds.SparseMatMul`."""

    panel: int
    step: int
    banded: bool
    kept: Array
    """Whether each panel keeps each row."""

    def bytes(self, itemsize: int) -> int:
        return int(self.kept.sum()) * (self.panel * itemsize + 2 * (not self.banded))

    def instructions(self, target: Target) -> float:
        counts, lanes = self.kept.sum(1), min(self.step, target.lanes)
        is_even = counts.min() == counts.max()
        step = _STEP + _PLACE * (not self.banded) + (self.step == 1 and not is_even)
        panel = (_PANEL if is_even else _UNEVEN_PANEL) + _SUM_OF_LANES * (lanes > 1)
        if target.is_large_core:  # which runs ahead, but each step waits for the one before
            step, panel = step + _STEP * (self.step == 1), panel // 2
        return int(counts.sum()) / lanes * step + len(counts) * panel


def skip_zero_weights(program: Program, target: Target, weight_dtype: WeightType) -> Program:
    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if not (product := _as_sparse(operation.kind, operands)):
            return None
        x, order = product.x, tuple(range(product.x.rank))
        if isinstance(view := x.kind, kinds.Transpose):  # any axis will do, so this needs no copy
            x, order = x.operands[0], view.permutation
        axis = order[product.axis]
        bits = _BITS[weight_dtype] if product.is_learned else 32
        if not (layout := _cheapest(product.matrix, x, axis, target, bits)):
            return None
        sums = _emit(b, product.matrix, layout, x, axis)
        if product.zero_point:
            totals = product.matrix.sum(0, INT32).reshape(-1, *[1] * (x.rank - 1 - axis))
            sums = b.apply("add", sums, b.constant(totals * -product.zero_point, INT32))
        return b.reshape(b.transpose(sums, order), operation.result.shape)

    found = any(_as_sparse(each.kind, list(each.operands)) for each in program.walk())
    return rewrite(program, rule) if found else program


def _as_sparse(kind: kinds.Kind, operands: list[Value]) -> _Product | None:
    match kind, operands:
        case kinds.MatMul((zero_point, 0)), [x, weights] if weights.is_constant:
            axis = x.rank - 1
        case kinds.MatMul((0, zero_point)), [weights, x] if weights.is_constant:
            axis = x.rank - 2
        case kinds.Convolution(windows, 1, zero_point), [x, weights] if set(windows) == {
            kinds.Window(1)
        }:
            axis = x.rank - 1
        case _:
            return None
    if x.dtype != weights.dtype or x.dtype not in (FLOAT32, INT8):
        return None
    if weights.encoded or weights.data is None:
        return None
    # On the left, a matrix that is repeated for a batch would also repeat the result.
    repeats = weights is operands[0] and prod(weights.shape[:-2]) != prod(x.shape[:-2])
    if repeats or prod(compact(weights.data).shape[:-2]) > 1:
        return None
    matrix = weights.data[(0,) * (weights.rank - 2)]
    sample = matrix[tuple(slice(None, None, -(-n // _SAMPLED)) for n in matrix.shape)]
    if matrix.size < _FEWEST_ELEMENTS or np.count_nonzero(sample) >= 0.45 * sample.size:
        return None
    matrix = matrix.T if weights is operands[0] else matrix
    return _Product(x, axis, zero_point, matrix, weights.is_learned)


def _cheapest(matrix: Array, x: Value, axis: int, target: Target, bits: int) -> _Layout | None:
    """`bits` is how many a float weight would take if the matrix stayed dense."""
    lanes, size, inner = target.lanes, matrix.itemsize, prod(x.shape[axis + 1 :])
    is_float, is_matvec = x.dtype == FLOAT32, x.size == len(matrix)
    dense_step = (_MATVEC_STEP if is_matvec else _GEMM_STEP) if is_float else _INT8_STEP
    search = is_float * len(matrix) * _MATVEC_STEP  # for inputs that are not finite
    allowed = (matrix.size * dense_step - search) / lanes * min(inner, lanes)
    layouts = (
        each
        for each in _layouts(matrix != 0, lanes, is_float)
        if (inner == 1 or lanes == 1 or each.panel == each.step == 1)
        and each.instructions(target) <= allowed
        and 2 * each.bytes(size) <= matrix.size * min(size, bits / 8)
    )
    return min(layouts, key=lambda e: e.instructions(target) + e.bytes(size) / 4, default=None)


def _layouts(used: Array, lanes: int, with_panels: bool) -> Iterator[_Layout]:
    """Bands, with vectors along them or across columns, or else single weights.

    Each comes with as few rows as can be in each panel, and with equally many in all.
    """
    (depth, columns), rows = used.shape, np.arange(len(used))
    along = _UNROLLED if lanes == 1 else lanes
    for panel, step in dict.fromkeys([(1, 1), (1, along), (lanes if with_panels else 1, 1)]):
        padded = np.pad(used, [(0, 0), (0, -columns % panel)])
        needed = padded.reshape(depth, -1, panel).any(-1).T
        needed[:, 0] |= ~needed.any(1)  # so that no sum is empty
        first, stop = needed.argmax(1), depth - needed[:, ::-1].argmax(1)
        fewest = -(-(stop - first) // step) * step
        for counts in (fewest, np.full_like(fewest, fewest.max())) * int(fewest.max() <= depth):
            starts = np.minimum(first, depth - counts)[:, None]
            yield _Layout(panel, step, True, (starts <= rows) & (rows < starts + counts[:, None]))
        if step == 1:
            spare = needed.sum(1).max() - needed.sum(1, keepdims=True)
            yield _Layout(panel, step, False, needed)
            yield _Layout(panel, step, False, needed | ((~needed).cumsum(1, INT32) <= spare))


def _emit(b: Builder, matrix: Array, layout: _Layout, x: Value, axis: int) -> Value:
    (depth, columns), counts = matrix.shape, layout.kept.sum(1)
    padded = np.pad(matrix, [(0, 0), (0, -columns % layout.panel)])
    weights = padded.reshape(depth, -1, layout.panel).swapaxes(0, 1)[layout.kept]
    offsets = np.cumsum([0, *counts]) // layout.step
    places = layout.kept.argmax(1) if layout.banded else layout.kept.nonzero()[1]
    tables = (b.constant(t, INT16 if t.max() < 2**15 else INDEX) for t in (offsets, places))
    operands = [x, b.constant(weights.reshape(-1)), *tables]
    if x.dtype == FLOAT32:
        total = b.reduce("add", x, [axis])
        operands.append(b.cast(b.apply("equal", b.apply("subtract", total, total), 0), INDEX))
    kind = kinds.SparseMatMul(axis, layout.panel, layout.step, layout.banded, int(counts.max()))
    return b.slice(b.emit(kind, *operands), axis, 0, columns)
