"""Lowers functional `ExportedProgram`s to one program of the IR, with a method for each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node

from rushlight.errors import Origin
from rushlight.frontend.interpreter import AlreadyRefused, Interpreter
from rushlight.frontend.method_state import HOLDS_STATE, WRITES_STATE, find_states, stored_tensors
from rushlight.frontend.ports import describe_arguments, describe_results, has_port, make_port
from rushlight.frontend.random_numbers import RANDOM_STATE, Generator, random_state
from rushlight.frontend.sizes import Sizes
from rushlight.frontend.tensors import Unsupported, torch_dtype_of
from rushlight.graph.dimensions import VARIANT, axes_of
from rushlight.graph.import_options import rounds_twice
from rushlight.graph.operators import is_random, modules_in
from rushlight.graph.origins import origin_of
from rushlight.graph.quiet import TRACING
from rushlight.graph.torch_internals import OpOverload, linear_form
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex, from_pairs, to_pairs
from rushlight.ir.interface import Port, Signature
from rushlight.ir.passes.size_ports import with_static_shapes
from rushlight.ir.program import Method, Program, State, Value, Variant
from rushlight.ir.sizes import Named
from rushlight.ir.types import TensorType


def lower(
    programs: Mapping[str, ExportedProgram],
    kernels: Mapping[OpOverload, str] | None = None,
    seed: int | None = None,
) -> Program:
    """`programs` is keyed by method name, and `kernels` gives custom operators' C symbols.

    Random operators are refused unless there is a `seed`.
    Constants are views of the programs' tensors, which must not change while the result is in use.
    """
    interpreter = Interpreter(Builder(), kernels or {})
    states = find_states(programs)
    if seed is not None and any(map(_draws_numbers, programs.values())):
        states = (*states, random_state(seed))
    methods = []
    for name, program in programs.items():
        interpreter.sizes = Sizes(interpreter.b)  # each program has symbols of its own
        try:
            with TRACING, suppress(AlreadyRefused):
                methods.append(_MethodLowering(interpreter, program, states).method(name))
        except Unsupported as problem:
            interpreter.refuse(Origin(), f"`{name}`", problem)
    interpreter.check()
    return with_static_shapes(Program(states, tuple(methods)))


def _draws_numbers(program: ExportedProgram) -> bool:
    return any(is_random(n) for each in modules_in(program.graph_module) for n in each.graph.nodes)


class _MethodLowering:
    def __init__(self, interpreter: Interpreter, program: ExportedProgram, states: Sequence[State]):
        self.interpreter = interpreter
        self.program = program
        self.states = states
        self.port_names: set[str] = set()
        self.inputs: dict[str, Port] = {}
        """By the name of the placeholder."""
        self.outputs: list[Port] = []

    def method(self, name: str) -> Method:
        signature, graph = self.program.graph_signature, self.program.graph
        pairs = zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
        given = [(spec, node) for spec, node in pairs if spec.kind == InputKind.USER_INPUT]
        traced = [_traced(spec, node) for spec, node in given]
        arguments, names = describe_arguments(self.program, traced)
        for (number, axis), each in axes_of(self.program).items():
            if form := linear_form(traced[number].shape[axis]):
                symbol, factor, offset = form
                length = each.length(Named(each.name, max(each.low, 2), each.high).size)
                self.interpreter.sizes.name(symbol, (length - offset) // factor)
        for (_, node), example, label in zip(given, traced, names, strict=True):
            if has_port(example):
                self.inputs[node.name] = self._port("input", label, example, Origin())

        types = [port.type for port in self.inputs.values()] + [state.type for state in self.states]
        body = self.interpreter.b.region(types, self._body)
        ports = tuple(self.inputs.values()), tuple(self.outputs)
        variant = self.program.graph_module.meta.get(VARIANT)
        signature_ = Signature(name, *ports, arguments, self.results)
        return Method(signature_, body, variant and Variant(*variant), rounds_twice(self.program))

    def _port(self, role: str, name: str, traced: Any, origin: Origin) -> Port:
        try:
            return make_port(name, traced, self.interpreter.sizes.shape(traced), self.port_names)
        except Unsupported as problem:
            self.interpreter.refuse(origin, f"The {role} `{name}`", problem)
            raise AlreadyRefused from None

    def _body(self, *parameters: Value) -> list[Value]:
        inputs = dict(zip(self.inputs, parameters, strict=False))
        pairs = zip(self.states, parameters[len(inputs) :], strict=True)
        states = {name: value for state, value in pairs for name in state.format.names}
        following = {parameter: parameter for parameter in parameters}
        self.interpreter.generator = None
        if RANDOM_STATE in states and _draws_numbers(self.program):
            generator = Generator(self.interpreter.b, states[RANDOM_STATE])
            self.interpreter.generator = generator
            following[states[RANDOM_STATE]] = generator.next_state
        results = self.interpreter.run(self.program.graph_module, self._arguments(inputs, states))

        nodes: Any = self.program.graph.output_node().args[0]
        returned = []
        specs = self.program.graph_signature.output_specs
        for spec, node, item in zip(specs, nodes, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                returned.append((_traced(spec, node), node, item))
            elif spec.kind == OutputKind.USER_INPUT_MUTATION and spec.target:
                self.inputs[spec.target] = replace(self.inputs[spec.target], mutated=True)
                following[inputs[spec.target]] = self._fit(item, inputs[spec.target].type)
            elif spec.kind in WRITES_STATE and spec.target:
                state = states[spec.target]
                if (written := self._fit(item, state.type)) is not state:
                    following[state] = written
            elif spec.kind != OutputKind.TOKEN:
                raise Unsupported("computes gradients", "Export the model for inference.")
        return [*self._outputs(returned), *following.values()]

    def _arguments(self, inputs: Mapping[str, Value], states: Mapping[str, Value]) -> list[Any]:
        stored = stored_tensors(self.program)
        arguments: list[Any] = []
        placeholders = self.program.graph.find_nodes(op="placeholder")
        for spec, node in zip(self.program.graph_signature.input_specs, placeholders, strict=True):
            if node.name in inputs and torch_dtype_of(node.meta["val"]).is_complex:
                arguments.append(from_pairs(self.interpreter.b, inputs[node.name]))
            elif spec.kind not in HOLDS_STATE or spec.target is None:
                arguments.append(inputs.get(spec.arg.name, getattr(spec.arg, "value", None)))
            elif spec.target in states:
                arguments.append(states[spec.target])
            elif stored[spec.target].is_meta:
                raise Unsupported(f"has no data for `{spec.target}`", "Load the model's weights.")
            else:
                arguments.append(self.interpreter.weights.shared(stored[spec.target]))
        return arguments

    def _outputs(self, returned: Sequence[tuple[Any, Any, Any]]) -> list[Value]:
        self.results, names = describe_results(self.program, [traced for traced, *_ in returned])
        values = []
        for name, (traced, node, item) in zip(names, returned, strict=True):
            if has_port(traced):
                self.outputs.append(self._port("output", name, traced, origin_of(node)))
                values.append(self._fit(item, self.outputs[-1].type))
        return values

    def _fit(self, item: Any, wanted: TensorType) -> Value:
        b, value = self.interpreter.b, self.interpreter.tensors(item)
        if isinstance(value, Complex):
            return to_pairs(b, value)
        if not isinstance(value, Value):
            return b.constant(value, wanted.dtype)
        if value.rank > len(wanted.shape):
            value = b.reshape(value, value.shape[value.rank - len(wanted.shape) :])
        return b.broadcast(b.cast(value, wanted.dtype), wanted.shape)


def _traced(spec: Any, node: Any) -> Any:
    """What export saw at one of the program's arguments or results."""
    if isinstance(spec.arg, ConstantArgument) or not isinstance(node, Node):
        return getattr(spec.arg, "value", node)
    return node.meta["val"]
