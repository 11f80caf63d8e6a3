"""Estimates the instructions of a call, on the microcontroller that favours float the most.

That is one with vectors of floats. On the others, whatever int8 gains there it gains by more.
"""

from collections.abc import Iterator
from math import prod

from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of
from rushlight.ir.integer.roles import Role
from rushlight.quantization.annotation import Annotation
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.dataflow import reachable
from rushlight.quantization.node_roles import factors_of

FLOAT = 32
"""The number of bits that stands for float in the tables below."""

# By the bits of the operands.
_MULTIPLY_ADD = {8: 0.17, 16: 0.3, FLOAT: 0.6}
_DEPTHWISE_MULTIPLY_ADD = {8: 1.0, 16: 1.2, FLOAT: 0.7}
_PRODUCT_RESULT = {8: 7.0, 16: 7.0, FLOAT: 2.0}
_OTHER_RESULT = {8: 4.0, 16: 8.0, FLOAT: 1.5}
_CONVERSION = 2.5
_GATHER = 50
"""The instructions that it takes to collect the codes in one pixel's window."""
_DEPTH_STEP = 16
"""Integer sums are padded to a multiple of so many terms."""
_COSTLY = (Role.ADD, Role.MULTIPLY, Role.TABLE, Role.STEEP, Role.SOFTMAX)


def depth_of(model: CalibratedModel, product: Node) -> tuple[float, bool]:
    """How many terms each of its sums has, and whether it is a depthwise convolution."""
    first, second = factors_of(product)
    if "conv" not in name_of(product):
        length = first.meta["val"].shape[-1]
        return float(length if type(length) is int else _DEPTH_STEP), False
    arguments, shape = arguments_of(product), second.meta["val"].shape
    if "transpose" in name_of(product) or arguments.get("transposed"):
        channels = shape[0] // arguments["groups"]
        return channels * prod(shape[2:]) / prod(arguments["stride"] or [1]), False
    return prod(shape[1:]), shape[1] == 1 and arguments["groups"] == shape[0] > 1


def operator_cost(model: CalibratedModel, node: Node, bits: int) -> float:
    role, elements = model.roles[node], model.calibration.elements.get(node, 0)
    if role is not Role.PRODUCT:
        return elements * _OTHER_RESULT[bits] * (role in _COSTLY)
    depth, is_depthwise = depth_of(model, node)
    around = _PRODUCT_RESULT[bits]
    if bits != FLOAT and not is_depthwise:
        depth += -depth % _DEPTH_STEP
        window = factors_of(node)[1].meta["val"].shape[2:] if "conv" in name_of(node) else ()
        if prod(window) > 1:
            columns = node.meta["val"].shape[-len(window) - 1] / arguments_of(node)["groups"]
            around += _GATHER / columns
    each = (_DEPTHWISE_MULTIPLY_ADD if is_depthwise else _MULTIPLY_ADD)[bits]
    return elements * (depth * each + around)


def bits_of(model: CalibratedModel, annotation: Annotation, node: Node) -> int:
    """The bits of the widest codes that an integer operator reads."""
    groups = (annotation.groups.get(each) for each in model.operands[node])
    return max((group.quantization.bits for group in groups if group), default=8)


def saving(model: CalibratedModel, annotation: Annotation, nodes: set[Node]) -> float:
    """How many instructions these integer operators save against float, conversions included."""
    flow, elements, total = model.flow, model.calibration.elements, 0.0
    for node in nodes:
        bits = bits_of(model, annotation, node)
        total += operator_cost(model, node, FLOAT) - operator_cost(model, node, bits)
    for node, readers in annotation.readers.items():
        is_computed = node in annotation.computed
        enters = not is_computed and not nodes.isdisjoint(readers)
        is_read_as_float = node in flow.outputs or not nodes.issuperset(flow.readers[node])
        leaves = is_computed and node in nodes and is_read_as_float
        total -= elements.get(node, 0) * _CONVERSION * (enters or leaves)
    return total


def islands(model: CalibratedModel, annotation: Annotation) -> Iterator[set[Node]]:
    """The integer operators, in sets between which no codes pass."""
    flow, integer = model.flow, annotation.operators

    def neighbours(node: Node) -> Iterator[Node]:
        for source in model.operands[node]:
            yield from annotation.readers.get(source, ())
            yield from [source] * (source in annotation.computed)
        yield from flow.readers[node] * (node in annotation.computed)

    placed: set[Node] = set()
    for anchor in annotation.anchors:
        if anchor not in placed:
            island = reachable([anchor], lambda node: integer.intersection(neighbours(node)))
            placed |= island
            yield island
