"""Reads an .onnx file with ONNX's own library, which also expands its functions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, inliner, numpy_helper, version_converter

from rushlight.importers.graph import (
    DEEPEST_NESTING,
    MOST_NODES,
    BadFile,
    Graph,
    Input,
    Node,
    check_size,
)
from rushlight.importers.onnx.resampling import OLD_RESIZE
from rushlight.importers.onnx.table import RULES
from rushlight.ir.types import Array

OLDEST_OPSET = 11
_DEFAULT_DOMAINS = ("", "ai.onnx")
_MOST_EXPANSIONS = 4
"""A standard function may call others."""


def read(file: Path) -> Graph:
    model = onnx.load_model_from_string(file.read_bytes())
    opsets = [each.version for each in model.opset_import if each.domain in _DEFAULT_DOMAINS]
    if not opsets or not model.graph.output:
        raise BadFile("is not an ONNX model: it has no outputs, or names no opset.")
    if not 0 < opsets[0] <= (newest := onnx.defs.onnx_opset_version()):
        raise BadFile(f"has opset {opsets[0]}, and the installed onnx knows those up to {newest}.")
    _check_expansion(model)
    model = inliner.inline_local_functions(model) if model.functions else model
    if opsets[0] < OLDEST_OPSET:
        model = _converted(model)
    opset = max(opsets[0], OLDEST_OPSET)
    for _ in range(_MOST_EXPANSIONS):
        operators = {node.op_type for node in _nodes_in(model.graph) if not node.domain}
        if lacking := [("", name) for name in operators if is_expanded(name, opset)]:
            model = _expanded(model, lacking, opset)
    return _graph(model.graph, file.parent, opset)


def _converted(model: Any) -> Any:
    """Upgrades an old opset. Resize keeps its old sampling, which ONNX's converter would change."""
    model = version_converter.convert_version(model, OLDEST_OPSET)
    for node in _nodes_in(model.graph):
        if node.op_type == "Resize":
            node.attribute.extend(helper.make_attribute(*pair) for pair in OLD_RESIZE.items())
    return model


def _expanded(model: Any, functions: list[tuple[str, str]], opset: int) -> Any:
    """Inlines standard functions, after adding the types and defaults that the inliner needs."""
    for node in _nodes_in(model.graph):
        if (node.domain, node.op_type) in functions:
            known = onnx.defs.get_schema(node.op_type, opset).attributes
            absent = known.keys() - {each.name for each in node.attribute}
            node.attribute.extend(d for name in absent if (d := known[name].default_value).name)
    typed = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for value in typed.graph.initializer:
        if value.name not in {each.name for each in typed.graph.input}:
            typed.graph.value_info.append(
                helper.make_tensor_value_info(value.name, value.data_type, value.dims)
            )
    try:
        return inliner.inline_selected_functions(typed, functions, inline_schema_functions=True)
    except RuntimeError:
        listed = ", ".join(name for _, name in functions)
        raise BadFile(f"has functions that ONNX's library cannot expand here: {listed}.") from None


def is_expanded(operator: str, opset: int) -> bool:
    """Whether it has no rule, and is a standard function of other operators."""
    if operator in RULES.table or not onnx.defs.has(operator, opset):
        return False
    schema: Any = onnx.defs.get_schema(operator, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


def _nodes_in(graph: Any, depth: int = 0) -> Iterator[Any]:
    if depth > DEEPEST_NESTING:
        raise BadFile(f"is nested beyond the limit of {DEEPEST_NESTING} levels.")
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes_in(attribute.g, depth + 1)


def _check_expansion(model: Any) -> None:
    """Functions that call each other can stand for any number of nodes, or for endlessly many."""
    functions, counts = {(f.domain, f.name): f for f in model.functions}, dict[Any, int]()

    def count(graph: Any, depth: int) -> int:
        total = 0
        for node in _nodes_in(graph, depth):
            if (key := (node.domain, node.op_type)) in functions and key not in counts:
                counts[key] = count(functions[key], depth + 1)
            total += counts.get(key, 1)
        return total

    if count(model.graph, 0) > MOST_NODES:
        raise BadFile(f"is beyond the limit of {MOST_NODES:,} nodes.")


def _graph(graph: Any, folder: Path, opset: int) -> Graph:
    if graph.sparse_initializer:
        raise BadFile("cannot be imported: it has sparse weights.")
    constants, nodes = {each.name: _array(each, folder) for each in graph.initializer}, []
    for node in graph.node:
        attributes = {each.name: _attribute(each, folder, opset) for each in node.attribute}
        operator = f"{node.domain}." * (node.domain not in _DEFAULT_DOMAINS) + node.op_type
        if operator == "Constant":
            ((kind, value),) = attributes.items()
            constants[node.output[0]] = np.asarray(value, np.float32 if "float" in kind else None)
        else:
            name = node.name or next(filter(None, node.output), operator)
            nodes.append(Node(operator, name, tuple(node.input), tuple(node.output), attributes))
    inputs = tuple(_input(each) for each in graph.input if each.name not in constants)
    outputs = tuple(each.name for each in graph.output)
    return Graph(inputs, outputs, constants, tuple(nodes), opset=opset)


def _input(value: Any) -> Input:
    if not (tensor := value.type.tensor_type).elem_type:
        return Input(value.name)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    lengths = (
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param
        for each in tensor.shape.dim
    )
    return Input(value.name, dtype, tuple(lengths) if tensor.HasField("shape") else None)


def _attribute(attribute: Any, folder: Path, opset: int) -> Any:
    match value := helper.get_attribute_value(attribute):
        case onnx.GraphProto():
            return _graph(value, folder, opset)
        case onnx.TensorProto():
            return _array(value, folder)
        case bytes():
            return value.decode(errors="replace")
        case [bytes(), *_]:
            return [each.decode(errors="replace") for each in value]
    return value


def _array(tensor: Any, folder: Path) -> Array:
    check_size(tuple(tensor.dims), f"the constant `{tensor.name}`")
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        file = (folder / location).resolve()
        if not file.is_relative_to(folder.resolve()):
            raise BadFile(f"keeps weights in {location}, which is outside its own folder.")
        if not file.is_file():
            raise BadFile(f"keeps weights in {location}, which is not beside it.")
    array: Array = numpy_helper.to_array(tensor, str(folder))
    return array
