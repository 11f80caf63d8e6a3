"""A phase is the model's Python state between two calls, less the values of tensors and counters.

Which numbers are counters, and which paths hold one tensor, is learnt from the calls traced so far.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch

from rushlight.capture.heap.python_model import PythonModel
from rushlight.capture.heap.snapshots import Snapshot
from rushlight.capture.tracing import counters
from rushlight.capture.tracing.dependence import storage_of
from rushlight.capture.tracing.traces import HeapSlot, Trace
from rushlight.errors import Origin
from rushlight.graph.ties import identity, overlap
from rushlight.graph.torch_internals import FakeTensor

_VALUES_OF_A_COUNTER = 3
"""A number that takes this many values is a counter. With fewer, each value is a phase."""


@dataclass(frozen=True)
class Phase:
    """Calls from equal phases give the same trace."""

    differences: frozenset[tuple[str, Hashable]]
    """From the original heap, by path."""
    snapshot: Snapshot = field(compare=False)
    slots: dict[str, HeapSlot] = field(compare=False)


class Knowledge:
    """What the traces so far have shown about a model. It only ever grows."""

    def __init__(self, model: PythonModel, shared_state: Collection[str]) -> None:
        """`shared_state` names buffers that methods from elsewhere write."""
        self.reassigned: set[str] = set()
        self.written: dict[str, Origin] = {}
        self.misused: dict[str, str] = {}
        """Numbers that could not be traced as counters, each with where and why, and a fix."""
        self.keeps_ties = False
        """Whether paths that are assigned one tensor must go on sharing it.

        Until a write in place shows otherwise, each has its own copy, which needs fewer phases.
        """
        self._model, self._original = model, model.heap.original
        self._changing_names = set(shared_state)
        self._seen: dict[Hashable, dict[Snapshot, dict[str, Hashable]]] = defaultdict(dict)
        """For each outline of the heap, the numbers that each snapshot of it has changed."""

    def learn(self, trace: Trace) -> None:
        self.reassigned |= trace.reassigned
        self.written = trace.written | self.written
        self._changing_names.update(map(self._model.name, [*trace.reassigned, *trace.written]))
        if trace.after:
            self.note_numbers(trace.after)

    def note_numbers(self, snapshot: Snapshot) -> None:
        self._seen[self._outline(snapshot)][snapshot] = self._changed_numbers(snapshot)

    def give_up_counters(self, paths: Collection[str], reason: str) -> None:
        self.misused |= dict.fromkeys(paths, reason)
        self._seen.clear()

    def constant(self, path: str) -> torch.Tensor | None:
        """The tensor at a path, if no call is known to change it."""
        is_changing = self._model.name(path) in self._changing_names
        return None if is_changing else self._original.tensors.get(path)

    def phase_of(self, snapshot: Snapshot) -> Phase:
        outline = self._outline(snapshot)
        slots = self._tensor_slots(snapshot) | self._counter_slots(snapshot, outline)
        numbers = {p: v for p, v in self._changed_numbers(snapshot).items() if p not in slots}
        ties = {p: slot for p, slot in slots.items() if slot.is_number or slot.leader != p}
        return Phase(frozenset([*outline, *numbers.items(), *ties.items()]), snapshot, slots)

    def examples(self, phase: Phase) -> dict[str, torch.Tensor]:
        """An example tensor for each group of paths that hold one value, by its first path."""
        found = {}
        for path, slot in phase.slots.items():
            if slot.leader == path:
                is_new = slot.is_number or path in self.reassigned
                own = None if is_new else self._original.tensors.get(path)
                found[path] = torch.empty(slot.shape, dtype=slot.dtype) if own is None else own
        return found

    def _outline(self, snapshot: Snapshot) -> frozenset[tuple[str, Hashable]]:
        original = self._original.outline
        return frozenset(
            (path, outline)
            for path, outline in snapshot.outline.items()
            if original.get(path) != outline
        )

    def _changed_numbers(self, snapshot: Snapshot) -> dict[str, Hashable]:
        original = self._original.numbers
        return {
            path: number.node.expr if isinstance(number, counters.SYMBOLIC) else repr(number)
            for path, number in snapshot.numbers.items()
            if isinstance(number, counters.SYMBOLIC) or repr(number) != repr(original.get(path))
        }

    def _tensor_slots(self, snapshot: Snapshot) -> dict[str, HeapSlot]:
        leaders: dict[Hashable, str] = {}
        slots = {}
        for path, tensor in snapshot.tensors.items():
            is_apart = path in self.reassigned and not self.keeps_ties
            leader = path if is_apart else leaders.setdefault(_identity(tensor), path)
            slots[path] = HeapSlot(tensor.dtype, tuple(tensor.shape), leader)
        return slots

    def _counter_slots(self, snapshot: Snapshot, outline: Hashable) -> dict[str, HeapSlot]:
        """Counters that have always been equal are one, so that one test decides them all."""
        seen = [*self._seen[outline].values(), self._changed_numbers(snapshot)]
        changed = {path for numbers in seen for path in numbers}
        leaders: dict[Hashable, str] = {}
        slots = {}
        for path in filter(changed.__contains__, snapshot.numbers):
            values = tuple(each.get(path, repr(self._original.numbers.get(path))) for each in seen)
            is_symbolic = not all(isinstance(value, str) for value in values)
            varies = len(set(values)) >= _VALUES_OF_A_COUNTER and path not in self.misused
            if is_symbolic or varies:
                dtype = counters.dtype_of(snapshot.numbers[path])
                leader = leaders.setdefault((dtype, values), path)
                slots[path] = HeapSlot(dtype, (), leader, is_number=True)
        return slots


def sharing_memory(phase: Phase, paths: Collection[str]) -> Iterator[tuple[str, str]]:
    """The pairs of these paths that have elements in common, though their slots are apart."""
    by_storage = defaultdict(list)
    for path, tensor in phase.snapshot.tensors.items():
        if path in paths and type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor):
            by_storage[storage_of(tensor)].append(path)
    for group in (group for group in by_storage.values() if len(group) > 1):
        tensors = {path: phase.snapshot.tensors[path] for path in group}
        memory = torch.empty(tensors[group[0]].untyped_storage().nbytes(), dtype=torch.uint8)
        views = {path: _view_of(memory, tensor) for path, tensor in tensors.items()}
        for first, second in combinations(group, 2):
            are_apart = phase.slots[first].leader != phase.slots[second].leader
            if are_apart and overlap(views[first], views[second]):
                yield first, second


def _view_of(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The elements of `memory` that `like` has of its own storage. All, if that varies."""
    layout: Any = like.storage_offset(), like.shape, like.stride()
    if not all(type(number) is int for number in (layout[0], *layout[1], *layout[2])):
        return memory
    return torch.empty(0, dtype=like.dtype).set_(memory.untyped_storage(), *layout)


def _identity(tensor: torch.Tensor) -> Hashable:
    if type(tensor) is not FakeTensor:
        return identity(tensor)
    return (
        storage_of(tensor),
        tensor.dtype,
        str((tensor.storage_offset(), tensor.shape, tensor.stride())),
    )
