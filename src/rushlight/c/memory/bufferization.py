"""Removes every move that `storage.sharing` proves needless, and runs kernels in place."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from rushlight.bundle.report import Copy
from rushlight.c.schedule.steps import (
    Assertion,
    BranchStep,
    Compute,
    Kernel,
    Leaf,
    LoopStep,
    Move,
    Moves,
    Step,
    leaves,
    map_steps,
    reads_of,
    source_of,
    writes_of,
)
from rushlight.ir.program import Value
from rushlight.storage import liveness
from rushlight.storage.liveness import Access
from rushlight.storage.moves import sequence_moves
from rushlight.storage.sharing import Conflict, Obstacle, Sharing


@dataclass(frozen=True)
class Buffered:
    steps: Sequence[Step]
    """The steps, with the copies of each `Moves` filled in."""
    owners: dict[Value, Value]
    """For each buffer, the one whose memory it uses."""
    copies: tuple[Copy, ...]


def bufferize(
    steps: Sequence[Step], inputs: Collection[Value], results: Collection[Value]
) -> Buffered:
    """The caller provides the memory of `inputs`, which are never written, and of `results`."""
    every = list(leaves(steps))
    described = records(steps, lambda leaf: [_access(leaf)])
    sharing = Sharing(described, results=results, fixed=results, read_only=inputs)
    conflicts = {}
    for move in _by_cost(steps):
        conflicts[move] = sharing.join(move.destination, move.source)
    for leaf in every:
        if isinstance(leaf, Kernel) and isinstance(leaf.work, Compute):
            for value in _aligned(leaf):
                sharing.join(leaf.work.output, value)

    owners: dict[Value, Value] = {}
    for value in (*inputs, *results, *(v for leaf in every for v in writes_of(leaf))):
        owner = sharing.owner(value)
        assert isinstance(owner, Value)
        owners[value] = owner

    def temporary(saved: Value) -> Value:
        made = Value(saved.type)
        owners[made] = made
        return made

    def ordered(step: Kernel | Moves) -> Step:
        if isinstance(step, Kernel):
            return step
        pairs = [(owners[move.destination], owners[move.source]) for move in step.moves]
        return replace(step, copies=tuple(sequence_moves(pairs, temporary)))

    copies = (
        Copy(move.purpose, move.source.type.nbytes, _reason(conflict, every), leaf.origin)
        for leaf in every
        if isinstance(leaf, Moves)
        for move in leaf.moves
        if (conflict := conflicts[move])
    )
    return Buffered(map_steps(steps, ordered), owners, tuple(copies))


def records(
    steps: Sequence[Step], describe: Callable[[Leaf], list[Access]]
) -> list[liveness.Record]:
    """The steps as the reads and writes that the liveness analysis in `storage` takes."""
    made: list[liveness.Record] = []
    for step in steps:
        match step:
            case BranchStep(test, then, otherwise):
                arms = records(then, describe), records(otherwise, describe)
                made += [*describe(test), liveness.Branch(arms)]
            case LoopStep(head, test, body):
                first = [*records(head, describe), *describe(test)]
                made.append(liveness.Loop(first, records(body, describe)))
            case _:
                made += describe(step)
    return made


def _access(leaf: Leaf) -> Access:
    reads, writes = reads_of(leaf), tuple(writes_of(leaf))
    aligned = [*_aligned(leaf), *leaf.updated] if isinstance(leaf, Kernel) else reads
    return Access(tuple(set(reads).difference(aligned)), writes, tuple(aligned))


def _aligned(kernel: Kernel) -> list[Value]:
    """The buffers that the kernel reads only at the position that it then writes."""
    if not isinstance(store := kernel.work, Compute):
        return []
    output, elsewhere = store.output, set(kernel.random_reads)
    for load in kernel.elementwise_loads:
        source = source_of(load)
        alike = (source.size, source.dtype.itemsize) == (output.size, output.dtype.itemsize)
        if not alike or load.position is not store.position:
            elsewhere.add(source)
    return [value for value in map(source_of, kernel.elementwise_loads) if value not in elsewhere]


def _by_cost(steps: Sequence[Step]) -> list[Move]:
    """Large moves and those in loops come first. In a tie, state comes before an output."""

    def costs(steps: Sequence[Step], runs: int) -> Iterator[tuple[int, Move]]:
        for step in steps:
            if isinstance(step, Moves):
                yield from ((runs * move.source.type.nbytes, move) for move in step.moves[::-1])
            elif isinstance(step, BranchStep):
                yield from costs([*step.then, *step.otherwise], runs)
            elif isinstance(step, LoopStep):
                yield from costs([*step.head, *step.body], runs * 8)

    return [move for _, move in sorted(costs(steps, 1), key=lambda pair: -pair[0])]


def _reason(conflict: Conflict, every: Sequence[Leaf]) -> str:
    if conflict.obstacle is Obstacle.READ_ONLY:
        return "it starts from an input, which is never written"
    if conflict.step is None:
        return "the same value is also another argument or state"
    if not 0 <= conflict.step < len(every) or isinstance(leaf := every[conflict.step], Moves):
        return "the old value and the new are both results"
    if isinstance(leaf, Kernel) and isinstance(leaf.work, Assertion):
        return f"the state must survive the check of {leaf.origin.label or 'an index'}"
    return f"{leaf.origin.label or 'a later step'} needs the old value beside the new"
