"""Finds the copies that capture made of one line of the model, one for each phase.

A phase such as the first call runs once, or never takes some branch. Its own ranges would be too
narrow, or missing, so calibration gives all copies the same.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.graph.operators import regions_of
from rushlight.graph.origins import origin_of


def copies_in(module: GraphModule) -> list[list[Node]]:
    found = defaultdict[Hashable, list[Node]](list)

    def visit(region: GraphModule, path: Hashable) -> None:
        seen = Counter[Hashable]()
        for node in region.graph.nodes:
            if node.op != "call_function":
                continue
            numbers = str(map_arg((node.args, node.kwargs), lambda _: None))
            key: Hashable = origin_of(node), numbers, str(node.meta.get("val"))
            seen[key] += 1
            key = path, key, seen[key]
            if node.stack_trace:
                found[key].append(node)
            for number, inner in enumerate(regions_of(node)):
                visit(inner, (key, number) if node.stack_trace else path)  # no line has a phase

    visit(module, ())
    return [nodes for nodes in found.values() if len(nodes) > 1]
