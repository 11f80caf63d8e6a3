"""Works out from a plan which tensors are codes, which operators read them so, and their scales.

Products are the anchors: their operands are always codes. Any other operator joins them only if
its operands are codes and its result is wanted as codes. So arithmetic beside a float layer, or on
an angle, stays float. With `integer_only`, every operator that can joins.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite

from torch.fx import Node

from rushlight.ir.integer.roles import Role
from rushlight.ir.quantization import Quantization
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.dataflow import reachable
from rushlight.quantization.node_roles import holds_floats, weights_of
from rushlight.quantization.plan import Plan
from rushlight.quantization.scales import RoundedWeight, activation_scale, round_weight

_ANCHORS = (Role.PRODUCT, Role.EMBEDDING, Role.ATTENTION)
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
"""A wider range into a softmax comes from a mask, and would leave int8 no steps for the scores."""

Operands = Mapping[Node, list[Node]]


@dataclass(frozen=True)
class ScaleGroup:
    """Tensors that share a scale."""

    nodes: frozenset[Node]
    quantization: Quantization
    ports: Quantization | None
    """The quantisation of the model's inputs and outputs among them, or None if those are float."""


@dataclass(frozen=True)
class Annotation:
    anchors: list[Node]
    followers: set[Node]
    """The other operators that compute in integers."""
    readers: dict[Node, list[Node]]
    """Each tensor that is rounded, with the operators that read it so."""
    computed: set[Node]
    """The tensors that exist only as codes, so that every reader gets the rounded value."""
    groups: dict[Node, ScaleGroup]
    """The group of each tensor that is rounded."""

    @property
    def operators(self) -> set[Node]:
        """All the operators that compute in integers."""
        return {*self.anchors, *self.followers}

    def weights(self, model: CalibratedModel, anchor: Node) -> dict[Node, RoundedWeight]:
        role, rounded = model.roles[anchor], {}
        inputs = next((self.groups.get(each) for each in model.operands[anchor]), None)
        for weight, axis in weights_of(anchor, role, model.flow).items():
            if role is Role.EMBEDDING and anchor in self.computed:
                axis = None  # so that a row is already an activation
            given = inputs.quantization if inputs else None
            rounded[weight] = round_weight(model.flow, anchor, weight, axis, given)
        return rounded


def annotate(model: CalibratedModel, plan: Plan) -> Annotation:
    flow, roles = model.flow, model.roles
    ports = [n for n in (*flow.inputs, *flow.outputs) if plan.has_ports and holds_floats(n)]
    ports = [node for node in ports if node not in flow.mutated_inputs]
    anchors, followers, computed, operands = _integer_operators(model, plan, ports)

    def is_fused(node: Node) -> bool:
        readers, into = flow.readers[node], _FUSED_INTO.get(roles[node], ())
        into += (Role.ADD,) * (node in model.precise and roles[node] is Role.PRODUCT)
        private = len(node.users) == len(readers) == 1 and readers[0] in followers
        return private and node in computed and roles[readers[0]] in into

    readers: dict[Node, list[Node]] = {node: [] for node in (*ports, *computed)}
    for node in (*anchors, *followers):
        for operand in operands[node]:
            readers.setdefault(operand, []).append(node)
    readers = {node: readers[node] for node in flow.nodes if node in readers and not is_fused(node)}
    moves = {node: operands[node] for node in followers if roles[node] is Role.MOVE}
    always_wide = _needing_int16(model) if plan.integer_only else set()

    def group_of(nodes: frozenset[Node]) -> ScaleGroup:
        ranges = [model.calibration.ranges[node] for node in nodes]
        is_chosen, has_port = not plan.wide.isdisjoint(nodes), not nodes.isdisjoint(ports)
        inside = activation_scale(ranges, 16 if is_chosen or always_wide & nodes else 8)
        outside = activation_scale(ranges, 16 if is_chosen and not plan.int8_io else 8)
        return ScaleGroup(nodes, inside, outside if has_port else None)

    found = map(group_of, _sharing_a_scale(list(readers), moves))
    groups = {node: group for group in found for node in group.nodes}
    return Annotation(anchors, followers, readers, computed, groups)


def _integer_operators(
    model: CalibratedModel, plan: Plan, ports: list[Node]
) -> tuple[list[Node], set[Node], set[Node], Operands]:
    """The anchors, the followers, the tensors that they compute, and what each reads as codes."""
    flow, roles, operands = model.flow, model.roles, dict(model.operands)
    precise = {*flow.mutated_inputs, *(() if plan.integer_only else model.precise)}
    without_scale = _without_scale(model, plan)
    unable = (Role.FLOAT,) if plan.integer_only else (Role.FLOAT, Role.STEEP)

    def runs(node: Node) -> bool:
        seen = node in model.calibration.ranges and without_scale.isdisjoint(operands[node])
        return seen and node not in plan.kept and roles[node] not in unable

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
    if plan.integer_only:
        followers = set(filter(follows, flow.nodes))
        return anchors, followers, set(filter(holds_floats, followers | producers)), operands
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
    followers = set(filter(is_integer, wanted))
    return anchors, followers, set(filter(holds_floats, followers | (producers & wanted))), operands


def _without_scale(model: CalibratedModel, plan: Plan) -> set[Node]:
    """The tensors for which calibration gives no usable scale."""
    flow, roles, ranges = model.flow, model.roles, model.calibration.ranges
    found = {node for node in flow.nodes if node not in ranges}
    found |= {node for node, (low, high) in ranges.items() if not isfinite(high - low)}
    if plan.integer_only:
        return found
    for node, (low, high) in ranges.items():
        scores = any(roles[reader] is Role.SOFTMAX for reader in flow.readers[node])
        if scores and roles[node] is not Role.PRODUCT and high - low > _WIDEST_SCORES:
            found.add(node)
    return found | model.calibration.masked


def _needing_int16(model: CalibratedModel) -> set[Node]:
    """The tensors that stay float by default, and so become int16 with `integer_only`."""
    steep = [node for node, role in model.roles.items() if role is Role.STEEP]
    operands = (each for node in steep for each in model.operands[node])
    return {*model.precise, *model.calibration.masked, *steep, *operands}


def _sharing_a_scale(nodes: list[Node], moves: Operands) -> list[frozenset[Node]]:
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
            groups.append(frozenset(group))
    return groups
