"""Shapes, and operators that move elements to places known in advance."""

from collections.abc import Sequence
from math import prod

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from rushlight.importers.tflite.table import NO_SCALES, SAME_SCALE, Scaling, alike, moving, rule
from rushlight.importers.values import (
    Refused,
    Tensor,
    Value,
    is_constant,
    number,
    numbers,
    sizes,
)
from rushlight.ir.types import DType

Pairs = list[tuple[int, int]]


@rule("SHAPE", sizes=[0], folds=False, scaling=NO_SCALES)
def _shape(x: Value) -> Value:
    return sizes(x.shape)


@rule("BROADCAST_ARGS", sizes=[0, 1], folds=False)
def _broadcast_shapes(first: Value, second: Value) -> Value:
    return sizes(torch.broadcast_shapes(numbers(first, "a shape"), numbers(second, "a shape")))


@moving("BROADCAST_TO", sizes=[1])
def _broadcast(x: Tensor, shape: Value) -> Tensor:
    return x.expand(_lengths(shape, "its shape"))


@rule("FILL", sizes=[0], scaling=NO_SCALES)
def _fill(shape: Value, value: Tensor) -> Tensor:
    return value.reshape(()).expand(_lengths(shape, "its shape")).clone()


def _lengths(given: Value, what: str) -> list[int]:
    """PyTorch gives a negative length a meaning that TensorFlow Lite does not."""
    found = numbers(given, what)
    if any(statically_known_true(length < 0) for length in found):
        raise Refused(f"has a negative number in {what}")
    return found


@moving("RESHAPE", sizes=[1])
def _reshape(x: Tensor, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Tensor:
    """The second input counts if it is a vector. Early files write no axes as `[0]`."""
    if shape is not None and len(shape.shape) == 1:
        return x.reshape(numbers(shape, "its shape"))
    return x.reshape(() if tuple(new_shape) == (0,) else new_shape)


@moving("EXPAND_DIMS")
def _expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(number(axis, "its axis"))


@moving("SQUEEZE")
def _squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    single = [axis for axis, length in enumerate(x.shape) if statically_known_true(length == 1)]
    chosen = {axis + x.ndim if axis < 0 else axis for axis in squeeze_dims or single}
    if not chosen <= set(single):
        raise Refused(f"squeezes an axis of {list(x.shape)} that is not of length one")
    return x.squeeze(tuple(sorted(chosen)))


@moving("TRANSPOSE")
def _transpose(x: Tensor, order: Tensor) -> Tensor:
    return x.permute(numbers(order, "its order"))


@moving("REVERSE_V2")
def _reverse(x: Tensor, axes: Tensor) -> Tensor:
    return x.flip(numbers(axes, "its axes"))


@moving("TILE", sizes=[1])
def _tile(x: Tensor, repeats: Value) -> Tensor:
    return x.repeat(numbers(repeats, "its repeats"))


@moving("CONCATENATION", count=None, scaling=Scaling(is_kept=True, rescales_uint8=True))
def _concatenate(*parts: Tensor, axis: int = 0) -> Tensor:
    return torch.cat(alike(*parts), axis)


@moving("PACK", count=None)
def _pack(*parts: Tensor, axis: int = 0) -> Tensor:
    return torch.stack(alike(*parts), axis)


@moving("UNPACK")
def _unpack(x: Tensor, *, types: Sequence[DType], axis: int = 0) -> tuple[Tensor, ...]:
    if x.shape[axis] != len(types):
        raise Refused(f"has {len(types)} outputs for an axis of length {x.shape[axis]}")
    return x.unbind(axis)


@rule("SPLIT", scaling=SAME_SCALE)
def _split(axis: Tensor, x: Tensor, *, types: Sequence[DType]) -> Sequence[Tensor]:
    along = number(axis, "its axis")
    return x.split_with_sizes([x.shape[along] // len(types)] * len(types), along)


@moving("SPLIT_V", sizes=[1])
def _split_unevenly(x: Tensor, lengths: Value, axis: Tensor) -> tuple[Tensor, ...]:
    along, given = number(axis, "its axis"), numbers(lengths, "its lengths")
    rest = x.shape[along] - sum(given) - 1
    return tuple(x.split_with_sizes([rest if is_rest(n) else n for n in given], along))


def is_rest(length: int) -> bool:
    """A length of -1 stands for all that is left."""
    return statically_known_true(length == -1)


# ---- Padding ----


def _pairs(given: Value, count: int) -> Pairs:
    """The widths before and after each of so many axes."""
    widths = _lengths(given, "its widths")
    if len(widths) != 2 * count:
        raise Refused(f"has {len(widths)} widths for {count} axes")
    return list(zip(widths[::2], widths[1::2], strict=True))


def padded(x: Tensor, pairs: Pairs, value: float = 0) -> Tensor:
    """Pads the last axes, with a pair of widths for each."""
    return F.pad(x, [width for pair in reversed(pairs) for width in pair], value=value)


@rule("PAD", "PADV2", scaling=SAME_SCALE, sizes=[1])
def _pad(x: Tensor, widths: Value, fill: Tensor | None = None) -> Tensor:
    pairs = _pairs(widths, x.ndim)
    if fill is None or is_constant(fill):
        return padded(x, pairs, 0 if fill is None else number(fill, "its value"))
    is_inside = padded(torch.ones(x.shape, dtype=torch.bool), pairs)
    x, fill = alike(padded(x, pairs), fill.reshape(()))
    return torch.where(is_inside, x, fill)


@rule("MIRROR_PAD", scaling=SAME_SCALE)
def _mirror_pad(x: Tensor, widths: Tensor, *, mode: int = 0) -> Tensor:
    skipped = {0: 1, 1: 0}[mode]  # REFLECT does not repeat the edge, and SYMMETRIC does
    for axis, (before, after) in enumerate(_pairs(widths, x.ndim)):
        if statically_known_true(max(before, after) + skipped > x.shape[axis]):
            raise Refused("pads an axis by more than it holds")
        first = [x.narrow(axis, skipped, before).flip(axis)] if before else []
        last = [x.narrow(axis, -skipped - after, after).flip(axis)] if after else []
        x = torch.cat([*first, x, *last], axis)
    return x


# ---- Blocks of space, as channels or as batches ----


@rule("DEPTH_TO_SPACE", scaling=SAME_SCALE)
def _depth_to_space(x: Tensor, *, block_size: int = 0) -> Tensor:
    batch, rows, columns, _ = x.shape
    blocks = torch.unflatten(x, 3, (block_size, block_size, -1)).transpose(2, 3)
    return blocks.reshape(batch, rows * block_size, columns * block_size, -1)


@rule("SPACE_TO_DEPTH", scaling=SAME_SCALE)
def _space_to_depth(x: Tensor, *, block_size: int = 0) -> Tensor:
    blocks = torch.unflatten(torch.unflatten(x, 2, (-1, block_size)), 1, (-1, block_size))
    return blocks.transpose(2, 3).flatten(3)


@rule("SPACE_TO_BATCH_ND", scaling=SAME_SCALE)
def _space_to_batch(x: Tensor, block: Tensor, widths: Tensor) -> Tensor:
    steps = _lengths(block, "its block")
    count = len(steps)
    x = padded(x, [*_pairs(widths, count), *[(0, 0)] * (x.ndim - 1 - count)])
    for axis in range(count, 0, -1):
        x = x.unflatten(axis, (-1, steps[axis - 1]))
    return x.movedim(tuple(range(2, 2 * count + 1, 2)), tuple(range(count))).flatten(0, count)


@rule("BATCH_TO_SPACE_ND", scaling=SAME_SCALE)
def _batch_to_space(x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    steps = _lengths(block, "its block")
    count = len(steps)
    x = x.unflatten(0, (*steps, x.shape[0] // prod(steps)))
    x = x.movedim(tuple(range(count)), tuple(range(2, 2 * count + 1, 2)))
    for axis, (before, after) in enumerate(_pairs(crops, count), 1):
        x = x.flatten(axis, axis + 1)
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
