"""The public C functions of a program: one for each method, reset, and the accessors of state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rushlight.c.emit.names import distinct
from rushlight.c.memory.planning import STATE, Place
from rushlight.c.passes.accessors import getter, setter, stored_parts
from rushlight.c.schedule.lower_to_steps import Destination
from rushlight.ir.builder import Builder
from rushlight.ir.interface import Port
from rushlight.ir.program import Method, Program, Region, Value


@dataclass(frozen=True)
class PublicArgument:
    name: str
    port: Port
    written: bool

    @property
    def place(self) -> Place:
        return Place(f"arg_{self.name}")

    @property
    def is_input(self) -> bool:
        return self.port.mutated or not self.written

    @property
    def is_size(self) -> bool:
        """Whether it is passed by value."""
        return bool(self.port.bounds) and not self.written


@dataclass(frozen=True)
class PublicFunction:
    role: Literal["method", "reset", "get", "set"]
    name: str
    """Its name in C, without the model's prefix."""
    torch_name: str
    """The name in PyTorch of the method or buffer."""
    arguments: Sequence[PublicArgument]
    body: Region
    destinations: Sequence[Destination]
    """One for each result of the body."""
    provided: Mapping[Value, Place]
    """The buffers whose memory the caller provides: arguments and state."""
    variants: Sequence[tuple[Mapping[str, int], str]] = ()
    """Pairs of fixed sizes and the name of the function that runs instead at those sizes."""
    is_variant: bool = False


def public_functions(
    program: Program, offsets: Sequence[int], reserved: Sequence[str] = ()
) -> list[PublicFunction]:
    """`offsets` say where each state lies. No method gets a name that is `reserved`."""
    places = [Place(STATE, offset) for offset in offsets]
    formats = list(enumerate(state.format for state in program.states))
    buffers = [(number, name) for number, each in formats for name in each.names]
    buffers += [(number, name) for number, each in formats for name in each.former_names]
    stems = distinct(name for _, name in buffers)
    taken = ["reset", "state", "scratch", "status", "context", "weights", *reserved]
    taken += [f"{verb}_{stem}" for stem in stems for verb in ("get", "set")]
    names = distinct((method.name for method in program.methods), taken)
    named = list(zip(names, program.methods, strict=True))
    functions: list[PublicFunction] = []
    for name, method in sorted(named, key=lambda pair: not pair[1].variant):
        own = [
            (dict(m.variant.fixed), n)
            for n, m in named
            if m.variant and m.variant.method == method.name
        ]
        # A macro joins the names of a method and an argument, and no two may come out alike.
        macros = (f"{f.name}_{a.name}".lower() for f in functions for a in f.arguments)
        used = [
            m.removeprefix(f"{name.lower()}_") for m in macros if m.startswith(f"{name.lower()}_")
        ]
        function = _method(program, places, name, method, used)
        functions.append(replace(function, variants=own, is_variant=bool(method.variant)))
    initial = tuple(Builder().constant(state.initial) for state in program.states)
    functions.append(_storing("reset", "reset", "", (), Region((), (), initial), [], places))
    for stem, (number, name) in zip(stems, buffers, strict=True):
        state, read = program.states[number], getter(program.states, number)
        stored = [places[part] for part in stored_parts(program.states, number)]
        whole = read.results[0].type
        port = Port("value", whole.dtype.name, whole.shape, quantization=state.format.quantization)
        to, given = (PublicArgument("value", port, written) for written in (True, False))
        functions += [
            _storing("get", f"get_{stem}", name, [to], read, stored, [to.place]),
            _storing(
                "set", f"set_{stem}", name, [given], setter(state, whole), [given.place], stored
            ),
        ]
    return functions


def _method(
    program: Program, states: Sequence[Place], name: str, method: Method, taken: Sequence[str]
) -> PublicFunction:
    inputs, outputs = method.signature.inputs, method.signature.outputs
    ports = method.signature.ports
    names = distinct((port.name for port in ports), ["context", "state", "scratch", *taken])
    arguments = tuple(map(PublicArgument, names, ports, method.signature.written))
    results = [Value(port.type) for port in outputs]
    provided = {v: a.place for v, a in zip((*method.inputs, *results), arguments, strict=True)}
    provided |= zip(method.states, states, strict=True)

    assigned = {
        Destination(buffer, f"the result `{port.name}`"): value
        for buffer, port, value in zip(results, outputs, method.outputs, strict=True)
    }
    following = method.next_values
    for buffer, port in zip(method.inputs, inputs, strict=True):
        if port.mutated:
            assigned[Destination(buffer, f"the input {port.name}")] = following[buffer]
    for buffer, state in zip(method.states, program.states, strict=True):
        label = f"the state {state.format.names[0]}" if state.format.names else "a ring's head"
        assigned[Destination(buffer, label)] = following[buffer]
    torch_name = method.variant.method if method.variant else method.name
    body = replace(method.body, results=tuple(assigned.values()))
    return PublicFunction("method", name, torch_name, arguments, body, list(assigned), provided)


def _storing(
    role: Literal["reset", "get", "set"],
    name: str,
    torch_name: str,
    arguments: Sequence[PublicArgument],
    body: Region,
    sources: Sequence[Place],
    outputs: Sequence[Place],
) -> PublicFunction:
    """A function that reads its parameters from `sources`, and stores its results to `outputs`."""
    buffers = [Value(result.type) for result in body.results]
    provided = dict(zip((*body.parameters, *buffers), (*sources, *outputs), strict=True))
    destinations = [Destination(buffer, torch_name or name) for buffer in buffers]
    return PublicFunction(role, name, torch_name, arguments, body, destinations, provided)
