"""How values flow through a functional program: into and out of regions, and from call to call."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.graph.operators import (
    CAPTURED_AT,
    is_pure,
    nodes_in,
    nodes_in_order,
    outputs_of,
    overload_of,
    regions_of,
)
from rushlight.graph.signature import destinations, inputs_of, stored_tensor, user_inputs
from rushlight.graph.torch_internals import higher_order, pytree


def reachable(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The starts, and every node that can be reached from one."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(following(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


class Dataflow:
    """A snapshot of the program's dataflow. Later edits do not change it."""

    def __init__(self, program: ExportedProgram) -> None:
        self.nodes = list(nodes_in_order(program.graph_module))
        outputs, specs = outputs_of(program.graph), inputs_of(program)
        writes = destinations(program)
        self.inputs = user_inputs(program)
        self.outputs = nodes_in([node for at, node in enumerate(outputs) if at not in writes])
        self.states = [node for node in writes.values() if node not in self.inputs]
        self.mutated_inputs = [node for node in writes.values() if node in self.inputs]
        self.carries: list[Node] = []
        self.tests: list[Node] = []
        """The result of each loop's test."""
        self.links = {node: nodes_in([outputs[at]]) for at, node in writes.items()}
        """For each state, and each parameter or result of a region, where its value comes from."""
        self._captured: dict[Node, Node] = {}
        for node in self.nodes:
            if node.target in CAPTURED_AT:
                self._link_regions(node)

        stored = {n: stored_tensor(program, s) for n, s in specs.items() if n not in self.links}
        self._values = {node: data.detach() for node, data in stored.items() if data is not None}
        self.constants = set(self._values)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if self._is_constant(node):
                self.constants.add(node)
            for source in self.sources(node):
                self.readers[source].append(node)

    def sources(self, node: Node) -> list[Node]:
        if node.op == "output" or node.target in CAPTURED_AT:
            return []
        return self.links.get(node, node.all_input_nodes)

    def outermost(self, node: Node) -> Node:
        """The outer node that a region's parameter captures, or else the node itself."""
        return self.outermost(self._captured[node]) if node in self._captured else node

    def value_of(self, constant: Node) -> Any:
        node = self.outermost(constant)
        if node in self._values:
            return self._values[node]
        function: Any = node.target
        args, kwargs = map_arg((node.args, node.kwargs), self.value_of)
        with torch.no_grad():
            return function(*args, **kwargs)

    def cycle_through(self, node: Node) -> list[Node]:
        """The nodes through which a state or carry affects its own next value, in order."""
        later = reachable(self.readers[node], self.readers.__getitem__)
        cycle = later & reachable([node], self.sources)
        return [each for each in self.nodes if each in cycle]

    def _is_constant(self, node: Node) -> bool:
        if node in self._captured:
            return self._captured[node] in self.constants
        computes = node not in self.links and (overload_of(node) or node.target is operator.getitem)
        return bool(computes) and is_pure(node) and self.constants.issuperset(node.all_input_nodes)

    def _link_regions(self, call: Node) -> None:
        regions, args = regions_of(call), list[Any](call.args)
        lists = [each for each in args if isinstance(each, list | tuple)]
        operands, captured = pytree.tree_leaves(lists), len(args[CAPTURED_AT[call.target]])
        loops = call.target in (higher_order.while_loop, higher_order.scan)
        starts = lists[0] if loops else []
        producers = regions[-1:] if loops else regions
        results = [outputs_of(region.graph) for region in producers]
        for region in regions:
            for at, node in enumerate(region.graph.find_nodes(op="placeholder")):
                self.links[node] = nodes_in([operands[at], *results[0][: len(starts)][at : at + 1]])
                if at >= len(operands) - captured and isinstance(operands[at], Node):
                    self._captured[node] = operands[at]
        self.carries += regions[-1].graph.find_nodes(op="placeholder")[: len(starts)]
        if call.target is higher_order.while_loop:
            self.tests += outputs_of(regions[0].graph)
        for user in call.users:
            at = list[Any](user.args)[1]
            self.links[user] = nodes_in([*starts[at : at + 1], *(given[at] for given in results)])
