"""`rushlight.quantize`: fold batch norms, calibrate, annotate, and insert PT2E's operators."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.capture import Source, capture
from rushlight.errors import RushlightError, describe
from rushlight.graph.operators import name_of, regions_of
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import register_quantized_operators
from rushlight.ir.quantization import Quantization
from rushlight.quantization.annotation import Ranges, annotate
from rushlight.quantization.batch_norms import fold_batch_norms
from rushlight.quantization.calibration import activation_scale, observe, observers
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.insertion import insert
from rushlight.quantization.layers import check_layers, layer_names, prefixes_of
from rushlight.quantization.node_roles import holds_floats
from rushlight.quantization.running import as_calls, flat_inputs


def quantize(
    source: Source,
    calls: Iterable[Any],
    *,
    keep_float: Collection[str] = (),
    int8_io: bool = False,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """An int8 program, calibrated over successive calls. `source` is not changed.

    `calls` is a list of argument tuples. `keep_float` names layers to leave in float, as
    `named_modules` or `quantization_error` does. With `int8_io`, float inputs and outputs become
    int8 codes. The result's state is at its initial value. `dynamic_shapes` is as for `compile`.
    """
    if not isinstance(keep_float, Iterable):
        raise RushlightError(f"keep_float must be a list of layers' names, and is {keep_float!r}.")
    observers()
    register_quantized_operators()
    given = as_calls(calls)
    program = capture(source, given[0], dynamic_shapes=dynamic_shapes)
    inputs = flat_inputs(program, given)
    folded = fold_batch_norms(program)
    flow = Dataflow(program)
    if any(name_of(node).startswith("quantized_decomposed") for node in flow.nodes):
        raise RushlightError("This model is quantised already. Compile it as it is.")
    kept = _kept(flow, folded, [keep_float] if isinstance(keep_float, str) else list(keep_float))

    ranges = observe(program, inputs, flow.constants)
    _check_calibration(flow, ranges)
    annotation = annotate(flow, ranges, kept, int8_io)
    if not annotation.readers and not annotation.weighted:
        warnings.warn(
            "Nothing was quantised: the model has no float32 layer with weights that can be.",
            stacklevel=2,
        )
    scales: dict[Node, Quantization] = {}
    for group in annotation.groups:
        scales |= dict.fromkeys(group, activation_scale(ranges[node] for node in group))
    return insert(program, flow, annotation, scales, int8_io)


def _kept(flow: Dataflow, folded: dict[Node, str], keep_float: list[str]) -> set[Node]:
    """The nodes that `keep_float` names. A folded batch norm's name stands for its layer."""
    names = [*layer_names(flow.nodes).items(), *folded.items()]
    check_layers(keep_float, (name for _, name in names))
    return {node for node, name in names if not set(keep_float).isdisjoint(prefixes_of(name))}


def _check_calibration(flow: Dataflow, ranges: Ranges) -> None:
    for node in filter(holds_floats, flow.inputs):
        if not all(abs(end) < float("inf") for end in ranges[node]):
            raise RushlightError(f"The input `{node.name}` has a NaN or infinity in `calls`.")
    for call in flow.nodes:
        for region in regions_of(call) if call in ranges else ():
            nodes = [node for node in region.graph.nodes if node.op == "call_function"]
            if nodes and nodes[0] not in ranges:
                origin = origin_of(nodes[0]) if origin_of(nodes[0]).file else origin_of(call)
                problem = "this branch or loop never ran during calibration, so it stays float."
                fix = "To quantise it, add calls that reach it."
                warnings.warn(describe(origin, problem, fix), stacklevel=3)
