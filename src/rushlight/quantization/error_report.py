"""`rushlight.quantization_error`: a quantised program beside its source, overall and by layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.bundle.report import table
from rushlight.capture import Source, capture
from rushlight.errors import Origin, RushlightError
from rushlight.graph.operators import name_of
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import register_quantized_operators
from rushlight.ir.integer.roles import Role
from rushlight.quantization.annotation import Annotation, annotate
from rushlight.quantization.calibrated_model import CalibratedModel, places_of, prepare
from rushlight.quantization.costs import bits_of
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.error_metrics import OutputErrors, RelativeError, compare
from rushlight.quantization.node_roles import holds_floats
from rushlight.quantization.plan import Plan, record_of, recorded_plan
from rushlight.quantization.running import as_calls, flat_inputs, run
from rushlight.quantization.simulation import Simulator

_OPERATORS = torch.ops.quantized_decomposed
_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"
_PASSIVE = (Role.MOVE, Role.CLAMP)
"""These add no error of their own, and get no row."""


@dataclass(frozen=True)
class LayerError:
    own: float
    """The overall error if nothing is rounded but this layer's inputs and weights."""
    accumulated: float
    """The error of its result when the whole program runs."""
    gain: float = 0.0
    """How much the overall error falls if `keep_float` names this layer too."""
    activations: str = "int8"
    """The widest type that it reads."""


@dataclass(frozen=True)
class QuantizationError:
    """Every figure is a relative L2 error, or for labels the share that differ."""

    overall: float
    outputs: tuple[float, ...]
    layers: dict[str, LayerError]
    """By the names that `keep_float` takes, in the order in which they run."""
    floats: dict[str, str] = field(default_factory=dict)
    """Each layer that computes in float, wholly or in part, with the reason."""
    origins: dict[str, Origin] = field(default_factory=dict, repr=False)
    """Where in the model each of those names is."""

    @property
    def ranking(self) -> list[str]:
        """The layers, from the one that would gain the most by staying float."""
        return sorted(self.layers, key=lambda name: -self.layers[name].gain)

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = []
        for name in self.ranking:
            layer, note = self.layers[name], "" if rows else "the largest"
            figures = (f"{each:.2%}" for each in (layer.gain, layer.own, layer.accumulated))
            rows.append((name, layer.activations, *figures, note))
        totals = {f"output {n}": each for n, each in enumerate(self.outputs)}
        totals["overall"] = self.overall
        rows += [(name, "", "", "", f"{each:.2%}", "") for name, each in totals.items()]
        headings = "layer", "reads", "gain if float", "own error", "accumulated", ""
        floats = table(("stays float", "because"), list(self.floats.items()))
        return table(headings, rows, right=[2, 3, 4]) + f"\n\n{floats}" * bool(self.floats)


def quantization_error(
    program: Source, source: Source, calls: Iterable[Any], *, dynamic_shapes: Any = None
) -> QuantizationError:
    """Runs both from their initial state, and changes neither.

    `calls` are those of `source`, and `dynamic_shapes` is what `quantize` was given.
    """
    register_quantized_operators()
    given = as_calls(calls)
    rounded = capture(program, given[0])
    record = record_of(rounded)
    integer_only, whole = bool(record.get("integer_only")), record.get("whole", ())
    model = prepare(source, given, integer_only, dynamic_shapes, whole)
    plan = recorded_plan(record, places_of(model.flow.nodes))
    annotation = annotate(model, plan)
    layers = _integer_layers(model, annotation)
    errors, accumulated = _side_by_side(model, rounded, layers)

    simulator = Simulator(model, trials=2 * len(layers))
    overall = simulator.errors(annotation).overall

    def row(name: str, nodes: list[Node]) -> LayerError:
        read = [each for node in nodes for each in model.operands[node]]
        groups = {annotation.groups[each] for each in read if each in annotation.groups}
        own = simulator.errors(annotation, [*groups, *set(annotation.anchors).intersection(nodes)])
        kept = plan.keeping((n for n, each in model.names.items() if each == name), "")
        left = simulator.errors(annotate(model, kept)).overall
        # The trials may be over a sample of the calls, whose error differs from that of all.
        gain = (1 - left / overall) * errors.overall if overall else 0.0
        bits = max(bits_of(model, annotation, node) for node in nodes)
        return LayerError(own.overall, accumulated[name], gain, f"int{bits}")

    rows = {name: row(name, nodes) for name, nodes in layers.items()}
    floats = _float_layers(model, plan, annotation) if record else {}
    origins = {model.names[node]: origin_of(node) for node in _computing(model)}
    return QuantizationError(errors.overall, errors.each, rows, floats, origins)


def _computing(model: CalibratedModel) -> Iterator[Node]:
    for node in model.flow.nodes:
        is_call = bool(name_of(node)) and node not in model.flow.constants
        if is_call and holds_floats(node) and model.roles[node] not in _PASSIVE:
            yield node


def _integer_layers(model: CalibratedModel, annotation: Annotation) -> dict[str, list[Node]]:
    layers, integer = defaultdict(list), annotation.operators
    for node in filter(integer.__contains__, _computing(model)):
        layers[model.names[node]].append(node)
    return layers


def _float_layers(model: CalibratedModel, plan: Plan, annotation: Annotation) -> dict[str, str]:
    def reason(node: Node) -> str:
        if node in plan.kept:
            return plan.kept[node]
        if node not in model.calibration.ranges:
            return "calibration never reached it"
        if model.roles[node] in (Role.FLOAT, Role.STEEP):
            return f"{name_of(node).removeprefix('aten::')} has no int8 form"
        if node in model.precise:
            return "it updates state, in which rounding would build up"
        return "it lies beside float, so converting would gain nothing"

    found: dict[str, str] = {}
    integer = annotation.operators
    floats = [node for node in _computing(model) if node not in integer]
    chosen = {model.names[node]: plan.kept[node] for node in floats if node in plan.kept}
    for node in () if plan.integer_only else floats:
        found.setdefault(model.names[node], reason(node))
    return found | chosen


def _side_by_side(
    model: CalibratedModel, rounded: ExportedProgram, layers: dict[str, list[Node]]
) -> tuple[OutputErrors, dict[str, float]]:
    """The errors of the outputs, and of each layer's last result."""
    exact, flow = model.flow, Dataflow(rounded)
    if (len(exact.inputs), len(exact.outputs)) != (len(flow.inputs), len(flow.outputs)):
        raise RushlightError("The program and the source take or give different tensors.")
    lasts = {nodes[-1]: name for name, nodes in layers.items()}
    mine, theirs = (places_of(n for n in f.nodes if n not in f.constants) for f in (flow, exact))
    twins = {mine[at]: lasts[n] for at, n in theirs.items() if n in lasts and at in mine}
    pending, errors = defaultdict[str, list[Any]](list), {name: RelativeError() for name in layers}

    def in_float(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if node in lasts:
            pending[lasts[node]].append(value)
        return value

    def in_codes(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if node in twins and pending[twins[node]] and isinstance(value, torch.Tensor):
            errors[twins[node]].add(value, pending[twins[node]].pop(0))
        return value

    def pairs() -> Iterator[tuple[list[Any], list[Any]]]:
        codes = flat_inputs(rounded, [[*map(_as_taken, flow.inputs, c)] for c in model.inputs])
        both = run(model.program, model.inputs, in_float), run(rounded, codes, in_codes)
        for expected, actual in zip(*both, strict=True):
            pending.clear()
            tensors = (each for each in actual if isinstance(each, torch.Tensor))
            yield [*map(_as_reals, flow.outputs, tensors)], expected

    return compare(pairs()), {name: error.relative for name, error in errors.items()}


def _as_taken(node: Node, value: Any) -> Any:
    """With integer inputs, the program takes the codes of what the source takes."""
    reader = next((user for user in node.users if name_of(user) == _DEQUANTIZE), None)
    if reader is None or not value.is_floating_point():
        return value
    return _OPERATORS.quantize_per_tensor(value, *reader.args[1:])


def _as_reals(node: Node, value: Any) -> Any:
    is_codes = name_of(node) == _QUANTIZE
    return _OPERATORS.dequantize_per_tensor(value, *node.args[1:]) if is_codes else value
