"""Attention over a cache of codes, which is read where it lies."""

from math import inf

from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL


def attention(
    b: Builder, scale: float, query: Value, keys: Value, values: Value, mask: Value
) -> Value:
    """`kinds.Attention` as reductions, into which a back end fuses the dequantising."""
    batch, heads, length, _ = query.shape
    groups = keys.shape[1]

    def by_group(x: Value) -> Value:
        return b.reshape(x, (batch, groups, heads // groups * length, 1, x.shape[-1]))

    def shared(x: Value) -> Value:
        return b.reshape(x, (batch, groups, 1, *x.shape[2:]))

    products = b.reduce("add", b.apply("multiply", by_group(query), shared(keys)), [-1])
    scores = b.apply("multiply", b.reshape(products, mask.shape), scale)
    if mask.dtype == BOOL:
        scores = b.apply("select", mask, scores, -inf)
    else:
        scores = b.apply("add", scores, mask)
    peak = b.reduce("maximum", scores, [-1])
    peak = b.apply("select", b.apply("equal", peak, -inf), 0, peak)
    powers = b.apply("exp", b.apply("subtract", scores, peak))
    total = b.apply("maximum", b.reduce("add", powers, [-1]), 1)  # less only if nothing is seen
    mixed = b.reduce(
        "add", b.apply("multiply", b.reshape(powers, products.shape), shared(values)), [-2]
    )
    return b.apply("divide", b.reshape(mixed, (batch, heads, length, values.shape[-1])), total)
