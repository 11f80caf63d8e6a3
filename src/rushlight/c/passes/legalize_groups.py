"""Shapes products with encoded weights for the grouped microkernel, and gives them int8 inputs.

    %1 = mat_mul %x, encoded     ->     %1 = divide (reduce (abs %x) function=maximum), 127
                                        %2 = cast (rint (divide %x, %1)) dtype=i8
                                        %3 = mat_mul %2, encoded, %1, (reduce %2 function=add)

Each block of inputs has a scale of its own, so that an outlier coarsens only its neighbours. An
input that the model itself has just dequantised keeps the model's codes.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import saturate
from rushlight.ir.grouped_weights import (
    BLOCK,
    has_column_scales,
    is_grouped,
    pad_groups,
    pad_runs,
    padded_group,
    padding_factor,
)
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.rewrite import rewrite
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT32, INT8, compact, resized

ActivationType = Literal["float32", "int8"]

_LARGEST_CODE = 127
_LEAST_PEAK = 2.0**-100
"""Keeps the inverse of a scale finite in a block of zeros."""
_MOST_PADDING = 2
"""A layer that would grow more, such as a depthwise one, is better off with plain int8 weights."""


@dataclass(frozen=True)
class _Rows:
    """The floats `(codes - zero_points) * scales`, with a zero point and a scale for each row."""

    codes: Value
    zero_points: Value | None
    scales: Value


def legalize_groups(program: Program, activations: ActivationType) -> Program:
    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if not _has_codes(operation) or operands[0].dtype != FLOAT32:
            return None
        kind, (x, weights) = operation.kind, operands
        assert weights.encoded
        group = weights.encoded.group[-2]
        rows = _dequantized_rows(b, x) if isinstance(kind, kinds.MatMul) else None
        in_integers = rows is not None or activations == "int8"
        columns = weights.shape[-1] // (kind.groups if isinstance(kind, kinds.Convolution) else 1)
        growth = padding_factor(weights.shape[-2], columns, group)
        if growth > _MOST_PADDING and has_column_scales(kind, weights.encoded):
            return b.emit(kind, x, b.encoded(replace(weights.encoded, bits=8)))
        if growth * weights.encoded.bits >= 32:
            return b.emit(kind, x, b.constant(weights.encoded.data))
        if not in_integers and not is_grouped(operation.result):
            return None
        longer = padded_group(group)
        block, matrix = gcd(longer, BLOCK), b.encoded(pad_groups(weights.encoded))
        if rows:
            codes = pad_runs(b, rows.codes, group, longer)
            scales = b.broadcast(
                rows.scales, resized(x.shape, x.rank - 1, codes.shape[-1] // block)
            )
            product = b.emit(kind, codes, matrix, scales, _totals(b, codes, block))
            return _subtract_zero_points(b, product, rows, weights.encoded)
        kind, x = _without_padding(b, kind, pad_runs(b, x, group, longer))
        if not in_integers:
            return b.emit(kind, x, matrix)
        codes, scales = _quantize(b, x, block)
        return b.emit(kind, codes, matrix, scales, _totals(b, codes, block))

    return rewrite(program, rule) if has_narrow_products(program) else program


def has_narrow_products(program: Program) -> bool:
    return any(map(_has_codes, program.walk()))


def _has_codes(operation: Operation) -> bool:
    encoded = (
        operation.operands[1].encoded if has_trait(operation.kind, Trait.CONTRACTION) else None
    )
    return encoded is not None and encoded.codes.dtype == INT8


def _without_padding(b: Builder, kind: kinds.Kind, x: Value) -> tuple[kinds.Kind, Value]:
    """Moves a convolution's padding into its input."""
    if not isinstance(kind, kinds.Convolution):
        return kind, x
    for axis, window in enumerate(kind.windows, start=1):
        x = b.pad(x, axis, window.before, window.after)
    return replace(kind, windows=tuple(replace(w, before=0, after=0) for w in kind.windows)), x


def _blocks(b: Builder, x: Value, block: int) -> Value:
    return b.reshape(x, (*x.shape[:-1], x.shape[-1] // block, block))


def _quantize(b: Builder, x: Value, block: int) -> tuple[Value, Value]:
    """The codes, and the scale of each block. A NaN or an infinity lives on in its scale."""
    blocks = _blocks(b, x, block)
    peaks = b.apply("maximum", b.reduce("maximum", b.apply("abs", blocks), [-1]), _LEAST_PEAK)
    scales = b.apply("multiply", peaks, 1 / _LARGEST_CODE)
    steps = b.apply("rint", b.apply("divide", blocks, scales))
    codes = saturate(b, steps, Quantization(1.0, 0, -_LARGEST_CODE, _LARGEST_CODE))
    return b.reshape(codes, x.shape), b.reshape(scales, scales.shape[:-1])


def _totals(b: Builder, codes: Value, block: int) -> Value:
    totals = b.reduce("add", b.cast(_blocks(b, codes, block), FLOAT32), [-1])
    return b.reshape(totals, totals.shape[:-1])


def _dequantized_rows(b: Builder, x: Value) -> _Rows | None:
    def per_row(value: Value) -> Value | None:
        source = value.operands[0] if isinstance(value.kind, kinds.Broadcast) else value
        source = source if source.data is None else b.constant(compact(source.data))
        if source.shape[-1] > 1:
            return None
        return b.reshape(b.broadcast(source, (*value.shape[:-1], 1)), (*x.shape[:-1], 1))

    source = x.operands[0] if isinstance(x.kind, kinds.Reshape) else x
    if source.kind != kinds.Elementwise("multiply") or source.shape[-1:] != x.shape[-1:]:
        return None
    (steps, factor), zero_points = source.operands, None
    if steps.kind == kinds.Elementwise("subtract") and (zero_points := per_row(steps.operands[1])):
        steps = steps.operands[0]
    while isinstance(steps.kind, kinds.Cast) and steps.operands[0].dtype.kind == "i":
        steps = steps.operands[0]
    if steps.dtype != INT8 or not (scales := per_row(factor)):
        return None
    return _Rows(b.reshape(steps, x.shape), zero_points, scales)


def _subtract_zero_points(
    b: Builder, product: Value, rows: _Rows, weights: kinds.EncodedConstant
) -> Value:
    if not rows.zero_points:
        return product
    (*batch, _, columns), group = weights.codes.shape, weights.group[-2]
    steps = weights.codes.reshape(*batch, -1, group, columns).sum(-2, np.float64)
    steps -= 0 if weights.zero_points is None else float(group) * weights.zero_points
    totals = b.constant((steps * weights.scales).sum(-2, keepdims=True), FLOAT32)
    shifts = b.apply("multiply", rows.zero_points, rows.scales)
    return b.apply("subtract", product, b.apply("multiply", shifts, totals))
