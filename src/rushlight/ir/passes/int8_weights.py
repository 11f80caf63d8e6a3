"""Stores large weights as int8, with a scale for each channel. Activations stay float.

%1 = mat_mul %x, weights: f32[K,N]     ->     %1 = mat_mul %x, rounded: i8[K,N]
                                              %2 = multiply %1, scales: f32[N]
"""

from functools import cache

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32, INT8, Array

FEWEST_ELEMENTS = 1024
"""Smaller weights stay as they are, since there is little to gain."""
_CHANNELS_AT_ONCE = 1024


def int8_weights(program: Program) -> Program:
    @cache
    def rounded(weights: Value, by_row: bool) -> tuple[Array, Array] | None:
        if weights.data is None or weights.dtype != FLOAT32 or weights.size < FEWEST_ELEMENTS:
            return None
        return _round(weights.data.T if by_row else weights.data.reshape(-1, weights.shape[-1]))

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        match operation.kind, operands:
            case kinds.MatMul() | kinds.Convolution() as kind, [x, weights]:
                if found := rounded(weights, False):
                    product = b.emit(kind, x, b.constant(found[0].reshape(weights.shape)))
                    return b.apply("multiply", product, b.constant(found[1]))
            case kinds.Gather(0), [table, indices] if table.rank == 2 and table.shape[1] > 1:
                if found := rounded(table, True):
                    rows = b.cast(b.gather(b.constant(found[0].T), 0, indices), FLOAT32)
                    return b.apply(
                        "multiply", rows, b.gather(b.constant(found[1][:, None]), 0, indices)
                    )
        return None

    return rewrite(program, rule)


def _round(matrix: Array) -> tuple[Array, Array] | None:
    """The matrix as int8, and the scale of each column. None if any element is not finite."""
    scales = np.maximum(matrix.max(0), -matrix.min(0)) / np.float32(127)
    if not np.isfinite(scales).all():
        return None
    scales[scales < np.finfo(FLOAT32).tiny] = 1
    steps = np.empty_like(matrix, INT8)
    for first in range(0, len(scales), _CHANNELS_AT_ONCE):  # in parts, to need little memory
        part = slice(first, first + _CHANNELS_AT_ONCE)
        steps[:, part] = np.rint(matrix[:, part] / scales[part])
    return steps, scales
