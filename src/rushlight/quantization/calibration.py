"""Runs the float model to find the range and the size of each tensor."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph.operators import name_of
from rushlight.graph.torch_internals import pytree
from rushlight.ir.integer.roles import Role
from rushlight.quantization.dataflow import Dataflow, reachable
from rushlight.quantization.phase_copies import copies_in
from rushlight.quantization.running import run

Range = tuple[float, float]

_SATURATING = {"aten::sigmoid": 10.0, "aten::tanh": 5.0, "aten::hardsigmoid": 3.0}
"""Beyond these magnitudes the function no longer changes, so its operand needs no codes there."""
_HIDDEN = -1e3
"""A score below this comes from a mask."""
_NEGLIGIBLE = 16
"""A score that lies so far below another takes no share of a softmax."""


@dataclass(frozen=True)
class Calibration:
    ranges: dict[Node, Range]
    """The range of each node that ran, widened to include zero. NaN counts as infinity."""
    masked: set[Node]
    """The masks and masked scores of softmaxes. Their ranges end where a score stops counting."""
    elements: dict[Node, float]
    """How many elements each node gives in an average call."""
    steps: float
    """How many nodes run in an average call."""
    outputs: list[list[Any]]
    """The outputs of each call."""


def calibrate(
    program: ExportedProgram, calls: list[list[Any]], flow: Dataflow, roles: Mapping[Node, Role]
) -> Calibration:
    ranges: dict[Node, Range] = {}
    elements, runs, masked = Counter[Node](), Counter[Node](), set[Node]()
    scores = {node: _scores_of(node, flow, roles) for node in roles if roles[node] is Role.SOFTMAX}
    may_be_masked = set[Node]().union(*scores.values())
    pooled = _moved_into_maximum_pools(flow, roles)

    def step(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        low, high = ranges.get(node, (0.0, 0.0))
        for leaf in () if node in flow.constants and node in ranges else pytree.tree_leaves(value):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                least, most = map(float, torch.aminmax(leaf))
                if least < _HIDDEN and node in may_be_masked:
                    masked.add(node)
                    least = float(leaf.where(leaf >= _HIDDEN, 0).min())
                if least == -inf and node in pooled:
                    least = float(leaf.where(leaf > -inf, 0).min())
                low, high = min(low, least), max(high, most) if most == most else inf
                elements[node] += leaf.numel()
        ranges[node] = low, high
        runs[node] += 1
        return value

    outputs = list(run(program, calls, step))
    _share_between_phases(program, flow, ranges, masked)
    for nodes in scores.values():
        largest = max((abs(end) for node in nodes for end in ranges.get(node, ())), default=0)
        for node in nodes & masked:
            ranges[node] = min(ranges[node][0], -2 * largest - _NEGLIGIBLE), ranges[node][1]
    for node, (low, high) in ranges.items():
        limit = max((_SATURATING.get(name_of(r), inf) for r in flow.readers[node]), default=inf)
        if high < inf and node not in flow.outputs:
            ranges[node] = max(low, -limit), min(high, limit)
    mean = {node: count / len(calls) for node, count in elements.items()}
    return Calibration(ranges, masked, mean, runs.total() / len(calls), outputs)


def _share_between_phases(
    program: ExportedProgram, flow: Dataflow, ranges: dict[Node, Range], masked: set[Node]
) -> None:
    def widest(nodes: Iterable[Node]) -> Range:
        ends = [0.0, *(end for node in nodes for end in ranges.get(node, ()))]
        return min(ends), max(ends)

    ran = {node.graph for node in ranges}
    for copies in copies_in(program.graph_module):
        if not ranges.keys().isdisjoint(copies):
            ranges |= dict.fromkeys(copies, widest(copies))
            masked.update(() if masked.isdisjoint(copies) else copies)
    lent = {node.graph for node in ranges} - ran
    for node in flow.nodes:  # the parameters of a region that only a copy ran
        if node.graph in lent and node not in ranges and node.op != "output":
            ranges[node] = widest(flow.sources(node))


def _moved_into_maximum_pools(flow: Dataflow, roles: Mapping[Node, Role]) -> set[Node]:
    """A stream pads these with -inf, for which the lowest code serves as well."""

    def sources(node: Node) -> Iterable[Node]:
        return flow.sources(node) if roles[node] is Role.MOVE or node in flow.links else ()

    pools = (node for node in flow.nodes if name_of(node).startswith("aten::max_pool"))
    return reachable((x for pool in pools for x in (pool, *flow.sources(pool))), sources)


def _scores_of(softmax: Node, flow: Dataflow, roles: Mapping[Node, Role]) -> set[Node]:
    """The softmax's operand, and what was added or moved to make it, after any product."""

    def sources(node: Node) -> Iterable[Node]:
        passes = roles[node] in (Role.ADD, Role.MOVE, Role.SCALE)
        return flow.sources(node) if passes else ()

    found = reachable(flow.sources(softmax), sources) - flow.constants
    return {node for node in found if roles[node] is not Role.PRODUCT}
