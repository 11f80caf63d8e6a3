"""Measures what rounding some tensors and weights does to a model's outputs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from rushlight.ir.integer.roles import Role
from rushlight.ir.quantization import Quantization
from rushlight.quantization.annotation import Annotation, ScaleGroup
from rushlight.quantization.calibrated_model import CalibratedModel
from rushlight.quantization.costs import depth_of
from rushlight.quantization.error_metrics import OutputErrors, compare
from rushlight.quantization.running import EndlessLoop, run

ErrorSource = ScaleGroup | Node
"""A group of tensors that are rounded, or an operator whose weights are."""

_BUDGET = 1.5e11
"""How much work a series of trials may take, in multiply-adds: some seconds."""
_STEP_WORK, _ELEMENT_WORK = 4e5, 40
_FEWEST_CALLS, _WINDOW = 2, 12


def sources_of(model: CalibratedModel, annotation: Annotation) -> list[ErrorSource]:
    weighted = (node for node in annotation.anchors if model.roles[node] is not Role.ATTENTION)
    return [*dict.fromkeys(annotation.groups[node] for node in annotation.readers), *weighted]


class Simulator:
    """Runs the float graph with rounding added, over all the calls or over a sample of them."""

    def __init__(self, model: CalibratedModel, trials: int = 0) -> None:
        """With `trials`, it takes as many calls as can be run so often in some seconds."""
        self.model = model
        self._weights: dict[tuple[Node, bool], dict[Node, torch.Tensor]] = {}
        self._windows: list[tuple[range, dict[Node, Any]]] = [(range(len(model.inputs)), {})]
        affordable = max(int(_BUDGET / _work(model) / trials), _FEWEST_CALLS) if trials else inf
        if affordable < len(model.inputs):
            self._windows = self._sample(int(affordable))

    def _sample(self, count: int) -> list[tuple[range, dict[Node, Any]]]:
        """Runs of successive calls, spread evenly, each with the float state before it."""
        model, calls = self.model, len(self.model.inputs)
        length = min(_WINDOW, count) if model.flow.states else 1
        starts = np.linspace(calls - length, 0, count // length).astype(int).tolist()
        states, state = {start: dict[Node, Any]() for start in starts}, dict[Node, Any]()
        earlier = model.inputs[: max(starts) if model.flow.states else 0]
        for number, _ in enumerate(run(model.program, earlier, state=state), 1):
            states.get(number, {}).update(state)
        return [(range(start, start + length), state) for start, state in states.items()]

    def errors(
        self, annotation: Annotation, only: Collection[ErrorSource] | None = None
    ) -> OutputErrors:
        """The outputs' errors with every rounding of the annotation, or with `only` some."""
        model, flow = self.model, self.model.flow
        sources = sources_of(model, annotation) if only is None else only
        groups = {n: each for each in sources if isinstance(each, ScaleGroup) for n in each.nodes}
        weights = {n: self._weights_of(annotation, n) for n in sources if isinstance(n, Node)}
        ports = {n: groups[n].ports for n in flow.inputs if n in groups and groups[n].ports}

        def step(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            value = _rounded(function(*args, **kwargs), ports.get(node))
            is_codes = node in groups and (node in annotation.computed or node in ports)
            return _rounded(value, groups[node].quantization) if is_codes else value

        def read(reader: Node, operand: Node, value: Any) -> Any:
            is_early = operand not in groups or operand in annotation.computed
            if not is_early and reader in annotation.readers[operand]:
                return _rounded(value, groups[operand].quantization)
            return weights[reader].get(operand, value) if reader in weights else value

        def pairs() -> Iterable[tuple[Sequence[Any], Sequence[Any]]]:
            scales = [groups[node].ports if node in groups else None for node in flow.outputs]
            for window, state in self._windows:
                calls = (model.inputs[number] for number in window)
                made = run(model.program, calls, step, read, dict(state))
                for number, outputs in zip(window, made, strict=True):
                    tensors = (x for x in outputs if isinstance(x, torch.Tensor))
                    yield [*map(_rounded, tensors, scales)], model.calibration.outputs[number]

        try:
            return compare(pairs())
        except EndlessLoop as error:
            return OutputErrors(inf, (inf,), error.loop)

    def _weights_of(self, annotation: Annotation, anchor: Node) -> dict[Node, torch.Tensor]:
        key = anchor, anchor in annotation.computed
        if key not in self._weights:
            found = annotation.weights(self.model, anchor).items()
            self._weights[key] = {weight: rounded.reals for weight, rounded in found}
        return self._weights[key]


def _rounded(value: Any, codes: Quantization | None) -> Any:
    if codes is None or not isinstance(value, torch.Tensor):
        return value
    settings = codes.scale, codes.zero_point, codes.low, codes.high
    return torch.fake_quantize_per_tensor_affine(value, *settings)


def _work(model: CalibratedModel) -> float:
    """The cost of simulating one call, in multiply-adds."""
    elements = model.calibration.elements
    products = (node for node in elements if model.roles[node] is Role.PRODUCT)
    sums = sum(elements[node] * depth_of(model, node)[0] for node in products)
    return sums + _ELEMENT_WORK * sum(elements.values()) + _STEP_WORK * model.calibration.steps
