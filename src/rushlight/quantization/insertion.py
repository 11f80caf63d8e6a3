"""Writes an annotation into the program, as PT2E's operators.

y = linear(x, weight)    ->    y = linear(dequantize(quantize(x)), dequantize(codes, scales))
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph.operators import outputs_of
from rushlight.graph.program_editor import ProgramEditor
from rushlight.graph.signature import destinations, set_outputs
from rushlight.graph.torch_internals import pytree
from rushlight.graph.values import set_value
from rushlight.ir.quantization import Quantization
from rushlight.quantization.annotation import Annotation
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.scales import RoundedWeight

_OPERATORS = torch.ops.quantized_decomposed


def insert(model: CalibratedModel, annotation: Annotation) -> ExportedProgram:
    program, flow, groups = model.program, model.flow, annotation.groups
    editor, writes = ProgramEditor(program), destinations(program)
    _insert_weights(editor, model, annotation)
    ports = {n: codes for n in flow.inputs if n in groups and (codes := groups[n].ports)}
    ports = {node: codes for node, codes in ports.items() if node not in flow.mutated_inputs}
    originals = outputs_of(program.graph)
    rounded: dict[Node, Node] = {}
    for node, readers in annotation.readers.items():
        if isinstance(node.meta["val"], torch.Tensor):
            users = list(node.users) if node in ports or node in annotation.computed else readers
            rounded[node] = _take_codes(editor, node, ports[node]) if node in ports else node
            if ports.get(node) != (own := groups[node].quantization):
                rounded[node] = _dequantize(editor, _quantize(editor, rounded[node], own), own)
            for user in users:
                user.replace_input_with(node, rounded[node])

    outputs = outputs_of(program.graph)
    for at, node in enumerate(originals):
        if node in rounded and writes.get(at) in annotation.computed:
            outputs[at] = rounded[node]
        elif node in rounded and at not in writes and node.meta["val"].numel():
            port = groups[node].ports
            outputs[at] = _codes_of(editor, rounded[node], port) if port else outputs[at]
    set_outputs(program.graph, outputs)
    if ports and program.example_inputs:
        leaves, nesting = pytree.tree_flatten(program.example_inputs)
        for at, node in enumerate(flow.inputs):
            if node in ports:
                leaves[at] = torch.from_numpy(ports[node].quantize(leaves[at].detach().numpy()))
        program.example_inputs = pytree.tree_unflatten(leaves, nesting)
    return editor.finish()


def _settings(quantization: Quantization) -> tuple[Any, ...]:
    dtype = getattr(torch, quantization.dtype.name)
    return quantization.scale, quantization.zero_point, quantization.low, quantization.high, dtype


def _convert(editor: ProgramEditor, target: Any, node: Node, quantization: Quantization) -> Node:
    like = next(iter(node.users), node) if node.op == "placeholder" else node
    return editor.call_after(node, like, target, node, *_settings(quantization))


def _quantize(editor: ProgramEditor, node: Node, quantization: Quantization) -> Node:
    return _convert(editor, _OPERATORS.quantize_per_tensor.default, node, quantization)


def _dequantize(editor: ProgramEditor, node: Node, quantization: Quantization) -> Node:
    return _convert(editor, _OPERATORS.dequantize_per_tensor.default, node, quantization)


def _take_codes(editor: ProgramEditor, given: Node, quantization: Quantization) -> Node:
    """Makes an input take codes, and returns its reals."""
    set_value(given, _quantize(editor, given, quantization).meta["val"])
    return _dequantize(editor, given, quantization)


def _codes_of(editor: ProgramEditor, rounded: Node, quantization: Quantization) -> Node:
    """An input that is returned is quantised again, so that the output shows its scale."""
    (codes,) = rounded.all_input_nodes
    if codes.op != "placeholder" and rounded.args[1:] == _settings(quantization):
        return codes
    return _quantize(editor, rounded, quantization)


def _insert_weights(editor: ProgramEditor, model: CalibratedModel, annotation: Annotation) -> None:
    made: dict[Hashable, Node] = {}
    found = [(node, annotation.weights(model, node)) for node in annotation.anchors]
    for node, weights in found:
        for weight, rounded in weights.items():
            data, root = rounded.data, model.flow.outermost(weight)
            place = data.data_ptr() if root.op == "placeholder" else root
            key = place, data.shape, data.stride(), rounded.axis, rounded.scales.numpy().tobytes()
            if key not in made:
                made[key] = _add_codes(editor, node, editor.name_of(root), rounded)
            node.replace_input_with(weight, editor.capture_into(made[key], node.graph))


def _add_codes(editor: ProgramEditor, user: Node, name: str, weight: RoundedWeight) -> Node:
    codes, scales = editor.add_weight(f"{name}_codes", weight.codes), weight.scales
    given: tuple[Any, ...] = (float(scales[0]), 0)
    target = _OPERATORS.dequantize_per_tensor.default
    if weight.axis is not None:
        zeros = editor.add_weight(
            f"{name}_zero_points", torch.zeros_like(scales, dtype=torch.int64)
        )
        given = (editor.add_weight(f"{name}_scales", scales), zeros, weight.axis)
        target = _OPERATORS.dequantize_per_channel.default
    return editor.call_after(codes, user, target, codes, *given, -127, 127, torch.int8)
