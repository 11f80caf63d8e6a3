"""Adds calls to a graph in place of one node, with that node's source location."""

import operator
from contextlib import nullcontext
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from rushlight.graph.origins import copy_origin
from rushlight.graph.values import fake_mode_of, set_value


class CallBuilder:
    """Calling it adds a call. It writes before `like`, or at the end of another graph."""

    def __init__(self, like: Node, graph: Graph | None = None) -> None:
        self.like, self.graph = like, graph or like.graph
        self.mode = fake_mode_of(like.graph)
        self.made: list[Node] = []

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        values, named = map_arg((args, kwargs), lambda each: each.meta["val"])
        with self.mode:
            return self.add("call_function", target, args, kwargs, target(*values, **named))

    def add(self, op: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        is_own = self.like.graph is self.graph
        with self.graph.inserting_before(self.like) if is_own else nullcontext():
            node: Node = self.graph.create_node(op, target, args, kwargs)
        copy_origin(self.like, node)
        if op != "get_attr":
            set_value(node, value)
        self.made.append(node)
        return node

    def parts(self, node: Node) -> list[Node]:
        """Each result of a call that has several."""
        return [self(operator.getitem, node, n) for n in range(len(node.meta["val"]))]
