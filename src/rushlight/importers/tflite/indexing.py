"""Slices, gathers and updates."""

from math import prod

import torch

from rushlight.importers.operators import sliced
from rushlight.importers.tflite.movement import is_rest
from rushlight.importers.tflite.table import SAME_SCALE, Scaling, alike, moving, rule
from rushlight.importers.values import Refused, Tensor, Value, is_constant, numbers


@moving("SLICE", sizes=[1, 2])
def _slice(x: Tensor, begin: Value, size: Value) -> Tensor:
    """Where a slice starts may depend on data, if its length does not."""
    lengths = numbers(size, "its size")
    if isinstance(begin, Tensor) and not is_constant(begin) and not any(map(is_rest, lengths)):
        for axis, start, length in zip(range(x.ndim), begin.unbind(), lengths, strict=True):
            if length != x.shape[axis]:
                x = x.index_select(axis, start + torch.arange(length, dtype=start.dtype))
        return x
    for axis, start, length in zip(
        range(x.ndim), numbers(begin, "its start"), lengths, strict=True
    ):
        x = x.narrow(axis, start, x.shape[axis] - start if is_rest(length) else length)
    return x


@moving("STRIDED_SLICE", sizes=[1, 2])
def _strided_slice(
    x: Tensor,
    begin: Value,
    end: Value,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    """A subscript of Python's. Bit `n` of each mask is about its item `n`."""
    items = list(zip(*(numbers(each, "its ends") for each in (begin, end, strides)), strict=True))
    axis = 0
    for n, (start, stop, step) in enumerate(items):
        if ellipsis_mask >> n & 1:
            axis = x.ndim - sum(not new_axis_mask >> m & 1 for m in range(n + 1, len(items)))
        elif new_axis_mask >> n & 1:
            x, axis = x.unsqueeze(axis), axis + 1
        elif shrink_axis_mask >> n & 1:
            if step < 0:
                raise Refused("picks one index with a negative stride")
            x = x.select(axis, 0 if begin_mask >> n & 1 else start)
        else:
            if offset:  # the end counts from the start
                stop = stop + (start + x.shape[axis] if start < 0 else start)
            ends = None if begin_mask >> n & 1 else start, None if end_mask >> n & 1 else stop
            x, axis = sliced(x, axis, *ends, step), axis + 1
    return x


def _as_indices(indices: Tensor) -> Tensor:
    """Widens int16 indices, which PyTorch does not take."""
    return indices.int() if indices.dtype is torch.int16 else indices


@moving("GATHER", scaling=Scaling(is_kept=True, indices=[1]))
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    indices = _as_indices(indices)
    axis, batches = range(x.ndim)[axis], batch_dims + indices.ndim * (batch_dims < 0)
    shape = (*x.shape[:axis], *indices.shape[batches:], *x.shape[axis + 1 :])
    if not batches:
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    if not 0 < batches <= axis or x.shape[:batches] != indices.shape[:batches]:
        raise Refused("has batch axes that do not fit")
    count = prod(x.shape[:batches])
    rows = x.reshape(count, prod(x.shape[batches:axis]), x.shape[axis], -1)
    places = indices.long().reshape(count, 1, -1, 1).expand(-1, rows.shape[1], -1, rows.shape[3])
    return rows.gather(2, places).reshape(shape)


@rule("GATHER_ND", scaling=Scaling(is_kept=True, indices=[1]))
def _gather_by_coordinates(x: Tensor, indices: Tensor) -> Tensor:
    y: Tensor = torch.ops.aten.index.Tensor(x, list(_as_indices(indices).unbind(-1)))
    return y


@rule("EMBEDDING_LOOKUP", scaling=SAME_SCALE)
def _embedding(indices: Tensor, table: Tensor) -> Tensor:
    return table.index_select(0, indices)


@rule("DYNAMIC_UPDATE_SLICE", scaling=SAME_SCALE)
def _update_slice(x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """Each start is clamped, so that the update fits."""
    alike(x, update)
    places = {}
    for axis, start, length in zip(range(x.ndim), starts.unbind(), update.shape, strict=True):
        if (room := x.shape[axis] - length) < 0:
            raise Refused("has an update that is larger than its operand")
        if room:
            places[axis] = start.long().clamp(0, room) + torch.arange(length)

    def written(part: Tensor, axes: list[int]) -> Tensor:
        if not axes:
            return update
        axis, *rest = axes
        inner = written(part.index_select(axis, places[axis]), rest) if rest else update
        return part.index_copy(axis, places[axis], inner)

    return written(x, list(places))
