"""Pooling over fixed and adaptive windows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any, Literal

import numpy as np

from rushlight.frontend.rules.indexing import take_along
from rushlight.frontend.rules.reductions import mean
from rushlight.frontend.rules.table import Expected, per_axis, rule
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.kinds import Window
from rushlight.ir.program import Value
from rushlight.ir.sizes import at_bounds, varies
from rushlight.ir.types import FLOAT32, INDEX, Array, Shape

Numbers = Sequence[int]


def _windows(
    x: Value,
    counts: Shape,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers = (1,),
) -> list[Window]:
    """Windows whose end padding gives `counts` positions, with or without `ceil_mode`."""
    axes = len(counts)
    given = (per_axis(numbers, axes) for numbers in (size, stride or size, dilation, padding))
    return [
        Window(k, s, d, p, *at_bounds([(count - 1) * s + (k - 1) * d + 1 - length - p]))
        for length, count, k, s, d, p in zip(x.shape[-axes:], counts, *given, strict=True)
    ]


def _pool(
    b: Builder, function: Literal["add", "maximum"], x: Value, windows: Sequence[Window]
) -> Value:
    """Pools a channels-first tensor, and returns the result with its channels last."""
    batched = x if x.rank == len(windows) + 2 else b.reshape(x, (1, *x.shape))
    return b.emit(kinds.Pool(function, tuple(windows)), b.move_axis(batched, 1, -1))


def _taps(window: Window, length: int) -> Array:
    """The input index for each output position and tap. It may lie in the padding."""
    starts = np.arange(window.positions(length)) * window.stride - window.before
    return np.add.outer(starts, np.arange(window.size) * window.dilation)


def _average(
    axes: int,
    b: Builder,
    out: Expected,
    x: Value,
    size: Numbers,
    stride: Numbers,
    padding: Numbers,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    windows = _windows(x, out.shape[-axes:], size, stride, padding)
    if varies(x.shape[-axes:]) and not divisor:
        return _varying_average(b, x, windows, counts_padding)
    counts = []
    for window, length in zip(windows, x.shape[-axes:], strict=True):
        taps, margin = _taps(window, length), window.before if counts_padding else 0
        counts.append(((taps >= -margin) & (taps < length + margin)).sum(1))
    table = reduce(np.multiply.outer, counts)[..., None]
    divisors = divisor or (table.flat[0] if table.min() == table.max() else table)
    return _divided(b, _pool(b, "add", x, windows), b.constant(divisors, x.dtype))


def _varying_average(
    b: Builder, x: Value, windows: Sequence[Window], counts_padding: bool
) -> Value:
    """An average pool over lengths that vary. It counts each window's terms by pooling ones."""
    ones, counting = b.full((1, 1, *x.shape[-len(windows) :]), 1, x.dtype), []
    for axis, window in enumerate(windows, start=2):
        margin = window.before * counts_padding
        ones = b.pad(ones, axis, margin, min(margin, window.after), 1)
        counting.append(
            replace(window, before=window.before - margin, after=max(window.after - margin, 0))
        )
    return _divided(b, _pool(b, "add", x, windows), _pool(b, "add", ones, counting))


def _divided(b: Builder, sums: Value, counts: Value) -> Value:
    """Turns pooled sums into means, and moves the channels first again."""
    function = "divide" if sums.dtype == FLOAT32 else "quotient"
    return b.move_axis(b.apply(function, sums, counts), -1, 1)


def _maximum(axes: int, b: Builder, out: Expected, x: Value, *geometry: Any) -> list[Value]:
    windows = _windows(x, out.shape[-axes:], *geometry[:4])
    largest = b.move_axis(_pool(b, "maximum", x, windows), -1, 1)
    if not isinstance(out.node.meta["val"], list | tuple) or not _indices_are_read(out):
        return [largest]
    tables = []
    for window, length in zip(windows, x.shape[-axes:], strict=True):
        taps = _taps(window, length)
        inside = (taps >= 0) & (taps < length)
        first = np.take_along_axis(taps, inside.argmax(1, keepdims=True), 1)
        tables.append(np.where(inside, taps, first.clip(0, length - 1)))
    return [largest, _maximum_with_indices(b, x, tables)[1]]


def _indices_are_read(out: Expected) -> bool:
    return any(user.args[1:] != (0,) for user in out.node.users)


def _maximum_with_indices(b: Builder, x: Value, tables: Sequence[Array]) -> list[Value]:
    """The maximum of each window and its flat index, from each axis's table of input indices."""
    axes = len(tables)
    places = np.zeros((1, 1), np.int64)
    for table, length in zip(tables, x.shape[-axes:], strict=True):
        places = places[:, None, :, None] * length + table[None, :, None, :]
        places = places.reshape(prod(places.shape[:2]), -1)
    rows = b.reshape(x, (prod(x.shape[:-axes]), prod(x.shape[-axes:])))
    seen = b.gather(rows, 1, b.constant(places, INDEX))
    tap = b.emit(kinds.ArgReduce("maximum", 2), seen)
    starts = b.constant(np.arange(len(places))[:, None] * places.shape[1], INDEX)
    chosen = b.gather(b.constant(places.reshape(-1), INDEX), 0, b.apply("add", tap, starts))
    return [take_along(b, seen, 2, tap), chosen]


def _adaptive_spans(length: int, count: int) -> tuple[Array, Array]:
    """The input indices of each adaptive window, padded by repeats, and a mask of the real ones."""
    positions = np.arange(count)[:, None]
    starts, stops = positions * length // count, -(-(positions + 1) * length // count)
    places = starts + np.arange((stops - starts).max())
    return np.minimum(places, stops - 1), places < stops


def _even_sizes(x: Value, counts: Shape) -> list[int] | None:
    pairs = list(zip(map(int, x.shape[-len(counts) :]), counts, strict=True))
    return None if any(n % count for n, count in pairs) else [n // count for n, count in pairs]


def _adaptive_average(axes: int, b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    if varies(x.shape[-axes:]) and set(out.shape[-axes:]) == {1}:
        return mean(b, x, range(-axes, 0))
    if sizes := _even_sizes(x, out.shape[-axes:]):
        return _average(axes, b, out, x, sizes, sizes, [0])
    for axis in range(x.rank - axes, x.rank):
        places, counted = _adaptive_spans(x.shape[axis], out.shape[axis])
        seen = b.gather(b.move_axis(x, axis, -1), -1, b.constant(places, INDEX))
        sums = b.reduce("add", b.apply("select", b.constant(counted), seen, 0), [-1])
        means = b.apply("divide", sums, b.constant(counted.sum(1, keepdims=True), FLOAT32))
        x = b.move_axis(b.reshape(means, means.shape[:-1]), -1, axis)
    return x


def _adaptive_maximum(axes: int, b: Builder, out: Expected, x: Value, *_: Any) -> list[Value]:
    if varies(x.shape[-axes:]) and set(out.shape[-axes:]) == {1}:
        rows = b.reshape(x, (prod(x.shape[:-axes]), prod(x.shape[-axes:])))
        return [b.reduce("maximum", rows, [1]), b.emit(kinds.ArgReduce("maximum", 1), rows)]
    if sizes := _even_sizes(x, out.shape[-axes:]):
        return _maximum(axes, b, out, x, sizes, sizes, [0])
    pairs = zip(x.shape[-axes:], out.shape[-axes:], strict=True)
    return _maximum_with_indices(
        b, x, [_adaptive_spans(length, count)[0] for length, count in pairs]
    )


for _axes in (1, 2, 3):
    _kind = f"pool{_axes}d"
    rule(f"avg_{_kind}")(partial(_average, _axes))
    rule(f"max_{_kind}", f"max_{_kind}_with_indices")(partial(_maximum, _axes))
    rule(f"adaptive_avg_{_kind}")(partial(_adaptive_average, _axes))
    rule(f"adaptive_max_{_kind}")(partial(_adaptive_maximum, _axes))
rule("_adaptive_avg_pool2d")(partial(_adaptive_average, 2))
rule("_adaptive_avg_pool3d")(partial(_adaptive_average, 3))
