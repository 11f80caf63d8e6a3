"""What ONNX and TensorFlow Lite define alike, and PyTorch has no one function for."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import numpy as np
import torch

from rushlight.importers.values import Tensor, constant, number
from rushlight.ir.types import Array

LONGEST_RESIZED = 1 << 20


def divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers round towards zero."""
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def mean(x: Tensor, axes: list[int], keeps_axes: bool) -> Tensor:
    """Integers round towards zero."""
    if x.is_floating_point():
        return x.mean(axes, keeps_axes)
    return x.sum(axes, keeps_axes).div(prod(x.shape[n] for n in axes), rounding_mode="trunc")


def lowest(x: Tensor) -> float:
    """The least value of the tensor's type, with which a max pool pads."""
    return -inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def same_padding(length: int, reach: int, stride: int) -> Any:
    """How much SAME pads an axis in all, for a window that spans `reach` elements."""
    return torch.sym_max(reach - 1 - (length - 1) % stride, 0)


def cumulate(
    run: Callable[..., Tensor],
    identity: int,
    x: Tensor,
    along: Tensor,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    """Running totals by `run`. Exclusive ones start at its `identity`."""
    axis = number(along, "its axis")
    x = x.flip(axis) if reverse else x
    if exclusive:
        first = torch.full_like(x.narrow(axis, 0, 1), identity)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    totals = run(x, axis, dtype=x.dtype)
    return totals.flip(axis) if reverse else totals


def sliced(x: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    """As Python slices, where the step may be negative and either end may be None."""
    if step < 0:  # Counted from the other end, position `n` is `-1 - n`.
        x, step = x.flip(axis), -step
        start, stop = (None if each is None else -1 - each for each in (start, stop))
    y: Tensor = torch.ops.aten.slice.Tensor(x, axis, start, stop, min(step, 2**31))
    return y


def picked(x: Tensor, axis: int, places: Array) -> Tensor:
    """The elements at these places along the axis. A place outside it stands for the edge."""
    length = x.shape[axis]
    indices, factor = places.clip(0, length - 1).astype(np.int32), len(places) // length
    if not factor or not np.array_equal(indices, np.arange(length).repeat(factor)):
        return x.index_select(axis, constant(indices))
    return x.repeat_interleave(factor, axis) if factor > 1 else x
