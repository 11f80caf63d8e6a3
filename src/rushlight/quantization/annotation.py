"""Decides which tensors are int8, which operators read them as int8, and which share a scale.

Products are the anchors: their operands are always int8. Any other operator joins them only if its
operands are int8 and its result is wanted as int8. So arithmetic beside a float layer, or on an
angle, stays float.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import isfinite

from torch.fx import Node

from rushlight.ir.integer.roles import Role
from rushlight.quantization.dataflow import Dataflow, reachable
from rushlight.quantization.feedback import needing_precision
from rushlight.quantization.node_roles import holds_floats, operands_of, role_of

Ranges = Mapping[Node, tuple[float, float]]

_ANCHORS = (Role.PRODUCT, Role.RECURRENT, Role.EMBEDDING, Role.ATTENTION)
_GIVING_CODES = (Role.PRODUCT, Role.EMBEDDING)
_FUSED_INTO = {
    Role.PRODUCT: (Role.CLAMP, Role.SCALE),
    Role.ADD: (Role.CLAMP, Role.DECISION),
    Role.SCALE: (Role.CLAMP, Role.DECISION, Role.ADD, Role.SCALE),
    Role.MULTIPLY: (Role.CLAMP, Role.DECISION, Role.ADD, Role.SCALE, Role.TOTAL),
    Role.TOTAL: (Role.CLAMP, Role.DECISION, Role.SCALE),
    Role.CLAMP: (Role.CLAMP,),
}
"""For each role, the readers that take its int32 result with no requantising between."""
_WIDEST_SCORES = 128
"""A wider range into a softmax comes from a mask, and would leave no steps for the scores."""


@dataclass(frozen=True)
class Annotation:
    roles: dict[Node, Role]
    weighted: list[Node]
    """The operators whose weights are int8."""
    readers: dict[Node, list[Node]]
    """Each tensor that is rounded to int8, with the operators that read it so."""
    computed: set[Node]
    """The tensors that exist only as int8, so that every reader gets the rounded value."""
    groups: list[list[Node]]
    """The tensors that share a scale."""


def annotate(flow: Dataflow, ranges: Ranges, kept: Collection[Node], int8_io: bool) -> Annotation:
    """`ranges` has the nodes that calibration reached, and `kept` those that must stay float."""
    roles = {node: role_of(node, flow) for node in flow.nodes}
    operands = {node: operands_of(node, role, flow) for node, role in roles.items()}
    precise = needing_precision(flow, roles) | set(flow.mutated_inputs)
    without_scale = _without_scale(flow, roles, ranges)

    def runs(node: Node) -> bool:
        seen = node in ranges and node not in kept and without_scale.isdisjoint(operands[node])
        return seen and roles[node] is not Role.FLOAT

    def follows(node: Node) -> bool:
        free = node not in precise and node not in without_scale
        return runs(node) and free and roles[node] not in _ANCHORS and bool(operands[node])

    def behind_moves(starts: list[Node]) -> set[Node]:
        return reachable(
            starts, lambda n: operands[n] if roles[n] is Role.MOVE and follows(n) else ()
        )

    anchors = [node for node in flow.nodes if roles[node] in _ANCHORS and runs(node)]
    for node in anchors:
        if roles[node] is Role.ATTENTION:  # which gains nothing from int8 but a smaller cache
            caches = set(flow.states) - precise
            operands[node] = [each for each in operands[node] if behind_moves([each]) & caches]
    producers = {n for n in anchors if roles[n] in _GIVING_CODES} - precise - without_scale
    ports = [n for n in (*flow.inputs, *flow.outputs) if int8_io and holds_floats(n)]
    ports = [node for node in ports if node not in flow.mutated_inputs]
    needed = behind_moves([*ports, *(each for node in anchors for each in operands[node])])

    # A node with a float operand has a float result, and so on through its readers.
    given = needed | producers
    floats = reachable(
        (node for node in flow.nodes if node not in given and not follows(node)),
        lambda n: (r for r in flow.readers[n] if n in operands[r] and r not in given),
    )

    def is_integer(node: Node) -> bool:
        moves = roles[node] is Role.MOVE and node in needed
        return follows(node) and (moves or floats.isdisjoint(operands[node]))

    ends = [*needed, *flow.outputs, *flow.states]
    ends += [node for node in flow.nodes if roles[node] is Role.DECISION]
    wanted = reachable(ends, lambda node: operands[node] if is_integer(node) else ())
    integer = {node for node in wanted if is_integer(node)}
    computed = {node for node in integer | (producers & wanted) if holds_floats(node)}

    def is_fused(node: Node) -> bool:
        readers, into = flow.readers[node], _FUSED_INTO.get(roles[node], ())
        private = len(node.users) == len(readers) == 1 and readers[0] in integer
        return private and node in computed and roles[readers[0]] in into

    readers: dict[Node, list[Node]] = {node: [] for node in (*ports, *computed)}
    for node in (*anchors, *integer):
        for operand in operands[node]:
            readers.setdefault(operand, []).append(node)
    readers = {node: readers[node] for node in flow.nodes if node in readers and not is_fused(node)}
    moves = {node: operands[node] for node in integer if roles[node] is Role.MOVE}
    return Annotation(roles, anchors, readers, computed, _groups(list(readers), moves))


def _without_scale(flow: Dataflow, roles: Mapping[Node, Role], ranges: Ranges) -> set[Node]:
    """The tensors for which calibration gives no usable scale."""
    without_scale = {node for node in flow.nodes if node not in ranges}
    for node, (low, high) in ranges.items():
        scores = any(roles[reader] is Role.SOFTMAX for reader in flow.readers[node])
        masked = scores and roles[node] is not Role.PRODUCT and high - low > _WIDEST_SCORES
        if masked or not isfinite(high - low):
            without_scale.add(node)
    return without_scale


def _groups(nodes: list[Node], moves: Mapping[Node, list[Node]]) -> list[list[Node]]:
    joined: dict[Node, list[Node]] = defaultdict(list)
    for node, sources in moves.items():
        for source in sources:
            joined[node].append(source)
            joined[source].append(node)
    groups, placed = [], set()
    for node in nodes:
        if node not in placed:
            group = reachable([node], joined.__getitem__)
            placed |= group
            groups.append(list(group))
    return groups
