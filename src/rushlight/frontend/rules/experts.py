"""For a mixture of experts: counting each expert's rows, and multiplying them by its weights."""

from typing import Any

from rushlight.frontend.rules.table import Expected, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, INDEX


@rule("histc")
def _histogram(b: Builder, out: Expected, x: Value, bins: int, low: Any, high: Any) -> Value:
    if isinstance(low, Value) or isinstance(high, Value):
        raise Unsupported("is not supported when its range depends on data", "Use fixed numbers.")
    values = b.reshape(b.cast(x, FLOAT32), (x.size,))
    if low == high:  # the range is then that of the data, widened if that is one value
        low, high = (b.reduce(function, values, [0]) for function in ("minimum", "maximum"))
        margin = b.cast(b.apply("equal", low, high), FLOAT32)
        low, high = b.apply("subtract", low, margin), b.apply("add", high, margin)
    else:
        low, high = (b.constant(end, FLOAT32) for end in (low, high))
    inside = b.apply("and", b.apply("less_equal", low, values), b.apply("less_equal", values, high))
    scaled = b.apply("multiply", b.apply("subtract", values, low), bins)
    place = b.apply("minimum", b.apply("divide", scaled, b.apply("subtract", high, low)), bins - 1)
    place = b.cast(b.apply("select", inside, place, 0), INDEX)
    return b.scatter(b.full((bins,), 0, FLOAT32), 0, place, b.cast(inside, FLOAT32), "add")


# transformers registers the same operator under a name of its own, for types that torch's lacks.
@rule("_grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_product(
    b: Builder, out: Expected, x: Value, weights: Value, ends: Value | None, *_: Any
) -> Value:
    """Rows up to `ends[0]` take the first matrix of `weights`, those up to `ends[1]` the next, ...

    Each row branches to its own matrix, so the others are never read, and each is packed like the
    weights of any layer. Rows beyond the last end are zero.
    """
    if ends is None or (x.rank, weights.rank) != (2, 3):
        raise Unsupported("is supported only for a matrix, a stack of matrices and their offsets")
    rows, (groups, depth, columns) = x.shape[0], weights.shape
    passed = b.apply("less_equal", b.cast(ends, INDEX), b.reshape(b.arange(rows), (rows, 1)))
    chosen = b.reshape(b.reduce("add", b.cast(passed, INDEX), [1]), (rows,))

    def product(row: Value, group: Value, first: int, stop: int) -> list[Value]:
        if first == groups:
            return [b.full((1, columns), 0, FLOAT32)]
        if stop == first + 1:
            return [b.matmul(row, b.reshape(b.slice(weights, 0, first, 1), (depth, columns)))]
        middle = (first + stop) // 2
        return list(
            b.branch(
                b.apply("less", group, middle),
                lambda: product(row, group, first, middle),
                lambda: product(row, group, middle, stop),
            )
        )

    def step(trip: Value, results: Value) -> list[Value]:
        row = b.reshape(b.gather(x, 0, trip), (1, depth))
        (made,) = product(row, b.gather(chosen, 0, trip), 0, groups + 1)
        return [b.scatter(results, 0, trip, b.reshape(made, (columns,)))]

    return b.repeat(rows, [b.full((rows, columns), 0, FLOAT32)], step)[0]
