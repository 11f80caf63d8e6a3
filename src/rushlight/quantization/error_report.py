"""`rushlight.quantization_error`: an int8 program beside the float one, overall and by layer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from rushlight.bundle.report import table
from rushlight.capture import Source, capture
from rushlight.errors import RushlightError
from rushlight.graph.operators import name_of
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import pytree, register_quantized_operators
from rushlight.ir.integer.roles import Role
from rushlight.quantization.batch_norms import fold_batch_norms
from rushlight.quantization.dataflow import Dataflow
from rushlight.quantization.layers import layer_names
from rushlight.quantization.node_roles import holds_floats, role_of
from rushlight.quantization.running import as_calls, flat_inputs, run

_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"


@dataclass(frozen=True)
class LayerError:
    own: float
    """The error from rounding this layer alone: its inputs, weights and result."""
    accumulated: float
    """The error of its result when the whole int8 program runs."""


@dataclass(frozen=True)
class QuantizationError:
    """Every figure is a relative L2 error over all the calls."""

    overall: float
    outputs: tuple[float, ...]
    layers: dict[str, LayerError]
    """By the names that `keep_float` takes, in the order in which they run."""

    def __str__(self) -> str:
        worst = max(self.layers, key=lambda name: self.layers[name].own, default=None)
        rows = [
            (name, f"{each.own:.2%}", f"{each.accumulated:.2%}", "the largest" * (name == worst))
            for name, each in self.layers.items()
        ]
        rows += [(f"output {n}", "", f"{each:.2%}", "") for n, each in enumerate(self.outputs)]
        rows.append(("overall", "", f"{self.overall:.2%}", ""))
        return table(("layer", "own error", "accumulated", ""), rows, right=[1, 2])


class _RelativeError:
    def __init__(self) -> None:
        self.gap = self.size = 0.0

    def add(self, actual: Any, expected: Any) -> None:
        mine, theirs = (
            torch.as_tensor(pytree.tree_leaves(x)[0]).double() for x in (actual, expected)
        )
        if mine.shape == theirs.shape:
            finite = theirs.isfinite()
            self.gap += float((mine - theirs)[finite].square().sum())
            self.size += float(theirs[finite].square().sum())

    @property
    def relative(self) -> float:
        return sqrt(self.gap / self.size) if self.size else inf if self.gap else 0.0


def quantization_error(program: Source, source: Source, calls: Iterable[Any]) -> QuantizationError:
    """Runs both from their initial state, and changes neither. `calls` are those of `source`."""
    register_quantized_operators()
    given = as_calls(calls)
    reference, rounded = capture(source, given[0]), capture(program, given[0])
    fold_batch_norms(reference)
    exact, flow = Dataflow(reference), Dataflow(rounded)
    if (len(exact.inputs), len(exact.outputs)) != (len(flow.inputs), len(flow.outputs)):
        raise RushlightError("The program and the source take or give different tensors.")
    inputs = flat_inputs(reference, given)
    codes = [[*map(_as_taken, flow.inputs, call)] for call in inputs]
    comparer = _LayerComparer(exact, flow)
    overall, outputs = _RelativeError(), defaultdict[int, _RelativeError](_RelativeError)
    both = (
        run(reference, inputs, comparer.in_float),
        run(rounded, flat_inputs(rounded, codes), comparer.in_int8),
    )
    for expected, actual in zip(*both, strict=True):
        comparer.pending.clear()
        tensors = ([x for x in each if isinstance(x, torch.Tensor)] for each in (actual, expected))
        for number, (node, mine, theirs) in enumerate(zip(flow.outputs, *tensors, strict=False)):
            if name_of(node) == _QUANTIZE:
                mine = torch.ops.quantized_decomposed.dequantize_per_tensor(mine, *node.args[1:])
            for distance in (outputs[number], *[overall] * theirs.is_floating_point()):
                distance.add(mine, theirs)
    layers = {
        name: LayerError(own.relative, comparer.accumulated[name].relative)
        for name, own in comparer.own.items()
    }
    return QuantizationError(overall.relative, tuple(d.relative for d in outputs.values()), layers)


def _as_taken(node: Node, value: Any) -> Any:
    """With int8 inputs, the program takes the codes of what the source takes."""
    reader = next((user for user in node.users if name_of(user) == _DEQUANTIZE), None)
    if reader is None or not value.is_floating_point():
        return value
    return torch.ops.quantized_decomposed.quantize_per_tensor(value, *reader.args[1:])


def _rounded(value: torch.Tensor, marker: Node) -> Any:
    operators, settings = torch.ops.quantized_decomposed, marker.args[1:]
    return operators.dequantize_per_tensor(
        operators.quantize_per_tensor(value, *settings), *settings
    )


def _by_place(flow: Dataflow) -> dict[Hashable, Node]:
    """Keys each call by its layer, operator and occurrence, which both programs share."""
    seen, found = Counter[Hashable](), dict[Hashable, Node]()
    for node in flow.nodes:
        if node.op == "call_function" and node not in flow.constants:
            key = origin_of(node).layer, node.target
            seen[key] += 1
            found[key, seen[key]] = node
    return found


class _LayerComparer:
    def __init__(self, exact: Dataflow, flow: Dataflow) -> None:
        self.flow, self.twins, names = flow, dict[Node, Node](), layer_names(exact.nodes)
        places = _by_place(flow)
        for place, node in _by_place(exact).items():
            twin, role = places.get(place), role_of(node, exact)
            if twin and role not in (Role.FLOAT, Role.MOVE, Role.CLAMP) and holds_floats(node):
                sources = map(flow.outermost, twin.all_input_nodes)
                if any("dequantize" in name_of(source) for source in sources):
                    self.twins[node] = twin
        self.names = {twin: names[node] for node, twin in self.twins.items()}
        self.own, self.accumulated = (
            defaultdict[str, _RelativeError](_RelativeError) for _ in range(2)
        )
        self.pending = defaultdict[Node, list[Any]](list)
        """The float results of the present call, which the int8 program has yet to reach."""

    def in_float(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if twin := self.twins.get(node):
            theirs, floats = pytree.tree_leaves(twin.args), iter(pytree.tree_leaves(args))
            if len(theirs) == len(pytree.tree_leaves(args)):
                alone = function(
                    *map_aggregate(twin.args, lambda x: self.read(x, next(floats))), **kwargs
                )
                marker = next((user for user in twin.users if name_of(user) == _QUANTIZE), None)
                self.own[self.names[twin]].add(_rounded(alone, marker) if marker else alone, value)
            self.pending[twin].append(value)
        return value

    def read(self, operand: Any, value: Any) -> Any:
        """A float operand as the int8 program would read it."""
        if isinstance(operand, Node) and operand in self.flow.constants:
            return self.flow.value_of(operand)
        rounds = isinstance(operand, Node) and name_of(operand) == _DEQUANTIZE
        return _rounded(value, operand) if rounds else value

    def in_int8(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if self.pending.get(node):
            self.accumulated[self.names[node]].add(value, self.pending[node].pop(0))
        return value
