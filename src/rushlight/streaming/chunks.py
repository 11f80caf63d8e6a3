"""How a tensor over the whole sequence relates to the parts of it that successive calls see."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node


@dataclass(frozen=True)
class Mirror:
    """Padding on the left that copies frames of the sequence. Whoever reads it fills it in."""

    width: int
    reflects: bool
    """Whether it is the first frames backwards. If not, it repeats the very first."""


@dataclass(frozen=True)
class Chunk:
    """One call's part of a tensor. Over all calls, its frame `p` is the whole's `p - delay`."""

    node: Node
    axis: int
    frames: int
    """How many frames each call gives. If calls vary in size, how many each unit of size gives."""
    delay: int = 0
    """How many leading frames are invalid. If negative, how many frames are in `head`."""
    surplus: int = 0
    """The whole tensor's length, less the frames of all calls together."""
    head: torch.Tensor | None = None
    """The frames that come from padding alone, and so are known before the first call."""
    mirror: Mirror | None = None
    outer: int = 1
    """The size of an earlier axis that a reshape has merged with time, as in `[batch * time]`.

    The chunk holds the two in the other order, so that each frame's elements stay together.
    """
    merged_by: Node | None = None
    """That reshape."""

    @property
    def shape(self) -> list[int]:
        return list(self.node.meta["val"].shape)

    def shape_with(self, frames: int) -> list[int]:
        return [frames if axis == self.axis else size for axis, size in enumerate(self.shape)]

    def filled(self, frames: int, fill: float) -> torch.Tensor:
        """Real frames like this chunk's, which hold one number."""
        return torch.full(self.shape_with(frames), fill, dtype=self.node.meta["val"].dtype)

    def arrival(self, frame: int) -> int:
        """The place in the stream by which the source of this frame of the mirror has come."""
        assert self.mirror
        copied = max(self.mirror.width - frame, 0) if self.mirror.reflects else 0
        return self.delay + self.mirror.width + copied

    @property
    def least_delay(self) -> int:
        """The delay at which it can be read frame by frame, with any mirror filled in."""
        return self.arrival(0) if self.mirror else self.delay

    def without_mirror(self, count: int) -> "Chunk":
        """The chunk with its first `count` frames cropped, which must all be mirrored padding."""
        assert self.mirror and count <= self.mirror.width
        left = self.mirror.width - count
        mirror = replace(self.mirror, width=left) if left else None
        return replace(self, delay=self.delay + count, surplus=self.surplus - count, mirror=mirror)

    def head_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The frames of the whole tensor that come before the first call's."""
        ordered = _swapped(whole, self.axis, (self.outer, -1))
        return ordered.narrow(self.axis, 0, -self.delay).clone()

    def whole_from_head(self, length: int) -> torch.Tensor:
        """A stand-in for the whole tensor, in which only the head is right."""
        if self.head is None:
            return self.filled(length, 0)
        frames = torch.arange(length).clamp(max=-self.delay - 1)
        return _swapped(self.head.index_select(self.axis, frames), self.axis, (-1, self.outer))


Chunks = Mapping[Node, Chunk]


def whole_shape(node: Node) -> list[int]:
    """The shape over the whole sequence, which old nodes keep. Of a tuple, its first result's."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return list(getattr(value, "shape", ()))


def results_of(node: Node) -> list[Node]:
    """The node, or if it gives a tuple, the nodes that take that apart."""
    return list(node.users) if isinstance(node.meta.get("val"), tuple | list) else [node]


def part_of(value: Any, node: Node, result: Node) -> Any:
    """One of the node's `results_of`, given the node's value."""
    return value if result is node else value[result.args[1]]


def _swapped(x: torch.Tensor, axis: int, sizes: tuple[int, int]) -> torch.Tensor:
    return torch.unflatten(x, axis, sizes).transpose(axis, axis + 1).flatten(axis, axis + 1)
