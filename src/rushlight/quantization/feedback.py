"""Finds the state and loop carries in which rounding to int8 would build up."""

from collections.abc import Mapping
from math import inf

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of
from rushlight.ir.integer.roles import Role
from rushlight.quantization.dataflow import Dataflow, reachable

LARGEST_GAIN = 15 / 16
"""Fed back with gain `g`, half a step of rounding grows to `0.5 / (1 - g)` steps: here, eight."""
_ROUNDS = 4


def needing_precision(flow: Dataflow, roles: Mapping[Node, Role]) -> set[Node]:
    """The nodes on feedback cycles that must stay float.

    State lasts for ever, so it is int8 only if its gain is known to be below one. A loop's carry
    may also have an unknown gain, as through a network. A carry that decides when its loop ends
    stays float, since it must never saturate.
    """
    tested = reachable(flow.tests, flow.sources)
    found: set[Node] = set()
    for start in (*flow.states, *flow.carries):
        cycle = flow.cycle_through(start)
        gain = _gain(start, cycle, flow, roles)
        if (start in flow.carries and not tested.isdisjoint(cycle)) or (
            gain > LARGEST_GAIN and (start in flow.states or gain < inf)
        ):
            found.update(cycle)
    return found


def _gain(start: Node, cycle: list[Node], flow: Dataflow, roles: Mapping[Node, Role]) -> float:
    """How much of an error in `start` comes back to it, along paths that round it again."""
    exact = reachable(
        [start], lambda node: (r for r in flow.readers[node] if roles[r] is Role.MOVE)
    )
    gains = dict.fromkeys(cycle, 0.0)

    def through(node: Node) -> float:
        sources = [source for source in flow.sources(node) if source in gains]
        if roles[node] is Role.MOVE:
            return max(gains[source] for source in sources)
        arriving = [max(gains[source], source in exact) for source in sources]
        if roles[node] is Role.ADD:
            twice = 2 if node.args[0] is node.args[1] else 1
            return sum(arriving) * twice * max(abs(float(arguments_of(node).get("alpha", 1))), 1)
        slope = _slope(node, roles[node], flow)
        return slope * max(arriving) if slope < inf else inf

    for _ in range(_ROUNDS):
        before = dict(gains)
        for node in cycle:
            gains[node] = 0.0 if node is start else through(node)
        if gains == before:
            return through(start) if cycle else 0.0
    return inf


def _slope(node: Node, role: Role, flow: Dataflow) -> float:
    name = name_of(node)
    if role is Role.CLAMP or name in ("aten::abs", "aten::neg", "aten::tanh"):
        return 1.0
    if role is not Role.SCALE or name not in ("aten::div", "aten::mul"):
        return inf
    given = next(each for each in node.args if not isinstance(each, Node) or each in flow.constants)
    factor = torch.as_tensor(flow.value_of(given) if isinstance(given, Node) else given).abs()
    return float((factor if name == "aten::mul" else 1 / factor).max())
