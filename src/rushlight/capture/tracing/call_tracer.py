"""Exports one call of a model from one phase, and finds what it leaves behind.

What is exported is an empty module that holds the tensors of the heap. Its `forward` puts their
traced stand-ins into the model's own objects, calls the model, and puts everything back.
"""

import contextvars
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rushlight.capture import refusals
from rushlight.capture.heap.python_model import Entry, PythonModel, signature_of
from rushlight.capture.heap.snapshots import Snapshot
from rushlight.capture.heap.watching import ChangeFinder, Watcher, python_tracing
from rushlight.capture.model_code import running_line
from rushlight.capture.tracing import counters
from rushlight.capture.tracing.dependence import storage_of
from rushlight.capture.tracing.former_names import former_names
from rushlight.capture.tracing.interception import Interceptor, Undecided
from rushlight.capture.tracing.traces import HeapChanges, HeapSlot, Trace, read_trace
from rushlight.errors import Origin
from rushlight.graph import torch_internals
from rushlight.graph.dimensions import shapes_for_export
from rushlight.graph.operators import is_random
from rushlight.graph.origins import origin_of, running_model_frames
from rushlight.graph.size_guards import check_guards
from rushlight.graph.torch_internals import (
    FakeTensorMode,
    extending_stack_traces,
    first_symbol,
    keeping_regions,
    noting_guards,
    pytree,
    tracing_buffers_ourselves,
)


class ModelFailed(BaseException):
    """The model's call raised an error. This carries it out through export."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class CounterMisused(BaseException):
    """A counter is used in a way that a symbol cannot follow."""

    def __init__(self, symbols: Any, use: Origin) -> None:
        self.symbols, self.use = symbols, use


class CallTracer:
    """Makes one trace. `constant` gives the tensor at a path if no call is known to change it."""

    def __init__(
        self,
        model: PythonModel,
        mode: FakeTensorMode,
        snapshot: Snapshot,
        slots: Mapping[str, HeapSlot],
        constant: Callable[[str], torch.Tensor | None],
    ) -> None:
        self.model, self.mode, self.snapshot, self.slots = model, mode, snapshot, slots
        self.constant = constant
        self.folded: set[str] = set()
        self.counter_paths: dict[Any, str] = {}
        """The path of each counter's symbol."""
        self.warnings: list[str] = []
        self.changed_argument = ""
        self._changes = HeapChanges(None, {}, [])
        self._is_reseeded = False
        self._axis_symbols: dict[tuple[int, int], Any] = {}
        """The symbol of each axis of the arguments that varies."""
        self._guards: list[tuple[Any, Origin]] = []

    def trace(
        self,
        entry: Entry,
        examples: Mapping[str, torch.Tensor],
        answers: Sequence[bool],
        finder: ChangeFinder | None = None,
    ) -> Trace:
        """`examples` has a tensor for each leader, and `answers` decide the tests of the state."""
        holder = torch.nn.Module()
        names = _attribute_names(holder, self.model, examples)
        for name, path in names.items():
            if isinstance(example := examples[path], torch.nn.Parameter):
                holder.register_parameter(name, example)
            else:
                holder.register_buffer(name, example.detach())

        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves = pytree.tree_leaves((args, kwargs))
            self._axis_symbols = {
                (n, axis): first_symbol(leaves[n].shape[axis]) for n, axis in entry.axes
            }
            stored = {path: getattr(holder, name) for name, path in names.items()}
            call = contextvars.copy_context().run
            return call(self._call, entry, args, kwargs, stored, answers, finder)

        forward.__signature__ = signature_of(entry.function)  # type: ignore[attr-defined]
        holder.forward = forward
        with (
            keeping_regions(),
            noting_guards(self.mode, lambda guard: self._guards.append((guard, running_line()))),
            extending_stack_traces(running_model_frames),
            torch.inference_mode(any(each.is_inference() for each in examples.values())),
            torch.no_grad(),
        ):
            shapes = shapes_for_export((entry.args, entry.kwargs), entry.axes)
            exported = torch_internals.export_in(
                self.mode, holder, entry.args, entry.kwargs, shapes
            )
        check_guards(self._guards, self._axis_symbols, entry.axes)
        for axis, symbol in self._axis_symbols.items():
            torch_internals.unify_symbols(
                self.mode, exported, symbol, entry.symbols.setdefault(axis, symbol)
            )
        former = former_names(exported, names, self.snapshot)
        trace = read_trace(exported, names, self.model, self.slots, self._changes)
        if self._is_reseeded and (draw := next(filter(is_random, trace.program.graph.nodes), None)):
            raise refusals.reseeded(origin_of(draw))
        return replace(trace, former_names=former)

    def _call(
        self,
        entry: Entry,
        args: Any,
        kwargs: Any,
        stored: dict[str, torch.Tensor],
        answers: Sequence[bool],
        finder: ChangeFinder | None,
    ) -> Any:
        leaders: dict[str, Any] = {
            p: t.item() if self.slots[p].is_number else t for p, t in stored.items()
        }
        given = {path: leaders[slot.leader] for path, slot in self.slots.items()}
        numbers = {p: v.node.expr for p, v in leaders.items() if self.slots[p].is_number}
        self.counter_paths = {symbol: path for path, symbol in numbers.items()}
        arrays = [each for each in self.snapshot.values.values() if isinstance(each, np.ndarray)]
        interceptor = Interceptor(stored, self.constant, answers, arrays)
        self.folded = interceptor.folded
        arguments = Snapshot(self.mode)
        arguments.add(_named_arguments(entry, args, kwargs))
        with self.model.running(self.snapshot, given):
            if finder:
                finder.start(self.model.heap.snapshot())
                finder.start(arguments)
            try:
                result = self._run(entry, args, kwargs, interceptor, finder)
            except Undecided as test:
                return test.condition, {}
            after = self.model.heap.snapshot()
        self.changed_argument = next((r.path for r in arguments.records if r.differs()), "")
        self._changes = self._find_changes(after, given)
        assigned = self._changes.assigned.items()
        return result, {path: each for path, each in assigned if isinstance(each, torch.Tensor)}

    def _run(
        self,
        entry: Entry,
        args: Any,
        kwargs: Any,
        interceptor: Interceptor,
        finder: ChangeFinder | None,
    ) -> Any:
        watcher, misuses = Watcher(self.model.heap, finder, counters.symbolic_form), []
        self.warnings = watcher.warnings
        try:
            with (
                tracing_buffers_ourselves(),
                torch_internals.without_validating_distributions(),
                torch_internals.naming_layers(self.model.layers),
                counters.passing_for_numbers(lambda n: misuses.append((n, running_line()))),
                interceptor.installed(),
                python_tracing(watcher),
            ):
                result = entry.run(*args, **kwargs)
        except Exception as error:
            raise ModelFailed(error) from None
        finally:
            self._is_reseeded = watcher.sets_seed
            changed, traced = watcher.memoised.changed(), watcher.memoised.forget_traced()
        if watcher.caught:
            raise ModelFailed(watcher.caught)
        for number, use in misuses:
            if not self.counter_paths.keys().isdisjoint(number.node.expr.free_symbols):
                raise CounterMisused(number.node.expr.free_symbols, use)
        if changed:
            raise refusals.memoised_state(changed)
        unreachable = {*map(storage_of, [*interceptor.borrowed, *traced])}
        if written := interceptor.first_write(unreachable):
            raise refusals.unreachable_tensor(origin_of(written))
        return result

    def _find_changes(self, after: Snapshot, given: Mapping[str, Any]) -> HeapChanges:
        changed = {path: new for path, new in after.tensors.items() if new is not given.get(path)}
        owners = [(storage_of(given[p]), p) for p, slot in self.slots.items() if not slot.is_number]
        moves = [
            (path, source)
            for path, tensor in changed.items()
            for storage, source in owners
            if storage == storage_of(tensor)
        ]
        original = self.model.heap.original.numbers
        for path, number in after.numbers.items():
            old = given.get(path, self.snapshot.numbers.get(path, original.get(path)))
            if not isinstance(number, counters.SYMBOLIC):
                if type(old) is not type(number) or repr(old) != repr(number):
                    changed[path] = number
            elif number is not old:
                changed[path] = counters.as_tensor(number)
        return HeapChanges(after, changed, moves)


def _attribute_names(
    holder: torch.nn.Module, model: PythonModel, examples: Mapping[str, Any]
) -> dict[str, str]:
    """For each path, a name under which a module can hold its tensor."""
    names: dict[str, str] = {}
    for path in examples:
        name = re.sub(r"\W+", "_", model.name(path), flags=re.ASCII)
        while name in names or hasattr(holder, name):
            name += "_"
        names[name] = path
    return names


def _named_arguments(entry: Entry, args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    named = signature_of(entry.function).bind(*args, **kwargs).arguments
    return [(name, value) for name, value in named.items() if not isinstance(value, torch.Tensor)]
