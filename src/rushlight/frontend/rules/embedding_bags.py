"""Embedding bags: rows of a table, reduced over spans of the indices."""

from rushlight.frontend.rules.indexing import checked_index, scatter_with
from rushlight.frontend.rules.reductions import cumulate
from rushlight.frontend.rules.table import Expected, along, rule
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, INDEX


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    b: Builder,
    out: Expected,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_gradient: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    ends_with_length: bool,
    padding: int,
) -> list[Value]:
    count, width = out.shape
    places = checked_index(b, indices, table.shape[0], "an embedding's index")
    rows = b.gather(table, 0, places)
    if weights:
        rows = b.apply("multiply", rows, along(b, weights, 0, 2))

    # Whatever belongs to no bag goes to one extra, which is then dropped.
    starts = checked_index(b, offsets, indices.size + 1, "a bag's offset")
    marks = scatter_with(b, b.full((indices.size + 1,), 0, INDEX), 0, starts, 1, "add")
    bags = b.apply("subtract", b.slice(cumulate(b, "add", marks, 0), 0, 0, indices.size), 1)
    bags = checked_index(b, bags, count + 1, "the first bag's offset")
    if padding >= 0:
        bags = b.apply("select", b.apply("equal", places, padding), count, bags)
    empty = b.full((count + 1, width), 0, FLOAT32)
    reduced = scatter_with(b, empty, 0, bags, rows, ("sum", "mean", "amax")[mode], False)
    return [b.slice(reduced, 0, 0, count)]
