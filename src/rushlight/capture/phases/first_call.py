"""Removes the first phase, where its calls are those of a later one from the right initial state.

    first:  cache = zeros(8);  cache[0] = x               ->    cache starts as zeros(8)
    later:  cache[length] = x                                    cache[length] = x

So a cache that the first call makes costs neither a branch nor a second copy of the model.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from rushlight.capture.phases.knowledge import Phase
from rushlight.capture.phases.machine import (
    Failure,
    Machine,
    StateTest,
    Transition,
    Tree,
    effects_of,
    steps_in,
)
from rushlight.capture.phases.numbering import Numbering, ValueNumber, is_copy
from rushlight.capture.tracing.dependence import constant_value
from rushlight.capture.tracing.traces import HeapSlot, Trace
from rushlight.graph.operators import nodes_in
from rushlight.graph.signature import inputs_of, stored_tensor


@dataclass(frozen=True)
class Start:
    machine: Machine
    values: dict[str, torch.Tensor]
    """The initial value of each slot that the original heap lacks."""
    repeated: list[Transition]
    """The steps that were seen to repeat those of the first phase."""


def without_first_phase(machine: Machine, live: Collection[str]) -> Start:
    first = machine.start
    if not any(step.target == first and step.source != first for step in machine.steps()):
        successors = (step.target for step in machine.steps() if step.source == first)
        for later in dict.fromkeys(phase for phase in successors if phase != first):
            if start := _Comparison(machine, later, live).start():
                return start
    return Start(machine, {}, [])


def initial_value(phase: Phase, path: str, slot: HeapSlot) -> torch.Tensor | None:
    """What the original heap, whose phase is given, has for a slot. A number fills a tensor."""
    tensor = phase.snapshot.tensors.get(path)
    if tensor is not None and not slot.is_number:
        return tensor if (tensor.dtype, tensor.shape) == (slot.dtype, slot.shape) else None
    number = phase.snapshot.numbers.get(path)
    return None if number is None else torch.full(slot.shape, number, dtype=slot.dtype)


class _Comparison:
    def __init__(self, machine: Machine, later: Phase, live: Collection[str]) -> None:
        self.machine, self.first, self.later, self.live = machine, machine.start, later, live
        self.numbering = Numbering(folds=True)
        self.made = {
            path: slot
            for path, slot in later.slots.items()
            if path in live and slot.type != getattr(self.first.slots.get(path), "type", None)
        }
        """The slots that only the later phase has."""
        changed = {path for step in machine.steps() for path in step.trace.following}
        self.known = {path for path in self.first.slots if path in changed and path in live}
        """The state that still has its initial value, whenever a call starts from `first`."""
        self.guesses: dict[str, tuple[Trace, Node]] = {}

    def start(self) -> Start | None:
        pairs = list(
            zip(*(self.machine.trees[p].values() for p in (self.first, self.later)), strict=True)
        )
        values: dict[str, torch.Tensor] = {}
        for early, late in pairs:
            for one in steps_in(early):
                for other in steps_in(late):
                    values |= self._guess(one.trace, other.trace)
        for path, slot in self.made.items():
            if path not in values:
                own = initial_value(self.first, path, slot)
                values[path] = torch.zeros(slot.shape, dtype=slot.dtype) if own is None else own
        values = {path: values.get(self.later.slots[path].leader, values[path]) for path in values}
        repeated = self._repeated(pairs, values)
        if repeated is None:
            return None
        trees = {phase: each for phase, each in self.machine.trees.items() if phase != self.first}
        return Start(Machine(self.later, trees), values, repeated)

    def _guess(self, early: Trace, late: Trace) -> dict[str, torch.Tensor]:
        """Walks back from the results of both, to see what stands in place of each new slot."""
        waiting = list(zip(early.results, late.results, strict=False))
        waiting += [
            (v, late.following[p]) for p, v in early.following.items() if p in late.following
        ]
        seen, found = set(), {}
        while waiting:
            one, other = map(_behind_copies, waiting.pop())
            if not (isinstance(one, Node) and isinstance(other, Node)) or (one, other) in seen:
                continue
            seen.add((one, other))
            path = late.reads.get(other, "")
            if path in self.made and path not in self.guesses:
                value = self._constant(early, one)
                if _is_like(value, self.made[path]):
                    self.guesses[path], found[path] = (early, one), value
            elif one.op == other.op == "call_function" and one.target == other.target:
                operands = (nodes_in((node.args, node.kwargs)) for node in (one, other))
                waiting += zip(*operands, strict=False)
        return found

    def _constant(self, trace: Trace, node: Node) -> Any:
        specs = inputs_of(trace.program)

        def source(leaf: Node) -> torch.Tensor | None:
            if leaf not in trace.reads:
                return stored_tensor(trace.program, specs[leaf]) if leaf in specs else None
            return initial_value(self.first, trace.reads[leaf], self.first.slots[trace.reads[leaf]])

        return constant_value(node, source)

    def _repeated(
        self, pairs: list[tuple[Tree, Tree]], values: dict[str, torch.Tensor]
    ) -> list[Transition] | None:
        """The later phase's steps, if from these values each does what the first phase's does."""
        numbering, before = self.numbering, {}
        for path, slot in self.first.slots.items():
            value = initial_value(self.first, slot.leader, slot) if path in self.known else None
            before[path] = (
                numbering.symbol(slot.leader) if value is None else numbering.known(value)
            )
        state = dict(before)
        sources = {trace for trace, _ in self.guesses.values()}
        guessed = {trace: numbering.run(trace, before.__getitem__) for trace in sources}
        for path, value in values.items():
            trace, node = self.guesses.get(self.later.slots[path].leader, (None, None))
            state[path] = guessed[trace][node] if trace and node else numbering.known(value)
        if any(
            state.get(p) != state.get(s.leader)
            for p, s in self.later.slots.items()
            if p in self.live
        ):
            return None

        repeated = []
        for early, late in pairs:
            (one, ours), (other, theirs) = self._follow(early, before), self._follow(late, state)
            if isinstance(one, Failure) and isinstance(other, Failure):
                continue
            if not (isinstance(one, Transition) and isinstance(other, Transition)):
                return None
            stays = one.target == self.first
            if other.target != (self.later if stays else one.target):
                return None
            paths = [path for path in other.target.slots if path in self.live]
            # A call that stays in the first phase must leave the new slots as they began.
            kept = state if stays else before
            mine = self._outcome(one, ours, kept, paths)
            if [*mine] != [*self._outcome(other, theirs, state, paths)]:
                return None
            if stays and (lost := self._lost(one, ours, before)):
                self.known -= lost  # a guess may have been computed from what is lost
                return self._repeated(pairs, values) if not self.guesses else None
            repeated.append(other)
        return repeated

    def _follow(
        self, tree: Tree, state: dict[str, ValueNumber]
    ) -> tuple[Tree, dict[Node, ValueNumber]]:
        """Goes as far as the known state decides, and gives the terms of the trace there."""
        if isinstance(tree, Failure):
            return tree, {}
        terms = self.numbering.run(tree.trace, lambda p: state.get(p) or self.numbering.symbol(p))
        if isinstance(tree, StateTest) and (answer := terms[tree.trace.results[0]]).is_known:
            return self._follow(tree.then if answer.value else tree.otherwise, state)
        return tree, terms

    def _outcome(
        self,
        step: Transition,
        terms: dict[Node, ValueNumber],
        state: dict[str, ValueNumber],
        paths: list[str],
    ) -> Iterator[Hashable]:
        trace = step.trace
        yield trace.nesting
        yield from (self.numbering.of(terms, result) for result in trace.results)
        yield from ((at, terms[node]) for at, node in trace.written_inputs.items())
        yield from (terms[node] for node in effects_of(trace) if not terms[node].is_known)
        for path in paths:
            slot = step.target.slots.get(path) or self.later.slots[path]
            new = trace.following.get(path)
            if isinstance(new, Node):
                yield terms[new]
            elif new is not None and slot.is_number:
                yield self.numbering.known(torch.tensor(new, dtype=slot.dtype))
            elif path in state:
                yield state[path]
            else:
                value = initial_value(self.first, path, slot)
                yield self.numbering.symbol(path) if value is None else self.numbering.known(value)

    def _lost(
        self, step: Transition, terms: dict[Node, ValueNumber], before: dict[str, ValueNumber]
    ) -> set[str]:
        following = step.trace.following
        changed = self.known & following.keys()
        return {p for p in changed if self.numbering.of(terms, following[p]) != before[p]}


def _behind_copies(item: Any) -> Any:
    while isinstance(item, Node) and is_copy(item):
        item = item.all_input_nodes[0]
    return item


def _is_like(value: Any, slot: HeapSlot) -> bool:
    return isinstance(value, torch.Tensor) and (value.dtype, value.shape, False) == slot.type
