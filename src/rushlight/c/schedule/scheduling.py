"""Orders the steps of one region. In falling order of importance:

1. Checks and partitions go before the first write to state, so that a failure leaves it as it was.
2. Readers of a buffer go before a step that could overwrite it in place.
3. A step that frees as much memory as it takes goes as soon as it can.
4. The rest keeps the model's order, or goes depth first if that needs less memory.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rushlight.c.schedule.steps import (
    Assertion,
    BranchStep,
    ExternalCall,
    Kernel,
    Moves,
    Step,
    leaves,
    map_steps,
    reads_of,
    writes_of,
)
from rushlight.ir.program import Value

LARGEST_COPIED_FOR_A_CHECK = 1024
"""State of more bytes is updated in place even if a check depends on the update."""


@dataclass(frozen=True, eq=False)
class Task:
    """The steps of one operation, which stay together."""

    steps: Sequence[Step]
    reads: tuple[Value, ...]
    defines: tuple[Value, ...]
    updates: tuple[Value, ...]
    """The buffers that it moves from, which it could change in place."""
    after: tuple["Task", ...]
    """The tasks that must run before its effects happen."""

    @staticmethod
    def of(steps: Sequence[Step], after: tuple["Task", ...] = ()) -> "Task":
        inner = list(leaves(steps))
        defines = dict.fromkeys(value for leaf in inner for value in writes_of(leaf))
        reads = dict.fromkeys(v for leaf in inner for v in reads_of(leaf) if v not in defines)
        moves = (move for leaf in inner if isinstance(leaf, Moves) for move in leaf.moves)
        updates = dict.fromkeys(move.source for move in moves if move.source in reads)
        return Task(steps, tuple(reads), tuple(defines), tuple(updates), after)

    @property
    def checks(self) -> list[Kernel]:
        """Its assertion, or else its TOSA partitions, whose device may fail."""
        first = self.steps[0]
        if isinstance(first, Kernel) and isinstance(first.work, Assertion):
            return [first]
        kernels = (leaf for leaf in leaves(self.steps) if isinstance(leaf, Kernel))
        return [kernel for kernel in kernels if _runs_partition(kernel)]


def _runs_partition(kernel: Kernel) -> bool:
    return isinstance(kernel.work, ExternalCall) and kernel.work.partition is not None


def schedule(tasks: Sequence[Task], ending: Sequence[Step], state: tuple[Value, ...]) -> list[Step]:
    """`ending` moves the region's results out. A failed check should leave `state` alone."""
    graph = _Graph(tasks, ending)
    early = graph.early_checks(state) if state else []
    urgent = graph.ancestors(early)
    roots = [task for task in tasks if not graph.followers[task]]
    orders = [graph.order(preferred, set(urgent)) for preferred in (tasks, graph.ancestors(roots))]
    _, order = min(orders, key=lambda tried: tried[0])
    checks = {kernel for task in early for kernel in task.checks}

    def protecting(step: Kernel | Moves) -> Step:
        if isinstance(step, Kernel) and step in checks:
            return replace(step, protected_state=state)
        return step

    return [*map_steps([step for task in order for step in task.steps], protecting), *ending]


class _Graph:
    def __init__(self, tasks: Sequence[Task], ending: Sequence[Step]) -> None:
        self.tasks = tasks
        self.producer = {value: task for task in tasks for value in task.defines}
        self.readers: dict[Value, list[Task]] = defaultdict(list)
        self.followers: dict[Task, list[Task]] = defaultdict(list)
        for task in tasks:
            for value in task.reads:
                self.readers[value].append(task)
            for earlier in self.needs(task):
                self.followers[earlier].append(task)
        moves = [move for step in ending if isinstance(step, Moves) for move in step.moves]
        self.results = {move.source for move in moves}
        self.overwrites = {task: list(task.updates) for task in tasks}
        for move in moves:
            if move.source in self.producer:
                self.overwrites[self.producer[move.source]].append(move.destination)

    def needs(self, task: Task) -> list[Task]:
        producers = (self.producer[value] for value in task.reads if value in self.producer)
        return list(dict.fromkeys([*task.after, *producers]))

    def ancestors(self, tasks: Iterable[Task]) -> list[Task]:
        """The tasks and all that they need, depth first."""
        done: dict[Task, None] = {}
        pending = [(task, False) for task in reversed(list(tasks))]
        while pending:
            task, expanded = pending.pop()
            if expanded:
                done[task] = None
            elif task not in done:
                pending += [(task, True), *((each, False) for each in reversed(self.needs(task)))]
        return list(done)

    def early_checks(self, state: Sequence[Value]) -> list[Task]:
        large = {value for value in state if value.type.nbytes > LARGEST_COPIED_FOR_A_CHECK}
        late: set[Task] = set()
        for task in self.tasks:
            branches = isinstance(task.steps[-1], BranchStep)
            if not large.isdisjoint(self.overwrites[task] if branches else task.updates):
                late.add(task)
            if not late.isdisjoint(self.needs(task)):
                late.add(task)
        return [task for task in self.tasks if task.checks and task not in late]

    def order(self, preferred: Sequence[Task], urgent: set[Task]) -> tuple[int, list[Task]]:
        """The peak of live bytes, and a valid order that stays near the preferred one."""
        rank = {task: number for number, task in enumerate(preferred)}
        waiting = {task: len(self.needs(task)) for task in self.tasks}
        unread = Counter({value: len(readers) for value, readers in self.readers.items()})

        def size(value: Value) -> int:
            counted = value in self.producer and value in self.readers and value not in self.results
            return value.type.nbytes if counted else 0

        def freed(task: Task) -> int:
            return sum(size(value) for value in task.reads if unread[value] == 1)

        def priority(task: Task) -> tuple[bool, bool, bool, int]:
            blocked = any(unread[value] > (value in task.reads) for value in self.overwrites[task])
            grows = sum(map(size, task.defines)) > freed(task)
            return task not in urgent, blocked, grows, rank[task]

        # A priority only ever improves, so a task is simply queued again when it may have.
        watchers: dict[Value, list[Task]] = defaultdict(list)
        for task in self.tasks:
            for value in (*task.reads, *self.overwrites[task]):
                watchers[value].append(task)
        ready = sorted(priority(task) for task in self.tasks if not waiting[task])
        order: list[Task] = []
        live = peak = 0
        while ready:
            task = preferred[heapq.heappop(ready)[-1]]
            if waiting[task]:
                continue
            waiting[task] = -1
            order.append(task)
            live += sum(map(size, task.defines))
            peak, live = max(peak, live), live - freed(task)
            unread.subtract(task.reads)
            for follower in self.followers[task]:
                waiting[follower] -= 1
            affected = (each for v in task.reads if unread[v] <= 1 for each in watchers[v])
            for other in (*self.followers[task], *affected):
                if not waiting[other]:
                    heapq.heappush(ready, priority(other))
        return peak, order
