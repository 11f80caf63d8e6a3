"""Writes an annotation into the program, as PT2E's operators.

y = linear(x, weight)    ->    y = linear(dequantize(quantize(x)), dequantize(codes, scales))
"""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import RushlightError
from rushlight.graph.operators import arguments_of, outputs_of
from rushlight.graph.signature import destinations, set_outputs
from rushlight.graph.torch_internals import pytree
from rushlight.graph.values import set_value
from rushlight.ir.integer.roles import Role
from rushlight.ir.quantization import Quantization
from rushlight.quantization.annotation import Annotation
from rushlight.quantization.calibration import weight_scales
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.node_roles import weights_of
from rushlight.quantization.program_editor import ProgramEditor

_OPERATORS = torch.ops.quantized_decomposed
_LARGEST_BIAS = 2**29
"""In units of the accumulator. Weights that are tiny beside their bias get a coarser scale."""


def insert(
    program: ExportedProgram,
    flow: Dataflow,
    annotation: Annotation,
    scales: Mapping[Node, Quantization],
    int8_io: bool,
) -> ExportedProgram:
    editor, writes = ProgramEditor(program), destinations(program)
    _insert_weights(editor, flow, annotation, scales)
    originals = outputs_of(program.graph)
    rounded: dict[Node, Node] = {}
    for node, readers in annotation.readers.items():
        if isinstance(node.meta["val"], torch.Tensor):
            port = int8_io and node in flow.inputs and node not in flow.mutated_inputs
            users = list(node.users) if port or node in annotation.computed else readers
            rounded[node] = _round(editor, node, scales[node], is_codes=port)
            for user in users:
                user.replace_input_with(node, rounded[node])

    outputs = outputs_of(program.graph)
    for at, node in enumerate(originals):
        if node in rounded and writes.get(at) in annotation.computed:
            outputs[at] = rounded[node]
        elif node in rounded and at not in writes and int8_io and node.meta["val"].numel():
            outputs[at] = _codes_of(editor, rounded[node])
    set_outputs(program.graph, outputs)
    if int8_io and program.example_inputs:
        leaves, nesting = pytree.tree_flatten(program.example_inputs)
        for at, node in enumerate(flow.inputs):
            if node in rounded and node not in flow.mutated_inputs:
                leaves[at] = torch.from_numpy(scales[node].quantize(leaves[at].detach().numpy()))
        program.example_inputs = pytree.tree_unflatten(leaves, nesting)
    return editor.finish()


def _round(editor: ProgramEditor, node: Node, quantization: Quantization, is_codes: bool) -> Node:
    """Quantises and dequantises the node. If `is_codes`, it is an input that becomes int8."""
    given = (quantization.scale, quantization.zero_point, -128, 127, torch.int8)
    like = next(iter(node.users), node) if node.op == "placeholder" else node
    codes = editor.call_after(node, like, _OPERATORS.quantize_per_tensor.default, node, *given)
    source = node if is_codes else codes
    set_value(source, codes.meta["val"])
    return editor.call_after(codes, like, _OPERATORS.dequantize_per_tensor.default, source, *given)


def _codes_of(editor: ProgramEditor, rounded: Node) -> Node:
    """An input that is returned is quantised again, so that the output shows its scale."""
    (codes,) = rounded.all_input_nodes
    if codes.op != "placeholder":
        return codes
    quantize = _OPERATORS.quantize_per_tensor.default
    return editor.call_after(rounded, rounded, quantize, rounded, *rounded.args[1:])


def _insert_weights(
    editor: ProgramEditor,
    flow: Dataflow,
    annotation: Annotation,
    activations: Mapping[Node, Quantization],
) -> None:
    made: dict[Hashable, Node] = {}
    found = [(n, weights_of(n, annotation.roles[n], flow)) for n in annotation.weighted]
    for node, weights in found:
        for weight, axis in weights.items():
            if annotation.roles[node] is Role.EMBEDDING and node in annotation.computed:
                axis = None  # so that a row is already an activation
            data, root = flow.value_of(weight), flow.outermost(weight)
            if not data.isfinite().all():
                raise RushlightError(f"The weight `{editor.name_of(root)}` has a NaN or infinity.")
            scales = weight_scales(data, axis)
            arguments = arguments_of(node)
            if (bias := arguments.get("bias")) and (given := activations.get(arguments["input"])):
                floor = flow.value_of(bias).abs() / (given.scale * _LARGEST_BIAS)
                scales = scales.maximum(floor if floor.shape == scales.shape else floor.max())
            key = (data.data_ptr() if root.op == "placeholder" else root, data.shape, data.stride())
            key_with_scales = (key, axis, scales.numpy().tobytes())
            if key_with_scales not in made:
                made[key_with_scales] = _add_codes(
                    editor, node, editor.name_of(root), data, scales, axis
                )
            node.replace_input_with(weight, editor.capture_into(made[key_with_scales], node.graph))


def _add_codes(
    editor: ProgramEditor,
    user: Node,
    name: str,
    data: torch.Tensor,
    scales: torch.Tensor,
    axis: int | None,
) -> Node:
    shape = [-1 if n == axis else 1 for n in range(data.dim())]
    steps = (data / scales.reshape(shape)).round().clamp(-127, 127)
    codes = editor.add_weight(f"{name}_codes", steps.to(torch.int8))
    given: tuple[Any, ...] = (float(scales[0]), 0)
    target = _OPERATORS.dequantize_per_tensor.default
    if axis is not None:
        zeros = editor.add_weight(
            f"{name}_zero_points", torch.zeros_like(scales, dtype=torch.int64)
        )
        given = (editor.add_weight(f"{name}_scales", scales), zeros, axis)
        target = _OPERATORS.dequantize_per_channel.default
    return editor.call_after(codes, user, target, codes, *given, -127, 127, torch.int8)
