"""Operators that move elements to places known at compile time, and slices at any offset."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from rushlight.frontend.rules.arithmetic import remainder
from rushlight.frontend.rules.indexing import checked_index, wrap_negative
from rushlight.frontend.rules.table import Expected, Operand, as_value, flat, ranked, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.graph.operators import name_of
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.sizes import bounds_of, larger, smaller
from rushlight.ir.types import BOOL, INDEX, INT64, Scalar, resized

Offset = Value | int


@rule("view", "_unsafe_view", "reshape", "_reshape_alias", "view_as", "reshape_as", "flatten")
@rule("unflatten", "unsqueeze", "ravel", "prims.split_dim", "prims.collapse_view")
def _reshape(b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    return b.reshape(x, out.shape)


@rule("squeeze")
def _squeeze(b: Builder, out: Expected, x: Value, axes: int | Sequence[int] | None = None) -> Value:
    """Export keeps an axis whose length depends on data, where PyTorch drops it if that is 1."""
    for axis in np.atleast_1d(range(x.rank) if axes is None else axes) if x.rank else ():
        low, high = bounds_of(x.shape[axis])
        if low <= 1 <= high and low < high:
            raise Unsupported(
                "would drop an axis only when its length, which varies, is 1",
                "Name the axis that is always 1, as in nonzero().squeeze(1).",
            )
    return b.reshape(x, out.shape)


@rule("expand", "expand_as", "broadcast_to")
def _expand(b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    return b.broadcast(x, out.shape)


@rule("prims.broadcast_in_dim")
def _broadcast_in_dim(b: Builder, out: Expected, x: Value, shape: Any, axes: list[int]) -> Value:
    lengths = dict(zip(axes, x.shape, strict=True))
    return b.broadcast(b.reshape(x, [lengths.get(n, 1) for n in range(len(shape))]), shape)


@rule("permute", "prims.transpose")
def _permute(b: Builder, out: Expected, x: Value, order: Sequence[int]) -> Value:
    return b.transpose(x, order)


@rule("transpose", "t")
def _swap(b: Builder, out: Expected, x: Value, first: int = 0, second: int = -1) -> Value:
    x = ranked(b, x)
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return b.transpose(x, order)


@rule("flip", "prims.rev")
def _flip(b: Builder, out: Expected, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = reverse(b, x, axis)
    return x


def reverse(b: Builder, x: Value, axis: int) -> Value:
    return b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@rule("repeat")
def _repeat(b: Builder, out: Expected, x: Value, counts: Sequence[int]) -> Value:
    lengths = (1,) * (len(counts) - x.rank) + x.shape
    spaced = b.reshape(x, [n for length in lengths for n in (1, length)])
    return b.broadcast(spaced, [n for pair in zip(counts, lengths, strict=True) for n in pair])


@rule("repeat_interleave.self_int")
def _interleave(
    b: Builder, out: Expected, x: Value, count: int, axis: int | None, **_: Any
) -> Value:
    return stretch(b, ranked(b, x), -1 if axis is None else axis, count)


def stretch(b: Builder, x: Value, axis: int, count: int) -> Value:
    """Repeats each element along an axis."""
    axis, length = axis % x.rank, x.shape[axis]
    spaced = b.reshape(x, resized(x.shape, axis, length, 1))
    repeated = b.broadcast(spaced, resized(x.shape, axis, length, count))
    return b.reshape(repeated, resized(x.shape, axis, length * count))


# ---- Joining and splitting ----


@rule("cat", "concat", "concatenate")
def _cat(b: Builder, out: Expected, parts: Sequence[Value], axis: int) -> Value:
    return b.concat([b.cast(part, out.dtype) for part in parts if part.size], axis)


@rule("stack")
def _stack(b: Builder, out: Expected, parts: Sequence[Value], axis: int) -> Value:
    shape = resized(out.shape, axis % len(out.shape), 1)
    return _cat(b, out, [b.reshape(part, shape) for part in parts], axis)


@rule(
    "split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"
)
def _split(b: Builder, out: Expected, x: Value, how: Any, axis: int) -> list[Value]:
    sizes = [out.sizes.shape(part)[axis] for part in out.node.meta["val"]]
    spans = zip(accumulate([0, *sizes]), sizes, strict=False)
    return [b.slice(x, axis, start, size) for start, size in spans]


@rule("unbind")
def _unbind(b: Builder, out: Expected, x: Value, axis: int) -> list[Value]:
    return [b.slice(x, axis, start, 1) for start in range(x.shape[axis])]


@rule("roll")
def _roll(
    b: Builder, out: Expected, x: Value, shifts: Sequence[Offset], axes: Sequence[int]
) -> Value:
    x = ranked(b, x) if axes else flat(b, x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        length = x.shape[axis]
        if isinstance(shift, Value):
            start = remainder(b, b.apply("negate", shift), as_value(b, length, shift.dtype))
            places = b.apply("add", b.cast(start, INDEX), b.arange(length))
            x = b.gather(x, axis, b.apply("wrap", places, length))
        else:
            cut = -shift % length
            x = b.concat([b.slice(x, axis, cut, length - cut), b.slice(x, axis, 0, cut)], axis)
    return x


# ---- Slices ----


def _span(b: Builder, length: int, start: Offset | None, size: int, step: int) -> Offset:
    """Where a slice starts. For a start known only at run time, all of its checked indices."""
    if not isinstance(start, Value):
        at = start or 0
        return larger(at + length, 0) if at < 0 else at
    first = wrap_negative(b, b.cast(start, INT64), length)
    first = checked_index(b, first, length - (size - 1) * step, "the start of a slice")
    return b.apply("add", first, b.apply("multiply", b.arange(size), step))


def _clipped(b: Builder, end: Offset | None, length: int, default: int) -> Value:
    """One end of a slice, as Python finds it."""
    at = as_value(b, default if end is None else end, INT64)
    return b.cast(b.clamp(wrap_negative(b, at, length), 0, length), INDEX)


@rule("slice")
def _slice(
    b: Builder, out: Expected, x: Value, axis: int, start: Offset | None, end: Any, step: int = 1
) -> Value:
    length = x.shape[axis]
    if not out.sizes.is_bounded(out.traced) and name_of(out.node).startswith("aten::slice"):
        first, stop = _clipped(b, start, length, 0), _clipped(b, end, length, length)
        reach = b.apply("add", b.apply("maximum", b.apply("subtract", stop, first), 0), step - 1)
        most = len(range(0, bounds_of(length)[1], step))
        count = out.sizes.declared(b.apply("quotient", reach, step), 0, most)
        steps = b.apply("multiply", b.arange(count), step)
        return b.gather(x, axis, b.apply("add", first, steps))
    size = out.shape[axis]
    span = _span(b, length, start, size, step)
    if isinstance(span, Value):
        return b.gather(x, axis, span)
    return b.slice(x, axis, span, size, step)


rule("narrow.default", "narrow_copy")(_slice)


@rule("slice_scatter")
def _slice_scatter(
    b: Builder,
    out: Expected,
    x: Value,
    update: Value,
    axis: int,
    start: Offset | None,
    end: Any,
    step: int,
) -> Value:
    update = b.cast(update, x.dtype)
    span = _span(b, x.shape[axis], start, update.shape[axis], step) if update.size else 0
    if isinstance(span, Value):
        return b.scatter(x, axis, span, update, unique=True)
    return b.update_slice(x, axis, span, update, step)


@rule("select")
def _select(b: Builder, out: Expected, x: Value, axis: int, index: Offset) -> Value:
    place = checked_index(b, as_value(b, index, INT64), x.shape[axis], wraps=True)
    return b.gather(x, axis, place)


@rule("select_scatter")
def _select_scatter(
    b: Builder, out: Expected, x: Value, update: Value, axis: int, index: Offset
) -> Value:
    place = checked_index(b, as_value(b, index, INT64), x.shape[axis], wraps=True)
    row = b.broadcast(b.cast(update, x.dtype), resized(x.shape, axis % x.rank))
    return b.scatter(x, axis, place, row)


# ---- Padding ----


def pad_or_crop(
    b: Builder, x: Value, axis: int, before: int, after: int, fill: Scalar = 0
) -> Value:
    """Pads with a number. A negative amount crops."""
    length = x.shape[axis]
    start, stop = smaller(larger(-before, 0), length), larger(length + smaller(after, 0), 0)
    kept = b.slice(x, axis, start, larger(stop - start, 0))
    lead = smaller(larger(before, 0), before + length + after)
    return b.pad(kept, axis, lead, before + length + after - lead - kept.shape[axis], fill)


def pad_with_itself(b: Builder, x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    if mode == "circular":  # which alone crops before it pads
        x = pad_or_crop(b, x, axis, min(before, 0), min(after, 0))
        before, after = max(before, 0), max(after, 0)
    length, lead, tail = x.shape[axis], max(before, 0), max(after, 0)
    if mode == "reflect":
        edges = b.slice(x, axis, lead, lead, -1), b.slice(x, axis, length - 2, tail, -1)
    elif mode == "circular":
        edges = b.slice(x, axis, length - lead, lead), b.slice(x, axis, 0, tail)
    else:
        first, last = b.slice(x, axis, 0, 1), b.slice(x, axis, length - 1, 1)
        edges = stretch(b, first, axis, lead), stretch(b, last, axis, tail)
    padded = b.concat([edges[0], x, edges[1]], axis)
    return pad_or_crop(b, padded, axis, min(before, 0), min(after, 0))


@rule("pad")
def _pad(
    b: Builder, out: Expected, x: Value, widths: Sequence[int], mode: str, fill: Operand | None = 0
) -> Value:
    if isinstance(fill, Value):
        inside = _pad(b, out, b.full(x.shape, True, BOOL), widths, mode)
        return b.apply("select", inside, _pad(b, out, x, widths, mode), b.cast(fill, x.dtype))
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        if mode == "constant":
            x = pad_or_crop(b, x, -1 - number, before, after, 0 if fill is None else fill)
        else:
            x = pad_with_itself(b, x, -1 - number, before, after, mode)
    return x


rule("constant_pad_nd")(lambda b, out, x, widths, fill: _pad(b, out, x, widths, "constant", fill))
rule(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(partial(_pad, mode="reflect"))
rule(*(f"replication_pad{n}d" for n in (1, 2, 3)))(partial(_pad, mode="replicate"))
