"""Sorting, selecting by rank, and searching."""

from functools import partial
from math import nan, prod
from typing import Any

import numpy as np

from rushlight.frontend.rules.arithmetic import common_type, is_nan
from rushlight.frontend.rules.indexing import checked_index, take_along
from rushlight.frontend.rules.reductions import Extreme, cumulate
from rushlight.frontend.rules.table import Expected, Operand, along, as_value, flat, ranked, rule
from rushlight.frontend.sizes import shape_depends_on_data
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, FLOAT32, INDEX, INT64, strides_of


def _order(b: Builder, x: Value, axis: int, descending: bool = False) -> Value:
    return b.emit(kinds.ArgSort(axis % x.rank, descending), x)


def _with_values(b: Builder, x: Value, axis: int, places: Value) -> list[Value]:
    return [take_along(b, x, axis, places), places]


@rule("sort")
def _sort(
    b: Builder, out: Expected, x: Value, dim: int, descending: bool, stable: bool | None = None
) -> list[Value]:
    x = ranked(b, x)
    return _with_values(b, x, dim, _order(b, x, dim, descending))


@rule("argsort")
def _argsort(b: Builder, out: Expected, *args: Any, **kwargs: Any) -> Value:
    return _sort(b, out, *args, **kwargs)[1]


@rule("topk")
def _top(
    b: Builder, out: Expected, x: Value, count: int, axis: int, largest: bool, ordered: bool
) -> list[Value]:
    x = ranked(b, x)
    return _with_values(b, x, axis, b.slice(_order(b, x, axis, largest), axis, 0, count))


@rule("kthvalue")
def _kth(b: Builder, out: Expected, x: Value, k: int, axis: int, keepdim: bool) -> list[Value]:
    x = ranked(b, x)
    return _with_values(b, x, axis, b.slice(_order(b, x, axis), axis, k - 1, 1))


@rule("nanmedian")
def _median_of_numbers(
    b: Builder, out: Expected, x: Value, axis: int | None = None, *_: Any
) -> list[Value]:
    if not x.size:
        return [b.constant(nan, FLOAT32)]
    x, axis = (flat(b, x), 0) if axis is None else (ranked(b, x), axis)
    numbers = b.reduce("add", b.cast(b.apply("equal", x, x), INDEX), [axis])
    middle = b.apply("shift_right", b.apply("maximum", b.apply("subtract", numbers, 1), 0), 1)
    return _with_values(b, x, axis, take_along(b, _order(b, x, axis), axis, middle))


@rule("median")
def _median(b: Builder, out: Expected, x: Value, axis: int | None = None, *_: Any) -> list[Value]:
    """As in PyTorch, the median of a row that has a NaN is its first NaN."""
    if not x.size:
        return _median_of_numbers(b, out, x)
    x, axis = (flat(b, x), 0) if axis is None else (ranked(b, x), axis)
    middle = b.slice(_order(b, x, axis), axis, (x.shape[axis] - 1) // 2, 1)
    first = b.emit(kinds.ArgReduce("maximum", axis % x.rank), x)
    has_nan = b.reduce("maximum", is_nan(b, x), [axis])
    return _with_values(b, x, axis, b.apply("select", has_nan, first, middle))


def _running_extreme(
    function: Extreme, b: Builder, out: Expected, x: Value, axis: int
) -> list[Value]:
    """Of equal extremes, PyTorch names the last."""
    x = ranked(b, x)
    extremes = cumulate(b, function, x, axis)
    record = b.apply("or", b.apply("equal", x, extremes), is_nan(b, x))
    places = b.apply("select", record, along(b, b.arange(x.shape[axis]), axis, x.rank), 0)
    return [extremes, cumulate(b, "maximum", places, axis)]


rule("cummax")(partial(_running_extreme, "maximum"))
rule("cummin")(partial(_running_extreme, "minimum"))


@rule("searchsorted")
def _search(
    b: Builder,
    out: Expected,
    boundaries: Value,
    x: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """PyTorch's own bisection, step for step, since a NaN makes the result depend on the steps."""
    dtype, length = common_type(boundaries, x), boundaries.shape[-1]
    if not length:
        return b.full(out.shape, 0, INDEX)
    if sorter:
        boundaries = take_along(b, boundaries, -1, checked_index(b, sorter, length))
    rows = b.reshape(b.cast(boundaries, dtype), (prod(boundaries.shape[:-1]), length))
    wanted = b.reshape(as_value(b, x, dtype), (rows.shape[0], prod(out.shape) // rows.shape[0]))

    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = b.apply("shift_right", b.apply("add", low, high), 1)
        found = take_along(b, rows, 1, b.apply("minimum", middle, length - 1))
        below = b.apply("less" if right or side == "right" else "less_equal", wanted, found)
        below = b.apply("or", below, b.apply("equal", low, high))
        raised = b.apply("select", below, low, b.apply("add", middle, 1))
        return [raised, b.apply("select", below, middle, high)]

    bounds = [b.full(wanted.shape, bound, INDEX) for bound in (0, length)]
    return b.repeat(length.bit_length(), bounds, halve)[0]


@rule("bucketize")
def _bucketize(b: Builder, out: Expected, x: Operand, boundaries: Value, **options: Any) -> Value:
    return _search(b, out, boundaries, x, **options)


@rule("isin")
def _is_in(b: Builder, out: Expected, x: Operand, members: Operand, **options: bool) -> Value:
    dtype = common_type(x, members)
    column = along(b, as_value(b, x, dtype), 0, 2)
    found = b.reduce("maximum", b.apply("equal", column, flat(b, as_value(b, members, dtype))), [1])
    return b.apply("xor", found, options["invert"])


@rule("one_hot")
def _one_hot(b: Builder, out: Expected, x: Value, classes: int) -> Value:
    count = out.shape[-1]
    places = along(b, checked_index(b, x, count, "a class"), 0, 2)
    return b.apply("equal", places, b.arange(count))


def _repeat_indices(b: Builder, counts: Value, size: int) -> Value:
    """Repeats each index `i` as often as `counts[i]` says, in a vector of length `size`."""
    ends = along(b, cumulate(b, "add", b.cast(counts, INT64), 0), 1, 2)
    passed = b.apply("less_equal", ends, along(b, b.cast(b.arange(size), INT64), 0, 2))
    return flat(b, b.reduce("add", b.cast(passed, INDEX), [1]))


@rule("repeat_interleave.Tensor")
def _repeated_places(b: Builder, out: Expected, counts: Value, output_size: int | None) -> Value:
    if counts.data is not None and output_size in (None, counts.data.sum()):
        return b.constant(np.arange(counts.size).repeat(counts.data), INDEX)
    if output_size is None:
        raise shape_depends_on_data()
    total = b.reduce("add", b.cast(counts, INT64), [0])
    ok = b.apply("and", b.apply("equal", total, output_size), b.apply("less_equal", 0, counts))
    message = f"the repeats must not be negative, and must add up to {output_size}"
    return b.guard(_repeat_indices(b, counts, output_size), ok, "index", message)


@rule("repeat_interleave.self_Tensor")
def _repeat_each(
    b: Builder, out: Expected, x: Value, counts: Value, axis: int | None, output_size: int | None
) -> Value:
    x, axis = (flat(b, x), 0) if axis is None else (x, axis)
    counts = b.broadcast(flat(b, counts), (x.shape[axis],))
    return b.gather(x, axis, _repeated_places(b, out, counts, output_size))


@rule("nonzero_static")
def _first_nonzero(b: Builder, out: Expected, x: Value, size: int, fill_value: int) -> Value:
    places = along(b, _repeat_indices(b, flat(b, b.cast(x, BOOL)), size), 0, 2)
    strides, lengths = (b.constant(np.maximum(n, 1), INDEX) for n in (strides_of(x.shape), x.shape))
    coordinates = b.cast(b.apply("fmod", b.apply("quotient", places, strides), lengths), INT64)
    return b.apply("select", b.apply("less", places, x.size), coordinates, fill_value)
