"""Operations written in terms of simpler ones, for the back ends that lack them."""

import math

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.types import BOOL


def softmax(b: Builder, x: Value, axis: int) -> Value:
    _, powers, total = _softmax_terms(b, x, axis)
    return b.apply("divide", powers, total)


def log_softmax(b: Builder, x: Value, axis: int) -> Value:
    peak, _, total = _softmax_terms(b, x, axis)
    return b.apply("subtract", b.apply("subtract", x, peak), b.apply("log", total))


def saturate(b: Builder, steps: Value, kind: kinds.Requantize | Quantization) -> Value:
    """The end of quantising or requantising: adds the zero point, clamps, and narrows."""
    codes = b.apply("add", steps, kind.zero_point)
    return b.cast(b.clamp(codes, kind.low, kind.high), kind.dtype)


def attention(
    b: Builder, scale: float, query: Value, keys: Value, values: Value, mask: Value
) -> Value:
    """`kinds.Attention` of floats.

    Hidden values are multiplied by zero, so they must be finite: see `without_hidden_values`.
    """
    batch, groups = keys.shape[:2]
    stacked = (batch, groups, query.shape[1] // groups * query.shape[2])
    scores = b.matmul(b.reshape(query, (*stacked, query.shape[3])), b.move_axis(keys, -1, -2))
    scores = b.apply("multiply", b.reshape(scores, mask.shape), scale)
    if mask.dtype != BOOL:
        scores = b.apply("add", scores, mask)
    peak, powers, total = _softmax_terms(b, b.apply("select", _seen(b, mask), scores, -math.inf), 3)
    mixed = b.matmul(b.reshape(powers, (*stacked, keys.shape[2])), values)
    mixed = b.apply("divide", b.reshape(mixed, (*query.shape[:3], values.shape[3])), total)
    return b.apply("select", b.apply("equal", peak, -math.inf), 0, mixed)


def without_hidden_values(b: Builder, values: Value, mask: Value) -> Value:
    """Attention's values, with zeros in the slots that no query sees."""
    batch, groups, slots, _ = values.shape
    by_head = b.reduce("maximum", _seen(b, mask), [2])
    by_group = b.reshape(by_head, (batch, groups, mask.shape[1] // groups, slots))
    return b.apply("select", b.move_axis(b.reduce("maximum", by_group, [2]), 2, 3), values, 0)


def matmul_by_reduction(b: Builder, x: Value, y: Value) -> Value:
    """A matrix product as a sum of elementwise products, into which its operands can be fused.

    If `y` is a transposed matrix, the sums run along its rows as they lie in memory.
    """
    transposed = is_transposed(y)
    y = b.move_axis(y, -1, -2) if transposed else y
    rows = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1]) if transposed else (*x.shape, 1))
    terms = b.apply("multiply", rows, b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])))
    sums = b.reduce("add", terms, [-1 if transposed else -2])
    return b.reshape(sums, (*sums.shape[:-2], sums.shape[-2] * sums.shape[-1]))


def is_transposed(matrix: Value) -> bool:
    """Whether the elements of each column lie next to each other in memory."""
    kind = matrix.kind
    return isinstance(kind, kinds.Transpose) and kind.permutation[-2] == matrix.rank - 1


def _softmax_terms(b: Builder, x: Value, axis: int) -> tuple[Value, Value, Value]:
    """The largest element, the exponentials of the distances from it, and their sum."""
    peak = b.reduce("maximum", x, [axis])
    powers = b.apply("exp", b.apply("subtract", x, peak))
    return peak, powers, b.reduce("add", powers, [axis])


def _seen(b: Builder, mask: Value) -> Value:
    return mask if mask.dtype == BOOL else b.apply("not", b.apply("equal", mask, -math.inf))
