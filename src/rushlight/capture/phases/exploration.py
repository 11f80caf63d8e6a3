"""Traces successive calls, each from the phase that another left, until no new phase appears."""

import dis
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from rushlight.capture import refusals
from rushlight.capture.containers import GENERATORS
from rushlight.capture.heap.eager import private_copies, run_eagerly
from rushlight.capture.heap.python_model import Entry, PythonModel
from rushlight.capture.heap.snapshots import FoundMore
from rushlight.capture.heap.watching import ChangeFinder
from rushlight.capture.model_code import is_model_code
from rushlight.capture.phases.knowledge import Knowledge, Phase, sharing_memory
from rushlight.capture.phases.machine import (
    Failure,
    Machine,
    StateTest,
    Transition,
    Tree,
    certain_failure,
    steps_in,
)
from rushlight.capture.tracing.call_tracer import CallTracer, CounterMisused, ModelFailed
from rushlight.capture.tracing.traces import Trace
from rushlight.errors import RushlightError, describe, refusal
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import FakeTensorMode, expression_of, pytree

MOST_PHASES = 32
_FEWEST_PHASES = 6
_MOST_NODES = 12_000
"""Once the traces of each method have this many nodes, `_FEWEST_PHASES` is the limit."""
_MOST_TESTS = 15
"""Of the state, over all the ways through one call."""
_MODEL_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""Export's own complaints are all RuntimeErrors."""

Answers = tuple[bool, ...]


class _Learnt(Exception):
    """The phases found so far rest on something that is now known to be false."""


@dataclass(frozen=True)
class _Attempt:
    outcome: Trace | Failure
    folded: set[str]


class Explorer:
    def __init__(
        self,
        model: PythonModel,
        mode: FakeTensorMode,
        entries: Mapping[str, Entry],
        shared_state: Collection[str],
    ) -> None:
        self.model, self.mode, self.entries = model, mode, entries
        self.knowledge = Knowledge(model, shared_state)
        self.warnings: dict[str, None] = {}
        self._attempts: dict[tuple[str, Phase, Answers], _Attempt] = {}
        self._skipped_draws: set[str] = set()

    def explore(self) -> Machine:
        while True:
            try:
                return self._explore()
            except FoundMore:
                self._attempts.clear()
            except _Learnt:
                continue

    def trace_again(self, step: Transition) -> Trace:
        outcome = self._attempt(step.method, step.source, step.answers).outcome
        if isinstance(outcome, Failure):
            raise refusals.unrepeatable(outcome.origin)
        return outcome

    def _explore(self) -> Machine:
        self.knowledge.note_numbers(self.model.heap.original)
        phases = [self.knowledge.phase_of(self.model.heap.original)]
        trees: dict[Phase, dict[str, Tree]] = {}
        nodes = 0
        for phase in phases:
            trees[phase] = {method: self._tree(method, phase, (), []) for method in self.entries}
            for step in (step for tree in trees[phase].values() for step in steps_in(tree)):
                nodes += len(step.trace.program.graph.nodes)
                if step.target not in phases:
                    phases.append(step.target)
                    is_large = nodes > _MOST_NODES * len(self.entries)
                    if len(phases) > (_FEWEST_PHASES if is_large else MOST_PHASES):
                        raise self._never_settles(step, phases)
        self._require_current(phases, trees)
        machine = Machine(phases[0], trees)
        self._check_sharing(machine)
        self._check_strides(machine)
        for method in self.entries:
            failures = [certain_failure(each[method]) for each in trees.values()]
            if failures[0] and all(failures):
                raise failures[0].refusal
        for phase in phases:
            for method, tree in trees[phase].items():
                if isinstance(tree, Failure) and not self._fails_eagerly(method, phase, tree):
                    raise tree.refusal
        return machine

    def _fails_eagerly(self, method: str, phase: Phase, failure: Failure) -> bool:
        if failure.unconfirmed is None:
            return True
        entry, examples = self.entries[method], self.knowledge.examples(phase)
        tensors = {path: examples[slot.leader] for path, slot in phase.slots.items()}
        own = private_copies(tensors, lambda tensor: tensor)
        for path in self.knowledge.reassigned & own.keys():
            own[path].zero_()
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (entry.args, entry.kwargs))
        try:
            run_eagerly(self.model, phase.snapshot, own, lambda: entry.function(*args, **kwargs))
        except Exception as error:
            return isinstance(error, failure.unconfirmed)
        return False

    def _require_current(self, phases: list[Phase], trees: dict[Phase, dict[str, Tree]]) -> None:
        """Starts again if later traces have changed what an earlier phase is, or a constant."""
        steps = (step for each in trees.values() for t in each.values() for step in steps_in(t))
        known = [(phases[0].snapshot, phases[0]), *((s.trace.after, s.target) for s in steps)]
        if any(snapshot and self.knowledge.phase_of(snapshot) != old for snapshot, old in known):
            raise _Learnt
        self._drop_stale_attempts()

    def _drop_stale_attempts(self) -> None:
        constant = self.knowledge.constant
        attempts = self._attempts.items()
        if stale := [key for key, old in attempts if any(constant(p) is None for p in old.folded)]:
            for key in stale:
                del self._attempts[key]
            raise _Learnt

    def _tree(self, method: str, phase: Phase, answers: Answers, tests: list[Trace]) -> Tree:
        key = method, phase, answers
        is_new = key not in self._attempts
        if is_new:
            self._attempts[key] = self._attempt(*key)
        outcome = self._attempts[key].outcome
        if isinstance(outcome, Failure):
            return outcome
        self.knowledge.learn(outcome)
        if is_new:
            self._drop_stale_attempts()
            if self.knowledge.phase_of(phase.snapshot) != phase:
                raise _Learnt
        if outcome.after:
            return Transition(
                outcome, method, phase, answers, self.knowledge.phase_of(outcome.after)
            )
        tests.append(outcome)
        if len(tests) > _MOST_TESTS:
            use = origin_of(outcome.results[0])
            self._give_up_counters(phase, (), describe(use, *refusals.MANY_TESTS))
            raise refusal(use, *refusals.MANY_TESTS)
        arms = (self._tree(method, phase, (*answers, answer), tests) for answer in (True, False))
        return StateTest(outcome, *arms)

    def _tracer(self, phase: Phase) -> CallTracer:
        constant = self.knowledge.constant
        return CallTracer(self.model, self.mode, phase.snapshot, phase.slots, constant)

    def _attempt(self, method: str, phase: Phase, answers: Answers) -> _Attempt:
        tracer = self._tracer(phase)
        try:
            trace = tracer.trace(self.entries[method], self.knowledge.examples(phase), answers)
            if varying := _varying_shape(trace):
                raise CounterMisused((), origin_of(varying))
        except CounterMisused as misuse:
            paths = [
                tracer.counter_paths[each]
                for each in misuse.symbols
                if each in tracer.counter_paths
            ]
            self._give_up_counters(phase, paths, describe(misuse.use, *refusals.VALUE_NEEDED))
            raise refusal(misuse.use, *refusals.VARYING_NUMBER) from None
        except ModelFailed as failure:
            error, origin = failure.error, refusals.line_of(failure.error)
            if isinstance(error, RushlightError):
                raise error from None
            if not (is_deliberate := _is_raised_by_model(error)):
                symbols = getattr(getattr(error, "cond", None), "free_symbols", ())
                paths = [
                    tracer.counter_paths[each] for each in symbols if each in tracer.counter_paths
                ]
                self._give_up_counters(phase, paths, describe(origin, *refusals.VALUE_NEEDED))
                if not isinstance(error, _MODEL_ERRORS):
                    raise refusals.export_failure(error) from None
            return _Attempt(Failure.of(error, origin, is_deliberate), tracer.folded)
        except Exception as error:
            raise refusals.export_failure(error) from None
        if path := tracer.changed_argument:
            raise refusals.changed_argument(self._find(method, phase, answers, path).origin, path)
        self._drop_unused_draws(method, phase, answers, trace)
        self.warnings |= dict.fromkeys(tracer.warnings)
        return _Attempt(trace, tracer.folded)

    def _give_up_counters(self, phase: Phase, leaders: Collection[str], reason: str) -> None:
        """Starts again with a phase for each value of these counters, or of all by default."""
        paths = [
            path
            for path, slot in phase.slots.items()
            if slot.is_number and (slot.leader in leaders or not leaders)
        ]
        if not self.knowledge.misused.keys() >= set(paths):
            self.knowledge.give_up_counters(paths, reason)
            raise _Learnt

    def _find(self, method: str, phase: Phase, answers: Answers, path: str) -> ChangeFinder:
        """Makes a call again, to see where it changes a path."""
        finder = ChangeFinder(path)
        examples = self.knowledge.examples(phase)
        self._tracer(phase).trace(self.entries[method], examples, answers, finder)
        return finder

    def _drop_unused_draws(self, method: str, phase: Phase, answers: Answers, trace: Trace) -> None:
        """A call may draw a random number that it does not use, as layer dropout does in eval.

        One that it uses is a constant if only the first call draws it, and otherwise is refused.
        """
        if trace.after is None:
            return
        before = self.model.heap.original.outline | phase.snapshot.outline
        for path, value in trace.after.values.items():
            now = trace.after.outline.get(path)
            if isinstance(value, GENERATORS) and before.get(path, now) != now:
                finder = self._find(method, phase, answers, path)
                if not finder.is_read:
                    trace.after.outline[path] = before[path]
                    self._skipped_draws.add(path)
                elif path in dict(phase.differences) or path in self._skipped_draws:
                    raise refusals.never_settles(finder.origin, path, value, value)

    def _never_settles(self, step: Transition, phases: list[Phase]) -> RushlightError:
        """The error for too many phases. It names the changing path that took the most values."""
        counts = Counter(path for path, _ in set().union(*(p.differences for p in phases)))
        changed = [path for path, _ in step.target.differences ^ step.source.differences]
        path = max(sorted(changed), key=lambda path: (counts[path], -len(path)))
        origin = self._find(step.method, step.source, step.answers, path).origin
        if path in self.knowledge.misused:
            return refusals.untraceable_counter(origin, path, self.knowledge.misused[path])
        before, after = (phase.snapshot.values.get(path) for phase in (step.source, step.target))
        return refusals.never_settles(origin, path, before, after)

    def _check_strides(self, machine: Machine) -> None:
        """Refuses a write that depends on strides, since reassigned tensors are traced as dense."""
        traces = [step.trace for step in machine.steps()]
        snapshots = [machine.start.snapshot, *(trace.after for trace in traces if trace.after)]
        for path, origin in (
            pair for each in traces for pair in each.written_if_contiguous.items()
        ):
            held = (snapshot.tensors[path] for snapshot in snapshots if path in snapshot.tensors)
            if path in self.knowledge.reassigned and not all(t.is_contiguous() for t in held):
                raise refusals.depends_on_strides(origin, path)

    def _check_sharing(self, machine: Machine) -> None:
        """Two slots may share memory for as long as neither is written in place."""
        steps, knowledge = list(machine.steps()), self.knowledge
        used = machine.live_paths(self.model.buffers.values())
        partners: dict[str, str] = {}
        for snapshot in {machine.start.snapshot, *(step.trace.after for step in steps)}:
            assert snapshot is not None
            for first, second in sharing_memory(knowledge.phase_of(snapshot), used):
                partners |= {first: second, second: first}
        moves = [move for step in steps for move in step.trace.changes.moves]
        while more := {
            to: partners[at] for to, at in moves if at in partners and to not in partners
        }:
            partners |= more
        for path in sorted(partners.keys() & knowledge.written.keys()):
            if not knowledge.keeps_ties and knowledge.reassigned:
                knowledge.keeps_ties = True
                raise _Learnt
            raise refusals.shared_memory(knowledge.written[path], path, partners[path])


def _is_raised_by_model(error: Exception) -> bool:
    """Whether it comes from a `raise` or an `assert` in the model's own code."""
    place: Any = error.__traceback__
    while place.tb_next:
        place = place.tb_next
    code = place.tb_frame.f_code
    is_raise = dis.opname[code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and is_model_code(code.co_filename)


def _symbols(shapes: Iterable[Sequence[Any]]) -> set[Any]:
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return {symbol for size in sizes for symbol in expression_of(size).free_symbols}


def _varying_shape(trace: Trace) -> Node | None:
    """A node whose shape depends on a counter, or a tensor left in the heap with no fixed shape."""
    counted = {node for node, path in trace.reads.items() if trace.slots[path].is_number}
    kept = {node for node in trace.following.values() if isinstance(node, Node)}
    given = _symbols(getattr(node.meta.get("val"), "shape", ()) for node in trace.inputs)
    for node in trace.program.graph.nodes:
        if not counted.isdisjoint(node.all_input_nodes):
            counted.add(node)
        if node in counted or node in kept:
            values = pytree.tree_leaves(node.meta.get("val"))
            shapes = (value.shape for value in values if isinstance(value, torch.Tensor))
            if not _symbols(shapes) <= (set() if node in kept else given):
                return node  # type: ignore[no-any-return]
    return None
