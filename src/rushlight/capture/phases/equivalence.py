"""Finds the phases that behave alike, and checks that a trace comes out the same a second time."""

from collections.abc import Callable, Collection, Hashable, Mapping

from torch.fx import Node

from rushlight.capture import refusals
from rushlight.capture.phases.knowledge import Phase
from rushlight.capture.phases.machine import (
    Failure,
    Machine,
    Transition,
    Tree,
    effects_of,
    roots_of,
)
from rushlight.capture.phases.numbering import Numbering, ValueNumber
from rushlight.capture.tracing.traces import Trace
from rushlight.errors import Origin
from rushlight.graph.operators import needed_nodes
from rushlight.graph.origins import origin_of


class Behaviours:
    """Describes traces so that two descriptions are equal only if the traces do the same."""

    def __init__(self, variables: Collection[str]) -> None:
        """`variables` are the paths that the compiled model keeps."""
        self._variables = variables
        self._numbering = Numbering(folds=False)
        self._terms: dict[Trace, dict[Node, ValueNumber]] = {}
        self._described: dict[Trace, ValueNumber] = {}

    def of_tree(self, tree: Tree, numbers: Mapping[Phase, int]) -> Hashable:
        """`numbers` are equal for phases that are taken to be alike."""
        if isinstance(tree, Failure):
            return tree.origin, tree.message
        if isinstance(tree, Transition):
            return self.of_trace(tree.trace), numbers[tree.target]
        condition = self._terms_of(tree.trace)[tree.trace.results[0]]
        return condition, self.of_tree(tree.then, numbers), self.of_tree(tree.otherwise, numbers)

    def of_trace(self, trace: Trace) -> ValueNumber:
        if trace not in self._described:
            terms, of = self._terms_of(trace), self._numbering.of
            following = (pair for pair in trace.following.items() if pair[0] in self._variables)
            self._described[trace] = self._numbering.symbol(
                trace.nesting,
                tuple(of(terms, result) for result in trace.results),
                tuple(terms[node] for node in effects_of(trace)),
                frozenset((at, terms[node]) for at, node in trace.written_inputs.items()),
                frozenset((path, of(terms, value)) for path, value in following),
            )
        return self._described[trace]

    def first_difference(self, step: Transition, again: Trace) -> Origin:
        """The first line that computes something in one trace of a step and not in the other."""
        terms, others = self._terms_of(step.trace), set(self._terms_of(again).values())
        needed = needed_nodes(roots_of(step, self._variables))
        calls = [node for node in terms if node in needed and node.op == "call_function"]
        differing = [node for node in calls if terms[node] not in others]
        return next(map(origin_of, [*differing, *reversed(calls)]), Origin())

    def _terms_of(self, trace: Trace) -> dict[Node, ValueNumber]:
        if trace not in self._terms:
            symbol = self._numbering.symbol
            self._terms[trace] = self._numbering.run(
                trace, lambda p: symbol(p, trace.slots[p].type)
            )
        return self._terms[trace]


def number_phases(machine: Machine, behaviours: Behaviours) -> dict[Phase, int]:
    """One number for all the phases that no sequence of calls can tell apart. The start's is 0."""
    phases = sorted(machine.trees, key=lambda phase: phase != machine.start)
    numbers = dict.fromkeys(phases, 0)
    while True:
        groups: dict[Hashable, int] = {}
        refined = {
            phase: groups.setdefault(
                tuple(behaviours.of_tree(tree, numbers) for tree in machine.trees[phase].values()),
                len(groups),
            )
            for phase in phases
        }
        if refined == numbers:
            return numbers
        numbers = refined


def check_repetition(
    machine: Machine,
    behaviours: Behaviours,
    repeated: Collection[Transition],
    trace_again: Callable[[Transition], Trace],
) -> None:
    """Traces once more each step that no other trace has repeated.

    A difference means that the model reads something that changes, where Python cannot see it.
    """
    alike: dict[Hashable, list[Transition]] = {}
    for step in machine.steps():
        alike.setdefault((step.method, behaviours.of_trace(step.trace)), []).append(step)
    for step, *others in alike.values():
        if not others and step not in repeated:
            again = trace_again(step)
            if behaviours.of_trace(again) != behaviours.of_trace(step.trace):
                raise refusals.unrepeatable(behaviours.first_difference(step, again))
