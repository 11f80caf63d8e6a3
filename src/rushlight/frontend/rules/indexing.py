"""Reads and writes at indices that may be known only at run time. Every index is guarded."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from rushlight.frontend.rules.arithmetic import floor_divide, multiply
from rushlight.frontend.rules.table import (
    Expected,
    Operand,
    along,
    as_assigned,
    as_value,
    combiner_for,
    flat,
    ranked,
    rule,
)
from rushlight.frontend.tensors import Unsupported
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.elementwise import identity_of
from rushlight.ir.kinds import Combiner
from rushlight.ir.program import Value
from rushlight.ir.sizes import at_bounds, broadcast_shapes, varies
from rushlight.ir.types import (
    BOOL,
    FLOAT32,
    INDEX,
    INT64,
    UINT8,
    Shape,
    inverse,
    resized,
    strides_of,
)

Indices = Sequence[Value | None]

_COMBINERS: dict[str, Combiner] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def checked_index(
    b: Builder, index: Value, length: int, what: str = "an index", *, wraps: bool = False
) -> Value:
    """Guards the index and narrows it to int32. The check comes first, as narrowing could wrap."""
    index = index if index.dtype in (INDEX, INT64) else b.cast(index, INDEX)
    low = -length if wraps else 0
    ok = b.apply("and", b.apply("less_equal", low, index), b.apply("less", index, length))
    narrow = b.cast(index, INDEX)
    if wraps:
        narrow = wrap_negative(b, narrow, length)
    return b.guard(narrow, ok, "index", f"{what} is out of range: it must be {low} to {length - 1}")


def wrap_negative(b: Builder, index: Value, length: int) -> Value:
    """Counts negative indices from the end, as Python does."""
    return b.apply("select", b.apply("less", index, 0), b.apply("add", index, length), index)


def scatter_with(
    b: Builder,
    x: Value,
    axis: int,
    places: Value,
    update: Operand,
    reduction: str | None = None,
    include_self: bool = True,
) -> Value:
    """A scatter under any of the reductions that PyTorch names."""
    shape = resized(x.shape, axis % x.rank, *places.shape)
    combine = combiner_for(x.dtype, _COMBINERS[reduction]) if reduction else None
    if combine and not include_self:
        x = b.scatter(x, axis, places, b.full(shape, identity_of(combine, x.dtype), x.dtype))
    result = b.scatter(x, axis, places, as_assigned(b, update, x.dtype, shape), combine)
    if reduction != "mean":
        return result
    counts = scatter_with(b, b.full((x.shape[axis],), include_self, INDEX), 0, places, 1, "add")
    counts = along(b, b.cast(b.apply("maximum", counts, 1), x.dtype), axis, x.rank)
    if x.dtype == FLOAT32:
        return b.apply("divide", result, counts)
    return floor_divide(b, result, counts)


# ---- Whole rows along one axis ----


@rule("index_select")
def _index_select(b: Builder, out: Expected, x: Value, axis: int, index: Value) -> Value:
    x = ranked(b, x)
    return b.gather(x, axis, checked_index(b, index, x.shape[axis]))


@rule("embedding")
def _embedding(b: Builder, out: Expected, table: Value, index: Value, *_: Any) -> Value:
    return b.gather(table, 0, checked_index(b, index, table.shape[0], "an embedding's index"))


@rule("index_copy", "index_reduce")
def _index_copy(
    b: Builder, out: Expected, x: Value, axis: int, index: Value, *how: Any, **options: Any
) -> Value:
    x = ranked(b, x)
    places = checked_index(b, flat(b, index), x.shape[axis])
    return scatter_with(b, x, axis, places, *how, **options)


@rule("index_add")
def _index_add(
    b: Builder, out: Expected, x: Value, axis: int, index: Value, update: Value, alpha: Operand
) -> Value:
    scaled = multiply(b, update, as_value(b, alpha, x.dtype))
    return _index_copy(b, out, x, axis, index, scaled, "add")


@rule("index_fill")
def _index_fill(
    b: Builder, out: Expected, x: Value, axis: int, index: Value, fill: Operand
) -> Value:
    x = ranked(b, x)
    return scatter_with(b, x, axis, checked_index(b, index, x.shape[axis], wraps=True), fill)


@rule("take")
def _take(b: Builder, out: Expected, x: Value, index: Value) -> Value:
    return b.gather(flat(b, x), 0, checked_index(b, index, x.size, wraps=True))


@rule("put")
def _put(b: Builder, out: Expected, x: Value, index: Value, update: Value, adds: bool) -> Value:
    places = checked_index(b, flat(b, index), x.size, wraps=True)
    return scatter_with(b, flat(b, x), 0, places, flat(b, update), "add" if adds else None)


# ---- One index for each element ----


def _flat_places(b: Builder, shape: Shape, axis: int, places: Value) -> Value:
    """The flat indices of the elements that `torch.gather` would read."""
    strides = strides_of(shape)
    result = b.apply("multiply", places, strides[axis])
    for other, length in enumerate(places.shape):
        if other != axis % len(shape):
            offsets = b.apply("multiply", b.arange(length), strides[other])
            result = b.apply("add", result, along(b, offsets, other, len(shape)))
    return result


def take_along(b: Builder, x: Value, axis: int, places: Value) -> Value:
    """`torch.gather`, for indices known to be in range."""
    return b.gather(flat(b, x), 0, _flat_places(b, x.shape, axis, places))


def _row_index(b: Builder, x: Value, axis: int, index: Value) -> Value | None:
    """The index as a vector, if it is that vector broadcast over all the other axes of `x`."""
    source = index.operands[0] if isinstance(index.kind, kinds.Broadcast) else index
    whole = resized(index.shape, axis % x.rank) == resized(x.shape, axis % x.rank)
    is_vector = source.size == source.shape[axis] == index.shape[axis]
    return flat(b, source) if whole and is_vector else None


@rule("gather")
def _gather(b: Builder, out: Expected, x: Value, axis: int, index: Value) -> Value:
    x, index = ranked(b, x), ranked(b, index)
    if rows := _row_index(b, x, axis, index):
        return _index_select(b, out, x, axis, rows)
    return take_along(b, x, axis, checked_index(b, index, x.shape[axis]))


@rule("scatter", "scatter_reduce")
def _scatter_elements(
    b: Builder,
    out: Expected,
    x: Value,
    axis: int,
    index: Value,
    update: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not index.size:
        return x
    x, index = ranked(b, x), ranked(b, index)
    if isinstance(update, Value) and update.rank:
        for other, length in enumerate(index.shape):
            update = b.slice(update, other, 0, length)
    if rows := _row_index(b, x, axis, index):
        return _index_copy(b, out, x, axis, rows, update, reduce, include_self)
    places = _flat_places(b, x.shape, axis, checked_index(b, index, x.shape[axis]))
    return scatter_with(b, flat(b, x), 0, places, update, reduce, include_self)


rule("scatter_add")(partial(_scatter_elements, reduce="add"))


# ---- Subscripts ----


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def true_places(b: Builder, out: Expected, mask: Value) -> list[Value]:
    """For each axis, the coordinates of the true elements in order."""
    if mask.data is not None:
        return [b.constant(coordinate, INDEX) for coordinate in mask.data.nonzero()]
    ones = b.cast(flat(b, b.cast(mask, BOOL)), INDEX)
    (most,) = at_bounds([mask.size])
    count = out.sizes.declared(b.reduce("add", ones, [0]), 0, most)
    ranks = b.emit(kinds.Cumulate("add", 0), ones)  # each false element goes to the spare rank 0
    slots = b.apply("multiply", ranks, ones)
    found = b.scatter(b.full((most + 1,), 0, INDEX), 0, slots, b.arange(mask.size))
    places = b.slice(found, 0, 1, count)
    if mask.rank == 1:
        return [places]
    pairs = zip(strides_of(mask.shape), mask.shape, strict=True)
    return [b.apply("fmod", b.apply("quotient", places, step), length) for step, length in pairs]


@rule("nonzero")
def _nonzero(b: Builder, out: Expected, x: Value) -> Value:
    columns = [b.reshape(each, (each.size, 1)) for each in true_places(b, out, ranked(b, x))]
    return b.slice(b.concat(columns, 1), 1, 0, x.rank)


@rule("unique_consecutive")
def _runs(b: Builder, out: Expected, x: Value, inverse: bool, counts: bool, axis: Any) -> Any:
    if axis is not None and x.rank > 1:
        raise Unsupported("is not supported along an axis", "Compare neighbours, and use a mask.")
    row, length = flat(b, x), x.size
    earlier = b.gather(row, 0, b.apply("maximum", b.apply("subtract", b.arange(length), 1), 0))
    differs = b.apply("not", b.apply("equal", row, earlier))
    is_first = b.apply("or", differs, b.apply("equal", b.arange(length), 0))
    (starts,) = true_places(b, out, is_first)
    runs = b.apply("subtract", b.emit(kinds.Cumulate("add", 0), b.cast(is_first, INDEX)), 1)
    lengths = scatter_with(b, b.full(starts.shape, 0, INDEX), 0, runs, 1, "add")
    return [b.gather(row, 0, starts), runs if inverse else None, lengths if counts else None]


rule("nonzero_numpy", "where.default")(lambda b, out, x: true_places(b, out, ranked(b, x)))


def _subscript(
    b: Builder, out: Expected, x: Value, indices: Indices
) -> tuple[Value, int, Value, Callable[[Value], Value]]:
    """Merges the indexed axes into one.

    Gives that form of `x`, the axis, the places along it, and a function that undoes the merge.
    """
    expanded: list[Value | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            expanded.append(index)
        elif not index.rank:
            raise Unsupported("takes a single bool as a mask", "Choose with torch.where.")
        else:
            expanded += true_places(b, out, index)
    by_axis = {axis: index for axis, index in enumerate(expanded) if index is not None}
    axes = list(by_axis)
    places = b.constant(0, INDEX)
    for axis, index in by_axis.items():
        checked = checked_index(b, index, x.shape[axis], wraps=True)
        places = b.apply("add", b.apply("multiply", places, x.shape[axis]), checked)

    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # scattered axes go to the front
    others = [axis for axis in range(x.rank) if axis not in by_axis]
    order = (*others[:first], *axes, *others[first:])
    moved = b.transpose(x, order)
    length = prod(x.shape[axis] for axis in axes)
    merged = b.reshape(moved, (*moved.shape[:first], length, *moved.shape[first + len(axes) :]))
    return merged, first, places, lambda y: b.transpose(b.reshape(y, moved.shape), inverse(order))


@rule("index.Tensor", "_unsafe_index")
def _index(b: Builder, out: Expected, x: Value, indices: Indices) -> Value:
    merged, axis, places, _ = _subscript(b, out, x, indices)
    return b.gather(merged, axis, places)


@rule("index_put", "_unsafe_index_put")
def _index_put(
    b: Builder, out: Expected, x: Value, indices: Indices, update: Value, adds: bool
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(mask := given[0][1]) and (mask.data is None or not mask.rank):
        return _put_under_mask(b, x, *given[0], b.cast(update, x.dtype), adds)
    merged, axis, places, restore = _subscript(b, out, x, indices)
    return restore(scatter_with(b, merged, axis, places, update, "add" if adds else None))


def _put_under_mask(
    b: Builder, x: Value, axis: int, mask: Value, update: Value, adds: bool
) -> Value:
    x = b.reshape(x, (*x.shape[:axis], mask.size, *x.shape[axis + mask.rank :]))
    mask = flat(b, b.cast(mask, BOOL))
    update = b.reshape(update, ((1,) * x.rank + update.shape)[-x.rank :])
    if (rows := update.shape[axis]) != 1:
        count = b.reduce("add", b.cast(mask, INDEX), [0])
        ok = b.apply("equal", count, rows)
        mask = b.guard(mask, ok, "index", f"a mask must choose as many places as the {rows} values")
        update = _spread(b, update, axis, mask)
    if adds:
        update = b.apply("or" if x.dtype == BOOL else "add", x, update)
    return b.apply("select", along(b, mask, axis, x.rank), update, x)


def _spread(b: Builder, rows: Value, axis: int, mask: Value) -> Value:
    """Places successive rows where the mask is true. The other rows hold arbitrary values."""
    if not rows.shape[axis]:
        return b.full(resized(rows.shape, axis, mask.size), 0, rows.dtype)
    counts = b.emit(kinds.Cumulate("add", 0), b.cast(mask, INDEX))
    places = b.apply("maximum", b.apply("subtract", counts, 1), 0)
    if varies([rows.shape[axis]]):  # there may be none
        rows = b.pad(rows, axis, 0, 1)
    return b.gather(rows, axis, checked_index(b, places, rows.shape[axis], "a mask's last place"))


@rule("masked_scatter")
def _masked_scatter(b: Builder, out: Expected, x: Value, mask: Value, source: Value) -> Value:
    x, mask = (flat(b, b.broadcast(value, out.shape)) for value in (x, mask))
    if not source.size:
        return b.guard(x, b.apply("not", mask), "index", "a mask chooses from no values")
    return b.apply("select", mask, _spread(b, flat(b, source), 0, mask), x)


@rule("masked_select")
def _masked_select(b: Builder, out: Expected, x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    x, mask = (flat(b, b.broadcast(value, shape)) for value in (x, mask))
    return _index(b, out, x, [mask])
