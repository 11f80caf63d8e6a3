"""Kernels that are one loop nest around an index expression: stores and checks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from rushlight.c.index.expression import (
    Accumulated,
    Expression,
    Index,
    Load,
    Local,
    Node,
    Variable,
    literal,
    substitute,
)
from rushlight.c.kernels.code import C_TYPES, Code
from rushlight.c.kernels.elements import address, gains, index_text, scalar, vector
from rushlight.c.kernels.functions import IN_VECTORS, scalar_call
from rushlight.c.kernels.loops import Lanes, Nodes, nest
from rushlight.c.schedule.steps import Check, Store
from rushlight.ir.elementwise import identity_of
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, INT32

_LONGEST_PLAIN_SCAN = 16
_SCAN_BLOCK = 64


def write_stores(
    code: Code, target: Value, variables: Sequence[Variable], position: Index, element: Expression
) -> None:
    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        position, element = nodes
        consecutive = target.dtype in IN_VECTORS and position.stride(variable) == 1
        return consecutive and gains(element, variable)

    for (at, value), lanes in nest(code, variables, (position, element), vectorises):
        stored = vector(code, value, lanes) if lanes else scalar(code, value)
        _store(code, target, at, stored, lanes)


def _store(code: Code, target: Value, at: Index, stored: str, lanes: Lanes | None) -> None:
    if not lanes:
        code.line(f"{code.pointer(target, target.dtype)}[{index_text(code, at)}] = {stored};")
        return
    pointer = address(code, Load(target.dtype, target, at))
    if target.dtype != FLOAT32:
        code.line(f"i_store_{C_TYPES[target.dtype]}({pointer}, {stored}, {lanes.count});")
    elif lanes.count == code.target.lanes:
        code.line(f"v_store({pointer}, {stored});")
    else:
        code.line(f"v_store_part({pointer}, {stored}, {lanes.count});")


def write_scan(code: Code, store: Store, function: str) -> None:
    """A long float sum or product carries its rounding error, where PyTorch uses a double."""
    target, dtype, (*others, along) = store.target, store.target.dtype, store.variables
    rounds = dtype == FLOAT32 and function in ("add", "multiply")
    compensated = rounds and along.extent > _LONGEST_PLAIN_SCAN
    start = scalar(code, literal(identity_of(function, dtype), dtype))

    def vectorises(nodes: Nodes, variable: Variable) -> bool:
        return dtype == FLOAT32 and nodes[0].stride(variable) == 1 and gains(nodes[1], variable)

    @contextmanager
    def normalised() -> Iterator[None]:
        yield
        code.line("total = rl_scan_normalise(total);")

    def blocks(code: Code, each: Variable, step: int, stop: int) -> AbstractContextManager[None]:
        sizes = [_SCAN_BLOCK] * (each.extent > _SCAN_BLOCK)
        return code.blocked_loop(each, step, stop, sizes, normalised)

    for nodes, lanes in nest(code, others, (store.position, store.element), vectorises):
        if compensated:
            code.headers.add("rushlight_scan.h")
            code.line(f"rl_scan total = rl_scan_start({start});")
        else:
            code.line(
                f"vf total = v_splat({start});" if lanes else f"{C_TYPES[dtype]} total = {start};"
            )
        for (at, value), _ in nest(code, [along], nodes, loop=blocks if compensated else Code.loop):
            term, result = vector(code, value, lanes) if lanes else scalar(code, value), "total"
            if compensated:
                combined = f"rl_scan_{function}(total, {term if lanes else f'v_splat({term})'})"
                result = "rl_scan_value(total)" if lanes else "v_first(rl_scan_value(total))"
            elif lanes:
                combined = f"v_{function}(total, {term})"
            else:
                combined = scalar_call(function, dtype, dtype, ("total", term))
            code.line(f"total = {combined};")
            _store(code, target, at, result, lanes)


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
