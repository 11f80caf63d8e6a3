"""Shapes, tensors made from them, and operators that move elements to places known in advance."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from rushlight.importers.onnx.table import element_type, moving, rule
from rushlight.importers.operators import sliced
from rushlight.importers.values import (
    Refused,
    Sizes,
    Tensor,
    Value,
    constant,
    is_constant,
    number,
    numbers,
    sizes,
    torch_type,
)
from rushlight.ir.types import Array

Axes = Sequence[int] | None


@rule("Shape", sizes=[0], folds=False)
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(x.shape[start:end])


@rule("Size", sizes=[0], folds=False)
def _size(x: Value) -> Value:
    return sizes([prod(x.shape)], ())


@rule("Identity", sizes=[0], folds=False)
def _identity(x: Value) -> Value:
    return x


@rule("ConstantOfShape", sizes=[0])
def _full(shape: Value, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return torch.full(numbers(shape, "its shape"), value.item(), dtype=torch_type(value.dtype))


@rule("Range", sizes=[0, 1, 2])
def _range(start: Value, stop: Value, step: Value) -> Tensor:
    first, last, rise = (number(each, "its ends") for each in (start, stop, step))
    is_empty = statically_known_true((last - first) * rise <= 0)
    return torch.arange(first, first if is_empty else last, rise, dtype=start.dtype)


@rule("EyeLike")
def _eye(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    ones = torch.arange(x.shape[1]) - torch.arange(x.shape[0])[:, None] == k
    return ones.to(element_type(dtype) if dtype else x.dtype)


@moving("Reshape", sizes=[1])
def _reshape(x: Tensor, shape: Value, *, allowzero: int = 0) -> Tensor:
    lengths = enumerate(numbers(shape, "its shape"))
    return x.reshape([x.shape[a] if _copies(n, allowzero) else n for a, n in lengths])


def _copies(length: Any, allows_zero: int) -> bool:
    """A length of zero stands for the input's own."""
    return isinstance(length, int) and not length and not allows_zero


@rule("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def axes_of(given: Value | None, attribute: Axes) -> Axes:
    """Newer opsets take as an input what older ones had as an attribute."""
    return attribute if given is None else numbers(given, "its axes")


@moving("Squeeze")
def _squeeze(x: Tensor, given: Value | None = None, *, axes: Axes = None) -> Tensor:
    chosen = axes_of(given, axes)
    if not chosen:  # ONNX Runtime, which files are tested against, reads an empty list as none
        chosen = [axis for axis, n in enumerate(x.shape) if statically_known_true(n == 1)]
    if not all(statically_known_true(x.shape[axis] == 1) for axis in chosen):
        raise Refused(f"squeezes an axis of {list(x.shape)} that is not of length one")
    return x.squeeze(tuple(chosen))


@moving("Unsqueeze")
def _unsqueeze(x: Tensor, given: Value | None = None, *, axes: Axes = None) -> Tensor:
    chosen = axes_of(given, axes) or ()
    for axis in sorted(axis % (x.ndim + len(chosen)) for axis in chosen):
        x = x.unsqueeze(axis)
    return x


@moving("Transpose")
def _transpose(x: Tensor, *, perm: Axes = None) -> Tensor:
    return x.permute(tuple(perm or range(x.ndim)[::-1]))


@moving("Concat", count=None)
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@moving("Split", sizes=[1])
def _split(
    x: Tensor,
    given: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Axes = None,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    lengths = split if given is None else numbers(given, "its lengths")
    if lengths is None:
        size = -(-x.shape[axis] // outputs)
        lengths = [*[size] * (outputs - 1), x.shape[axis] - size * (outputs - 1)]
    return tuple(x.split_with_sizes(list(lengths), axis))


@moving("Expand", sizes=[1])
def _expand(x: Tensor, shape: Value) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, numbers(shape, "its shape")))


@moving("Tile", sizes=[1])
def _tile(x: Tensor, repeats: Value) -> Tensor:
    return x.repeat(numbers(repeats, "its repeats"))


@moving("Slice", sizes=[1, 2])
def _slice(
    x: Tensor, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Tensor:
    firsts, stops = _positions(starts), _positions(ends)
    strides = [1] * len(firsts) if steps is None else numbers(steps, "its steps")
    chosen = axes_of(axes, range(len(firsts))) or ()
    for axis, start, stop, step in zip(chosen, firsts, stops, strides, strict=True):
        if step < 0 and start < 0:  # From before the first element, Python would give none.
            start = max(start, -x.shape[axis])
        x = sliced(x, axis, start, stop, step)
    return x


def _positions(given: Value) -> list[Any]:
    """One that depends on data, as a cache's length does, is read at run time."""
    if isinstance(given, Sizes) or is_constant(given):
        return numbers(given, "its ends")
    return [each.item() for each in given.unbind()]


@rule("Pad", sizes=[1])
def _pad(
    x: Tensor,
    pads: Value,
    fill: Tensor | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    widths, chosen = numbers(pads, "its widths"), axes_of(axes, range(x.ndim)) or ()
    sides = zip(chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True)
    by_axis = {axis % x.ndim: (before, after) for axis, before, after in sides}
    if mode != "constant":
        for axis, (before, after) in by_axis.items():
            x = _pad_from_within(x, axis, before, after, mode)
        return x
    flat = [width for axis in range(x.ndim)[::-1] for width in by_axis.get(axis, (0, 0))]
    if fill is None or is_constant(fill):
        return F.pad(x, flat, value=number(fill, "its value") if fill is not None else 0)
    return torch.where(F.pad(torch.ones_like(x, dtype=torch.bool), flat), F.pad(x, flat), fill)


def _pad_from_within(x: Tensor, axis: int, before: int, after: int, mode: Any) -> Any:
    length, name = (
        x.shape[axis],
        {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode],
    )
    if statically_known_true(before == 0) and statically_known_true(after == 0):
        return x
    if statically_known_true(max(before, after) >= length) and min(before, after) >= 0:
        return x.index_select(axis, constant(np.pad(np.arange(length), (before, after), mode)))
    last = x.movedim(axis, -1)
    rows = F.pad(last.reshape(1, -1, length) if x.ndim != 3 else last, [before, after], name)
    return rows.reshape(*last.shape[:-1], rows.shape[-1]).movedim(-1, axis)


@rule("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    steps = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.reshape(())
    return torch.where(steps >= offset if upper else steps <= offset, x, x.new_zeros(()))


@rule("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@rule("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int) -> Any:
    by_channel = F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return by_channel.transpose(1, 2).flatten(1, 2)
