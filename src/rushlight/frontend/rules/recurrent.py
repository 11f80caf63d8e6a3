"""Recurrent cells, and recurrent layers as loops over them.

Each gate has a product of its own, so that a back end can fuse the gate with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rushlight.frontend.rules.activations import relu
from rushlight.frontend.rules.table import Expected, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value


@dataclass(frozen=True)
class _Cell:
    gates: int
    step: Callable[[Builder, list[Value], list[Value], Sequence[Value]], list[Value]]
    """Takes each gate's term from the input, each gate's term from the state, and the state."""
    merged_biases: int
    """How many of the first gates simply add their two terms, and so need only one bias."""


def _sums(b: Builder, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    return [b.apply("add", *pair) for pair in zip(first, second, strict=True)]


def _lstm(
    b: Builder, of_input: list[Value], of_state: list[Value], state: Sequence[Value]
) -> list[Value]:
    input_gate, forget_gate, candidate, output_gate = _sums(b, of_input, of_state)
    kept = b.apply("multiply", b.apply("sigmoid", forget_gate), state[1])
    added = b.apply("multiply", b.apply("sigmoid", input_gate), b.apply("tanh", candidate))
    memory = b.apply("add", kept, added)
    return [b.apply("multiply", b.apply("sigmoid", output_gate), b.apply("tanh", memory)), memory]


def _gru(
    b: Builder, of_input: list[Value], of_state: list[Value], state: Sequence[Value]
) -> list[Value]:
    reset, update = (b.apply("sigmoid", gate) for gate in _sums(b, of_input[:2], of_state[:2]))
    new = b.apply("tanh", b.apply("add", of_input[2], b.apply("multiply", reset, of_state[2])))
    return [b.apply("add", b.apply("multiply", b.apply("subtract", state[0], new), update), new)]


_CELLS = {
    "lstm": _Cell(4, _lstm, 4),
    "gru": _Cell(3, _gru, 2),
    "rnn_tanh": _Cell(1, lambda b, x, h, _: [b.apply("tanh", *_sums(b, x, h))], 1),
    "rnn_relu": _Cell(1, lambda b, x, h, _: [relu(b, *_sums(b, x, h))], 1),
}


def _by_gate(b: Builder, cell: _Cell, x: Value) -> list[Value]:
    width = x.shape[-1] // cell.gates
    return [b.slice(x, -1, gate * width, width) for gate in range(cell.gates)]


def _biases(
    b: Builder, cell: _Cell, of_input: Value | None = None, of_state: Value | None = None
) -> tuple[list[Value | None], list[Value | None]]:
    """Each gate's bias on the input's side and on the state's, merged where that is exact."""
    first: list[Value | None] = [*_by_gate(b, cell, of_input)] if of_input else [None] * cell.gates
    second: list[Value | None] = [*_by_gate(b, cell, of_state)] if of_state else [None] * cell.gates
    for gate in range(cell.merged_biases):
        if bias := second[gate]:
            first[gate], second[gate] = _biased(b, bias, first[gate]), None
    return first, second


def _biased(b: Builder, x: Value, bias: Value | None) -> Value:
    return b.apply("add", x, bias) if bias else x


def _terms(
    b: Builder, cell: _Cell, x: Value, weight: Value, biases: Sequence[Value | None]
) -> list[Value]:
    pairs = zip(_by_gate(b, cell, b.transpose(weight, (1, 0))), biases, strict=True)
    return [_biased(b, b.matmul(x, columns), bias) for columns, bias in pairs]


def _one_step(
    cell: _Cell, b: Builder, out: Expected, x: Value, state: Any, *parameters: Any
) -> list[Value]:
    state = [state] if isinstance(state, Value) else state
    input_weight, state_weight, *biases = parameters
    input_biases, state_biases = _biases(b, cell, *biases)
    of_input = _terms(b, cell, x, input_weight, input_biases)
    return cell.step(b, of_input, _terms(b, cell, state[0], state_weight, state_biases), state)


def _sweep(
    b: Builder,
    cell: _Cell,
    x: Value,
    state: Sequence[Value],
    parameters: Sequence[Value],
    backwards: bool,
) -> Sequence[Value]:
    """One direction of one layer over `[time, batch, features]`: the outputs, then the state."""
    input_weight, state_weight, *rest = parameters
    projection = rest.pop() if len(rest) % 2 else None
    input_biases, state_biases = _biases(b, cell, *rest)
    of_input = b.matmul(x, b.transpose(input_weight, (1, 0)))
    if biases := [bias for bias in input_biases if bias]:
        of_input = b.apply("add", of_input, b.concat(biases, 0))
    steps = x.shape[0]

    def step(trip: Value, outputs: Value, *state: Value) -> list[Value]:
        time = b.apply("subtract", steps - 1, trip) if backwards else trip
        of_state = _terms(b, cell, state[0], state_weight, state_biases)
        row = _by_gate(b, cell, b.gather(of_input, 0, time))
        hidden, *memory = cell.step(b, row, of_state, state)
        if projection:
            hidden = b.matmul(hidden, b.transpose(projection, (1, 0)))
        return [b.scatter(outputs, 0, time, hidden), hidden, *memory]

    return b.repeat(steps, [b.full((steps, *state[0].shape), 0, x.dtype), *state], step)


def _layers(
    cell: _Cell,
    b: Builder,
    out: Expected,
    x: Value,
    state: Any,
    parameters: Sequence[Value],
    *options: Any,
) -> list[Value]:
    _, layers, dropout, train, bidirectional, batch_first = options
    if dropout and train and layers > 1:
        raise Unsupported("is not supported with dropout", "Call eval() on the model.")
    state = [state] if isinstance(state, Value) else state
    directions = 2 if bidirectional else 1
    share = len(parameters) // (layers * directions)
    x = b.transpose(x, (1, 0, 2)) if batch_first else x
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            start = [b.reshape(b.slice(part, 0, number, 1), part.shape[1:]) for part in state]
            own = parameters[number * share : (number + 1) * share]
            y, *final = _sweep(b, cell, x, start, own, backwards=direction == 1)
            outputs.append(y)
            finals.append([b.reshape(part, (1, *part.shape)) for part in final])
        x = b.concat(outputs, 2)
    stacked = [b.concat(parts, 0) for parts in zip(*finals, strict=True)]
    return [b.transpose(x, (1, 0, 2)) if batch_first else x, *stacked]


for _name, _cell in _CELLS.items():
    rule(f"{_name}_cell")(partial(_one_step, _cell))
    rule(f"{_name}.input")(partial(_layers, _cell))
