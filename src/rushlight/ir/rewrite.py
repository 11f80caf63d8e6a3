"""The shape of every IR pass: rebuild the program, one operation at a time, through a rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rushlight.dump import NO_DUMP, Dump
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.printer import format_program
from rushlight.ir.program import Method, Operation, Program, Region, State, Value, types_of
from rushlight.ir.verifier import verify_program

RewriteRule = Callable[[Builder, Operation, list[Value]], Value | Sequence[Value] | None]
"""Takes an old operation and its new operands. Returns its new results, or None to keep it."""
Convert = Callable[[Sequence[Value]], Sequence[Value]]
"""Changes the form of values that are carried: state, a loop's carries or a branch's results."""
Users = dict[Value, list[Operation | None]]


def keep(b: Builder, operation: Operation, operands: list[Value]) -> None:
    return None


class Rewriter:
    """A pass that needs more than a rule overrides `copy`.

    To change how values are carried, it gives two conversions: `pack` from the old form to the new
    one, and `unpack` back.
    """

    def __init__(self, rule: RewriteRule = keep, b: Builder | None = None) -> None:
        self.b = b or Builder()
        self.rule = rule
        self.new: dict[Value, Value] = {}

    def value(self, old: Value) -> Value:
        return self.b.copy_constant(old) if old.is_constant else self.new[old]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Builds the region's operations in the builder's open region, and returns its results."""
        self.new.update(zip(region.parameters, arguments, strict=True))
        for operation in region.operations:
            self.b.origin = operation.origin
            operands = [self.value(operand) for operand in operation.operands]
            results = self.rule(self.b, operation, operands)
            if results is None:
                results = self.copy(operation, operands)
            elif isinstance(results, Value):
                results = [results]
            self.new.update(zip(operation.results, results, strict=True))
        return [self.value(result) for result in region.results]

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if operation.regions:
            return self.control_flow(operation, operands)
        return self.b.emit_all(operation.kind, operands)

    def control_flow(
        self,
        operation: Operation,
        operands: list[Value],
        pack: Convert = list,
        unpack: Convert = list,
    ) -> Sequence[Value]:
        """Rebuilds a branch or a loop."""
        first, second = operation.regions
        if isinstance(operation.kind, kinds.If):
            results = self.b.branch(
                operands[0],
                lambda: pack(self.inline(first, ())),
                lambda: pack(self.inline(second, ())),
            )
        else:
            results = self.b.loop(
                pack(operands),
                lambda *carries: self.inline(first, unpack(carries))[0],
                lambda *carries: pack(self.inline(second, unpack(carries))),
            )
        return unpack(results)

    def method(
        self, method: Method, states: Sequence[State], pack: Convert = list, unpack: Convert = list
    ) -> Method:
        """Rebuilds a method over these states."""
        inputs = len(method.inputs)
        given = len(method.outputs) + inputs

        def body(*parameters: Value) -> list[Value]:
            results = self.inline(method.body, [*parameters[:inputs], *unpack(parameters[inputs:])])
            return [*results[:given], *pack(results[given:])]

        types = [*types_of(method.inputs), *(state.type for state in states)]
        return replace(method, body=self.b.region(types, body))

    def program(
        self,
        program: Program,
        states: Sequence[State] | None = None,
        pack: Convert = list,
        unpack: Convert = list,
    ) -> Program:
        """Rebuilds every method, over new states if there are any."""
        states = program.states if states is None else tuple(states)
        return Program(states, tuple(self.method(m, states, pack, unpack) for m in program.methods))


def rewrite(program: Program, rule: RewriteRule) -> Program:
    """Applies the rule to every operation of every method, at any depth."""
    return Rewriter(rule).program(program)


def users_in(program: Program) -> Users:
    """`Region.users` over all methods. Constants, which methods share, are left out."""
    found = (method.body.users().items() for method in program.methods)
    return {value: users for pairs in found for value, users in pairs if not value.is_constant}


Pass = Callable[[Program], Program]


def run_passes(program: Program, passes: Sequence[Pass], dump: Dump = NO_DUMP) -> Program:
    """Runs the passes in order, and verifies what each one gives."""
    for transform in passes:
        program = transform(program)
        name = (transform.func if isinstance(transform, partial) else transform).__name__
        dump.write(f"ir-{name}.txt", format_program, program)
        verify_program(program)
    return program
