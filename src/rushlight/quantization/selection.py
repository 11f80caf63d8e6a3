"""Decides which tensors are int8, which operators read them so, and which share a scale.

Products lead: their operands are int8. Any other operator follows only where int8 both reaches it
and is wanted of it, so that arithmetic beside a float layer, or on an angle, stays float.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import isfinite

from torch.fx import Node

from rushlight.ir.integer.roles import Role
from rushlight.quantization.feedback import needing_precision
from rushlight.quantization.flow import Flow, reachable
from rushlight.quantization.roles import holds_floats, operands_of, role_of

Ranges = Mapping[Node, tuple[float, float]]

_LEADING = (Role.PRODUCT, Role.RECURRENT, Role.EMBEDDING, Role.ATTENTION)
_GIVING_CODES = (Role.PRODUCT, Role.EMBEDDING)
_FUSED_INTO = {
    Role.PRODUCT: (Role.CLAMP, Role.SCALE),
    Role.ADD: (Role.CLAMP, Role.DECISION),
    Role.SCALE: (Role.CLAMP, Role.DECISION, Role.ADD, Role.SCALE),
    Role.MULTIPLY: (Role.CLAMP, Role.DECISION, Role.ADD, Role.SCALE, Role.TOTAL),
    Role.TOTAL: (Role.CLAMP, Role.DECISION, Role.SCALE),
    Role.CLAMP: (Role.CLAMP,),
}
"""The only readers that take an operator's result as int32, before it is rounded."""
_WIDEST_SCORES = 128
"""A wider range into a softmax comes from a mask, and would leave no steps for the scores."""


@dataclass(frozen=True)
class Selection:
    roles: dict[Node, Role]
    weighted: list[Node]
    """The operators whose weights are int8."""
    readers: dict[Node, list[Node]]
    """Each tensor that is rounded to int8, with the operators that read it so."""
    computed: set[Node]
    """Those that exist only as int8, so that every reader gets that."""
    groups: list[list[Node]]
    """The tensors that share a scale."""


def select(flow: Flow, ranges: Ranges, kept: Collection[Node], int8_io: bool) -> Selection:
    """`ranges` has the nodes that calibration reached, and `kept` those that must stay float."""
    roles = {node: role_of(node, flow) for node in flow.nodes}
    operands = {node: operands_of(node, role, flow) for node, role in roles.items()}
    precise = needing_precision(flow, roles) | set(flow.mutated_inputs)
    unfit = _unfit(flow, roles, ranges)

    def runs(node: Node) -> bool:
        seen = node in ranges and node not in kept and unfit.isdisjoint(operands[node])
        return seen and roles[node] is not Role.FLOAT

    def follows(node: Node) -> bool:
        free = node not in precise and node not in unfit
        return runs(node) and free and roles[node] not in _LEADING and bool(operands[node])

    def behind_moves(starts: list[Node]) -> set[Node]:
        return reachable(
            starts, lambda n: operands[n] if roles[n] is Role.MOVE and follows(n) else ()
        )

    leaders = [node for node in flow.nodes if roles[node] in _LEADING and runs(node)]
    for node in leaders:
        if roles[node] is Role.ATTENTION:  # which gains nothing from int8 but a smaller cache
            caches = set(flow.states) - precise
            operands[node] = [each for each in operands[node] if behind_moves([each]) & caches]
    givers = {n for n in leaders if roles[n] in _GIVING_CODES} - precise - unfit
    ports = [n for n in (*flow.inputs, *flow.outputs) if int8_io and holds_floats(n)]
    ports = [node for node in ports if node not in flow.mutated_inputs]
    needed = behind_moves([*ports, *(each for node in leaders for each in operands[node])])

    # Whatever lacks an int8 operand has no int8 result, and nor has what reads it in turn.
    given = needed | givers
    lacking = [node for node in flow.nodes if node not in given and not follows(node)]
    lacking = [
        *reachable(
            lacking, lambda n: (r for r in flow.readers[n] if n in operands[r] and r not in given)
        )
    ]
    absent = set(lacking)

    def is_integer(node: Node) -> bool:
        moves = roles[node] is Role.MOVE and node in needed
        return follows(node) and (moves or absent.isdisjoint(operands[node]))

    ends = [*needed, *flow.outputs, *flow.states]
    ends += [node for node in flow.nodes if roles[node] is Role.DECISION]
    wanted = reachable(ends, lambda node: operands[node] if is_integer(node) else ())
    integer = {node for node in wanted if is_integer(node)}
    computed = {node for node in integer | (givers & wanted) if holds_floats(node)}

    def is_fused(node: Node) -> bool:
        readers, into = flow.readers[node], _FUSED_INTO.get(roles[node], ())
        private = len(node.users) == len(readers) == 1 and readers[0] in integer
        return private and node in computed and roles[readers[0]] in into

    readers: dict[Node, list[Node]] = {node: [] for node in (*ports, *computed)}
    for node in (*leaders, *integer):
        for operand in operands[node]:
            readers.setdefault(operand, []).append(node)
    readers = {node: readers[node] for node in flow.nodes if node in readers and not is_fused(node)}
    moves = {node: operands[node] for node in integer if roles[node] is Role.MOVE}
    return Selection(roles, leaders, readers, computed, _groups(list(readers), moves))


def _unfit(flow: Flow, roles: Mapping[Node, Role], ranges: Ranges) -> set[Node]:
    """The tensors for which calibration gives no usable scale."""
    unfit = {node for node in flow.nodes if node not in ranges}
    for node, (low, high) in ranges.items():
        scores = any(roles[reader] is Role.SOFTMAX for reader in flow.readers[node])
        masked = scores and roles[node] is not Role.PRODUCT and high - low > _WIDEST_SCORES
        if masked or not isfinite(high - low):
            unfit.add(node)
    return unfit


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
