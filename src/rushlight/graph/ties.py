"""Tied tensors: one piece of memory that a program knows under several names."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph.pass_manager import public_pass
from rushlight.graph.signature import inputs_of, stored_tensor

FORMER_NAMES = "rushlight_former_names"
"""In the `meta` of a graph module, maps a buffer's name to what earlier releases called it."""


@public_pass
def buffer_aliases(program: ExportedProgram) -> dict[str, tuple[str, ...]]:
    """Finds the tied buffers of `program`: those that are one tensor under several names.

    Returns a dict from the name of each buffer to all the names of its tensor, its own among them.
    """
    buffers = dict(program.named_buffers())
    names = defaultdict(list)
    for name, tensor in {**buffers, **program.state_dict}.items():
        names[identity(tensor)].append(name)
    return {name: tuple(names[identity(tensor)]) for name, tensor in buffers.items()}


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory, even after loading."""
    if not _address(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def digest_of(program: ExportedProgram) -> str:
    """Equal for programs of the same calls and weights."""
    calls = [node.format_node() for node in program.graph.nodes]
    digest = hashlib.sha256(repr(calls).encode())
    for tensor in filter(_address, program.state_dict.values()):
        digest.update(np.ascontiguousarray(_bytes(tensor.resolve_conj())).data)
    return digest.hexdigest()


def shared_inputs(program: ExportedProgram, nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each of `nodes`, the other stored inputs that have any element in common with it."""
    tensors = {}
    by_storage = defaultdict(list)
    for node, spec in inputs_of(program).items():
        if (tensor := stored_tensor(program, spec)) is not None:
            tensors[node] = tensor
            by_storage[_address(tensor)].append(node)
    return {
        node: [
            other
            for other in by_storage[_address(tensors[node])]
            if other is not node and overlap(tensors[node], tensors[other])
        ]
        for node in nodes
        if node in tensors
    }


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether any byte belongs to both."""
    if not (_address(first) and _address(second)):
        return False
    return bool(np.shares_memory(_bytes(first), _bytes(second)))


def _address(tensor: torch.Tensor) -> int:
    """Where the tensor's storage begins, or zero if it has no elements in ordinary memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (
        tensor.untyped_storage().data_ptr() if is_plain and tensor.is_cpu and tensor.numel() else 0
    )


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.detach().unsqueeze(-1).view(torch.uint8).numpy()
