"""Stores the large weights of layers in fewer bits. Activations and arithmetic stay float32.

    %1 = mat_mul %x, constant:f32[64,32]    ->    %1 = mat_mul %x, encoded:f32[64,32] bits=8

Only learned constants are touched, so masks and the tables of transforms stay exact. A weight that
the requested type would ruin stays wider.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from rushlight.ir import int4, kinds
from rushlight.ir.builder import Builder
from rushlight.ir.grouped_weights import pad_runs, padding_factor
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT16, FLOAT32, INT8, Array, DType, Shape

WeightType = Literal["float32", "float16", "int8", "int4"]

FEWEST_ELEMENTS = 1024
"""Smaller weights stay as they are, since there is little to gain."""
_ELEMENTS_AT_ONCE = 2**18
"""Weights are rounded in parts, which needs little memory."""
_FEWEST_IN_A_LINE = 16


@dataclass(frozen=True)
class _Format:
    dtype: DType
    largest_code: float | None
    """The code of each channel's largest weight, or None to use no scales."""
    tolerance: float
    """The largest mean relative error that the rounded weights may have."""
    line_tolerance: float
    """The same for any one row or column."""


_INT8 = _Format(INT8, 127, 0.15, 0.96)
_FLOAT16 = _Format(FLOAT16, None, 0.002, 0.0128)
_SCALED_FLOAT16 = _Format(FLOAT16, 2**15, 0.0003, 0.00192)
_INT4 = _Format(INT8, None, 0.5, 0.96)
_FORMATS = {"float16": (_FLOAT16, _SCALED_FLOAT16), "int8": (_INT8,), "int4": (_INT8,)}
"""For each requested type, the formats with one scale for each channel to try in turn."""


def encode_weights(program: Program, dtype: WeightType) -> Program:
    if dtype == "float32":
        return program

    @cache
    def encode(weights: Value, channel_axis: int) -> kinds.EncodedConstant | None:
        if not _is_eligible(weights):
            return None
        assert weights.data is not None
        attempts = (_encode(weights.data, channel_axis, each) for each in _FORMATS[dtype])
        return next(filter(None, attempts), None)

    tied = _tied_weights(program) if dtype == "int4" else set()

    def takes_int4(weights: Value) -> bool:
        return dtype == "int4" and _is_eligible(weights) and _identity(weights) not in tied

    layer_in_int4, table_in_int4 = cache(_layer_in_int4), cache(_table_in_int4)

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        kind = operation.kind
        if has_trait(kind, Trait.CONTRACTION):
            x, weights, *_ = operands
            groups = kind.groups if isinstance(kind, kinds.Convolution) else 1
            if takes_int4(weights) and (found := layer_in_int4(weights, groups)):
                codes, factors = b.encoded(found[0]), found[1]
                x = x if factors is None else b.apply("multiply", x, b.constant(factors))
                return b.emit(kind, pad_runs(b, x, weights.shape[-2], codes.shape[-2]), codes)
            if encoded := encode(weights, -1):
                return b.emit(kind, x, b.encoded(encoded))
        if _is_embedding(operation):
            table, indices = operands
            if takes_int4(table) and (encoded := table_in_int4(table)):
                return b.slice(b.emit(kind, b.encoded(encoded), indices), -1, 0, table.shape[1])
            if encoded := encode(table, 0):
                return b.emit(kind, b.encoded(encoded), indices)
        return None

    return rewrite(program, rule)


def _is_eligible(weights: Value) -> bool:
    return weights.is_learned and weights.dtype == FLOAT32 and weights.size >= FEWEST_ELEMENTS


def _is_embedding(operation: Operation) -> bool:
    shape = operation.operands[0].shape if operation.kind == kinds.Gather(0) else ()
    return len(shape) == 2 and shape[1] > 1


def _identity(weights: Value) -> tuple[int, int]:
    """A key for the memory of a constant, which its transpose shares."""
    assert weights.data is not None
    return weights.data.ctypes.data, weights.size


def _tied_weights(program: Program) -> set[tuple[int, int]]:
    """The embeddings that are also an output layer, whose errors would go straight into logits."""
    tables = (each.operands[0] for each in program.walk() if _is_embedding(each))
    layers = (each.operands[1] for each in program.walk() if isinstance(each.kind, kinds.MatMul))
    first, second = ({_identity(v) for v in values if v.is_learned} for values in (tables, layers))
    return first & second


def _layer_in_int4(
    weights: Value, groups: int
) -> tuple[kinds.EncodedConstant, Array | None] | None:
    """The weights, and the factors by which their inputs must then be multiplied."""
    assert weights.data is not None
    factors = int4.balancing_factors(weights.data) if groups == 1 else None
    balanced = weights.data if factors is None else weights.data / factors[:, None]
    encoded = _encode_in_groups(balanced, groups)
    return (encoded, factors) if encoded else None


def _table_in_int4(table: Value) -> kinds.EncodedConstant | None:
    assert table.data is not None
    encoded = _encode_in_groups(table.data.T, 1)
    return encoded and encoded.transposed()


def _encode_in_groups(weights: Array, groups: int) -> kinds.EncodedConstant | None:
    """Encodes in int4, padded to whole groups. None if int8 is as small, or errors are large."""
    *outer, depth, columns = weights.shape
    group = int4.choose_group(depth)
    if int4.bits_per_weight(group) * padding_factor(depth, columns // groups, group) >= 8:
        return None
    matrix = weights.swapaxes(-1, -2).reshape(-1, depth)
    codes = np.empty((len(matrix), depth + -depth % group), INT8)
    scales, loss = np.empty((len(matrix), codes.shape[1] // group), FLOAT32), _Loss(matrix.shape)
    with np.errstate(all="ignore"):
        for part in _parts(matrix):
            split = np.pad(matrix[part], [(0, 0), (0, -depth % group)]).reshape(-1, group)
            chosen = int4.choose_scales(split)
            exact = (split / chosen[:, None]).reshape(codes[part].shape)
            codes[part], scales[part] = int4.nearest_codes(exact), chosen.reshape(len(exact), -1)
            loss.add(part, codes[part, :depth], exact[:, :depth])
    if loss.exceeds(_INT4):
        return None
    codes, scales = (a.reshape(*outer, columns, -1).swapaxes(-1, -2) for a in (codes, scales))
    return kinds.EncodedConstant(codes, scales, bits=4)


class _Loss:
    """Adds up the relative errors of a matrix's weights, by channel and by input."""

    def __init__(self, shape: Shape) -> None:
        self.by_channel, self.by_input = (np.zeros((2, length)) for length in shape)

    def add(self, channels: slice, codes: Array, exact: Array) -> None:
        counted = exact != 0
        errors = np.abs((codes - exact) / np.where(counted, exact, 1))
        self.by_channel[:, channels] = errors.sum(1), counted.sum(1)
        self.by_input += errors.sum(0), counted.sum(0)

    def exceeds(self, format_: _Format) -> bool:
        error, count = self.by_channel.sum(1)
        errors, counts = np.concatenate([self.by_channel, self.by_input], 1)
        lost = (errors > format_.line_tolerance * counts) & (counts >= _FEWEST_IN_A_LINE)
        return not error <= format_.tolerance * count or bool(lost.any())  # the error may be NaN


def _encode(weights: Array, channel_axis: int, format_: _Format) -> kinds.EncodedConstant | None:
    """None if the format would ruin the weights: as a whole, in one channel or for one input."""
    moved = np.moveaxis(weights, channel_axis, 0)
    matrix = moved.reshape(len(moved), -1)
    scales = np.ones(len(matrix), FLOAT32)
    if format_.largest_code:
        scales = np.maximum(matrix.max(1), -matrix.min(1)) / np.float32(format_.largest_code)
        scales[scales < np.finfo(FLOAT32).tiny] = 1
    codes = np.empty_like(matrix, format_.dtype)
    loss = _Loss(matrix.shape)
    with np.errstate(all="ignore"):
        for part in _parts(matrix):
            exact = matrix[part] / scales[part, None]
            codes[part] = np.rint(exact) if format_.dtype == INT8 else exact
            loss.add(part, codes[part], exact)
    if loss.exceeds(format_):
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
