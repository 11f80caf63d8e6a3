"""The public C functions of a program: one for each method, reset, and the accessors of state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rushlight.bundle.report import Copy
from rushlight.c.emit.names import distinct
from rushlight.c.memory.bufferization import bufferize
from rushlight.c.memory.checker import check
from rushlight.c.memory.planning import STATE, Place, Plan, plan
from rushlight.c.schedule.lower_to_steps import Destination, lower
from rushlight.c.weights.constant_pool import Library
from rushlight.ir.builder import Builder
from rushlight.ir.interface import Port
from rushlight.ir.program import Method, Program, Region, Value
from rushlight.ir.types import INDEX, inverse

Role = Literal["method", "reset", "get", "set"]


@dataclass(frozen=True)
class Argument:
    name: str
    port: Port
    written: bool

    @property
    def place(self) -> Place:
        return Place(f"arg_{self.name}")


@dataclass(frozen=True)
class Function:
    role: Role
    name: str
    """Without the model's prefix."""
    subject: str
    """The name in PyTorch of the method or buffer."""
    arguments: tuple[Argument, ...]
    plan: Plan
    copies: tuple[Copy, ...]


def plan_functions(program: Program, offsets: Sequence[int], library: Library) -> list[Function]:
    planner = _Planner(program, offsets, library)
    formats = list(enumerate(state.format for state in program.states))
    buffers = [(number, name) for number, each in formats for name in each.names]
    buffers += [(number, name) for number, each in formats for name in each.former_names]
    stems = distinct(name for _, name in buffers)
    taken = ["reset", "state", "scratch", "status", "context", "weights"]
    taken += [f"{verb}_{stem}" for stem in stems for verb in ("get", "set")]
    names = distinct((method.name for method in program.methods), taken)
    functions = [*map(planner.method, names, program.methods), planner.reset()]
    for stem, (number, name) in zip(stems, buffers, strict=True):
        functions += [planner.getter(stem, name, number), planner.setter(stem, name, number)]
    return functions


class _Planner:
    def __init__(self, program: Program, offsets: Sequence[int], library: Library) -> None:
        self.states, self.library = program.states, library
        self.places = [Place(STATE, offset) for offset in offsets]
        self.b = Builder()

    def method(self, name: str, method: Method) -> Function:
        inputs, outputs = method.signature.inputs, method.signature.outputs
        names = distinct((port.name for port in inputs + outputs), ["context", "state", "scratch"])
        written = [port.mutated for port in inputs] + [True] * len(outputs)
        arguments = tuple(map(Argument, names, inputs + outputs, written))
        results = [Value(port.type) for port in outputs]
        homes = {v: a.place for v, a in zip((*method.inputs, *results), arguments, strict=True)}
        homes |= zip(method.states, self.places, strict=True)

        assigned = {
            Destination(variable, f"the result `{port.name}`"): value
            for variable, port, value in zip(results, outputs, method.outputs, strict=True)
        }
        following = method.next_values
        for variable, port in zip(method.inputs, inputs, strict=True):
            if port.mutated:
                assigned[Destination(variable, f"the input {port.name}")] = following[variable]
        for variable, state in zip(method.states, self.states, strict=True):
            label = f"the state {state.format.names[0]}" if state.format.names else "a ring's head"
            assigned[Destination(variable, label)] = following[variable]
        return Function(
            "method", name, method.name, arguments, *self.plan(method.body, assigned, homes)
        )

    def reset(self) -> Function:
        initial = [self.b.constant(state.initial) for state in self.states]
        homes = {Value(v.type): place for v, place in zip(initial, self.places, strict=True)}
        assigned = {Destination(v, "reset"): value for v, value in zip(homes, initial, strict=True)}
        return Function("reset", "reset", "", (), *self.plan(Region((), (), ()), assigned, homes))

    def getter(self, stem: str, name: str, number: int) -> Function:
        b, format_ = self.b, self.states[number].format

        def read(stored: Value, *head: Value) -> list[Value]:
            if ring := format_.ring:
                length = stored.shape[ring.axis]
                slots = b.apply("wrap", b.apply("add", head[0], b.arange(length)), length)
                stored = b.gather(stored, ring.axis, slots)
            return [b.transpose(stored, inverse(format_.permutation))]

        parts = self.parts(number)
        body = b.region([self.states[part].type for part in parts], read)
        argument, result = self.buffer(number, written=True), Value(body.results[0].type)
        homes = {v: self.places[part] for v, part in zip(body.parameters, parts, strict=True)}
        assigned = {Destination(result, name): body.results[0]}
        planned = self.plan(body, assigned, homes | {result: argument.place})
        return Function("get", f"get_{stem}", name, (argument,), *planned)

    def setter(self, stem: str, name: str, number: int) -> Function:
        b, argument = self.b, self.buffer(number, written=False)
        permutation = self.states[number].format.permutation
        body = b.region([argument.port.type], lambda given: [b.transpose(given, permutation)])
        homes = {Value(self.states[part].type): self.places[part] for part in self.parts(number)}
        values = [*body.results, b.constant(0, INDEX)]
        assigned = {Destination(v, name): value for v, value in zip(homes, values, strict=False)}
        planned = self.plan(body, assigned, homes | {body.parameters[0]: argument.place})
        return Function("set", f"set_{stem}", name, (argument,), *planned)

    def parts(self, number: int) -> list[int]:
        """The stored tensors that make up one buffer."""
        ring = self.states[number].format.ring
        return [number, ring.head] if ring else [number]

    def buffer(self, number: int, written: bool) -> Argument:
        state = self.states[number]
        shape = state.initial.transpose(inverse(state.format.permutation)).shape
        port = Port(
            "value", state.initial.dtype.name, shape, quantization=state.format.quantization
        )
        return Argument("value", port, written)

    def plan(
        self, body: Region, assigned: Mapping[Destination, Value], homes: Mapping[Value, Place]
    ) -> tuple[Plan, tuple[Copy, ...]]:
        steps = lower(replace(body, results=tuple(assigned.values())), list(assigned), self.library)
        homes = {variable: place for variable, place in homes.items() if variable.size}
        results = dict.fromkeys(d.variable for d in assigned if d.variable in homes)
        parameters = [variable for variable in body.parameters if variable in homes]
        buffered = bufferize(steps, [v for v in parameters if v not in results], results)
        planned = plan(buffered, homes, 4 * self.library.target.lanes)
        check(planned, parameters, results)
        return planned, buffered.copies
