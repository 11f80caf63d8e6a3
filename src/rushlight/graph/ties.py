"""Tied tensors: one piece of memory that a program knows under several names."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.export import ExportedProgram


def buffer_aliases(program: ExportedProgram) -> dict[str, tuple[str, ...]]:
    """Maps each buffer's target to all the names of its tensor, its own among them."""
    names = defaultdict(list)
    for name, tensor in program.named_buffers():
        names[identity(tensor)].append(name)
    return {name: tuple(group) for group in names.values() for name in group}


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory, even after loading."""
    if not tensor.numel() or tensor.is_meta:
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
