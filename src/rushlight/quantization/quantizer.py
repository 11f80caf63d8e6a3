"""`rushlight.quantize`: calibrate, choose each tensor's precision, and insert PT2E's operators."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.capture import Source
from rushlight.errors import RushlightError
from rushlight.graph.torch_internals import register_quantized_operators
from rushlight.quantization.annotation import annotate
from rushlight.quantization.calibrated_model import CalibratedModel, places_of, prepare
from rushlight.quantization.checks import (
    check_numbers,
    check_regions,
    refuse_counters,
    refuse_floats,
)
from rushlight.quantization.insertion import insert
from rushlight.quantization.layers import check_layers, prefixes_of
from rushlight.quantization.plan import Plan, as_record, recorded_plan, write_record
from rushlight.quantization.running import as_calls
from rushlight.quantization.scales import observers
from rushlight.quantization.selection import (
    LARGE_ERROR,
    within_error,
    without_ruinous_rounding,
    without_slow_layers,
)

_NO_LAYERS = "the model has no float32 layer with weights that can be"


def quantize(
    source: Source,
    calls: Iterable[Any],
    *,
    keep_float: Collection[str] = (),
    int8_io: bool = False,
    dynamic_shapes: Any = None,
    max_error: float | None = None,
    integer_only: bool = False,
) -> ExportedProgram:
    """A program with int8 weights, calibrated over successive calls. `source` is not changed.

    `calls` is a list of argument tuples. Activations are int8, unless that would ruin the outputs.
    `max_error` makes as many int16 or float as it takes to keep the overall error under it.
    `keep_float` names layers to leave in float, as `named_modules` or `quantization_error` does.
    With `int8_io`, float inputs and outputs become int8 codes. With `integer_only` no float is left
    anywhere. The result's state is at its initial value. `dynamic_shapes` is as for `compile`.
    """
    if isinstance(source, Mapping):
        raise RushlightError(
            "quantize takes one method. Quantise each, and give compile a dict of the results. "
            "They then share the state that is in registered buffers."
        )
    if not isinstance(keep_float, Iterable):
        raise RushlightError(f"keep_float must be a list of layers' names, and is {keep_float!r}.")
    layers = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if layers and integer_only:
        raise RushlightError("integer_only leaves no float, so it cannot go with keep_float.")
    is_number = isinstance(max_error, Real) and not isinstance(max_error, bool)
    if max_error is not None and not (is_number and 0 < max_error < 1):
        raise RushlightError(
            f"max_error is a share between 0 and 1, such as 0.02 for 2%, and is {max_error!r}."
        )
    observers()
    register_quantized_operators()
    prepared = partial(prepare, source, as_calls(calls), integer_only, dynamic_shapes)
    model = prepared()
    plan = Plan(bool(int8_io), bool(integer_only))
    plan = plan.keeping(_kept(model, layers), "keep_float names it")
    check_numbers(model, plan)
    check_regions(model, plan)
    if integer_only:
        refuse_counters(model)

    plan = plan if plan.has_ports else without_slow_layers(model, plan)
    if whole := _float_recurrences(model, plan):  # which are faster than their parts
        first, model = model, prepared(whole)
        plan = _carried_over(replace(plan, whole=tuple(whole)), first, model)
    if max_error is None:
        plan, errors = without_ruinous_rounding(model, plan)
        _warn_of_error(errors.overall, errors.worst)
    else:
        plan = within_error(model, plan, max_error)
    annotation = annotate(model, plan)
    if not annotation.readers and not annotation.anchors:
        reasons = ", or ".join(dict.fromkeys(plan.kept.values()))
        why = f"each layer stays float, because {reasons}" if reasons else _NO_LAYERS
        warnings.warn(f"Nothing was quantised: {why}.", stacklevel=2)
    write_record(model.program, plan, places_of(model.flow.nodes))
    program = insert(model, annotation)
    if integer_only:
        refuse_floats(program, model)
    return program


def _kept(model: CalibratedModel, keep_float: list[str]) -> set[Node]:
    """The nodes that `keep_float` names. A folded batch norm's name stands for its layer."""
    names = [*model.names.items(), *model.folded.items()]
    check_layers(keep_float, (name for _, name in names))
    return {node for node, name in names if not set(keep_float).isdisjoint(prefixes_of(name))}


def _float_recurrences(model: CalibratedModel, plan: Plan) -> list[str]:
    """The names of the recurrent layers in which no product is an integer one."""
    integer = {model.names[node] for node in annotate(model, plan).anchors}
    return sorted(model.recurrent - integer)


def _carried_over(plan: Plan, old: CalibratedModel, new: CalibratedModel) -> Plan:
    """The plan for another graph of the same model, in which `plan.whole` are not spelt out."""
    moved = recorded_plan(as_record(plan, places_of(old.flow.nodes)), places_of(new.flow.nodes))
    reasons = {old.names[node]: reason for node, reason in plan.kept.items()}
    for node, name in new.names.items():
        if name in plan.whole and name in reasons:
            moved = moved.keeping([node], reasons[name])
    return moved


def _warn_of_error(overall: float, worst: float) -> None:
    if worst > LARGE_ERROR:
        what = f"the overall error on the calls is {overall:.0%}"
        what = what if overall > LARGE_ERROR else f"one output is off by {worst:.0%}"
        warnings.warn(
            f"After quantising, {what}. Pass max_error, or print "
            "rushlight.quantization_error(program, source, calls) to see which layers cause it.",
            stacklevel=3,
        )
