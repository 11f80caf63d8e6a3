"""The role of each node of a graph, and which of its operands and weights can be codes."""

import operator
from typing import Any

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.graph.torch_internals import pytree
from rushlight.ir.integer.roles import Role, role_of_operator
from rushlight.quantization.dataflow import Dataflow

_NOT_MULTIPLIED = {"aten::addmm": 1}
"""How many arguments come before the two factors."""


def holds_floats(node: Node) -> bool:
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return isinstance(first, torch.Tensor) and first.dtype is torch.float32


def role_of(node: Node, flow: Dataflow) -> Role:
    if node in flow.constants:
        return Role.FLOAT
    if node in flow.links:
        return Role.MOVE if holds_floats(node) else Role.FLOAT
    if node.target is operator.getitem:
        parent = role_of(node.all_input_nodes[0], flow)
        return Role.MOVE if parent in (Role.MOVE, Role.SCALE) and holds_floats(node) else Role.FLOAT
    name, arguments = name_of(node), arguments_of(node)
    role = role_of_operator(name)
    varying = [each for each in nodes_in((node.args, node.kwargs)) if each not in flow.constants]
    if not holds_floats(node) and role is not Role.DECISION:
        return Role.FLOAT
    match role:
        case Role.MOVE:
            fits = not arguments.get("accumulate") and not arguments.get("train")
        case Role.PRODUCT:
            factors = factors_of(node)
            fits = set(varying) <= set(factors[:1] if "conv" in name else factors)
        case Role.EMBEDDING:
            fits = bool(weights_of(node, role, flow))
        case Role.ATTENTION:
            fits = True
        case Role.CLAMP | Role.SCALE:
            fits = varying == [node.args[0]] and not arguments.get("rounding_mode")
            fits &= not arguments.get("training")
        case Role.TABLE | Role.STEEP:
            fits = varying == [node.args[0]] and holds_floats(varying[0])
        case Role.MULTIPLY if not isinstance(power := arguments.get("exponent", 2), Node):
            role, fits = role if power == 2 else Role.STEEP, all(map(holds_floats, varying))
        case _:
            fits = all(map(holds_floats, varying)) and "exponent" not in arguments
    if fits and name == "aten::mul" and len(varying) == 1:
        role = Role.SCALE
    return role if fits and (role is not Role.SCALE or holds_floats(varying[0])) else Role.FLOAT


def factors_of(node: Node) -> list[Node]:
    """The two tensors that a product multiplies."""
    return nodes_in(node.args[_NOT_MULTIPLIED.get(name_of(node), 0) :][:2])


def operands_of(node: Node, role: Role, flow: Dataflow) -> list[Node]:
    """The float tensors that vary, and that the node can read as codes."""
    sources: Any = flow.sources(node)
    if role is Role.ATTENTION:
        sources = node.args[1:3]
    elif name_of(node) in ("aten::copy", "aten::expand_as", "aten::type_as", "aten::view_as"):
        sources = [node.args[name_of(node) == "aten::copy"]]  # the other gives only a shape
    return [each for each in nodes_in(sources) if each not in flow.constants and holds_floats(each)]


def weights_of(node: Node, role: Role, flow: Dataflow) -> dict[Node, int | None]:
    """The constants that the node multiplies by, each with the axis of its output channels."""
    found: dict[Node, int | None] = {}
    if role is Role.EMBEDDING:
        found = {node.all_input_nodes[0]: 0}
    elif role is Role.PRODUCT:
        name, (first, second) = name_of(node), factors_of(node)
        if "conv" in name or name == "aten::linear":
            axis = int("transpose" in name or bool(arguments_of(node).get("transposed")))
        else:
            axis = second.meta["val"].dim() - 1
        found = {first: first.meta["val"].dim() - 2, second: axis}
    return {
        weight: axis if weight.meta["val"].dim() > 1 else None
        for weight, axis in found.items()
        if weight in flow.constants and weight.meta["val"].numel()
    }
