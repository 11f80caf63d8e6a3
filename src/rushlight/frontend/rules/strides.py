"""Views that PyTorch defines by strides: `as_strided`, diagonals and sliding windows."""

from collections.abc import Sequence
from functools import partial, reduce
from math import ceil, prod
from typing import Any

import numpy as np
import torch

from rushlight.frontend.rules.movement import pad_or_crop
from rushlight.frontend.rules.table import Expected, combiner_for, flat, per_axis, ranked, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.kinds import Window
from rushlight.ir.program import Value
from rushlight.ir.types import INDEX, Array, inverse, resized

_MOST_BLOCKS = 8


def _addresses(sizes: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True)))
    return np.asarray(sum(steps, offset))


def _places(
    b: Builder, traced: torch.Tensor, sizes: Any, strides: Any, offset: int | None
) -> Value:
    """Which elements of a tensor, in row-major order, a view of its storage shows."""
    layout = (*traced.shape, *traced.stride(), traced.storage_offset())
    if not all(isinstance(number, int) for number in layout):
        raise Unsupported("views a tensor whose place in memory depends on data")
    start = int(traced.storage_offset())
    held = _addresses(traced.shape, traced.stride(), start).reshape(-1)
    wanted = _addresses(sizes, strides, start if offset is None else offset)
    place_at = np.full(max(held.max(initial=0), wanted.max(initial=0)) + 1, -1)
    place_at[held] = np.arange(held.size)
    if (place_at[wanted] < 0).any():
        raise Unsupported(
            "reaches memory outside its argument", "Take the view of the whole tensor."
        )
    return b.constant(place_at[wanted], INDEX)


def take_strided(b: Builder, x: Value, traced: torch.Tensor, *view: Any) -> Value:
    """`view` is the sizes, strides and offset that `as_strided` takes."""
    return b.gather(flat(b, x), 0, _places(b, traced, *view))


def put_strided(b: Builder, x: Value, traced: torch.Tensor, update: Value, *view: Any) -> Value:
    written = b.scatter(flat(b, x), 0, _places(b, traced, *view), b.cast(update, x.dtype))
    return b.reshape(written, x.shape)


@rule("as_strided")
def _as_strided(b: Builder, out: Expected, x: Value, *view: Any) -> Value:
    sizes, strides, offset = view
    if len(sizes) == x.rank + 1 > 1 and offset is None and strides[-2] > 0:
        # As `stft` cuts its frames, which would otherwise cost an index for every sample.
        same = [*zip(x.shape[:-1], out.source.stride(), strict=False), out.source.stride(-1), 1]
        asked = [*zip(sizes[:-2], strides, strict=False), 1, strides[-1]]
        if same == asked and (sizes[-2] - 1) * strides[-2] + sizes[-1] <= x.shape[-1]:
            return b.slice(frames(b, x, -1, sizes[-1], strides[-2]), -2, 0, sizes[-2])
    return take_strided(b, x, out.source, *view)


@rule("as_strided_scatter")
def _as_strided_scatter(b: Builder, out: Expected, x: Value, update: Value, *view: Any) -> Value:
    return put_strided(b, x, out.source, update, *view)


@rule("resize", "resize_as")
def _resize(b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    """Elements beyond the old ones, which PyTorch leaves undefined, are zero."""
    if not out.source.is_contiguous():
        raise Unsupported("is not supported on a tensor that is not contiguous")
    size = prod(out.shape)
    kept = b.slice(flat(b, x), 0, 0, min(size, x.size))
    return b.pad(kept, 0, 0, size - kept.size)


def _planes(b: Builder, x: Value, offset: int, rows: int, columns: int) -> tuple[Value, int, int]:
    """`x` with two axes merged into a last one, and the start and step of a diagonal along it."""
    pair = [rows % x.rank, columns % x.rank]
    moved = b.transpose(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    height, width = moved.shape[-2:]
    merged = b.reshape(moved, (*moved.shape[:-2], height * width))
    return merged, offset if offset >= 0 else -offset * width, width + 1


@rule("diagonal")
def _diagonal(b: Builder, out: Expected, x: Value, offset: int, rows: int, columns: int) -> Value:
    merged, start, step = _planes(b, x, offset, rows, columns)
    return b.slice(merged, -1, start, out.shape[-1], step)


@rule("diagonal_scatter")
def _diagonal_scatter(
    b: Builder, out: Expected, x: Value, update: Value, offset: int, rows: int, columns: int
) -> Value:
    merged, start, step = _planes(b, x, offset, rows, columns)
    merged = b.update_slice(merged, -1, start, b.cast(update, x.dtype), step)
    planes = b.reshape(merged, (*merged.shape[:-1], x.shape[rows], x.shape[columns]))
    order = [axis for axis in range(x.rank) if axis not in (rows % x.rank, columns % x.rank)]
    return b.transpose(planes, inverse((*order, rows % x.rank, columns % x.rank)))


def frames(b: Builder, x: Value, axis: int, size: int, step: int, dilation: int = 1) -> Value:
    """Replaces an axis by two: the window's position, and the place within it.

    A window a few steps long is that many blocks side by side, which needs no table of indices.
    """
    axis, blocks = axis % x.rank, ceil(size / step)
    count = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1
    if dilation > 1 or not 0 < blocks <= _MOST_BLOCKS:
        return b.gather(x, axis, b.constant(_addresses((count, size), (step, dilation), 0), INDEX))
    rows = count + blocks - 1
    whole = pad_or_crop(b, x, axis, 0, rows * step - x.shape[axis])
    grid = b.reshape(whole, resized(x.shape, axis, rows, step))
    joined = b.concat([b.slice(grid, axis, block, count) for block in range(blocks)], axis + 1)
    return b.slice(joined, axis + 1, 0, size)


def overlap_add(
    b: Builder, x: Value, axis: int, length: int, step: int, dilation: int = 1
) -> Value:
    """The transpose of `frames`: sums the windows at `axis` and the next into one of `length`."""
    (count, size), lead, tail = x.shape[axis : axis + 2], x.shape[:axis], x.shape[axis + 2 :]
    function = combiner_for(x.dtype, "add")
    if dilation > 1 or not 0 < (blocks := ceil(size / step)) <= _MOST_BLOCKS:
        places = b.constant(_addresses((count, size), (step, dilation), 0), INDEX)
        return b.scatter(b.full((*lead, length, *tail), 0, x.dtype), axis, places, x, function)
    x = b.pad(x, axis + 1, 0, blocks * step - size)
    terms = (b.slice(x, axis + 1, block * step, step) for block in range(blocks))
    shifted = (b.pad(term, axis, block, blocks - 1 - block) for block, term in enumerate(terms))
    grid = reduce(partial(b.apply, function), shifted)
    whole = b.reshape(grid, (*lead, (count + blocks - 1) * step, *tail))
    return pad_or_crop(b, whole, axis, 0, length - whole.shape[axis])


@rule("unfold")
def _unfold(b: Builder, out: Expected, x: Value, axis: int, size: int, step: int) -> Value:
    x = ranked(b, x)
    return b.move_axis(frames(b, x, axis, size, step), axis % x.rank + 1, -1)


@rule("unfold_backward")
def _fold(
    b: Builder, out: Expected, x: Value, shape: Any, axis: int, size: int, step: int
) -> Value:
    if not shape:
        return b.reduce("add", ranked(b, x), [0])
    axis %= len(shape)
    return overlap_add(b, b.move_axis(x, -1, axis + 1), axis, shape[axis], step)


@rule("im2col")
def _im2col(b: Builder, out: Expected, x: Value, *window: Sequence[int]) -> Value:
    x = b.reshape(x, (prod(x.shape[:-2]), *x.shape[-2:]))
    geometry = list(zip(*(per_axis(numbers, 2) for numbers in window), strict=True))
    for axis in (2, 1):
        size, dilation, padding, stride = geometry[axis - 1]
        x = frames(b, b.pad(x, axis, padding, padding), axis, size, stride, dilation)
    return b.transpose(x, (0, 2, 4, 1, 3))


@rule("col2im")
def _col2im(b: Builder, out: Expected, x: Value, shape: Any, *window: Sequence[int]) -> Value:
    geometry = list(zip(out.shape[-2:], *(per_axis(numbers, 2) for numbers in window), strict=True))
    counts = [Window(k, s, d, p, p).positions(n) for n, k, d, p, s in geometry]
    x = b.reshape(x, (prod(out.shape[:-2]), *per_axis(window[0], 2), *counts))
    x = b.transpose(x, (0, 3, 1, 4, 2))
    for axis, (length, _, dilation, padding, stride) in enumerate(geometry, 1):
        summed = overlap_add(b, x, axis, length + 2 * padding, stride, dilation)
        x = b.slice(summed, axis, padding, length)
    return x
