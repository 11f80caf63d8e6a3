"""Kernels that are one loop nest around an index expression: stores and checks."""

from collections.abc import Sequence

from rushlight.c.expression import Expression, Index, Load, Variable, walk
from rushlight.c.kernels.code import Code
from rushlight.c.kernels.elements import address, gains, index_text, scalar, vector
from rushlight.c.kernels.loops import Nodes, nest
from rushlight.c.steps import Check
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32


def write_stores(
    code: Code, target: Value, variables: Sequence[Variable], position: Index, element: Expression
) -> None:
    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        position, element = nodes
        own = (n for n in walk(element) if isinstance(n, Load) and n.source is target)
        behind = ((position - load.position).offset for load in own)  # as in a running sum
        independent = not any(0 < distance < code.target.lanes for distance in behind)
        consecutive = target.dtype == FLOAT32 and position.stride(variable) == 1
        return consecutive and independent and gains(element, variable)

    for (at, value), lanes in nest(code, variables, (position, element), vectorises):
        if not lanes:
            stored = scalar(code, value)
            code.line(f"{code.pointer(target, target.dtype)}[{index_text(code, at)}] = {stored};")
            continue
        stored, pointer = vector(code, value, lanes), address(code, Load(target.dtype, target, at))
        if lanes.count == code.target.lanes:
            code.line(f"v_store({pointer}, {stored});")
        else:
            code.line(f"v_store_part({pointer}, {stored}, {lanes.count});")


def write_check(code: Code, check: Check) -> None:
    for (ok,), _ in nest(code, check.variables, (check.element,)):
        code.line(f"if (!{scalar(code, ok)}) return 1;")
    code.line("return 0;")
