"""Joins the traces of one method into one graph.

Traces that differ become the arms of branches: on the number of the phase, which is state too, and
on the model's own tests of its state.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.capture import refusals
from rushlight.capture.assembly.scopes import GraphScope, Results
from rushlight.capture.assembly.variables import Key, ProgramVariable, key_of
from rushlight.capture.heap.snapshots import NUMBER_TYPES
from rushlight.capture.phases.equivalence import Behaviours
from rushlight.capture.phases.knowledge import Phase
from rushlight.capture.phases.machine import (
    Failure,
    Machine,
    StateTest,
    Transition,
    Tree,
    certain_failure,
    roots_of,
    steps_in,
)
from rushlight.capture.tracing.counters import dtype_of
from rushlight.capture.tracing.traces import Trace
from rushlight.errors import Origin
from rushlight.graph.operators import attribute_of, needed_nodes
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import FakeTensorMode
from rushlight.graph.values import describe_value

aten = torch.ops.aten


@dataclass(frozen=True)
class UserInput:
    """The key of one leaf of the arguments."""

    position: int


@dataclass(frozen=True)
class CapturedModel:
    """What the methods of one model share."""

    machine: Machine
    mode: FakeTensorMode
    variables: Mapping[Key, ProgramVariable]
    behaviours: Behaviours
    numbers: Mapping[Phase, int]
    phase: ProgramVariable
    """Holds the number of the present phase."""


class Assembler:
    """Builds one method's graph. Results are keyed by position, or by the input that is written."""

    def __init__(self, model: CapturedModel, method: str) -> None:
        self.scope = GraphScope(model.mode)
        self.constants: dict[Node, Trace] = {}
        """The placeholders of traces that are neither slots nor arguments. Each is its own key."""
        self._model = model
        self._trees = {phase: trees[method] for phase, trees in model.machine.trees.items()}
        self.steps = [step for tree in self._trees.values() for step in steps_in(tree)]
        self._live = {path for path, *_ in model.variables}
        self._numbers = _varying_numbers(self.steps)
        for position, node in enumerate(self.steps[0].trace.inputs):
            self.scope.declared[UserInput(position)] = node.name, node.meta["val"]
            own = self.scope.input(UserInput(position))
            own.name = own.target = node.name  # FX would rename an argument called `input`
            own.meta |= node.meta

    def build(self) -> Results:
        model, scope = self._model, self.scope
        alike: dict[Hashable, list[Phase]] = defaultdict(list)
        for phase, tree in self._trees.items():
            alike[model.behaviours.of_tree(tree, model.numbers)].append(phase)
        groups = []
        for phases in alike.values():
            if failure := certain_failure(self._trees[phases[0]]):
                _fail_if(scope, self._is_in(scope, phases), failure)
            else:
                groups.append(phases)
        results = self._choose(scope, groups)
        return results | {at: scope.call(aten.item.default, results[at]) for at in self._numbers}

    def read(self, scope: GraphScope, variable: ProgramVariable) -> Node:
        self._declare(variable)
        return scope.input(variable)

    def _declare(self, variable: ProgramVariable) -> ProgramVariable:
        if variable not in self.scope.declared:
            kind = "p" if isinstance(variable.initial, torch.nn.Parameter) else "b"
            name = re.sub(r"\W+", "_", f"{kind}_{variable.names[0]}", flags=re.ASCII).lower()
            value = self._model.mode.from_tensor(variable.initial, static_shapes=True)
            self.scope.declared[variable] = name, value
        return variable

    def _is_in(self, scope: GraphScope, phases: list[Phase]) -> Node:
        present = self.read(scope, self._model.phase)
        numbers = sorted({self._model.numbers[phase] for phase in phases})
        first, *others = (scope.call(aten.eq.Scalar, present, number) for number in numbers)
        for other in others:
            first = scope.call(aten.logical_or.default, first, other)
        return first

    def _choose(self, scope: GraphScope, groups: list[list[Phase]]) -> Results:
        if len(groups) == 1:
            return self._tree(scope, self._trees[groups[0][0]], groups[0])
        halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        condition = self._is_in(scope, [phase for group in halves[0] for phase in group])
        return scope.branch(condition, [(arm := scope.arm(), self._choose(arm, h)) for h in halves])

    def _tree(self, scope: GraphScope, tree: Tree, sources: list[Phase]) -> Results:
        assert not isinstance(tree, Failure)
        nodes = self._copy(scope, tree)
        if isinstance(tree, Transition):
            return self._results(scope, tree, nodes) | self._next_phase(scope, tree, sources)
        condition = _as_tensor(scope, nodes[tree.trace.results[0]], torch.bool)
        if failure := certain_failure(tree.then):
            _fail_if(scope, condition, failure)
            return self._tree(scope, tree.otherwise, sources)
        if failure := certain_failure(tree.otherwise):
            _fail_if(scope, scope.call(aten.logical_not.default, condition), failure)
            return self._tree(scope, tree.then, sources)
        sides = tree.then, tree.otherwise
        arms = [(arm := scope.arm(), self._tree(arm, side, sources)) for side in sides]
        return scope.branch(condition, arms)

    def _copy(self, scope: GraphScope, part: Transition | StateTest) -> dict[Node, Node]:
        """Appends what is needed of a trace, and gives the copy of each node."""
        trace, copies = part.trace, dict[Node, Node]()
        needed = needed_nodes(roots_of(part, self._live))
        for node in filter(needed.__contains__, trace.program.graph.nodes):
            if path := trace.reads.get(node):
                variable = self._model.variables[key_of(path, trace.slots[path])]
                copies[node] = _resized(scope, self.read(scope, variable), trace.slots[path].shape)
            elif node in trace.inputs:
                copies[node] = scope.input(UserInput(trace.inputs.index(node)))
            elif node.op == "placeholder":
                self.constants[node], scope.declared[node] = trace, (node.name, node.meta["val"])
                copies[node] = scope.input(node)
            elif node.op == "get_attr":
                copies[node] = scope.fetch(str(node.target), attribute_of(node))
                copies[node].meta = dict(node.meta)
            else:
                copies[node] = scope.graph.node_copy(node, copies.__getitem__)
        return copies

    def _results(self, scope: GraphScope, step: Transition, nodes: dict[Node, Node]) -> Results:
        trace = step.trace
        results: Results = dict(enumerate(map_arg(trace.results, nodes.__getitem__)))
        results |= {
            at: _as_tensor(scope, results[at], dtype) for at, dtype in self._numbers.items()
        }
        results |= {UserInput(at): nodes[node] for at, node in trace.written_inputs.items()}
        for path, value in trace.following.items():
            dtype = value.meta["val"].dtype if isinstance(value, Node) else dtype_of(value)
            is_number = path not in trace.reassigned and path not in trace.written
            if variable := self._model.variables.get((path, dtype, is_number)):
                new = nodes[value] if isinstance(value, Node) else _as_tensor(scope, value, dtype)
                results[self._declare(variable)] = _resized(scope, new, variable.initial.shape)
        return results

    def _next_phase(self, scope: GraphScope, step: Transition, sources: list[Phase]) -> Results:
        numbers = self._model.numbers
        if all(numbers[source] == numbers[step.target] for source in sources):
            return {}
        phase = self._declare(self._model.phase)
        return {phase: _as_tensor(scope, numbers[step.target], phase.initial.dtype)}


def _as_tensor(scope: GraphScope, number: Any, dtype: torch.dtype) -> Node:
    return scope.call(aten.scalar_tensor.default, number, dtype=dtype)


def _resized(scope: GraphScope, tensor: Node, shape: tuple[int, ...]) -> Node:
    """The tensor in another shape: cut to its first elements, or extended with zeros."""
    if tensor.meta["val"].shape == shape:
        return tensor
    flat = scope.call(aten.reshape.default, tensor, [-1])
    more = math.prod(shape) - flat.meta["val"].numel()
    if more > 0:
        flat = scope.call(aten.constant_pad_nd.default, flat, [0, more])
    flat = scope.call(aten.slice.Tensor, flat, 0, 0, math.prod(shape))
    return scope.call(aten.reshape.default, flat, list(shape))


def _fail_if(scope: GraphScope, condition: Node, failure: Failure) -> None:
    holds, at = scope.call(aten.logical_not.default, condition), failure.origin
    check = scope.call(aten._assert_async.msg, holds, failure.message)
    check.stack_trace = f'File "{at.file}", line {at.line}, in {at.function}\n    {at.code}'


def _varying_numbers(steps: list[Transition]) -> dict[int, torch.dtype]:
    """The results that are Python numbers and pass through a branch, which takes them as tensors.

    Also checks that all the steps return alike.
    """
    first = steps[0].trace
    for trace in (step.trace for step in steps):
        if (trace.nesting, _describe(trace)) != (first.nesting, _describe(first)):
            nodes = (each for each in (*trace.results, *first.results) if isinstance(each, Node))
            origin = next((at for at in map(origin_of, nodes) if at.file), Origin())
            raise refusals.changing_results(origin, _describe(first), _describe(trace))
    columns = zip(*(step.trace.results for step in steps), strict=True)
    return {
        position: dtype_of(_traced(column[0]))
        for position, column in enumerate(columns)
        if type(_traced(column[0])) in NUMBER_TYPES and len(set(column)) > 1
    }


def _traced(result: Any) -> Any:
    return result.meta["val"] if isinstance(result, Node) else result


def _describe(trace: Trace) -> str:
    def describe(value: Any) -> str:
        if type(value) in NUMBER_TYPES:
            return NUMBER_TYPES[type(value)].__name__
        return describe_value(value) if isinstance(value, torch.Tensor) else repr(value)

    return ", ".join(describe(_traced(result)) for result in trace.results) or "nothing"
