"""Computes the values that a graph makes from its weights alone, such as masks and windows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.graph.operators import is_pure, needed_nodes
from rushlight.graph.signature import inputs_of, stored_tensor


def ancestors(node: Node) -> list[Node]:
    """The node and all that it is computed from, in the graph's order."""
    return sorted(needed_nodes(node))


class Constants:
    """The real values of a program's nodes, each computed when it is first asked for."""

    def __init__(self, program: ExportedProgram) -> None:
        stored = {node: stored_tensor(program, spec) for node, spec in inputs_of(program).items()}
        self._values: dict[Node, Any] = {
            node: data.detach() for node, data in stored.items() if data is not None
        }

    def __contains__(self, node: Node) -> bool:
        return all(
            each in self._values or (each.op == "call_function" and is_pure(each))
            for each in ancestors(node)
        )

    def __getitem__(self, node: Node) -> Any:
        if node not in self._values:
            for each in ancestors(node):
                if each not in self._values:
                    self._values[each] = self.call(each, {})
        return self._values[node]

    def call(self, node: Node, given: Mapping[Node, Any]) -> Any:
        """The node's result with the `given` operands. The others must be constant."""
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: given[each] if each in given else self[each]
        )
        assert callable(node.target)
        with torch.no_grad():
            return node.target(*args, **kwargs)
