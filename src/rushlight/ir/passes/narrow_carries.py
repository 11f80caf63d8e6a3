"""Stores as int8 the state, loop carries and results of branches that are only read quantised.

forward(%x, %history: f32[8]):            forward(%x, %history: i8[8]):
  %1 = quantize %history           ->       %1 = quantize (dequantize %history)
  yield %y, %next                           yield %y, quantize %next

It also notes, on each int8 input and output, what the codes stand for.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.integer.codes import moved_operands
from rushlight.ir.interface import Signature
from rushlight.ir.program import Method, Operation, Program, Region, State, Value, types_of
from rushlight.ir.quantization import Quantization
from rushlight.ir.rewrite import Rewriter, users_in
from rushlight.ir.types import FLOAT32

Users = dict[Value, list[Operation | None]]
Choices = Sequence[Quantization | None]


def is_quantized(program: Program) -> bool:
    operations = (operation for method in program.methods for operation in method.body.walk())
    return any(isinstance(each.kind, kinds.Quantize | kinds.Dequantize) for each in operations)


def narrow_carries(program: Program) -> Program:
    if not is_quantized(program):
        return program
    users = users_in(program)
    choices = []
    for number in range(len(program.states)):
        values = [method.states[number] for method in program.methods]
        following = [m.next_values[v] for m, v in zip(program.methods, values, strict=True)]
        choices.append(_only_reading(values, following, users))
    states = tuple(map(_stored, program.states, choices))
    b = Builder()

    def narrow(method: Method) -> Method:
        carried = [None] * len(method.inputs) + choices

        def body(*parameters: Value) -> list[Value]:
            results = _Narrower(b, users).inline(method.body, _widened(b, parameters, carried))
            return _narrowed(b, results, [None] * len(method.outputs) + carried)

        types = [*types_of(method.inputs), *(state.type for state in states)]
        return Method(_described(method, users), b.region(types, body))

    return Program(states, tuple(map(narrow, program.methods)))


class _Narrower(Rewriter):
    def __init__(self, b: Builder, users: Users) -> None:
        super().__init__(b)
        self.users = users

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if not operation.regions:
            return super().copy(operation, operands)
        b, (first, second) = self.b, operation.regions
        choices = [self.choice(operation, number) for number in range(len(operation.results))]

        def run(region: Region, carries: Sequence[Value] = ()) -> list[Value]:
            return self.inline(region, _widened(b, carries, choices))

        if isinstance(operation.kind, kinds.If):
            results = b.branch(
                operands[0],
                lambda: _narrowed(b, run(first), choices),
                lambda: _narrowed(b, run(second), choices),
            )
        else:
            results = b.loop(
                _narrowed(b, operands, choices),
                lambda *carries: run(first, carries)[0],
                lambda *carries: _narrowed(b, run(second, carries), choices),
            )
        return _widened(b, results, choices)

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
    """The quantisation through which these values are read, if there is no other way to them.

    Their elements may move first, and may reach the values that are `following` them.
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
    return _common(readers, kinds.Quantize)


def _common(
    found: Iterable[kinds.Kind | None], marker: type[kinds.Quantize | kinds.Dequantize]
) -> Quantization | None:
    distinct = {kind.quantization if isinstance(kind, marker) else None for kind in found}
    return distinct.pop() if len(distinct) == 1 else None


def _narrowed(b: Builder, values: Sequence[Value], choices: Choices) -> list[Value]:
    pairs = zip(values, choices, strict=True)
    return [b.emit(kinds.Quantize(choice), value) if choice else value for value, choice in pairs]


def _widened(b: Builder, values: Sequence[Value], choices: Choices) -> list[Value]:
    pairs = zip(values, choices, strict=False)
    return [b.emit(kinds.Dequantize(choice), value) if choice else value for value, choice in pairs]


def _stored(state: State, choice: Quantization | None) -> State:
    if not choice:
        return state
    return State(replace(state.format, quantization=choice), choice.quantize(state.initial))


def _described(method: Method, users: Users) -> Signature:
    def readers(value: Value) -> list[kinds.Kind]:
        return [user.kind for user in users.get(value, ()) if user]

    signature = method.signature
    inputs = (
        replace(port, quantization=_common(readers(value), kinds.Dequantize))
        for port, value in zip(signature.inputs, method.inputs, strict=True)
    )
    outputs = (
        replace(port, quantization=_common([value.kind], kinds.Quantize))
        for port, value in zip(signature.outputs, method.outputs, strict=True)
    )
    return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs))
