"""A float model made ready for quantising: its graph, and what calibration saw of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.capture import Source, capture
from rushlight.errors import RushlightError
from rushlight.graph.operators import name_of
from rushlight.graph.origins import origin_of
from rushlight.ir.integer.roles import Role
from rushlight.quantization.batch_norms import fold_batch_norms
from rushlight.quantization.calibration import Calibration, calibrate
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.decompositions import decompose
from rushlight.quantization.feedback import needing_precision
from rushlight.quantization.layers import layer_names
from rushlight.quantization.node_roles import operands_of, role_of
from rushlight.quantization.recurrence import RECURRENT
from rushlight.quantization.running import flat_inputs


@dataclass(frozen=True)
class CalibratedModel:
    program: ExportedProgram
    flow: Dataflow
    inputs: list[list[Any]]
    """The flat inputs of each call."""
    names: dict[Node, str]
    """The layer of each call, as `keep_float` takes it."""
    folded: dict[Node, str]
    """Each layer that absorbed a batch norm, with the norm's name."""
    recurrent: set[str]
    """The names of the recurrent layers."""
    roles: dict[Node, Role]
    operands: dict[Node, list[Node]]
    """What each node can read as codes."""
    precise: set[Node]
    """The nodes for which eight bits are known to be too few."""
    calibration: Calibration


def prepare(
    source: Source,
    calls: Sequence[Any],
    integer_only: bool,
    dynamic_shapes: Any,
    whole: Collection[str] = (),
) -> CalibratedModel:
    """`whole` names the recurrent layers that are not to be spelt out."""
    program = capture(source, calls[0], dynamic_shapes=dynamic_shapes)
    inputs = flat_inputs(program, calls)
    folded = fold_batch_norms(program)
    names = layer_names(Dataflow(program).nodes)
    if any(name_of(node).startswith("quantized_decomposed") for node in names):
        raise RushlightError("This model is quantised already. Compile it as it is.")
    recurrent = {name for node, name in names.items() if node.target in RECURRENT}
    precise = decompose(program, names, integer_only, whole)
    flow = Dataflow(program)
    roles = {node: role_of(node, flow) for node in flow.nodes}
    operands = {node: operands_of(node, role, flow) for node, role in roles.items()}
    precise |= needing_precision(flow, roles)
    calibration = calibrate(program, inputs, flow, roles)
    return CalibratedModel(
        program, flow, inputs, names, folded, recurrent, roles, operands, precise, calibration
    )


def places_of(nodes: Iterable[Node]) -> dict[str, Node]:
    """Keys each node by its layer, operator and occurrence, which quantising leaves as they are."""
    seen, found = Counter[str](), dict[str, Node]()
    for node in nodes:
        origin = origin_of(node)
        key = origin.label if node.op == "call_function" else node.name
        seen[key] += 1
        found[f"{key} {seen[key]}"] = node
    return found
