"""Recurrent layers. They stay whole as PyTorch's own, and the forms that it lacks become a scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers import regions
from rushlight.importers.onnx.indexing import reversed_within
from rushlight.importers.onnx.table import rule
from rushlight.importers.values import Refused, Tensor, is_constant, numbers

Activation = Callable[[Tensor], Tensor]
Tensors = list[Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softsign": F.softsign,
    "softplus": F.softplus,
    "hardsigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
}


def _rnn_step(f: Sequence[Activation], fed: Tensor, state: Tensors, held: Tensors) -> Tensors:
    return [f[0](fed + F.linear(state[0], *held))]


def _gru_step(
    resets_late: int, f: Sequence[Activation], fed: Tensor, state: Tensors, held: Tensors
) -> Tensors:
    (hidden,), terms = state, fed.chunk(3, -1)
    weights, biases = (each.chunk(3) for each in held)
    update, reset = (f[0](terms[n] + F.linear(hidden, weights[n], biases[n])) for n in (0, 1))
    recurred = F.linear(hidden if resets_late else reset * hidden, weights[2], biases[2])
    new = f[1](terms[2] + (reset * recurred if resets_late else recurred))
    return [(hidden - new) * update + new]


def _lstm_step(f: Sequence[Activation], fed: Tensor, state: Tensors, held: Tensors) -> Tensors:
    (hidden, memory), (weight, bias, peepholes) = state, held
    admit, emit, forget, candidate = (fed + F.linear(hidden, weight, bias)).chunk(4, -1)
    to_admit, to_emit, to_forget = peepholes.chunk(3)
    kept = f[0](forget + to_forget * memory) * memory
    memory = kept + f[0](admit + to_admit * memory) * f[1](candidate)
    return [f[0](emit + to_emit * memory) * f[2](memory), memory]


@dataclass(frozen=True)
class _Cell:
    activations: tuple[str, ...]
    """Its usual ones."""
    order: tuple[int, ...]
    """For each of PyTorch's gates, its place among ONNX's."""
    whole: dict[tuple[str, ...], Callable[..., Any]]
    """PyTorch's layers, by their activations."""
    states: int = 1


_RNN = _Cell(("tanh",), (0,), {("tanh",): torch.rnn_tanh, ("relu",): torch.rnn_relu})
_GRU = _Cell(("sigmoid", "tanh"), (1, 0, 2), {("sigmoid", "tanh"): torch.gru})
_LSTM = _Cell(
    ("sigmoid", "tanh", "tanh"), (0, 2, 3, 1), {("sigmoid", "tanh", "tanh"): torch.lstm}, 2
)


def _whole(
    cell: _Cell, layer: Callable[..., Any], x: Tensor, state: Tensors, weights: Tensors
) -> Tensors:
    """Runs one direction as PyTorch's own layer. Gives the outputs, and then the last state."""
    gates = (each.chunk(len(cell.order)) for each in weights)
    parameters = [torch.cat([parts[n] for n in cell.order]) for parts in gates]
    starts = [each[None] for each in state]
    given = starts if cell.states > 1 else starts[0]
    y, *last = layer(x, given, parameters, True, 1, 0.0, False, False, False)
    return [y, *(each[0] for each in last)]


def _stepped(
    step: Callable[..., Tensors],
    x: Tensor,
    state: Tensors,
    weights: Tensors,
    lengths: Tensor | None,
) -> Tensors:
    """Runs one direction as a scan. A sequence that has ended keeps its state, and gives zeros."""
    input_weight, weight, input_bias, *rest = weights
    fed, time = F.linear(x, input_weight, input_bias), torch.arange(x.shape[0])[:, None, None]
    running = [] if lengths is None else [time < lengths[:, None]]

    def body(given: Tensors, held: Tensors) -> Tensors:
        old, (row, *is_running) = given[: len(state)], given[len(state) :]
        new = step(row, old, held)
        if not is_running:
            return [*new, new[0]]
        kept = (torch.where(is_running[0], *pair) for pair in zip(new, old, strict=True))
        return [*kept, torch.where(is_running[0], new[0], 0)]

    held = list(map(regions.fresh, (weight, *rest)))
    *last, y = regions.scan(body, state, [fed, *running], held)
    return [y, *last]


def _layer(
    cell: _Cell,
    x: Tensor,
    input_weights: Tensor,
    weights: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    *rest: Tensor | None,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> Tensors:
    count, (directions, gates, width) = len(cell.activations), weights.shape
    names = [name.lower() for name in activations] or list(cell.activations) * directions
    usual = all(round(a, 6) == 0.2 for a in activation_alpha) and set(activation_beta) <= {0.5}
    if input_forget or not usual or not _ACTIVATIONS.keys() >= set(names):
        raise Refused("couples its gates, or has an activation that is not supported")
    x = x.transpose(0, 1) if layout else x
    *given, peepholes = (*rest, None, None, None)[: cell.states + 1]
    zeros = x.new_zeros(directions, x.shape[1], width)
    starts = [zeros if s is None else s.transpose(0, 1) if layout else s for s in given]
    biases = x.new_zeros(directions, 2 * gates) if biases is None else biases
    if lengths is not None and is_constant(lengths):
        lengths = None if set(numbers(lengths, "lengths")) == {x.shape[0]} else lengths
    is_plain = lengths is None and clip is None and peepholes is None
    is_plain &= cell is not _GRU or bool(linear_before_reset)
    steps = {_RNN.order: _rnn_step, _LSTM.order: _lstm_step}
    step = steps.get(cell.order, partial(_gru_step, linear_before_reset))

    def ordered(y: Tensor, number: int) -> Tensor:
        if not number and direction != "reverse":
            return y
        return y.flip(0) if lengths is None else reversed_within(y, lengths.long())

    def sweep(number: int) -> Tensors:
        own, state = tuple(names[number * count :][:count]), [each[number] for each in starts]
        parameters = [input_weights[number], weights[number], *biases[number].chunk(2)]
        if is_plain and own in cell.whole:
            y, *last = _whole(cell, cell.whole[own], ordered(x, number), state, parameters)
            return [ordered(y, number), *last]
        if cell is _LSTM:
            parameters.append(x.new_zeros(3 * width) if peepholes is None else peepholes[number])
        functions = [
            partial(_clipped, _ACTIVATIONS[name], clip if n < 2 else None)
            for n, name in enumerate(own)
        ]
        y, *last = _stepped(
            partial(step, functions), ordered(x, number), state, parameters, lengths
        )
        return [ordered(y, number), *last]

    y, *last = (torch.stack(parts) for parts in zip(*map(sweep, range(directions)), strict=True))
    if layout:
        return [y.permute(2, 1, 0, 3), *(each.transpose(0, 1) for each in last)]
    return [y.transpose(0, 1), *last]


def _clipped(activation: Activation, limit: float | None, x: Tensor) -> Tensor:
    return activation(x if limit is None else x.clamp(-limit, limit))


for _name, _cell in {"RNN": _RNN, "GRU": _GRU, "LSTM": _LSTM}.items():
    rule(_name, folds=False)(partial(_layer, _cell))
