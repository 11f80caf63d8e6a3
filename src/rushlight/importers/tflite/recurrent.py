"""The fused LSTM and SVDF. Each gives its output and then the next values of its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional as F

from rushlight.importers import regions
from rushlight.importers.tflite.scales import Scale
from rushlight.importers.tflite.table import (
    CLAMPS,
    NONE,
    TANH,
    Scaling,
    activated,
    alike,
    rule,
)
from rushlight.importers.values import Refused, Tensor, array_of, constant, is_constant
from rushlight.ir.types import INT8, INT16

Tensors = list[Tensor]
Scales = Sequence[Scale | None]

_GATES = ("input", "forget", "cell", "output")
"""In the order of the file's inputs, which is PyTorch's too."""
_LSTM_INPUTS = (
    *(f"{gate} weight" for gate in _GATES),
    *(f"{gate} recurrence" for gate in _GATES),
    *(f"{gate} peephole" for gate in _GATES if gate != "cell"),
    *(f"{gate} bias" for gate in _GATES),
    *("projection", "projection bias", "hidden", "memory"),
    *(f"{gate} norm" for gate in _GATES),
)
"""All after the sequence. Many may be left out."""
_PLAIN = {f"{gate} {part}" for gate in _GATES for part in ("weight", "recurrence", "bias")}
_NORM_EPSILON = 1e-8
_GATE_INPUT, _GATE_OUTPUT = Scale.symmetric(INT16, 2.0**-12), Scale.symmetric(INT16, 2.0**-15)
"""The fixed-point formats inside an integer LSTM."""


@dataclass(frozen=True)
class _Cell:
    """One step of an LSTM. Its products with the input are made ahead, for all steps at once."""

    tensors: dict[str, Tensor]
    activation: Callable[[Tensor], Tensor]
    cell_clip: float
    projection_clip: float
    memory_scale: Scale | None
    """Only an integer LSTM has one."""

    def rounded(self, x: Tensor, scale: Scale | None) -> Tensor:
        return scale.rounded(x) if scale and self.memory_scale else x

    def fed(self, gate: str, x: Tensor) -> Tensor:
        """A norm comes ahead of the bias."""
        bias = None if f"{gate} norm" in self.tensors else self.tensors[f"{gate} bias"]
        return F.linear(x, self.tensors[f"{gate} weight"], bias)

    def gate(self, gate: str, fed: Tensor, hidden: Tensor, memory: Tensor) -> Tensor:
        total = fed + F.linear(hidden, self.tensors[f"{gate} recurrence"])
        if (peephole := self.tensors.get(f"{gate} peephole")) is not None:
            total = total + peephole * memory
        if (gain := self.tensors.get(f"{gate} norm")) is not None:
            bias = self.tensors[f"{gate} bias"]
            total = F.layer_norm(total, total.shape[-1:], gain, bias, _NORM_EPSILON)
        function = self.activation if gate == "cell" else torch.sigmoid
        return self.rounded(function(self.rounded(total, _GATE_INPUT)), _GATE_OUTPUT)

    def step(self, fed: dict[str, Tensor], hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        gates = {g: self.gate(g, x, hidden, memory) for g, x in fed.items() if g != "output"}
        # With no input gate of its own, the cell admits as much as it forgets.
        admit = (
            gates["input"] if "input" in fed else self.rounded(1 - gates["forget"], _GATE_OUTPUT)
        )
        memory = _clipped(gates["forget"] * memory + admit * gates["cell"], self.cell_clip)
        memory = self.rounded(memory, self.memory_scale)
        emit = self.gate("output", fed["output"], hidden, memory)
        hidden = emit * self.rounded(self.activation(memory), _GATE_OUTPUT)
        if (projection := self.tensors.get("projection")) is not None:
            projected = F.linear(hidden, projection, self.tensors.get("projection bias"))
            hidden = _clipped(projected, self.projection_clip)
        return hidden, memory


def _clipped(x: Tensor, limit: float) -> Tensor:
    return x.clamp(-limit, limit) if limit > 0 else x


@rule(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    folds=False,
    scaling=Scaling(biases={12 + gate: (0, 1 + gate) for gate in range(4)}),
)
def _lstm(
    x: Tensor,
    *inputs: Tensor | None,
    scales: Scales,
    fused_activation_function: int = NONE,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
) -> Tensors:
    tensors = {n: each for n, each in zip(_LSTM_INPUTS, inputs, strict=False) if each is not None}
    alike(x, *tensors.values())
    held, state_scales = [tensors.pop("hidden"), tensors.pop("memory")], scales[18:20]
    is_tanh, activations = fused_activation_function == TANH, CLAMPS | {TANH: torch.tanh}
    if x.ndim != 3 or fused_activation_function not in activations:
        raise Refused("needs an input of three axes, and an activation that is supported")
    if scales[0] and not (is_tanh and tensors.keys() <= _PLAIN):
        raise Refused("is quantised, and has peepholes, a projection, norms or no tanh")
    x = x if time_major else x.transpose(0, 1)
    state = [each.reshape(x.shape[1], -1) for each in held]
    if tensors.keys() == _PLAIN and is_tanh and cell_clip <= 0 and not scales[0]:
        y, *last = _whole(x, state, tensors)
    else:
        activation = activations[fused_activation_function]
        cell = _Cell(tensors, activation, cell_clip, proj_clip, state_scales[1])
        y, *last = _scanned(x, state, cell, state_scales)
    following = (new.reshape(old.shape) for new, old in zip(last, held, strict=True))
    return [y if time_major else y.transpose(0, 1), *following]


def _whole(x: Tensor, state: Tensors, tensors: dict[str, Tensor]) -> Tensors:
    """As PyTorch's own layer. Gives the outputs, and then the last state."""
    weight, recurrence, bias = (
        torch.cat([tensors[f"{gate} {part}"] for gate in _GATES])
        for part in ("weight", "recurrence", "bias")
    )
    parameters = [weight, recurrence, bias, torch.zeros_like(bias)]
    starts = [each[None] for each in state]
    return list(torch.lstm(x, starts, parameters, True, 1, 0.0, False, False, False))


def _scanned(x: Tensor, state: Tensors, cell: _Cell, state_scales: Scales) -> Tensors:
    """Runs the layer as a scan. In an integer LSTM, all that crosses the loop is codes."""
    gates = [gate for gate in _GATES if gate != "input" or "input weight" in cell.tensors]
    fed_scales = [cell.memory_scale and _GATE_INPUT] * len(gates)
    result_scales = [*state_scales, state_scales[0]]

    def body(given: Tensors, held: Tensors) -> Tensors:
        hidden, memory, *fed = _reals(given, [*state_scales, *fed_scales])
        inner = replace(cell, tensors=dict(zip(cell.tensors, held, strict=True)))
        hidden, memory = inner.step(dict(zip(gates, fed, strict=True)), hidden, memory)
        return _codes([hidden, memory, hidden], result_scales)

    fed = _codes([cell.fed(gate, x) for gate in gates], fed_scales)
    held = list(map(regions.fresh, cell.tensors.values()))
    *last, y = _reals(regions.scan(body, _codes(state, state_scales), fed, held), result_scales)
    return [y, *last]


def _codes(reals: Tensors, scales: Scales) -> Tensors:
    return [scale.quantize(x) if scale else x for x, scale in zip(reals, scales, strict=True)]


def _reals(codes: Tensors, scales: Scales) -> Tensors:
    return [scale.dequantize(x) if scale else x for x, scale in zip(codes, scales, strict=True)]


@rule("SVDF", folds=False, scaling=Scaling(biases={3: (4, 2)}))
def _svdf(
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    scales: Scales,
    rank: int = 0,
    fused_activation_function: int = NONE,
) -> Tensors:
    """Each filter is a product with the input, and then a convolution over its own past results.

    The state holds those with time as the outer axis, which makes that a depthwise convolution.
    """
    filters, memory = time_weights.shape
    new = F.linear(*alike(x, feature_weights))
    new = scales[4].rounded(new) if scales[4] else new
    history = torch.cat([state.reshape(x.shape[0], memory, filters)[:, 1:], new[:, None]], 1)
    parts = _as_bytes(time_weights, scales[2])
    first, *rest = (F.conv1d(history.mT, each[:, None], groups=filters) for each in parts)
    y = sum(rest, first).reshape(x.shape[0], filters // rank, rank).sum(2)
    y = y if bias is None else y + bias
    # TensorFlow Lite's integer kernel only saturates, whatever activation the file names.
    return [
        y if scales[0] else activated(y, fused_activation_function),
        history.reshape(state.shape),
    ]


def _as_bytes(weights: Tensor, scale: Scale | None) -> Tensors:
    """Splits int16 weights into a sum of int8 ones, which integer kernels take. Others stay."""
    if not scale or scale.dtype != INT16 or len(scale.steps) > 1 or not is_constant(weights):
        return [weights]
    codes = np.rint(array_of(weights, "its weights") / scale.steps)
    parts: Tensors = []
    for place in (256, 1, 1):  # only the very largest codes leave anything for the third
        digits = np.rint(codes / place).clip(-128, 127)
        codes = codes - place * digits
        if digits.any() or not parts:
            byte_scale = Scale.symmetric(INT8, place * scale.steps)
            parts.append(byte_scale.dequantize(constant(digits, INT8)))
    return parts
