"""Runs a file's graph through its rules while export traces them. Constants fold on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.traceback import annotate

from rushlight.errors import RushlightError
from rushlight.graph.quiet import first_line
from rushlight.graph.torch_internals import FakeTensorMode, outside_the_trace
from rushlight.importers.graph import BadFile, Graph, Node, check_size
from rushlight.importers.rules import Rule, Rules
from rushlight.importers.values import Refused, Sizes, Tensor, Value, constant, is_constant

NODE_NAME = "rushlight.node"
"""Under this key, the `custom` of a traced call has the name of the node that made it."""

Weights = Mapping[tuple[Graph, str], Tensor]
"""The constants that the module holds as parameters, by their graph and their name."""


@dataclass(frozen=True)
class Subgraph:
    """An attribute that is a graph, with all that it reads from outside."""

    graph: Graph
    interpreter: "Interpreter"
    scope: Mapping[str, Value]

    @property
    def captures(self) -> list[Tensor]:
        """The traced tensors that it reads. A branch or loop must take them as operands."""
        return [value for _, value in self._traced()]

    def __call__(self, *inputs: Value, captures: Sequence[Tensor] | None = None) -> list[Value]:
        """Runs it in place, or inside a region whose parameters stand for its `captures`."""
        if len(inputs) != len(self.graph.inputs):
            raise Refused(f"gives {len(inputs)} inputs to a graph of {len(self.graph.inputs)}")
        scope, weights = dict(self.scope), dict(self.interpreter.weights)
        for (key, _), value in zip(self._traced(), captures or self.captures, strict=True):
            if isinstance(key, str):
                scope[key] = value
            else:
                weights[key] = value
        scope |= {each.name: value for each, value in zip(self.graph.inputs, inputs, strict=True)}
        return replace(self.interpreter, weights=weights).run(self.graph, scope)

    def _traced(self) -> list[tuple[Any, Tensor]]:
        inner, weights = set(self.graph.walk()), self.interpreter.weights
        names = [(name, v) for name, v in self.scope.items() if isinstance(v, Tensor)]
        held = [(key, value) for key, value in weights.items() if key[0] in inner]
        both: list[tuple[Any, Tensor]] = [*names, *held]
        return [(key, value) for key, value in both if not is_constant(value)]


@dataclass(frozen=True)
class Interpreter:
    rules: Rules
    weights: Weights
    opset: int
    running: list[str]
    """The names of the nodes that are being traced, outermost first."""

    def run(self, graph: Graph, scope: dict[str, Value]) -> list[Value]:
        """The graph's outputs. `scope` has its inputs, and receives all else that it defines."""
        for name, data in graph.constants.items():
            try:
                scope[name] = (
                    self.weights[graph, name] if (graph, name) in self.weights else constant(data)
                )
            except Refused as why:
                raise BadFile(f"cannot be imported: the constant `{name}` {why}.") from None
        for node in graph.nodes:
            self.running.append(node.name)
            try:
                results = self._node(node, scope)
            except RushlightError:
                raise
            except Exception as error:  # a node may be at odds with its operator in any way
                problem = (
                    error if isinstance(error, Refused) else f"fails: {first_line(error)[:200]}"
                )
                raise BadFile(
                    f"cannot be imported: the node `{node.name}` ({node.operator}) {problem}."
                ) from error
            self.running.pop()
            scope.update(zip(node.outputs, results, strict=False))
        return [_defined(scope, name) for name in graph.outputs]

    def _node(self, node: Node, scope: Mapping[str, Value]) -> Sequence[Value]:
        rule = self.rules.table[node.operator]
        inputs = [_defined(scope, name) if name else None for name in node.inputs]
        keywords = {key: self._attribute(each, scope) for key, each in node.attributes.items()}
        offered = {"opset": self.opset, "outputs": len(node.outputs)}
        keywords |= {key: value for key, value in offered.items() if rule.names(key)}
        with annotate({NODE_NAME: node.name}):
            made = _apply(rule, inputs, keywords)
        results = [made] if isinstance(made, Tensor | Sizes) else list(made)
        if any(node.outputs[len(results) :]):
            raise Refused(f"has {len(node.outputs)} outputs, and only {len(results)} are supported")
        _check_sizes(results, node.name)
        return results

    def _attribute(self, value: Any, scope: Mapping[str, Value]) -> Any:
        if not isinstance(value, Graph):
            return value
        return Subgraph(value, self, {name: _defined(scope, name) for name in value.captures})


def _defined(scope: Mapping[str, Value], name: str) -> Value:
    if name not in scope:
        raise BadFile(f"is inconsistent: `{name}` is read before anything gives it.")
    return scope[name]


def _apply(rule: Rule, inputs: list[Value | None], keywords: dict[str, Any]) -> Any:
    given = [each for each in inputs if each is not None]
    if rule.folds and all(map(is_constant, given)):
        with outside_the_trace():
            with FakeTensorMode(allow_non_fake_inputs=True):  # so that nothing huge is computed
                _check_sizes(rule.function(*inputs, **keywords), "a constant")
            return rule.function(*inputs, **keywords)
    is_known = all(isinstance(each, Sizes) or is_constant(each) for each in given)
    if rule.on_sizes and is_known and (found := rule.on_sizes(*inputs, **keywords)) is not None:
        return found
    inputs = [
        each.as_tensor() if isinstance(each, Sizes) and n not in rule.sizes else each
        for n, each in enumerate(inputs)
    ]
    return rule.function(*inputs, **keywords)


def _check_sizes(results: Any, name: str) -> None:
    for each in results if isinstance(results, list | tuple) else [results]:
        if isinstance(each, Tensor):
            lengths = (n if not isinstance(n, torch.SymInt) else 1 for n in each.shape)
            check_size(tuple(lengths), f"the result of `{name}`")
