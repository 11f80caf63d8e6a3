"""Cuts each region into the cheapest chains that keep its scratch within a limit.

The scratch is an estimate: the bytes that are live if the kernels run in the program's order.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from rushlight.c.depth_first.chains import Chain, ChainGraph
from rushlight.c.depth_first.costs import added_cycles, leaves_cache, work_cycles
from rushlight.c.depth_first.stages import ROWS, Stage, Stages
from rushlight.c.schedule.fusion import stored_values, without_reshape
from rushlight.ir import kinds
from rushlight.ir.program import Operation, Program, Region, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.targets import Target

_MOST_KERNELS = 12
"""The most kernels in one chain."""
_BAND_ROWS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256, 1024)
_SMALL_TENSOR = 16 * 1024
"""Unless it is asked to, a small core spends flash on loops only for larger tensors than this,
and only until its scratch is this small."""
_FREE_SHARE = 0.02
"""A chain that adds no more than this to its own time counts as free."""
_WORTHWHILE = 0.75
"""Free chains still cost flash, so they must bring the scratch down to this share of it."""


@dataclass(frozen=True)
class _Option:
    """A way to run the kernels from number `first` up to some other."""

    first: int
    peak_bytes: int
    cycles: float = 0
    chain: Chain | None = None


def choose_chains(program: Program, target: Target, max_scratch: int | None) -> list[Chain]:
    if max_scratch is None and not _may_gain(program, target):
        return []
    chains: list[Chain] = []
    for method in program.methods:
        body = method.body
        chooser = _Chooser(body, Stages(stored_values(body)), target, max_scratch)
        chains += chooser.region(body, set(map(without_reshape, body.results)), 0)
    return chains


def _may_gain(program: Program, target: Target) -> bool:
    if any(isinstance(each.kind, kinds.Unpack) for each in program.walk()):
        return False  # every band would run, whatever the actual size
    sliding = (op for op in program.walk() if isinstance(op.kind, kinds.Convolution | kinds.Pool))
    sizes = (
        max(op.operands[0].size, op.result.size) * op.operands[0].dtype.itemsize for op in sliding
    )
    largest = max(sizes, default=0)
    return leaves_cache(largest, target) if target.is_large_core else largest > _SMALL_TENSOR


class _Timeline:
    """The kernels of one region, numbered in order, and what is in scratch while each runs."""

    def __init__(self, region: Region, stages: Stages, provided: Collection[Value]) -> None:
        self.kernels = [
            each
            for each in region.operations
            if each.regions or each.must_run or any(v in stages.stored for v in each.results)
        ]
        self.numbers = {v: n for n, each in enumerate(self.kernels) for v in each.results}
        self.sizes = {v: v.type.nbytes for v in self.numbers if v not in provided}
        self.inputs = [stages.loaded_by(each) for each in self.kernels]
        self.readers: dict[Value, list[int]] = defaultdict(list)
        ending = [source for value in region.results for source in stages.sources(value)]
        for number, inputs in enumerate([*self.inputs, ending]):
            for value in inputs:
                self.readers[value].append(number)
        self.live_before = [0]
        for number, each in enumerate(self.kernels):
            made = sum(self.sizes.get(v, 0) for v in each.results if self.readers[v])
            freed = sum(self.sizes[v] for v in self.inputs[number] if self.ends_by(v, number))
            self.live_before.append(self.live_before[-1] + made - freed)

    def ends_by(self, value: Value, number: int) -> bool:
        """Whether it is in scratch, and no kernel after this one reads it."""
        return value in self.sizes and self.readers[value][-1] <= number

    def made_by(self, number: int) -> int:
        return sum(self.sizes.get(value, 0) for value in self.kernels[number].results)


class _Chooser:
    def __init__(
        self, body: Region, stages: Stages, target: Target, max_scratch: int | None
    ) -> None:
        self.stages, self.target, self.max_scratch = stages, target, max_scratch
        self.order = {operation: number for number, operation in enumerate(body.walk(), 1)}
        self.by_value: dict[Value, Stage] = {}
        if max_scratch is not None:
            self.limit: float = max_scratch
        else:
            self.limit = inf if target.is_large_core else _SMALL_TENSOR

    def region(self, region: Region, provided: Collection[Value], outer_bytes: int) -> list[Chain]:
        """The caller has memory for what is `provided`, and `outer_bytes` are live all along."""
        timeline, chains = _Timeline(region, self.stages, provided), []
        peaks = []
        for number, kernel in enumerate(timeline.kernels):
            self.find_stage(kernel)
            peaks.append(self.alone(timeline, number))
            for inner in kernel.regions:
                results = map(without_reshape, inner.results)
                stand_in = set(results) if isinstance(kernel.kind, kinds.If) else set()
                chains += self.region(inner, stand_in, outer_bytes + peaks[-1])
        limit = self.limit - outer_bytes
        # Only a chain that takes in one of these kernels can be of use.
        pressed = [
            peak > limit or leaves_cache(timeline.made_by(number), self.target)
            for number, peak in enumerate(peaks)
        ]
        options = [[_Option(number, peak)] for number, peak in enumerate(peaks)]
        for last, ways in enumerate(options):
            for first in range(max(last + 1 - _MOST_KERNELS, 0), last + 1):
                if any(pressed[first : last + 1]):
                    ways += self.chained(timeline, first, last)
        least, _ = _best_path(options, lambda before, option: max(before, option.peak_bytes))
        limit = max(limit, least)
        if self.max_scratch is None and _WORTHWHILE * max(peaks, default=0) < limit < inf:
            return chains
        _, path = _best_path(
            options, lambda before, each: before + each.cycles if each.peak_bytes <= limit else inf
        )
        return [*chains, *(option.chain for option in path if option.chain)]

    def find_stage(self, kernel: Operation) -> None:
        """Prefers the axis along which the stages before it have their rows."""
        if len(kernel.results) != 1:
            return

        def crossings(stage: Stage) -> int:
            earlier = ((self.by_value.get(read.source), read) for read in stage.reads)
            return sum(each.axis != read.axis for each, read in earlier if each)

        value = kernel.result
        axes = sorted((n for n in range(value.rank) if value.shape[n] > 1), key=ROWS.__ne__)
        if found := [stage for axis in axes if (stage := self.stages.along(value, axis))]:
            self.by_value[value] = min(found, key=crossings)

    def alone(self, timeline: _Timeline, number: int) -> int:
        """The scratch while a kernel runs outside any chain."""
        kernel, made = timeline.kernels[number], timeline.made_by(number)
        reused: list[Value] = []
        if isinstance(kernel.kind, kinds.While):
            reused += kernel.operands
        elif has_trait(kernel.kind, Trait.UPDATE):
            reused += kernel.operands[:1]
        elif kernel.results and (stage := self.by_value.get(kernel.results[0])):
            reused += [v for v in _aligned_inputs(stage) if timeline.ends_by(v, number)][:1]
        spared = sum(v.type.nbytes for v in set(reused) if timeline.ends_by(v, number))
        return timeline.live_before[number] + max(made - spared, 0)

    def chained(self, timeline: _Timeline, first: int, last: int) -> Iterator[_Option]:
        """The chains from kernel `first` to `last`. Unrelated kernels in between run earlier."""
        if not (graph := self.graph(timeline, first, last)):
            return
        stages, result = graph.stages, graph.stages[-1]
        members = {timeline.numbers.get(stage.value, -1) for stage in stages if stage.fused}
        others = (number for number in range(first, last) if number not in members)
        live = timeline.live_before[first] + sum(map(timeline.made_by, others))
        dead = (v for v in graph.inputs if timeline.ends_by(v, last) and graph.can_overwrite(v))
        reusable = [*dead][:1] if timeline.made_by(last) else []
        work = sum(work_cycles(stage, self.target) for stage in stages)
        for rows in (rows for rows in _BAND_ROWS if 2 * rows <= result.height):
            for overwrites in (None, *reusable):
                chain = graph.chain(rows, overwrites)
                # In place, a band may have to wait until its stage has read the rows it replaces.
                made = rows * result.row_bytes if overwrites else timeline.made_by(last)
                cycles = added_cycles(chain, self.target)
                if self.max_scratch is not None or cycles <= _FREE_SHARE * work:
                    yield _Option(first, live + chain.ring_bytes + made, cycles, chain)

    def graph(self, timeline: _Timeline, first: int, last: int) -> ChainGraph | None:
        """The last kernel, with all that it reads by rows from the first one on."""
        results = timeline.kernels[last].results
        if not results or results[0] not in self.by_value:
            return None
        pending = [self.by_value[results[0]]]
        found, members = {results[0]: pending[0]}, {last}
        while pending:
            for read in pending.pop().reads:
                value, number = read.source, timeline.numbers.get(read.source, -1)
                if value in found or read.axis is None:
                    continue
                if number >= first and value in self.by_value:
                    found[value] = self.by_value[value]
                    members.add(number)
                elif read.fill is not None:
                    found[value] = self.stages.padded(value, read.axis)
                else:
                    continue
                pending.append(found[value])
        inner = (timeline.kernels[number].result for number in members - {last})
        if first not in members or any(not members.issuperset(timeline.readers[v]) for v in inner):
            return None
        graph = ChainGraph(sorted(found.values(), key=self.position))
        return graph if graph.is_valid else None

    def position(self, stage: Stage) -> int:
        return self.order[stage.value.operation] if stage.value.operation else 0


def _aligned_inputs(stage: Stage) -> list[Value]:
    """The inputs of the result's type that the stage reads only pointwise, and can overwrite."""
    moved = set()
    for read, operands in reversed(stage.fused.items()):
        if read.source in moved or not has_trait(read.source.kind, Trait.POINTWISE):
            moved |= {operand.source for operand in operands}
    alike = (read.source for read in stage.reads if read.source.type == stage.value.type)
    return [value for value in alike if value not in moved]


def _best_path(
    options: Sequence[Sequence[_Option]], extended: Callable[[float, _Option], float]
) -> tuple[float, list[_Option]]:
    """The lowest-scoring options that cover each kernel once. `options[n]` end at kernel `n`."""
    scores: list[float] = [0]
    chosen = []
    for ways in options:
        chosen.append(min(ways, key=lambda option: extended(scores[option.first], option)))
        scores.append(extended(scores[chosen[-1].first], chosen[-1]))
    path, stop = [], len(options)
    while stop:
        path.append(chosen[stop - 1])
        stop = path[-1].first
    return scores[-1], path
