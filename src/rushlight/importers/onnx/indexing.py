"""Reads and writes at indices, and choices by rank or by a mask."""

from typing import Any

import numpy as np
import torch

from rushlight.importers.onnx.table import moving, rule
from rushlight.importers.values import Refused, Tensor, array_of, is_constant, number
from rushlight.ir.types import Array

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _forwards(indices: Tensor, length: int) -> Tensor:
    """Turns negative indices, which count from the end, into positive ones."""
    return torch.where(indices < 0, indices + length, indices).long()


@moving("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if is_constant(indices) and not indices.ndim:
        return x.select(axis, number(indices, "its index"))
    if x.ndim == 2 and axis in (0, -2) and x.is_floating_point() and not is_constant(indices):
        return torch.embedding(x, _forwards(indices, x.shape[0]))
    index: list[Any] = [*[slice(None)] * (axis % x.ndim), indices.long()]
    return x[tuple(index)]


@rule("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _forwards(indices, x.shape[axis]))


@rule("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    def batch(axis: int) -> Tensor:
        return torch.arange(x.shape[axis]).reshape(-1, *[1] * (indices.ndim - 2 - axis))

    return x[(*map(batch, range(batch_dims)), *indices.unbind(-1))]


@rule("ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = _forwards(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])


@rule("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    if reduction == "none" and is_constant(indices) and all(type(n) is int for n in x.shape):
        places = array_of(indices, "its indices").reshape(-1, depth)
        if spans := _as_slices(np.where(places < 0, places + x.shape[:depth], places), x.shape):
            return _write_slices(x, spans, updates.reshape(*map(len, spans), *x.shape[depth:]))
    if reduction == "none":
        return x.index_put(indices.unbind(-1), updates)
    flat: Any = 0
    for length, index in zip(x.shape, indices.unbind(-1), strict=False):
        flat = flat * length + _forwards(index, length)
    rows, new = x.flatten(0, depth - 1), updates.reshape(-1, *x.shape[depth:])
    spread = flat.reshape(-1, *[1] * (rows.ndim - 1)).expand(new.shape)
    return rows.scatter_reduce(0, spread, new, _REDUCTIONS[reduction]).reshape(x.shape)


def _as_slices(places: Array, shape: tuple[int, ...]) -> list[range] | None:
    """Exporters write `x[a:b, c] = y` with every index spelt out. This finds the slices again."""
    spans = []
    for column, length in zip(places.T, shape, strict=False):
        seen = np.unique(column)
        if not seen.size or seen[0] < 0 or seen[-1] >= length:
            return None
        spans.append(range(seen[0], seen[-1] + 1, seen[1] - seen[0] if seen.size > 1 else 1))
    if np.prod([len(span) for span in spans], dtype=float) != len(places):
        return None
    grid = np.stack(np.meshgrid(*spans, indexing="ij"), -1).reshape(places.shape)
    return spans if np.array_equal(grid, places) else None


def _write_slices(x: Tensor, spans: list[range], update: Tensor, axis: int = 0) -> Tensor:
    if axis == len(spans):
        return update
    if len(span := spans[axis]) == x.shape[axis]:
        return _write_slices(x, spans, update, axis + 1)
    ends = axis, span.start, span.stop, span.step
    part = _write_slices(torch.ops.aten.slice.Tensor(x, *ends), spans, update, axis + 1)
    return x.slice_scatter(part, *ends)


@rule("TensorScatter")
def _write_to_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    rows, axis = [], axis % cache.ndim - 1
    for batch, (old, new) in enumerate(zip(cache.unbind(), update.unbind(), strict=True)):
        places = torch.arange(new.shape[axis]) + (0 if starts is None else starts[batch])
        rows.append(
            old.index_copy(axis, places % old.shape[axis] if mode == "circular" else places, new)
        )
    return torch.stack(rows)


@rule("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(number(depth, "its depth"))
    is_on = _forwards(indices.long(), count)[..., None] == torch.arange(count)
    return torch.where(is_on, values[1], values[0]).movedim(-1, axis)


@rule("TopK")
def _top(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    ordered = x.sort(dim=axis, descending=bool(largest), stable=True)
    return [each.narrow(axis, 0, number(k, "its count")) for each in ordered]


@rule("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    return reversed_within(x.transpose(0, time_axis), lengths).transpose(0, time_axis)


def reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first so many steps of each sequence of `[time, batch, ...]`."""
    time = torch.arange(x.shape[0])[:, None]
    places = torch.where(time < lengths, lengths - 1 - time, time)
    return x.gather(0, places.reshape(*places.shape, *[1] * (x.ndim - 2)).expand(x.shape))


@rule("NonZero", folds=False)
def _nonzero(x: Tensor) -> Tensor:
    if not x.ndim:
        raise Refused("takes a tensor with no axes")
    return x.nonzero().T


@rule("Compress", folds=False)
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition.nonzero()[:, 0])
