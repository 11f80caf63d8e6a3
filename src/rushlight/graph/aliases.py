"""Which nodes of one FX graph may share memory, and which memory is written in place."""

import operator
from collections import defaultdict

import torch
from torch.fx import Graph, Node

from rushlight.graph.operators import (
    aliased_operands,
    name_of,
    nodes_in,
    outputs_of,
    regions_of,
    written_operands,
)
from rushlight.graph.torch_internals import higher_order, pytree


class Aliases:
    """Groups nodes by the memory they may refer to. One node, the base, stands for each group."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Node, Node] = {}
        self._ambiguous: list[Node] = []
        self._written: list[Node] = []
        calls = []
        for node in graph.nodes:
            if regions := regions_of(node):
                calls.append(node)
                self._add_regions(node, [Aliases(region.graph) for region in regions])
            elif node.target is operator.getitem:
                self._add_item(node)
            elif name_of(node) == "aten::view_copy":  # ExecuTorch turns it into a true view
                self._add(node, node.all_input_nodes[:1])
            else:
                self._add(node, aliased_operands(node))
                self._written += written_operands(node)

        self.placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        inputs = [*self.placeholders, *graph.find_nodes(op="get_attr")]
        self.external = {self.base(node) for node in inputs}
        """The bases whose memory comes from outside the graph."""
        self.ambiguous = {self.base(node) for node in self._ambiguous}
        """The bases of groups whose members may or may not alias, depending on the path taken."""
        self.written = {self.base(node) for node in self._written}
        """The bases that are changed in place."""
        self.outputs = [self.base(node) for node in _tensors(nodes_in(outputs_of(graph)))]

        # For each base, the branches and loops that take it, and None if the caller sees it.
        self._boundaries: dict[Node, set[Node | None]] = defaultdict(set)
        for base in (*self.external, *self.outputs):
            self._boundaries[base].add(None)
        for call in calls:
            for operand in _tensors(call.all_input_nodes):
                self._boundaries[self.base(operand)].add(call)

    def base(self, node: Node) -> Node:
        """The node that stands for the group of `node`, by union-find."""
        base = node
        while base in self._parents:
            base = self._parents[base]
        while node in self._parents:
            self._parents[node], node = base, self._parents[node]
        return base

    def may_change(self, node: Node) -> bool:
        """Whether a write in place may reach `node`. Any two inputs may be one tensor."""
        base = self.base(node)
        return base in self.written or (
            base in self.external and not self.written.isdisjoint(self.external)
        )

    def enter_same_region(self, first: Node, second: Node) -> bool:
        """Whether both are operands of one branch or loop, which torch forbids to alias."""
        return bool(self._common_boundaries(first, second) - {None})

    def both_escape(self, first: Node, second: Node) -> bool:
        """Whether the graph's caller sees both, as inputs or as outputs."""
        return None in self._common_boundaries(first, second)

    def replace(self, node: Node, replacement: Node) -> None:
        """Erases `node` in favour of `replacement`, and merges their groups."""
        merged, kept = self.base(node), self.base(replacement)
        if merged is not kept:
            self._parents[merged] = kept
            self._boundaries[kept] |= self._boundaries.pop(merged, set())
        node.replace_all_uses_with(replacement)
        node.graph.erase_node(node)

    def _common_boundaries(self, first: Node, second: Node) -> set[Node | None]:
        first, second = self.base(first), self.base(second)
        return set() if first is second else self._boundaries[first] & self._boundaries[second]

    def _add(self, node: Node, operands: list[Node]) -> None:
        for operand in operands:
            merged, kept = self.base(node), self.base(operand)
            if merged is not kept:
                self._parents[merged] = kept
        if len(operands) > 1:
            self._ambiguous.append(node)

    def _add_item(self, node: Node) -> None:
        source, index = node.args
        assert isinstance(source, Node)
        if source in self._parents:
            self._add(node, [source])
        elif source.target is higher_order.while_loop and _tensors([node]):
            # A loop that makes no trip returns its initial values.
            self._add(node, nodes_in(source.args[2][index]))  # type: ignore[index]
            self._ambiguous.append(node)

    def _add_regions(self, node: Node, regions: list["Aliases"]) -> None:
        operands = _tensors(node.all_input_nodes)
        for region in regions:  # whose inputs are the last arguments of the call
            arguments = reversed(pytree.tree_leaves(node.args))
            pairs = zip(reversed(region.placeholders), arguments, strict=False)
            self._written += nodes_in([a for own, a in pairs if region.base(own) in region.written])
        if any(
            len(set(region.outputs) - region.external) < len(region.outputs) for region in regions
        ):
            self._add(node, operands or node.all_input_nodes)
            self._ambiguous.append(node)


def _tensors(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
