"""Replays a plan and verifies every read. It runs on every compile.

It shares nothing with the analyses that made the plan: it knows no lifetimes, only which buffers
each range of bytes holds. It follows both arms of a branch, two trips of a loop, and two calls.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rushlight.c.memory.planning import SCRATCH, STATE, Plan
from rushlight.c.schedule.steps import (
    BranchStep,
    Compute,
    Condition,
    Kernel,
    LoopStep,
    Moves,
    Step,
    reads_of,
    source_of,
)
from rushlight.ir.program import Value


class UnsafePlan(Exception):
    """The plan would compute something else than the program. That is a fault in the compiler."""


class _Range(NamedTuple):
    area: str
    start: int
    stop: int

    def overlaps(self, other: "_Range") -> bool:
        return self.area == other.area and self.start < other.stop and other.start < self.stop


Memory = dict[_Range, frozenset[Value]]


def check(plan: Plan, parameters: Collection[Value], results: Collection[Value]) -> None:
    """`parameters` are there when a call starts, and `results` must be when it ends."""
    replay = _Replay(plan)
    for value, place in plan.places.items():
        overflows = place.area == SCRATCH and replay.range(value).stop > plan.scratch_bytes
        if overflows or place.offset % value.dtype.itemsize:
            raise UnsafePlan(f"{value.type} is misaligned or outside the arena")
    memory: Memory = {}
    for call in range(2):
        memory = {where: held for where, held in memory.items() if where.area == STATE}
        for value in parameters:
            if not call or plan.places[value].area != STATE:
                replay.write(memory, replay.range(value), frozenset([value]))
        memory = replay.steps(plan.steps, memory)
        for value in (*parameters, *results):
            replay.read(memory, value, "the end of the call")


class _Replay:
    def __init__(self, plan: Plan) -> None:
        self.places = plan.places

    def range(self, value: Value) -> _Range:
        place = self.places[value]
        return _Range(place.area, place.offset, place.offset + value.type.nbytes)

    def read(self, memory: Memory, value: Value, reader: str) -> None:
        if value not in memory.get(self.range(value), ()):
            raise UnsafePlan(f"{reader} reads {value.type} where something else lies")

    def write(self, memory: Memory, where: _Range, held: frozenset[Value]) -> None:
        if where not in memory:  # the ranges in memory never overlap
            for other in [other for other in memory if other.overlaps(where)]:
                del memory[other]
        memory[where] = held

    def steps(self, steps: Sequence[Step], memory: Memory) -> Memory:
        for step in steps:
            match step:
                case Kernel():
                    self.kernel(step, memory)
                case Moves():
                    self.moves(step, memory)
                case BranchStep(test, then, otherwise):
                    self.test(test, memory)
                    memory = _common(self.steps(then, dict(memory)), self.steps(otherwise, memory))
                case LoopStep():
                    memory = self.loop(step, memory)
        return memory

    def test(self, test: Condition, memory: Memory) -> None:
        self.read(memory, test.predicate, test.origin.label or "a test")

    def loop(self, loop: LoopStep, memory: Memory) -> Memory:
        exits = []
        for trip in range(3):
            memory = self.steps(loop.head, memory)
            self.test(loop.test, memory)
            exits.append(dict(memory))
            if trip < 2:
                memory = self.steps(loop.body, memory)
        return _common(*exits)

    def kernel(self, kernel: Kernel, memory: Memory) -> None:
        name, work = kernel.origin.label or "a kernel", kernel.work
        for value in reads_of(kernel):
            self.read(memory, value, name)
        for output in kernel.writes:
            where = self.range(output)
            endangered = [
                *kernel.random_reads,
                *(other for other in kernel.writes if other is not output),
            ]
            for load in kernel.elementwise_loads:
                assert isinstance(work, Compute)
                same_width = load.dtype.itemsize == output.dtype.itemsize
                same_start = self.range(source_of(load)).start == where.start
                if not (same_width and same_start and load.position is work.position):
                    endangered.append(source_of(load))
            if any(self.range(value).overlaps(where) for value in endangered):
                raise UnsafePlan(f"{name} overwrites what it has yet to read")
            self.write(memory, where, frozenset([output]))

    def moves(self, step: Moves, memory: Memory) -> None:
        for destination, source in step.copies:
            to, origin = self.range(destination), self.range(source)
            if to.overlaps(origin) or to.stop - to.start != origin.stop - origin.start:
                raise UnsafePlan(f"a copy of {source.type} overlaps or changes size")
            self.write(memory, to, memory.get(origin, frozenset()))
        # A move that nothing reads may lose its value, so only a later read of it is a fault.
        assigned = frozenset(move.destination for move in step.moves)
        arrived = [
            move.destination
            for move in step.moves
            if move.source in memory.get(self.range(move.destination), ())
        ]
        # A range goes on holding only the buffers that live there, as they are from now on.
        for where in {self.range(v) for v in (*assigned, *(to for to, _ in step.copies))}:
            if where in memory:
                living = frozenset(v for v in memory[where] if self.range(v) == where)
                memory[where] = living - assigned
        for value in arrived:
            memory[self.range(value)] |= {value}


def _common(first: Memory, *others: Memory) -> Memory:
    """What memory holds on every one of several paths through the program."""
    return {
        where: held.intersection(*(other[where] for other in others))
        for where, held in first.items()
        if all(where in other for other in others)
    }
