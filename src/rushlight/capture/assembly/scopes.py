"""FX graphs under construction: the top level of a method, and the arms of its branches."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from rushlight.graph.operators import order_placeholders
from rushlight.graph.torch_internals import FakeTensorMode, higher_order
from rushlight.graph.values import set_value

Results = dict[Hashable, Any]
"""Nodes and constants by key. Under the key of an input stands that input's next value."""


class GraphScope:
    """A graph that takes a placeholder for each outer value when that is first used."""

    def __init__(self, mode: FakeTensorMode, outer: "GraphScope | None" = None) -> None:
        self.graph, self.mode = Graph(), mode
        self.inputs: dict[Hashable, Node] = {}
        self.declared: dict[Hashable, tuple[str, Any]] = outer.declared if outer else {}
        """The name and traced value of everything that comes from outside the method."""
        self._attributes: dict[str, Any] = {}

    def arm(self) -> "GraphScope":
        return GraphScope(self.mode, self)

    def input(self, key: Hashable) -> Node:
        if key not in self.inputs:
            name, value = self.declared[key]
            with self.graph.inserting_before(next(iter(self.graph.nodes), None)):
                self.inputs[key] = node = self.graph.placeholder(name)
            node.target = node.name
            set_value(node, value)
        return self.inputs[key]

    def call(self, target: Any, *args: Any, value: Any = None, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        if value is None:
            with self.mode:
                value = target(*map_arg(args, lambda each: each.meta["val"]), **kwargs)
        node.meta["nn_module_stack"] = {}
        set_value(node, value)
        return node

    def fetch(self, name: str, attribute: Any) -> Node:
        while self._attributes.setdefault(name, attribute) is not attribute:
            name += "_1"
        return self.graph.get_attr(name)

    def branch(self, condition: Node, arms: Sequence[tuple["GraphScope", Results]]) -> Results:
        """Joins two arms in a `cond`. An input that only one changes passes through the other."""
        (then, first), (otherwise, second) = arms
        fixed = {key: value for key, value in first.items() if not isinstance(value, Node)}
        keys = [key for key in first | second if key not in fixed]
        outputs = [[given.get(key) or arm.input(key) for key in keys] for arm, given in arms]
        operands = list(then.inputs | otherwise.inputs)
        regions = (
            self.fetch("true_graph", then.finish(operands, outputs[0])),
            self.fetch("false_graph", otherwise.finish(operands, outputs[1])),
        )
        with self.mode:
            values = tuple(torch.empty_like(node.meta["val"]) for node in outputs[0])
        inputs = tuple(map(self.input, operands))
        call = self.call(higher_order.cond, condition, *regions, inputs, value=values)
        return fixed | {key: self.call(operator.getitem, call, at) for at, key in enumerate(keys)}

    def finish(self, inputs: Sequence[Hashable], outputs: Sequence[Any]) -> GraphModule:
        order_placeholders([self.input(key) for key in inputs])
        self.graph.output(tuple(outputs))
        return GraphModule(self._attributes, self.graph)
