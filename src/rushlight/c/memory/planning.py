"""Gives every buffer a fixed place: in an argument, in the state, or in the scratch arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rushlight.bundle.report import Copy
from rushlight.c.memory.bufferization import Buffered, records
from rushlight.c.schedule.steps import Leaf, Moves, Step, reads_of, writes_of
from rushlight.ir.program import Value
from rushlight.ir.types import TensorType
from rushlight.storage.liveness import Access, Span, lifetimes
from rushlight.storage.packing import Block, pack

STATE = "state"
SCRATCH = "scratch"


@dataclass(frozen=True)
class Place:
    area: str
    """`STATE`, `SCRATCH` or the C name of an argument."""
    offset: int = 0


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    places: Mapping[Value, Place]
    scratch_bytes: int
    bound_bytes: int
    spans: Mapping[Value, Sequence[Span]]
    """When each buffer in the arena is live."""
    copies: tuple[Copy, ...]


def plan(buffered: Buffered, provided: Mapping[Value, Place], vector_bytes: int) -> Plan:
    """Packs every buffer into the arena, except those whose memory the caller has `provided`."""
    owners = buffered.owners

    def describe(leaf: Leaf) -> list[Access]:
        # Sharing is settled, so whatever else a step reads must lie apart from what it writes.
        if isinstance(leaf, Moves):
            return [Access((source,), (destination,)) for destination, source in leaf.copies]
        reads = tuple(owners[value] for value in reads_of(leaf))
        return [Access(reads, tuple(owners[value] for value in writes_of(leaf)))]

    live = lifetimes(records(buffered.steps, describe))
    spans = {v: live.get(v, []) for v in dict.fromkeys(owners.values()) if v not in provided}
    blocks = [Block(v.type.nbytes, _alignment(v.type, vector_bytes), spans[v]) for v in spans]
    packing = pack(blocks)
    offsets = zip(spans, packing.offsets, strict=True)
    places = {value: Place(SCRATCH, offset) for value, offset in offsets} | dict(provided)
    places |= {value: places[owner] for value, owner in owners.items()}
    return Plan(buffered.steps, places, packing.size, packing.bound, spans, buffered.copies)


def _alignment(type_: TensorType, vector_bytes: int) -> int:
    """Buffers of one size but different types may share a place, so the size alone decides."""
    return min(type_.nbytes & -type_.nbytes, max(vector_bytes, 8))
