"""Corrects the quotients and roots that are then rounded or compared.

TOSA divides by multiplying with a reciprocal, so 41 / 41 is just under one, and its floor is zero.

    %2 = divide %0, %1          %2 = divide %0, %1
    %3 = floor %2         ->    %3 = floor (add %2, (divide (the exact %0 - %2 * %1), %1))
"""

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.traits import Trait, has_trait
from rushlight.tosa.composed_functions import is_finite, residual

_ROUNDINGS = [kinds.Elementwise(name) for name in ("floor", "ceil", "trunc", "rint", "fmod")]
_COMPARISONS = [kinds.Elementwise(name) for name in ("equal", "less", "less_equal")]


def correct_roundings(program: Program) -> Program:
    rounded: set[Value] = set()
    compared: set[Value] = set()
    for operation in reversed(list(program.walk())):
        kind = operation.kind
        floats = [value for value in operation.operands if value.dtype.kind == "f"]
        passes_on = has_trait(kind, Trait.POINTWISE | Trait.VIEW) and operation.result in rounded
        if kind in _ROUNDINGS or isinstance(kind, kinds.Cast) or passes_on:
            rounded.update(floats)
        elif kind in _COMPARISONS:
            compared.update(floats)

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if rounded.isdisjoint(operation.results) and compared.isdisjoint(operation.results):
            return None
        match operation.kind, operands:
            case kinds.Elementwise("divide"), [x, y]:
                near = b.apply("divide", x, y)
                step = b.apply("divide", residual(b, x, near, y), y)
            case kinds.Elementwise("sqrt"), [x]:
                near = b.apply("sqrt", x)
                step = b.apply("divide", residual(b, x, near, near), b.apply("add", near, near))
            case _:
                return None
        helps = b.apply("and", is_finite(b, step), b.apply("less", 0, b.apply("abs", step)))
        return b.apply("select", helps, b.apply("add", near, step), near)

    return rewrite(program, rule)
