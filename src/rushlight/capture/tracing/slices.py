"""Indices that a counter decides, such as `cache[at]` and `cache[:, at : at + 4]`.

Python clips a slice at the end of its axis, so export cannot know the length. Here it is fixed,
and a slice that would be clipped is an error at run time.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from rushlight.graph.torch_internals import assume

check = torch.ops.aten._assert_async.msg


def narrowed(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A view and an index that select what `tensor[index]` does, and whose shape is known."""
    items = list(index) if type(index) is tuple else [index]
    if not any(_is_traced_slice(item) or _is_position(item) for item in items):
        return tensor, index
    skipped = tensor.ndim - sum(map(_axes_taken, items))
    axis, rest = 0, list[Any]()
    for item in items:
        if _is_position(item):
            tensor = tensor.select(axis, _number(item))
            continue
        if _is_traced_slice(item):
            start, stop = (_number(bound) for bound in (item.start, item.stop))
            item = slice(start, stop)
            if _has_fixed_length(start, stop):
                tensor, item = _window(tensor, axis, start, int(stop - start)), slice(None)
        rest.append(item)
        axis += skipped if item is Ellipsis else _axes_taken(item)
    return tensor, tuple(rest) or ...


def _window(tensor: torch.Tensor, axis: int, start: Any, length: int) -> torch.Tensor:
    size = tensor.shape[axis]
    first = start % size  # a negative start counts from the end
    is_inside = (start >= -size) & (start < size) & (first + length <= size) & (start + length != 0)
    message = "a slice reaches beyond its axis, where Python would clip it"
    check(torch.scalar_tensor(is_inside, dtype=torch.bool), message)
    first = torch.sym_min(first, size - length)
    assume(first >= 0)
    assume(first + length <= size)
    return tensor.narrow(axis, first, length)


def _is_position(item: Any) -> bool:
    is_number = isinstance(item, torch.Tensor) and item.ndim == 0
    return isinstance(item, torch.SymInt) or (
        is_number and item.dtype in (torch.int32, torch.int64)
    )


def _is_traced_slice(item: Any) -> bool:
    if not isinstance(item, slice) or item.step is not None:
        return False
    return any(isinstance(end, torch.SymInt | torch.Tensor) for end in (item.start, item.stop))


def _number(bound: Any) -> Any:
    return bound.item() if isinstance(bound, torch.Tensor) else bound


def _has_fixed_length(start: Any, stop: Any) -> bool:
    if not isinstance(start, torch.SymInt) or not isinstance(stop, torch.SymInt):
        return False
    return is_concrete_int(stop - start) and int(stop - start) > 0


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, torch.Tensor) and item.dtype is torch.bool else 1
