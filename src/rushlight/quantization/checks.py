"""Refuses what cannot be quantised, and above all what keeps a model from `integer_only`."""

import warnings
from collections.abc import Iterator
from math import isfinite

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import Origin, RushlightError, describe, refusal, refusals
from rushlight.frontend.lower import lower
from rushlight.graph.operators import name_of, regions_of
from rushlight.graph.origins import origin_of
from rushlight.graph.signature import inputs_of
from rushlight.ir.integer.roles import Role
from rushlight.ir.passes.pipeline import optimise
from rushlight.ir.program import Operation
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.dataflow import reachable
from rushlight.quantization.node_roles import holds_floats, weights_of
from rushlight.quantization.plan import Plan

_BOUNDED = ("aten::remainder", "aten::fmod", "aten::clamp", "aten::clamp_max", "aten::minimum")
_FIX = (
    "Compute that part outside the model, or leave integer_only out, so that it stays float. "
    "An NPU can then take the rest with delegate='tosa'."
)


def check_numbers(model: CalibratedModel, plan: Plan) -> None:
    flow, ranges, specs = model.flow, model.calibration.ranges, inputs_of(model.program)
    for node in filter(holds_floats, flow.inputs):
        if not all(map(isfinite, ranges[node])):
            raise RushlightError(f"The input `{node.name}` has a NaN or infinity in `calls`.")
    for node in ranges.keys() - plan.kept.keys():
        for weight in map(flow.outermost, weights_of(node, model.roles[node], flow)):
            if not flow.value_of(weight).isfinite().all():
                name = specs[weight].target if weight in specs else weight.name
                raise RushlightError(f"The weight `{name}` has a NaN or infinity.")
    for node in flow.nodes if plan.integer_only else ():
        # A constant may be a mask. If it is anything else, its reader is found.
        if node not in flow.constants and not all(map(isfinite, ranges.get(node, ()))):
            problem = "this gives a NaN or infinity on `calls`, which no integer stands for."
            raise refusal(origin_of(node), problem, "Clamp its operand, or leave integer_only out.")


def check_regions(model: CalibratedModel, plan: Plan) -> None:
    ranges = model.calibration.ranges
    for call in model.flow.nodes:
        for region in regions_of(call) if call in ranges else ():
            nodes = [node for node in region.graph.nodes if node.op == "call_function"]
            if nodes and nodes[0] not in ranges:
                origin = origin_of(nodes[0]) if origin_of(nodes[0]).file else origin_of(call)
                problem = "this branch or loop never ran during calibration, so it"
                fix = "To quantise it, add calls that reach it."
                if plan.integer_only and any(map(holds_floats, nodes)):
                    raise refusal(origin, f"{problem} has no scales.", fix)
                warnings.warn(describe(origin, f"{problem} stays float.", fix), stacklevel=3)


def refuse_counters(model: CalibratedModel) -> None:
    """A count of calls outgrows any calibrated range, so it must never become a real number."""
    flow = model.flow

    def counts(node: Node) -> bool:
        return getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)

    def keeps_counting(node: Node) -> bool:
        return counts(node) and model.roles[node] is Role.FLOAT and name_of(node) not in _BOUNDED

    def counted_from(node: Node) -> Iterator[Node]:
        return filter(keeps_counting, flow.readers[node])

    growing = (
        n for n in flow.states if counts(n) and n in reachable(counted_from(n), counted_from)
    )
    counters = reachable(growing, counted_from)
    for node in flow.nodes:
        is_cast = name_of(node) in ("aten::to", "aten::_to_copy", "aten::type_as")
        if is_cast and holds_floats(node) and node.args[0] in counters:
            raise refusal(
                origin_of(node),
                "a counter in the state becomes a float, and would outgrow any scale.",
                "Compute the result for each count beforehand, into a buffer, and index that.",
            )


def refuse_floats(program: ExportedProgram, model: CalibratedModel) -> None:
    """Lowers the program as the back ends do, and refuses it if any float is left."""
    lowered = optimise(lower({"forward": program}, seed=0))
    floats = list(filter(_uses_floats, lowered.walk()))
    # Conversions take the place of the operator that they follow, which is not at fault.
    computing = [each for each in floats if not _converts(each)] or floats
    problems = [
        (each.origin, f"`{each.origin.operator}` has no integer form.") for each in computing
    ]
    for node in model.flow.mutated_inputs:
        if node.meta["val"].is_floating_point():
            problems.append((origin_of(node), f"the input `{node.name}` is written in place."))
    (method,) = lowered.methods
    ports = method.signature.ports
    held = [port.name for port in ports if port.type.dtype.kind == "f"]
    held += [state.format.names[0] for state in lowered.states if state.initial.dtype.kind == "f"]
    problems = problems or [(Origin(), f"`{name}` stays float.") for name in held]
    if problems:
        raise refusals(problems, _FIX)


def _uses_floats(operation: Operation) -> bool:
    values = (*operation.operands, *operation.results)
    return not operation.regions and any(value.dtype.kind == "f" for value in values)


def _converts(operation: Operation) -> bool:
    return operation.origin.operator.startswith("quantized_decomposed")
