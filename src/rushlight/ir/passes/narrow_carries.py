"""Stores as codes the state, loop carries and results of branches that are only read quantised.

forward(%x, %history: f32[8]):            forward(%x, %history: i8[8]):
  %1 = quantize %history           ->       %1 = quantize (dequantize %history)
  yield %y, %next                           yield %y, quantize %next
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.integer.codes import moved_operands
from rushlight.ir.program import Operation, Program, State, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.rewrite import Convert, Rewriter, Users, users_in
from rushlight.ir.types import FLOAT32

Choices = Sequence[Quantization | None]
_Marker = type[kinds.Quantize | kinds.Dequantize]


def is_quantized(program: Program) -> bool:
    return any(isinstance(each.kind, kinds.Quantize | kinds.Dequantize) for each in program.walk())


def narrow_carries(program: Program) -> Program:
    if not is_quantized(program):
        return program
    users = users_in(program)
    choices = []
    for number in range(len(program.states)):
        values = [method.states[number] for method in program.methods]
        following = [m.next_values[v] for m, v in zip(program.methods, values, strict=True)]
        choices.append(_only_reading(values, following, users))
    narrower = _CarryNarrower(users)
    states = list(map(_stored, program.states, choices))
    return narrower.program(program, states, *_conversions(narrower.b, choices))


class _CarryNarrower(Rewriter):
    def __init__(self, users: Users) -> None:
        super().__init__()
        self.users = users

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if not operation.regions:
            return super().copy(operation, operands)
        choices = [self.choice(operation, number) for number in range(len(operation.results))]
        return self.control_flow(operation, operands, *_conversions(self.b, choices))

    def choice(self, operation: Operation, number: int) -> Quantization | None:
        first, second = operation.regions
        result = operation.results[number]
        if isinstance(operation.kind, kinds.If):
            given = _common((arm.results[number].kind for arm in (first, second)), kinds.Dequantize)
            return given or _only_reading([result], [], self.users)
        values = [first.parameters[number], second.parameters[number], result]
        return _only_reading(values, [second.results[number]], self.users)


def _only_reading(
    values: Sequence[Value], following: Sequence[Value], users: Users
) -> Quantization | None:
    """The one quantisation that every reader applies to these values, if there is one.

    On the way to a reader, elements may be rearranged, and may become the next values that are in
    `following`.
    """
    pending, seen, readers = list(values), set(values), []
    while pending:
        value = pending.pop()
        uses = users.get(value, [])
        if value.dtype != FLOAT32 or uses.count(None) > following.count(value):
            return None
        for user in filter(None, uses):
            if not moved_operands(user):
                readers.append(user.kind)
            elif user.result not in seen:
                seen.add(user.result)
                pending.append(user.result)
    if not readers:  # so that what is only written need not be dequantised either
        return _common((v.kind for v in following if v not in values), kinds.Dequantize)
    return _common(readers, kinds.Quantize)


def _common(found: Iterable[kinds.Kind | None], marker: _Marker) -> Quantization | None:
    distinct = {kind.quantization if isinstance(kind, marker) else None for kind in found}
    return distinct.pop() if len(distinct) == 1 else None


def _conversions(b: Builder, choices: Choices) -> tuple[Convert, Convert]:
    """Functions that quantise and dequantise those values for which a quantisation was chosen."""

    def convert(marker: _Marker, values: Sequence[Value]) -> list[Value]:
        pairs = zip(values, choices, strict=True)
        return [b.emit(marker(choice), value) if choice else value for value, choice in pairs]

    return partial(convert, kinds.Quantize), partial(convert, kinds.Dequantize)


def _stored(state: State, choice: Quantization | None) -> State:
    if not choice:
        return state
    return State(replace(state.format, quantization=choice), choice.quantize(state.initial))
