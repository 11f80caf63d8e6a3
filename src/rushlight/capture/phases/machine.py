"""A traced model as a state machine: for each phase and method, what a call does and leads to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from rushlight.capture.phases.knowledge import Phase
from rushlight.capture.refusals import export_failure
from rushlight.capture.tracing.traces import Trace
from rushlight.errors import Origin, RushlightError
from rushlight.graph.operators import calls_custom_operator, is_pure, needed_nodes
from rushlight.graph.quiet import first_line


@dataclass(frozen=True, eq=False)
class Transition:
    """One way through a call."""

    trace: Trace
    method: str
    source: Phase
    answers: tuple[bool, ...]
    """To the tests that lead here."""
    target: Phase


@dataclass(frozen=True, eq=False)
class StateTest:
    """A Python `if` on the state. Its trace's one result is the condition."""

    trace: Trace
    then: "Tree"
    otherwise: "Tree"


@dataclass(frozen=True)
class Failure:
    """The model raises an error, so the compiled call must fail too."""

    origin: Origin
    message: str
    refusal: RushlightError
    """For a method that can do nothing else."""
    unconfirmed: type[Exception] | None
    """The class of the error, if tracing may have caused it and eager PyTorch has to confirm it."""

    @staticmethod
    def of(error: Exception, origin: Origin, is_certain: bool) -> "Failure":
        message = f"the model raises {type(error).__name__}: {first_line(error)[:200]}"
        return Failure(origin, message, export_failure(error), None if is_certain else type(error))


Tree = Transition | StateTest | Failure


def traced_in(tree: Tree) -> Iterator[Transition | StateTest]:
    if not isinstance(tree, Failure):
        yield tree
    if isinstance(tree, StateTest):
        yield from (*traced_in(tree.then), *traced_in(tree.otherwise))


def steps_in(tree: Tree) -> Iterator[Transition]:
    return (each for each in traced_in(tree) if isinstance(each, Transition))


def certain_failure(tree: Tree) -> Failure | None:
    """The first way in which the call fails, if it has no way to succeed."""
    if isinstance(tree, StateTest):
        return certain_failure(tree.otherwise) and certain_failure(tree.then)
    return tree if isinstance(tree, Failure) else None


def effects_of(trace: Trace) -> list[Node]:
    """The checks, random draws and other calls that matter even if nothing reads them."""
    calls = (node for node in trace.program.graph.nodes if node.op == "call_function")
    return [node for node in calls if not is_pure(node) or calls_custom_operator(node)]


def roots_of(part: Transition | StateTest, live: Iterable[str]) -> list[Any]:
    """What the compiled model must compute of a trace. A test is only asked for its answer."""
    trace = part.trace
    if isinstance(part, StateTest):
        return trace.results
    following = [trace.following[path] for path in live if path in trace.following]
    return [*trace.results, *trace.written_inputs.values(), *effects_of(trace), *following]


@dataclass(frozen=True)
class Machine:
    start: Phase
    trees: dict[Phase, dict[str, Tree]]

    def parts(self) -> Iterator[Transition | StateTest]:
        for trees in self.trees.values():
            for tree in trees.values():
                yield from traced_in(tree)

    def steps(self) -> Iterator[Transition]:
        return (part for part in self.parts() if isinstance(part, Transition))

    def live_paths(self, kept: Iterable[str]) -> set[str]:
        """The paths that are state or weights: they affect a result, are written, or are `kept`.

        Any other path only records something, such as the last input.
        """
        live = {*kept, *(path for step in self.steps() for path in step.trace.written)}
        while True:
            count = len(live)
            for part in self.parts():
                needed = needed_nodes(roots_of(part, live))
                live.update(path for node, path in part.trace.reads.items() if node in needed)
            for phase in self.trees:
                live.update([path for path, slot in phase.slots.items() if slot.leader in live])
            if len(live) == count:
                return live
