"""The pass, which turns each chosen chain into a loop.

%1 = convolution %x, a                for each trip:
%2 = convolution %1, b       ->           if it is due: ring[rows] = convolution %x[rows], a
                                          if it is due: %2[rows] = convolution ring[rows], b
"""

from collections.abc import Sequence
from functools import partial, reduce

from rushlight.c.depth_first.chains import BandRun, Chain, Link
from rushlight.c.depth_first.choice import choose_chains
from rushlight.c.depth_first.stages import Read, kind_for_rows
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.types import INDEX, compact, resized
from rushlight.targets import Target


def run_depth_first(program: Program, target: Target, max_scratch: int | None) -> Program:
    """Comes as near to `max_scratch` as it can. Without that, it takes only what costs no time."""
    chains = choose_chains(program, target, max_scratch)
    return _ChainRewriter(chains).program(program) if chains else program


class _ChainRewriter(Rewriter):
    """Builds a chain in place of its last operation. The copies of the others go unread."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        super().__init__()
        self.chains = {chain.links[-1].stage.value.operation: chain for chain in chains}

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if operation not in self.chains:
            return super().copy(operation, operands)
        chain = self.chains[operation]

        def start(link: Link) -> Value:
            stage = link.stage
            if chain.overwrites and link is chain.links[-1]:
                return self.value(chain.overwrites)
            shape = resized(stage.value.shape, stage.axis, link.held_rows)
            return self.b.full(shape, 0 if link.fill is None else link.fill, stage.value.dtype)

        def body(trip: Value, *carries: Value) -> list[Value]:
            return _Trip(self, chain, trip).run(carries)

        return self.b.repeat(chain.trips, list(map(start, chain.links)), body)[-1:]


class _Trip:
    """Builds the body of one chain's loop, whose carries are the rings and then the result."""

    def __init__(self, rewriter: Rewriter, chain: Chain, trip: Value) -> None:
        self.b, self.outer, self.chain, self.trip = rewriter.b, rewriter.value, chain, trip
        self.rings: dict[Value, Value] = {}
        """The ring of each stage that has been built, keyed by its value in the old program."""
        self.overwritten: dict[Value, Value] = {}

    def run(self, carries: Sequence[Value]) -> list[Value]:
        chain = self.chain
        for link, held in zip(chain.links, carries, strict=True):
            if operation := link.stage.value.operation:
                self.b.origin = operation.origin
            for run in link.runs(chain.band_rows):
                if chain.overwrites:
                    is_last = link is chain.links[-1]
                    self.overwritten[chain.overwrites] = held if is_last else carries[-1]
                held = self.when_due(link, run, held)
            self.rings[link.stage.value] = held
        return list(self.rings.values())

    def when_due(self, link: Link, run: BandRun, held: Value) -> Value:
        b, trip, period = self.b, self.trip, link.period
        first, last = (link.delay + band * period for band in (run.bands[0], run.bands[-1]))
        tests = [b.apply("less_equal", first, trip)] if first else []
        if last < self.chain.trips - 1:
            tests.append(b.apply("less_equal", trip, last))
        if period > 1 and first < last:
            tests.append(b.apply("equal", b.apply("fmod", trip, period), first % period))
        due = reduce(partial(b.apply, "and"), tests, b.constant(True))
        return b.branch(due, lambda: [self.advance(link, run, held)], lambda: [held])[0]

    def advance(self, link: Link, run: BandRun, held: Value) -> Value:
        """Puts one band in its place."""
        b, stage, band_rows = self.b, link.stage, self.chain.band_rows

        def put(rows: Value, offset: int) -> Value:
            where = Read(stage.value, stage.axis, offset=offset)
            places = self.places(link, run, where, rows.shape[stage.axis], link.held_rows)
            return b.scatter(held, stage.axis, places, rows, unique=True)

        if run.rows:
            held = put(self.compute(link, run), 0)
        if link.fill is not None and run.rows < band_rows:
            shape = resized(held.shape, stage.axis, band_rows - run.rows)
            held = put(b.full(shape, link.fill, held.dtype), run.rows)
        return held

    def compute(self, link: Link, run: BandRun) -> Value:
        b, stage = self.b, link.stage
        made: dict[Read, Value] = {}

        def rows(read: Read) -> Value:
            return made.get(read) or self.load(link, run, read)

        for read, operands in stage.fused.items():
            assert read.axis is not None and read.source.operation
            b.origin, given = read.source.operation.origin, list(map(rows, operands))
            kind = kind_for_rows(read.source, read.axis, read.rows_for(run.rows))
            made[read] = b.emit(kind, *given) if kind else given[0]
        return rows(Read(stage.value, stage.axis))

    def load(self, link: Link, run: BandRun, read: Read) -> Value:
        old, axis, count = read.source, read.axis, read.rows_for(run.rows)
        if axis is None:
            return self.outer(old)
        x = self.rings.get(old) or self.overwritten.get(old) or self.outer(old)
        if x.is_constant and old.data is not None and compact(old.data).shape[axis] == 1:
            return self.b.slice(x, axis, 0, count)
        return self.b.gather(x, axis, self.places(link, run, read, count, x.shape[axis]))

    def places(self, link: Link, run: BandRun, read: Read, count: int, length: int) -> Value:
        """Where the rows of this trip's band lie, in a ring or a whole tensor of this length."""
        b, step = self.b, self.chain.band_rows * read.stride
        starts = [band * step + read.offset for band in run.bands]
        heads = {start % length for start in starts}
        if len(heads) == 1:
            head = b.constant(starts[0] % length, INDEX)
        else:
            band = b.apply("add", self.trip, -link.delay)
            band = b.apply("quotient", band, link.period) if link.period > 1 else band
            head = b.apply("multiply", band, step)
            if starts[0] >= 0 and starts[-1] < length:
                head = b.apply("add", head, read.offset)
            else:
                head = b.apply("fmod", b.apply("add", head, read.offset % length), length)
        places = b.apply("add", head, b.arange(count))
        return b.apply("wrap", places, length) if max(heads) + count > length else places
