"""When each stage of a chain computes which rows, and how many rows it must keep.

All stages share one loop. Each computes a *band* of rows on every so many trips, as late as its
readers allow, and puts it into a ring. So no row is computed twice. For two convolutions of size 3
with padding, of which the second has stride 2, and bands of one row:

    trip      0   1   2   3   4   5
    first     0   1   2   3   4   5        into a ring of three rows
    second        0       1       2

The padding above and below a tensor passes through its ring too, so one kernel serves every band.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import lcm

from rushlight.c.depth_first.stages import Read, Stage
from rushlight.ir.program import Value
from rushlight.ir.types import Scalar


@dataclass(frozen=True)
class BandRun:
    """Neighbouring bands that share code. Each has `rows` of its stage, and then padding."""

    bands: range
    rows: int


@dataclass(frozen=True)
class Link:
    """A stage in a chain. It computes band `n` on the trip `delay + n * period`."""

    stage: Stage
    delay: int
    period: int
    bands: int
    held_rows: int
    """The length of its ring. The last stage holds all its rows."""
    fill: Scalar | None
    """The padding around its rows, if a reader needs any."""

    def runs(self, band_rows: int) -> Iterator[BandRun]:
        whole, rest = divmod(self.stage.height, band_rows)
        beyond = whole + bool(rest)
        for start, stop, rows in ((0, whole, band_rows), (whole, beyond, rest)):
            if start < min(stop, self.bands):
                yield BandRun(range(start, min(stop, self.bands)), rows)
        if beyond < self.bands and self.fill is not None:
            yield BandRun(range(beyond, self.bands), 0)


@dataclass(frozen=True)
class Chain:
    links: tuple[Link, ...]
    band_rows: int
    overwrites: Value | None
    """An input whose rows the result replaces, which is to run in place."""

    @property
    def trips(self) -> int:
        last = self.links[-1]
        return last.delay + (last.bands - 1) * last.period + 1

    @property
    def ring_bytes(self) -> int:
        return sum(link.held_rows * link.stage.row_bytes for link in self.links[:-1])


class ChainGraph:
    """Stages, in order, of which all but the last are read only by the later ones."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.readers: dict[Value, list[tuple[Stage, Read]]] = defaultdict(list)
        self.inputs: dict[Value, list[tuple[Stage, Read]]] = defaultdict(list)
        """The reads of what lies outside the chain."""
        earlier: set[Value] = set()
        for stage in stages:
            for read in stage.reads:
                found = self.readers if read.source in earlier else self.inputs
                found[read.source].append((stage, read))
            earlier.add(stage.value)
        self.speeds = {stages[-1]: 1}
        """How many bands each stage computes for one of the last."""
        self.is_valid = all(map(self._joins, reversed(stages[:-1])))

    def _joins(self, stage: Stage) -> bool:
        """Whether its readers agree on its rows, its speed and its padding."""
        readers = self.readers[stage.value]
        wanted = {(read.axis, self.speeds[reader] * read.stride) for reader, read in readers}
        fills = {repr(read.fill) for _, read in readers if read.fill is not None}
        axis, self.speeds[stage] = wanted.pop()
        return axis == stage.axis and not wanted and len(fills) <= 1

    def can_overwrite(self, value: Value) -> bool:
        """Whether all readers of this input are done with a row before the last stage writes it."""
        last = self.stages[-1]
        by_rows = (read.axis == last.axis and read.offset >= 0 for _, read in self.inputs[value])
        return value.type == last.value.type and all(by_rows)

    def chain(self, band_rows: int, overwrites: Value | None) -> Chain:
        *inner, last = self.stages
        period, bands = lcm(*self.speeds.values()), -(-last.height // band_rows)
        links = {last: Link(last, 0, period, bands, last.height, None)}
        for stage in reversed(inner):
            readers = [(links[reader], read) for reader, read in self.readers[stage.value]]
            links[stage] = _link(stage, period // self.speeds[stage], readers, band_rows)
        start = min(link.delay for link in links.values())
        in_order = (links[stage] for stage in self.stages)
        started = (replace(link, delay=link.delay - start) for link in in_order)
        return Chain(tuple(started), band_rows, overwrites)


def _link(stage: Stage, period: int, readers: Sequence[tuple[Link, Read]], band_rows: int) -> Link:
    def bands_for(read: Read, rows: int) -> int:
        """How many bands the reader's first rows need."""
        return max(-(-(read.offset + read.rows_for(rows)) // band_rows), 1)

    def held_for(reader: Link, read: Read) -> int:
        """The ring length for one reader: from its first row to the newest row at that time."""
        return ((reader.delay - delay) // period + 1) * band_rows - read.offset

    delay = min(link.delay - (bands_for(read, band_rows) - 1) * period for link, read in readers)
    bands = max(bands_for(read, link.stage.height) for link, read in readers)
    held = max(band_rows, *(held_for(*reader) for reader in readers))
    fill = next((read.fill for _, read in readers if read.fill is not None), None)
    return Link(stage, delay, period, bands, held, fill)
