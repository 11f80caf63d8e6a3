"""Handles the differences between ATen programs and ExecuTorch's edge programs.

ExecuTorch is imported only for a program that it made, so it stays optional.
"""

import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph.torch_internals import OpOverload, TrainingIRVerifier, Verifier, schema_of
from rushlight.graph.values import set_value

_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "torch_fn",
    "from_node",
    "debug_handle",
    "numeric_debug_handle",
    "custom",
)
"""Debug and provenance metadata. Anything else may say where one particular tensor lives."""

_DEBUG_WORDS = {"debug", "provenance", "origin", "source", "trace"}
"""An entry of `meta["custom"]` is for debugging if its key has one of these words."""

LIFTED_SCALAR = "_lifted_tensor_constant"
"""`to_edge` turns scalars into buffers whose names start so, and which follow the module's own."""


def is_edge(program: ExportedProgram) -> bool:
    return bool(program.dialect.endswith("EDGE"))


def in_dialect(program: ExportedProgram, target: Any) -> Any:
    """The edge form of an ATen operator if the program is an edge one, and else `target`."""
    if not (is_edge(program) and isinstance(target, OpOverload)):
        return target
    from executorch.exir.dialects._ops import ops

    namespace, name = schema_of(target).name.split("::")
    packet = getattr(getattr(ops.edge, namespace), name)
    return getattr(packet, schema_of(target).overload_name or "default")


def provenance(node: Node) -> dict[str, Any]:
    """The debug metadata of `node`, for a new node that replaces it or works for it."""
    inherited = {key: node.meta[key] for key in _INHERITED if key in node.meta}
    return {
        key: value.copy() if isinstance(value, dict | list) else value
        for key, value in inherited.items()
    }


def insert_copy(program: ExportedProgram, node: Node) -> Node:
    """A copy of `node` in memory of its own, made just before its graph returns."""
    value = torch.empty_like(node.meta["val"])
    target = torch.ops.aten.clone.default
    kwargs: dict[str, Any] = {}
    if is_edge(program) and getattr(program.verifier(), "use_dim_order", False):
        target = torch.ops.dim_order_ops._clone_dim_order.default
        kwargs = {"dim_order": list(value.dim_order())}
    with node.graph.inserting_before(node.graph.output_node()):
        copy = node.graph.create_node(
            "call_function", in_dialect(program, target), (node,), kwargs, f"{node.name}_copy"
        )
    copy.meta = provenance(node)
    if isinstance(custom := copy.meta.get("custom"), dict):
        copy.meta["custom"] = {key: custom[key] for key in custom if _is_for_debugging(key)}
    set_value(copy, value)
    return copy


def _is_for_debugging(key: object) -> bool:
    """Any other custom entry may allocate or place a tensor, and a copy must get its own place."""
    return key in _INHERITED or not _DEBUG_WORDS.isdisjoint(re.split(r"[\W_]", str(key).lower()))


def functional_verifiers(program: ExportedProgram) -> list[type[Verifier]]:
    """The program's verifiers, changed to reject in-place operators."""
    return [
        Verifier if verifier is TrainingIRVerifier else getattr(verifier, "functional", verifier)
        for verifier in program.verifiers
    ]


def in_place_verifiers(program: ExportedProgram) -> list[type[Verifier]]:
    """The program's verifiers, changed to admit in-place operators."""
    if not is_edge(program):
        return [TrainingIRVerifier]
    strict: Any = functional_verifiers(program)[0]

    class InPlaceEdgeVerifier(strict):  # type: ignore[misc]
        dialect = strict.dialect
        functional = strict

        def check_valid_edge_op(self, op: Any) -> None:
            if not (hasattr(op, "_schema") and schema_of(op).is_mutable):
                super().check_valid_edge_op(op)

    return [InPlaceEdgeVerifier]
