"""Matrix products and convolutions in which one operand is codes, or both are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import ceil, prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate
from rushlight.ir.grouped_weights import narrowest_encoding
from rushlight.ir.integer.codes import as_bytes
from rushlight.ir.integer.sums import INT32_LIMIT, Sum, minimal
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.types import FLOAT32, INT8, INT32, Array, TensorType, compact

Contraction = kinds.MatMul | kinds.Convolution
_MOST_CHUNKS = 8


@dataclass(frozen=True)
class QuantizedWeights:
    """The constant `(codes - zero_points) * scales`. The three have one shape."""

    codes: Array
    zero_points: Array
    scales: Array
    """NaN where the weight is a zero that was never quantised, so that any scale will do."""

    @staticmethod
    def of(codes: Array, zero_points: Array | int, scales: Array | float) -> "QuantizedWeights":
        spread = (np.asarray(zero_points, INT8), np.asarray(scales, FLOAT32))
        return QuantizedWeights(codes, *(np.broadcast_to(each, codes.shape) for each in spread))

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.codes, self.zero_points, self.scales


def move_weights(operation: Operation, parts: Sequence[QuantizedWeights]) -> QuantizedWeights:
    """The weights after an operation that only rearranges its operands."""

    def move(*arrays: Array) -> Array:
        result = TensorType(arrays[0].dtype, operation.result.shape)
        if len(arrays) == 1 and (small := compact(arrays[0])).size == 1:
            return np.broadcast_to(small.reshape(()), result.shape)
        return evaluate(operation.kind, arrays, result)

    return QuantizedWeights(*map(move, *(part.arrays for part in parts)))


def gather_weights(b: Builder, weights: QuantizedWeights, axis: int, indices: Value) -> Value:
    """Dequantises only the rows that are read."""

    def rows(array: Array) -> Value:
        small = minimal(array)
        if small.size == 1:
            return b.constant(small.reshape(()), FLOAT32)
        shape = (*small.shape[:axis], array.shape[axis], *small.shape[axis + 1 :])
        return b.cast(b.gather(b.constant(np.broadcast_to(small, shape)), axis, indices), FLOAT32)

    codes = b.cast(b.gather(b.constant(weights.codes), axis, indices), FLOAT32)
    steps = b.apply("subtract", codes, rows(weights.zero_points))
    return b.apply("multiply", steps, rows(np.nan_to_num(minimal(weights.scales))))


def codes_by_codes(
    b: Builder, x: Value, first: Quantization, y: Value, second: Quantization
) -> Sum:
    """A matrix product of two tensors that both vary. int16 goes a byte at a time."""
    sums = []
    for (rows, of_rows), (columns, of_columns) in product(
        as_bytes(b, x, first), as_bytes(b, y, second)
    ):
        kind = kinds.MatMul((of_rows.zero_point, of_columns.zero_point))
        scale, largest = of_rows.scale * of_columns.scale, of_rows.reach * of_columns.reach
        for pair in _chunks(b, rows, columns, (INT32_LIMIT - 1) // largest):
            sums.append(Sum.of(b.emit(kind, *pair), scale, largest * pair[0].shape[-1]))
    return reduce(Sum.plus, sums)


def codes_by_weights(
    b: Builder, kind: Contraction, x: Value, quantization: Quantization, weights: QuantizedWeights
) -> Sum | None:
    """Activations by int8 weights. A sum that could overflow is split by input channel."""
    if not (channels := _per_channel(kind, weights)):
        return None
    zero_points, scales = channels
    summed, reach = _summed_axes(kind, weights), quantization.reach
    if quantization.bits > 8 and quantization.zero_point:
        return _by_bytes(b, kind, x, quantization, weights)
    if isinstance(kind, kinds.Convolution):
        kind = replace(kind, zero_point=quantization.zero_point)
    else:
        kind = kinds.MatMul((quantization.zero_point, 0))

    def bound(columns: Value) -> float:
        assert columns.data is not None
        magnitudes = np.abs(columns.data, dtype=np.int16).sum(summed, np.int64, keepdims=True)
        count = prod(columns.shape[axis] for axis in summed)
        return float(reach * (magnitudes.max() + count * np.abs(zero_points, dtype=INT32).max()))

    pairs, longest = [(x, b.constant(weights.codes))], x.shape[-1]
    while (excess := max(bound(columns) for _, columns in pairs) / INT32_LIMIT) >= 1:
        longest = min(int(longest / excess), longest - 1)
        if not longest or getattr(kind, "groups", 1) > 1 or longest * _MOST_CHUNKS < x.shape[-1]:
            return _by_bytes(b, kind, x, quantization, weights) if quantization.bits > 8 else None
        pairs = _chunks(b, x, b.constant(weights.codes), longest)
    scale = scales.astype(np.float64) * quantization.scale
    sums = (Sum.of(_centred(b, kind, *pair, zero_points), scale, bound(pair[1])) for pair in pairs)
    return reduce(Sum.plus, sums)


def _by_bytes(
    b: Builder, kind: Contraction, x: Value, quantization: Quantization, weights: QuantizedWeights
) -> Sum | None:
    """Multiplies int16 a byte at a time, where it has a zero point or the sums are too long."""
    upper, lower = (codes_by_weights(b, kind, *p, weights) for p in as_bytes(b, x, quantization))
    return upper and lower and upper.plus(lower)


def floats_by_weights(
    b: Builder, kind: Contraction, x: Value, weights: QuantizedWeights
) -> Value | None:
    if not (channels := _per_channel(kind, weights)):
        return None
    zero_points, scales = channels

    if isinstance(kind, kinds.MatMul) and (
        found := narrowest_encoding(weights.codes, scales, zero_points)
    ):
        return b.emit(kind, x, b.encoded(found))

    def by(codes: Array) -> Value:
        return b.emit(kind, x, b.encoded(kinds.EncodedConstant(codes, scales, bits=8)))

    if not zero_points.any():
        return by(weights.codes)
    return b.apply("subtract", by(weights.codes), by(weights.zero_points))


def _centred(b: Builder, kind: Contraction, x: Value, columns: Value, zero_points: Array) -> Value:
    """Kernels take symmetric weights, so a zero point costs a second product to subtract."""
    sums = b.emit(kind, x, columns)
    if not zero_points.any():
        return sums
    excess = b.emit(kind, x, b.constant(np.broadcast_to(zero_points, columns.shape)))
    return b.apply("subtract", sums, excess)


def _summed_axes(kind: Contraction, weights: QuantizedWeights) -> tuple[int, ...]:
    rank = weights.codes.ndim
    return tuple(range(0 if isinstance(kind, kinds.Convolution) else rank - 2, rank - 1))


def _per_channel(kind: Contraction, weights: QuantizedWeights) -> tuple[Array, Array] | None:
    """The zero point and scale of each output channel, or None if they vary within a channel."""
    summed = _summed_axes(kind, weights)
    zero_points, scales = minimal(weights.zero_points), compact(weights.scales)
    least, most = (f.reduce(scales, summed, keepdims=True) for f in (np.fmin, np.fmax))
    if (least < most).any() or any(zero_points.shape[axis] > 1 for axis in summed):
        return None
    return zero_points, np.nan_to_num(most, nan=1.0)


def _chunks(b: Builder, x: Value, y: Value, longest: int) -> list[tuple[Value, Value]]:
    depth = x.shape[-1]
    size = ceil(depth / ceil(depth / longest))
    spans = ((start, min(size, depth - start)) for start in range(0, depth, size))
    return [(b.slice(x, -1, *span), b.slice(y, -2, *span)) for span in spans]
