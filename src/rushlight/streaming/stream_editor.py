"""What the streaming rules share: each tensor's rate and delay, and the state for its history."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from math import gcd
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.errors import RushlightError, describe
from rushlight.graph import create_mutable_buffer, write_buffer
from rushlight.graph.origins import copy_origin, origin_of
from rushlight.graph.values import fake_mode_of, set_value

aten = torch.ops.aten


@dataclass(frozen=True)
class Chunk:
    """One call's part of a tensor. Over all calls, its frame `p` is the whole's `p - delay`."""

    node: Node
    axis: int
    frames: int
    """How many frames each call gives."""
    delay: int = 0
    """How many leading frames are invalid. If negative, how many frames of `fill` are missing."""
    surplus: int = 0
    """The whole tensor's length, less the frames of all calls together."""
    fill: float = 0.0

    @property
    def shape(self) -> list[int]:
        return list(self.node.meta["val"].shape)


class IndivisibleChunk(Exception):
    """The chunk would have to be `factor` times as long to suit the stride of a node."""

    def __init__(self, node: Node, factor: int) -> None:
        self.node, self.factor = node, factor


class StreamEditor:
    """Inserts the streamed form of `node` before it. The node itself is left unchanged."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.node = program, program.graph.output_node()
        self._mode = fake_mode_of(program.graph)
        self._writes: dict[Node, Node] = {}
        self._calls: Node | None = None
        self._calls_counted = 0

    def refuse(self, reason: str, fix: str = "") -> RushlightError:
        origin = origin_of(self.node)
        layer = (
            f"the layer `{origin.layer}` ({origin.operator})" if origin.layer else origin.operator
        )
        fix = fix or "Stream the layers before it, or use one that sees a bounded past."
        return RushlightError(describe(origin, f"{layer} cannot be streamed: {reason}.", fix))

    def again(self, *args: Any, **kwargs: Any) -> Node:
        """Calls the operator of the node that is being streamed, with other arguments."""
        assert callable(self.node.target)
        return self.call(self.node.target, *args, **kwargs)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.program.graph.inserting_before(self.node):
            made: Node = self.program.graph.call_function(target, args, kwargs)
        copy_origin(self.node, made)
        values, named = map_arg((args, kwargs), lambda node: node.meta["val"])
        with self._mode:
            set_value(made, target(*values, **named))
        return made

    def slice(self, x: Node, axis: int, start: int, size: int) -> Node:
        whole = size == x.meta["val"].shape[axis]
        return x if whole else self.call(aten.slice.Tensor, x, axis, start, start + size)

    def strided(self, x: Chunk, stride: int) -> int:
        """The frames of a call that are left after a stride."""
        if x.frames % stride:
            raise IndivisibleChunk(self.node, stride // gcd(stride, x.frames))
        return x.frames // stride

    # ---- State ----

    def state(self, role: str, initial: torch.Tensor) -> Node:
        stem, taken = f"{origin_of(self.node).layer}.{role}".lstrip("."), self.program.state_dict
        names = (f"{stem}_{n}" if n else stem for n in count())
        free = (n for n in names if not any(f"{t}.".startswith(f"{n}.") for t in taken))
        return create_mutable_buffer(self.program, next(free), initial)

    def write(self, state: Node, value: Node) -> None:
        self._writes[state] = value

    def with_history(self, x: Chunk, length: int, fill: float) -> Node:
        """The chunk, after the `length` frames that came before it."""
        if not length:
            return x.node
        shape = [*x.shape[: x.axis], length, *x.shape[x.axis + 1 :]]
        history = self.state("history", torch.full(shape, fill, dtype=x.node.meta["val"].dtype))
        joined = self.call(aten.cat.default, [history, x.node], x.axis)
        self.write(history, self.slice(joined, x.axis, x.frames, length))
        return joined

    def delayed(self, x: Chunk, delay: int) -> Chunk:
        """The chunk, delayed further if its delay is less than this."""
        if x.delay >= delay:
            return x
        joined = self.with_history(x, delay - x.delay, x.fill)
        return replace(x, node=self.slice(joined, x.axis, 0, x.frames), delay=delay, fill=0.0)

    def padded(self, x: Chunk, fill: float) -> Chunk:
        """The chunk, with `fill` in every frame that comes before the sequence starts."""
        if x.delay < 0 and x.fill != fill:
            x = self.delayed(x, 0)
        if x.delay <= 0:
            return replace(x, fill=fill)
        early = self.call(aten.lt.Scalar, self.positions(x, x.delay), x.delay)
        return replace(x, node=self.call(aten.masked_fill.Scalar, x.node, early, fill), fill=fill)

    # ---- Counting frames at the start of the stream ----

    def calls(self, most: int) -> Node:
        """A counter of earlier calls. It saturates at `most` or above, so it never overflows."""
        self._calls = self._calls or self.state("calls", torch.zeros(1, dtype=torch.int32))
        self._calls_counted = max(self._calls_counted, most)
        return self._calls

    def positions(self, x: Chunk, most: int) -> Node:
        """The number of each frame, along the axis of time. It is exact up to `most`."""
        first = self.call(aten.mul.Tensor, self.calls(-(-most // x.frames)), x.frames)
        steps = self.call(aten.arange.default, x.frames, dtype=torch.int32)
        shape = [x.frames if axis == x.axis else 1 for axis in range(len(x.shape))]
        return self.call(aten.view.default, self.call(aten.add.Tensor, steps, first), shape)

    def finish(self) -> None:
        if self._calls:
            following = self.call(aten.add.Tensor, self._calls, 1)
            self.write(
                self._calls, self.call(aten.clamp.default, following, 0, self._calls_counted)
            )
        for state, value in self._writes.items():
            write_buffer(self.program, state, value)
