"""The shape of every IR pass: rebuild the program, one operation at a time, through a rule."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Method, Operation, Program, Region, Value
from rushlight.ir.verifier import verify_program

Rule = Callable[[Builder, Operation, list[Value]], Value | Sequence[Value] | None]
"""Takes an old operation and its new operands. Returns its new results, or None to keep it."""


def keep(b: Builder, operation: Operation, operands: list[Value]) -> None:
    return None


class Rewriter:
    def __init__(self, b: Builder, rule: Rule = keep) -> None:
        self.b = b
        self.rule = rule
        self.new: dict[Value, Value] = {}

    def value(self, old: Value) -> Value:
        return self.b.copy_constant(old) if old.is_constant else self.new[old]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Builds the region's operations at the builder's place, and returns its results."""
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
        if not operation.regions:
            return self.b.emit_all(operation.kind, operands)
        first, second = operation.regions
        if isinstance(operation.kind, kinds.If):
            return self.b.branch(
                operands[0], lambda: self.inline(first, ()), lambda: self.inline(second, ())
            )
        return self.b.loop(
            operands,
            lambda *carries: self.inline(first, carries)[0],
            lambda *carries: self.inline(second, carries),
        )

    def method(self, method: Method) -> Method:
        types = [parameter.type for parameter in method.body.parameters]
        body = self.b.region(types, lambda *parameters: self.inline(method.body, parameters))
        return replace(method, body=body)


def rewrite(program: Program, rule: Rule) -> Program:
    """Applies the rule to every operation of every method, at any depth."""
    b = Builder()
    return replace(program, methods=tuple(Rewriter(b, rule).method(m) for m in program.methods))


def users_in(program: Program) -> dict[Value, list[Operation | None]]:
    """`Region.users` over all methods. Constants, which methods share, are left out."""
    found = (method.body.users().items() for method in program.methods)
    return {value: users for pairs in found for value, users in pairs if not value.is_constant}


def run_passes(program: Program, passes: Sequence[Callable[[Program], Program]]) -> Program:
    """Runs the passes in order, and verifies what each one gives."""
    for transform in passes:
        program = transform(program)
        verify_program(program)
    return program
