"""What each operator can do with int8."""

import operator
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.graph.torch_internals import pytree
from rushlight.quantization.flow import Flow


class Role(Enum):
    FLOAT = auto()
    PRODUCT = auto()
    RECURRENT = auto()
    EMBEDDING = auto()
    ATTENTION = auto()
    MOVE = auto()
    """Rearranges or picks elements, so its operands and result can share one scale."""
    CLAMP = auto()
    ADD = auto()
    SCALE = auto()
    """Multiplies by a constant."""
    MULTIPLY = auto()
    TOTAL = auto()
    TABLE = auto()
    SOFTMAX = auto()
    DECISION = auto()


_NAMES = {
    Role.PRODUCT: "addmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d convolution linear matmul mm mv",
    Role.RECURRENT: "gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell",
    Role.EMBEDDING: "embedding",
    Role.ATTENTION: "scaled_dot_product_attention",
    Role.MOVE: "adaptive_max_pool1d adaptive_max_pool2d alias amax amin cat channel_shuffle chunk "
    "clone concat concatenate constant_pad_nd contiguous copy detach dropout expand expand_as "
    "flatten flip gather index index_copy index_put index_select masked_fill max_pool1d max_pool2d "
    "max_pool2d_with_indices max_pool3d maximum minimum movedim mT narrow numpy_T pad permute "
    "pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat repeat_interleave "
    "replication_pad1d replication_pad2d reshape roll select select_scatter slice slice_scatter "
    "split split_with_sizes squeeze stack swapaxes t tile transpose unbind unflatten unfold "
    "unsqueeze upsample_nearest1d upsample_nearest2d view view_as where _unsafe_view",
    Role.CLAMP: "clamp clamp_max clamp_min clip hardtanh relu relu6",
    Role.ADD: "add rsub sub",
    Role.SCALE: "batch_norm div neg _native_batch_norm_legit_no_training",
    Role.MULTIPLY: "mul pow square",
    Role.TOTAL: "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d avg_pool3d mean sum "
    "_adaptive_avg_pool2d",
    Role.TABLE: "abs celu elu gelu hardsigmoid hardswish leaky_relu log_sigmoid mish selu sigmoid "
    "silu softplus tanh",
    Role.SOFTMAX: "softmax _softmax",
    Role.DECISION: "argmax argmin eq ge gt le lt ne",
}
_ROLES = {f"aten::{name}": role for role, names in _NAMES.items() for name in names.split()}
_NOT_MULTIPLIED = {"aten::addmm": 1}
"""How many arguments come before the two factors."""


def holds_floats(node: Node) -> bool:
    first = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return isinstance(first, torch.Tensor) and first.dtype is torch.float32


def role_of(node: Node, flow: Flow) -> Role:
    if node in flow.constants:
        return Role.FLOAT
    if node in flow.links:
        return Role.MOVE if holds_floats(node) else Role.FLOAT
    if node.target is operator.getitem:
        parent = role_of(node.all_input_nodes[0], flow)
        return Role.MOVE if parent in (Role.MOVE, Role.SCALE) and holds_floats(node) else Role.FLOAT
    name, arguments = name_of(node), arguments_of(node)
    role = _ROLES.get(name) or _ROLES.get(name.removesuffix("_copy"), Role.FLOAT)
    varying = [each for each in nodes_in((node.args, node.kwargs)) if each not in flow.constants]
    if not holds_floats(node) and role is not Role.DECISION:
        return Role.FLOAT
    match role:
        case Role.MOVE:
            fits = not arguments.get("accumulate") and not arguments.get("train")
        case Role.PRODUCT:
            factors = factors_of(node)
            fits = set(varying) <= set(factors[:1] if "conv" in name else factors)
        case Role.RECURRENT | Role.EMBEDDING:
            fits = bool(weights_of(node, role, flow))
        case Role.ATTENTION:
            fits = True
        case Role.CLAMP | Role.SCALE:
            fits = varying == [node.args[0]] and not arguments.get("rounding_mode")
            fits &= not arguments.get("training")
        case _:
            fits = all(map(holds_floats, varying)) and arguments.get("exponent", 2) == 2
    if fits and name == "aten::mul" and len(varying) == 1:
        role = Role.SCALE
    return role if fits and (role is not Role.SCALE or holds_floats(varying[0])) else Role.FLOAT


def factors_of(node: Node) -> list[Node]:
    """The two tensors that a product multiplies."""
    return nodes_in(node.args[_NOT_MULTIPLIED.get(name_of(node), 0) :][:2])


def operands_of(node: Node, role: Role, flow: Flow) -> list[Node]:
    """The float tensors that vary, and that the node can read as int8."""
    sources: Any = flow.sources(node)
    if role is Role.RECURRENT:
        sources = node.args[:1]
    elif role is Role.ATTENTION:
        sources = node.args[1:3]
    elif name_of(node) in ("aten::copy", "aten::expand_as", "aten::view_as"):
        sources = [node.args[name_of(node) == "aten::copy"]]  # the other gives only a shape
    return [each for each in nodes_in(sources) if each not in flow.constants and holds_floats(each)]


def weights_of(node: Node, role: Role, flow: Flow) -> dict[Node, int | None]:
    """The constants that the node multiplies by, each with the axis of its output channels."""
    found: dict[Node, int | None] = {}
    if role is Role.EMBEDDING:
        found = {node.all_input_nodes[0]: 0}
    elif role is Role.RECURRENT:
        found = {each: 0 for each in nodes_in(node.args[2:]) if each.meta["val"].dim() == 2}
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
