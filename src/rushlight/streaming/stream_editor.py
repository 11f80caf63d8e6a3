"""What the streaming rules share: new calls, state, the history of a chunk, and counters."""

import operator
from collections import defaultdict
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
from rushlight.graph import create_buffer, create_mutable_buffer, write_buffer
from rushlight.graph.origins import copy_origin, origin_of
from rushlight.graph.values import fake_mode_of, set_value
from rushlight.streaming.chunks import Chunk
from rushlight.streaming.constants import Constants
from rushlight.streaming.longer_trace import LongerTrace

aten = torch.ops.aten


@dataclass(frozen=True)
class Pace:
    """How the inputs arrive."""

    length: int
    """The frames of the whole example."""
    unit: int
    """The frames of one call. If calls vary in size, each takes a whole number of these."""
    varies: bool


class Unstreamable(RushlightError):
    """A call has no streamed form."""


class IndivisibleChunk(Exception):
    """The chunk would have to be `factor` times as long to suit the stride of a node."""

    def __init__(self, node: Node, factor: int) -> None:
        self.node, self.factor = node, factor


class StreamEditor:
    """Inserts the streamed form of `node` before `anchor`. The node itself is left unchanged."""

    def __init__(self, program: ExportedProgram, longer: LongerTrace, pace: Pace) -> None:
        self.program, self.longer, self.pace = program, longer, pace
        self.constants = Constants(program)
        self.node = self.anchor = program.graph.output_node()
        self.knows_head = True
        """Whether what `node` makes of padding can be computed now. An input may prevent that."""
        self.units: Node | int = 1
        """How many units of frames this call takes."""
        self._mode = fake_mode_of(program.graph)
        self._writes: dict[Node, Node] = {}
        self._buffers: dict[Node, Node] = {}
        self._histories: dict[Node, list[tuple[torch.Tensor, Node]]] = defaultdict(list)
        self._calls: Node | None = None
        self._calls_counted = 0
        self._clock: Node | None = None

    def refuse(self, reason: str, fix: str, node: Node | None = None) -> Unstreamable:
        origin = origin_of(node or self.node)
        layer = (
            f"the layer `{origin.layer}` ({origin.operator})" if origin.layer else origin.operator
        )
        return Unstreamable(describe(origin, f"{layer} cannot be streamed: {reason}.", fix))

    # ---- New calls. None holds the number of frames as a constant, since that may vary. ----

    def again(self, *args: Any, **kwargs: Any) -> Node:
        """Calls the operator of the node that is being streamed, with other arguments."""
        assert callable(self.node.target)
        return self.call(self.node.target, *args, **kwargs)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self.program.graph.inserting_before(self.anchor):
            made: Node = self.program.graph.call_function(target, args, kwargs)
        copy_origin(self.node, made)
        values, named = map_arg((args, kwargs), lambda node: node.meta["val"])
        with self._mode:
            set_value(made, target(*values, **named))
        return made

    def crop(self, x: Node, axis: int, before: int, after: int) -> Node:
        """Drops frames from both ends."""
        cut = before or after
        return self.call(aten.slice.Tensor, x, axis, before, -after or None) if cut else x

    def last(self, x: Node, axis: int, frames: int) -> Node:
        return self.call(aten.slice.Tensor, x, axis, -frames)

    def size(self, frames: int, extra: int = 0) -> Node | int:
        """The length of a chunk that has these `frames`, plus `extra`."""
        if isinstance(self.units, int):
            return frames * self.units + extra
        size = self.call(operator.mul, self.units, frames) if frames > 1 else self.units
        return self.call(operator.add, size, extra) if extra else size

    def strided(self, frames: int, stride: int) -> int:
        """The frames of a call that are left after a stride."""
        if frames % stride:
            raise IndivisibleChunk(self.node, stride // gcd(stride, frames))
        return frames // stride

    def earliest(self, delay: int) -> int:
        """The least delay that the result may have. Below zero, it needs a head."""
        return delay if self.knows_head else max(delay, 0)

    # ---- State ----

    def constant(self, role: str, data: torch.Tensor) -> Node:
        return self._buffer(create_buffer, role, data)

    def state(self, role: str, initial: torch.Tensor) -> Node:
        return self._buffer(create_mutable_buffer, role, initial)

    def _buffer(self, create: Callable[..., Node], role: str, data: torch.Tensor) -> Node:
        """Complex numbers are stored as pairs of reals."""
        stem, taken = f"{origin_of(self.node).layer}.{role}".lstrip("."), self.program.state_dict
        names = (f"{stem}_{n}" if n else stem for n in count())
        free = (n for n in names if not any(f"{t}.".startswith(f"{n}.") for t in taken))
        stored = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
        buffer = create(self.program, next(free), stored.contiguous())
        read = self.call(aten.view_as_complex.default, buffer) if data.is_complex() else buffer
        self._buffers[read] = buffer
        return read

    def write(self, state: Node, value: Node) -> None:
        is_complex = value.meta["val"].is_complex()
        stored = self.call(aten.view_as_real.default, value) if is_complex else value
        self._writes[self._buffers[state]] = stored

    # ---- Earlier frames ----

    def window(self, x: Chunk, delay: int, extra: int = 0) -> Node:
        """The frames that a chunk with this delay would hold, and the `extra` that follow them."""
        history = delay - x.delay
        seen, skipped = self._with_history(x, max(history, 0)), max(-history, 0)
        if not x.mirror:
            return self.crop(seen, x.axis, skipped, history - extra)
        # A frame that lies `short` before the start of the sequence copies a later one.
        start = delay + x.mirror.width
        places = self.positions(x.frames, start, extra)
        short = self.call(aten.clamp.default, self.call(aten.rsub.Scalar, places, start), 0)
        ahead = self.call(aten.mul.Tensor, short, 1 + x.mirror.reflects)
        own = self.call(aten.add.Tensor, self.steps(x.frames, extra), skipped)
        limit = self.size(x.frames, max(history, 0) - 1)
        sources = self.call(aten.clamp.default, self.call(aten.add.Tensor, own, ahead), 0, limit)
        return self.call(aten.index_select.default, seen, x.axis, sources)

    def _with_history(self, x: Chunk, length: int) -> Node:
        """The chunk, after the `length` frames that came before it."""
        if not length:
            return x.node
        before = torch.cat([x.filled(length, 0), *([] if x.head is None else [x.head])], x.axis)
        known = min(before.shape[x.axis] - length, length)
        # Another reader's history serves, if it is long enough and starts with the same frames.
        for initial, joined in self._histories[x.node]:
            spare = initial.shape[x.axis] - length
            ends = (each.narrow(x.axis, -known, known) for each in (initial, before))
            if spare >= 0 and torch.equal(*ends):
                return self.crop(joined, x.axis, spare, 0)
        initial = before.narrow(x.axis, -length, length)
        history = self.state("history", initial)
        joined = self.call(aten.cat.default, [history, x.node], x.axis)
        self.write(history, self.last(joined, x.axis, length))
        self._histories[x.node].append((initial, joined))
        return joined

    def delayed(self, x: Chunk, delay: int) -> Chunk:
        """The chunk with any mirror filled in, and delayed if its delay is less than this."""
        delay = max(delay, x.least_delay)
        head = x.head.narrow(x.axis, 0, -delay) if x.head is not None and delay < 0 else None
        return replace(x, node=self.window(x, delay), delay=delay, head=head, mirror=None)

    def plain(self, x: Chunk) -> Chunk:
        """The chunk, ready for an operator that reads it frame by frame."""
        return self.delayed(x, self.earliest(x.delay))

    # ---- Counting frames ----

    @property
    def counts_calls(self) -> bool:
        return bool(self._calls or self._clock)

    def calls(self, most: int) -> Node:
        """A counter of earlier units. It saturates at `most` or above, so it never overflows."""
        self._calls = self._calls or self.state("calls", torch.zeros(1, dtype=torch.int32))
        self._calls_counted = max(self._calls_counted, most)
        return self._calls

    def steps(self, frames: int, extra: int = 0) -> Node:
        """The number of each frame within this call."""
        return self.call(aten.arange.default, self.size(frames, extra), dtype=torch.int32)

    def positions(self, frames: int, most: int, extra: int = 0) -> Node:
        """The number of each frame in the stream. It is exact up to `most`."""
        first = self.call(aten.mul.Tensor, self.calls(-(-most // frames)), frames)
        return self.call(aten.add.Tensor, self.steps(frames, extra), first)

    def exact_positions(self, frames: int) -> Node:
        """The number of each frame in the stream, in 64 bits, however long that runs."""
        self._clock = self._clock or self.state("position", torch.zeros(1, dtype=torch.int64))
        first = self.call(aten.mul.Tensor, self._clock, frames)
        return self.call(aten.add.Tensor, self.call(aten.arange.default, self.size(frames)), first)

    def along(self, vector: Node, x: Chunk) -> Node:
        """One value for each frame, shaped to broadcast against the chunk."""
        shape = [-1 if axis == x.axis else 1 for axis in range(len(x.shape))]
        return self.call(aten.reshape.default, vector, shape)

    def is_early(self, x: Chunk) -> Node:
        """Whether each frame comes before the sequence starts."""
        return self.along(self.call(aten.lt.Scalar, self.positions(x.frames, x.delay), x.delay), x)

    def masked(self, x: Chunk, fill: float) -> Chunk:
        """The chunk, with `fill` in every frame that comes before the sequence starts."""
        if x.delay <= 0:
            return x
        return replace(x, node=self.call(aten.masked_fill.Scalar, x.node, self.is_early(x), fill))

    def finish(self) -> None:
        if self._calls:
            following = self.call(aten.add.Tensor, self._calls, self.units)
            self.write(
                self._calls, self.call(aten.clamp.default, following, 0, self._calls_counted)
            )
        if self._clock:
            self.write(self._clock, self.call(aten.add.Tensor, self._clock, self.units))
        for state, value in self._writes.items():
            write_buffer(self.program, state, value)


StreamRule = Callable[[StreamEditor, Node, Chunk], Chunk | None]
"""Streams a call whose first operand has time. It gives None if the call leaves that axis alone."""


def names(text: str) -> set[str]:
    """Operators' full names. A `{}` stands for each number of spatial axes."""
    return {f"aten::{name.format(n)}" for name in text.split() for n in (1, 2, 3)}
