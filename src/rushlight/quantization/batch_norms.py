"""Folds each batch norm into the convolution or linear layer before it.

y = batch_norm(conv2d(x, weight, bias), ...)    ->    y = conv2d(x, weight * k, bias * k + c)
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of
from rushlight.graph.origins import origin_of
from rushlight.graph.program_editor import ProgramEditor
from rushlight.ir.batch_norm import as_affine, fold_affine
from rushlight.ir.builder import Builder
from rushlight.ir.integer.roles import Role
from rushlight.ir.program import Value
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.node_roles import role_of, weights_of


def fold_batch_norms(program: ExportedProgram) -> dict[Node, str]:
    """Edits the program. Returns each layer that absorbed a norm, with the norm's name."""
    flow, editor, folded = Dataflow(program), ProgramEditor(program), {}
    for norm in flow.nodes:
        if "batch_norm" not in name_of(norm) or role_of(norm, flow) is not Role.SCALE:
            continue
        product = norm.all_input_nodes[0]
        if (
            product not in folded
            and _can_take(product, flow)
            and _fold(norm, product, flow, editor)
        ):
            folded[product] = origin_of(norm).layer
    editor.finish()
    return folded


def _can_take(product: Node, flow: Dataflow) -> bool:
    if len(product.users) > 1 or "bias" not in arguments_of(product):
        return False
    if role_of(product, flow) is not Role.PRODUCT:
        return False
    weight = arguments_of(product)["weight"]
    axis, result = weights_of(product, Role.PRODUCT, flow).get(weight), product.meta["val"]
    shape = weight.meta["val"].shape
    return axis is not None and len(shape) == result.dim() and shape[axis] == result.shape[1]


def _parameter(constant: Value) -> torch.nn.Parameter:
    """A parameter and not a buffer, so that `weight_dtype` applies if the layer stays float."""
    return torch.nn.Parameter(torch.tensor(constant.data).contiguous(), requires_grad=False)


def _fold(norm: Node, product: Node, flow: Dataflow, editor: ProgramEditor) -> bool:
    is_tuple = not isinstance(norm.meta["val"], torch.Tensor)
    results = list(norm.users) if is_tuple else [norm]
    if is_tuple and any(user.args[1] for user in results):
        return False
    own, given, b = arguments_of(product), arguments_of(norm), Builder()

    def constant(node: Node | None) -> Any:
        return node and b.constant(flow.value_of(node).numpy(force=True))

    mean, variance = constant(given["running_mean"]), constant(given["running_var"])
    affine = as_affine(
        b, mean, variance, given["eps"], *map(constant, (given["weight"], given["bias"]))
    )
    axis = weights_of(product, Role.PRODUCT, flow)[own["weight"]] or 0
    weight = b.move_axis(constant(own["weight"]), axis, -1)
    weight, bias = fold_affine(b, weight, constant(own["bias"]), *affine)
    assert bias is not None

    stem = editor.name_of(flow.outermost(own["weight"]))
    added = {f"{stem}_folded": b.move_axis(weight, -1, axis), f"{stem}_bias": bias}
    nodes = [editor.add_weight(name, _parameter(value)) for name, value in added.items()]
    product.args = (
        own["input"],
        *(editor.capture_into(n, product.graph) for n in nodes),
        *product.args[3:],
    )
    product.kwargs = {key: item for key, item in product.kwargs.items() if key != "bias"}
    for result in results:
        result.replace_all_uses_with(product)
    return True
