"""Kernels that are one loop nest around an index expression: stores and checks."""

from collections.abc import Sequence

from rushlight.c.expression import (
    Accumulated,
    Expression,
    Index,
    Load,
    Local,
    Node,
    Variable,
    substitute,
    walk,
)
from rushlight.c.kernels.code import C_TYPES, Code
from rushlight.c.kernels.elements import address, gains, index_text, scalar, vector
from rushlight.c.kernels.functions import IN_VECTORS
from rushlight.c.kernels.loops import Nodes, nest
from rushlight.c.steps import Check, Store
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, INT32


def write_stores(
    code: Code, target: Value, variables: Sequence[Variable], position: Index, element: Expression
) -> None:
    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        position, element = nodes
        own = (n for n in walk(element) if isinstance(n, Load) and n.source is target)
        behind = ((position - load.position).offset for load in own)  # as in a running sum
        independent = not any(0 < distance < code.target.lanes for distance in behind)
        consecutive = target.dtype in IN_VECTORS and position.stride(variable) == 1
        return consecutive and independent and gains(element, variable)

    for (at, value), lanes in nest(code, variables, (position, element), vectorises):
        if not lanes:
            stored = scalar(code, value)
            code.line(f"{code.pointer(target, target.dtype)}[{index_text(code, at)}] = {stored};")
            continue
        stored, pointer = vector(code, value, lanes), address(code, Load(target.dtype, target, at))
        if target.dtype != FLOAT32:
            code.line(f"i_store_{C_TYPES[target.dtype]}({pointer}, {stored}, {lanes.count});")
        elif lanes.count == code.target.lanes:
            code.line(f"v_store({pointer}, {stored});")
        else:
            code.line(f"v_store_part({pointer}, {stored}, {lanes.count});")


def write_epilogue(
    code: Code, store: Store, first: tuple[Index, ...], count: int, row: Index
) -> None:
    """Stores `count` columns of one pixel, whose products start at `row` of the arrays of sums."""
    column = code.variable(0, count)
    at = (*first[:-1], first[-1] + column.index)
    replacements: dict[Node, Node] = dict(zip(store.variables, at, strict=True))
    for number, product in enumerate(store.products):
        dtype, sums = INT32 if product.is_integer else FLOAT32, Local(f"sums{number}")
        replacements[Accumulated(dtype, number)] = Load(dtype, sums, row + column.index)
    position = substitute(store.position, replacements)
    write_stores(code, store.target, [column], position, substitute(store.element, replacements))


def write_check(code: Code, check: Check) -> None:
    for (ok,), _ in nest(code, check.variables, (check.element,)):
        code.line(f"if (!{scalar(code, ok)}) return 1;")
    code.line("return 0;")
