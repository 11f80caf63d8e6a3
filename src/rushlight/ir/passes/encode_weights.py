"""Stores the large weights of layers in fewer bits. Activations and arithmetic stay float32.

    %1 = mat_mul %x, constant:f32[64,32]    ->    %1 = mat_mul %x, encoded:f32[64,32] bits=8

Only learned constants are touched, so masks and the tables of transforms stay exact. A weight that
the requested type would ruin stays float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT16, FLOAT32, INT8, Array, DType

WeightType = Literal["float32", "float16", "int8"]

FEWEST_ELEMENTS = 1024
"""Smaller weights stay as they are, since there is little to gain."""
_ELEMENTS_AT_ONCE = 2**18
"""Weights are rounded in parts, which needs little memory."""
_FEWEST_IN_A_LINE = 16
_LINE_ALLOWANCE = 6.4
"""How many times the tolerance one row or column may lose."""


@dataclass(frozen=True)
class _Format:
    dtype: DType
    largest_code: float | None
    """The code of each channel's largest weight, or None to use no scales."""
    tolerance: float
    """The most by which the weights may be off on average, each relative to itself."""


_INT8 = _Format(INT8, 127, 0.15)
_FLOAT16 = _Format(FLOAT16, None, 0.002)
_SCALED_FLOAT16 = _Format(FLOAT16, 2**15, 0.0003)
_FORMATS = {"float16": (_FLOAT16, _SCALED_FLOAT16), "int8": (_INT8,)}
"""For each requested type, the formats to try in turn."""


def encode_weights(program: Program, dtype: WeightType) -> Program:
    if dtype == "float32":
        return program

    @cache
    def encode(weights: Value, channel_axis: int) -> kinds.EncodedConstant | None:
        large = weights.dtype == FLOAT32 and weights.size >= FEWEST_ELEMENTS
        if not weights.is_learned or not large:
            return None
        assert weights.data is not None
        attempts = (_encode(weights.data, channel_axis, each) for each in _FORMATS[dtype])
        return next(filter(None, attempts), None)

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        kind = operation.kind
        if has_trait(kind, Trait.CONTRACTION) and (encoded := encode(operands[1], -1)):
            return b.emit(kind, operands[0], b.encoded(encoded))
        is_embedding = kind == kinds.Gather(0) and operands[0].rank == 2
        if is_embedding and operands[0].shape[1] > 1 and (encoded := encode(operands[0], 0)):
            return b.emit(kind, b.encoded(encoded), operands[1])
        return None

    return rewrite(program, rule)


def _encode(weights: Array, channel_axis: int, format_: _Format) -> kinds.EncodedConstant | None:
    """None if the format would ruin the weights: as a whole, in one channel or for one input."""
    moved = np.moveaxis(weights, channel_axis, 0)
    matrix = moved.reshape(len(moved), -1)
    scales = np.ones(len(matrix), FLOAT32)
    if format_.largest_code:
        scales = np.maximum(matrix.max(1), -matrix.min(1)) / np.float32(format_.largest_code)
        scales[scales < np.finfo(FLOAT32).tiny] = 1
    codes = np.empty_like(matrix, format_.dtype)
    by_channel, by_input = np.zeros((2, len(matrix))), np.zeros((2, matrix.shape[1]))
    with np.errstate(all="ignore"):
        for part in _parts(matrix):
            exact = matrix[part] / scales[part, None]
            codes[part] = np.rint(exact) if format_.dtype == INT8 else exact
            counted = exact != 0
            errors = np.abs((codes[part] - exact) / np.where(counted, exact, 1))
            by_channel[:, part] = errors.sum(1), counted.sum(1)
            by_input += errors.sum(0), counted.sum(0)

    error, count = by_channel.sum(1)
    errors, counts = np.concatenate([by_channel, by_input], 1)
    lost = (errors > _LINE_ALLOWANCE * format_.tolerance * counts) & (counts >= _FEWEST_IN_A_LINE)
    if not error <= format_.tolerance * count or lost.any():  # the error may be NaN
        return None
    scales = scales.reshape(-1, *[1] * (moved.ndim - 1))
    return kinds.EncodedConstant(
        np.moveaxis(codes.reshape(moved.shape), 0, channel_axis),
        np.moveaxis(scales, 0, channel_axis),
        bits=8 * codes.itemsize,
    )


def _parts(matrix: Array) -> Iterator[slice]:
    rows = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
    return (slice(first, first + rows) for first in range(0, len(matrix), rows))
