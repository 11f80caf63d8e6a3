"""Spells out recurrent layers, so that their products can be integers.

Each gate has products of its own, and so a scale of its own. A layer becomes a `scan` over time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from rushlight.graph.torch_internals import higher_order
from rushlight.quantization.call_builder import CallBuilder

aten = torch.ops.aten
Nodes = list[Node]


def _sums(call: CallBuilder, fed: Nodes, recurred: Nodes) -> Nodes:
    return [call(aten.add.Tensor, *pair) for pair in zip(fed, recurred, strict=True)]


def _lstm(call: CallBuilder, fed: Nodes, recurred: Nodes, state: Nodes) -> Nodes:
    gates = _sums(call, fed, recurred)
    candidate = gates.pop(2)
    admit, forget, emit = (call(aten.sigmoid.default, gate) for gate in gates)
    added = call(aten.mul.Tensor, admit, call(aten.tanh.default, candidate))
    memory = call(aten.add.Tensor, call(aten.mul.Tensor, forget, state[1]), added)
    return [call(aten.mul.Tensor, emit, call(aten.tanh.default, memory)), memory]


def _gru(call: CallBuilder, fed: Nodes, recurred: Nodes, state: Nodes) -> Nodes:
    reset, update = (call(aten.sigmoid.default, x) for x in _sums(call, fed[:2], recurred[:2]))
    gated = call(aten.mul.Tensor, reset, recurred[2])
    new = call(aten.tanh.default, call(aten.add.Tensor, fed[2], gated))
    kept = call(aten.mul.Tensor, call(aten.sub.Tensor, state[0], new), update)
    return [call(aten.add.Tensor, kept, new)]


def _plain(activation: Any, call: CallBuilder, fed: Nodes, recurred: Nodes, _: Nodes) -> Nodes:
    return [call(activation, *_sums(call, fed, recurred))]


@dataclass(frozen=True)
class _Cell:
    gates: int
    step: Callable[[CallBuilder, Nodes, Nodes, Nodes], Nodes]
    """Takes each gate's term from the input, each gate's term from the state, and the state."""

    def terms(self, call: CallBuilder, x: Node, weight: Node, bias: Node | None = None) -> Nodes:
        width = weight.meta["val"].shape[0] // self.gates

        def part(whole: Node | None, gate: int) -> Node | None:
            return whole and call(aten.slice.Tensor, whole, 0, gate * width, (gate + 1) * width)

        pairs = ((part(weight, gate), part(bias, gate)) for gate in range(self.gates))
        return [call(aten.linear.default, x, *pair) for pair in pairs]


_CELLS = {
    "lstm": _Cell(4, _lstm),
    "gru": _Cell(3, _gru),
    "rnn_tanh": _Cell(1, partial(_plain, aten.tanh.default)),
    "rnn_relu": _Cell(1, partial(_plain, aten.relu.default)),
}


def _listed(state: Node | Sequence[Node]) -> Nodes:
    return [state] if isinstance(state, Node) else list(state)


def _one_step(cell: _Cell, call: CallBuilder, x: Node, state: Any, *parameters: Any) -> Nodes:
    state = _listed(state)
    fed, recurred = (cell.terms(call, y, *parameters[n::2]) for n, y in enumerate((x, state[0])))
    return cell.step(call, fed, recurred, state)


def _scan(call: CallBuilder, body: Callable[..., Nodes], *groups: Nodes) -> Nodes:
    """The groups are the carries, the sequences and the captures. The first carry is stacked."""
    starts, sequences, _ = groups
    inner, numbers = CallBuilder(call.like, Graph()), count()

    def parameter(outer: Node) -> Node:
        with call.mode:
            value = outer.meta["val"][0] if outer in sequences else outer.meta["val"]
        return inner.add("placeholder", f"argument_{next(numbers)}", (), {}, value)

    carries = body(inner, *([*map(parameter, group)] for group in groups))
    inner.graph.output([*carries, inner(aten.clone.default, carries[0])])
    call.made += inner.made
    owner: Any = call.graph.owning_module
    name = next(n for k in count() if not hasattr(owner, n := f"recurrence_{k}"))
    owner.add_submodule(name, GraphModule({}, inner.graph))
    with call.mode:
        values = [each.meta["val"].clone() for each in starts]
        values.append(values[0].new_empty(sequences[0].meta["val"].shape[0], *values[0].shape))
    arguments = call.add("get_attr", name, (), {}, None), starts, sequences, tuple(groups[2])
    return call.parts(call.add("call_function", higher_order.scan, arguments, {}, values))


def _sweep(cell: _Cell, call: CallBuilder, x: Node, state: Nodes, parameters: Nodes) -> Nodes:
    """One direction of one layer over `[time, batch, features]`: the state, then the outputs."""
    projection = [parameters.pop()] if len(parameters) % 2 else []

    def step(call: CallBuilder, state: Nodes, fed: Nodes, captured: Nodes) -> Nodes:
        recurred = cell.terms(call, state[0], *captured[len(projection) :])
        hidden, *memory = cell.step(call, fed, recurred, state)
        return [call(aten.linear.default, hidden, captured[0]) if projection else hidden, *memory]

    captured = [*projection, *parameters[1::2]]
    if type(steps := x.meta["val"].shape[0]) is int and steps == 1:
        fed = cell.terms(call, call(aten.select.int, x, 0, 0), *parameters[::2])
        state = step(call, state, fed, captured)
        return [*state, call(aten.unsqueeze.default, state[0], 0)]
    starts = [call(aten.clone.default, s, memory_format=torch.contiguous_format) for s in state]
    return _scan(call, step, starts, cell.terms(call, x, *parameters[::2]), captured)


def _layers(
    cell: _Cell, call: CallBuilder, x: Node, state: Any, parameters: Nodes, *options: Any
) -> Nodes | None:
    _, layers, dropout, train, bidirectional, batch_first = options
    if dropout and train and layers > 1:
        return None
    directions, finals = 1 + bidirectional, []
    share = len(parameters) // (layers * directions)

    def ordered(x: Node, backwards: int) -> Node:
        return call(aten.flip.default, x, [0]) if backwards else x

    x = call(aten.transpose.int, x, 0, 1) if batch_first else x
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            start = [call(aten.select.int, part, 0, number) for part in _listed(state)]
            own = list(parameters[number * share : (number + 1) * share])
            *final, y = _sweep(cell, call, ordered(x, direction), start, own)
            outputs.append(ordered(y, direction))
            finals.append(final)
        x = call(aten.cat.default, outputs, 2) if bidirectional else outputs[0]
    stacked = [call(aten.stack.default, list(parts)) for parts in zip(*finals, strict=True)]
    return [call(aten.transpose.int, x, 0, 1) if batch_first else x, *stacked]


RECURRENT: dict[Any, Callable[..., Nodes | None]] = {}
for _name, _cell in _CELLS.items():
    RECURRENT[getattr(aten, f"{_name}_cell").default] = partial(_one_step, _cell)
    RECURRENT[getattr(aten, _name).input] = partial(_layers, _cell)
