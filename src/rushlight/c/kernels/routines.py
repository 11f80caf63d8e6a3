"""Kernels that are loops around a routine from a header: attention and sorting."""

from contextlib import ExitStack

from rushlight.c.index.expression import (
    ZERO,
    Expression,
    Index,
    Literal,
    Load,
    flatten,
    literal,
    substitute,
)
from rushlight.c.index.operands import View
from rushlight.c.kernels.code import C_TYPES, Code
from rushlight.c.kernels.elements import address, scalar
from rushlight.c.kernels.loops import nest
from rushlight.c.schedule.steps import Attend, Sort
from rushlight.ir.types import BOOL, FLOAT32

_GROUP_SUMS, _GROUP_WIDEST = 12, 128
"""As in rushlight_attention_group.h."""


def write_attention(code: Code, work: Attend) -> None:
    code.headers.add("rushlight_attention.h")
    shape, keys, values = work.target.shape, work.keys, work.values
    batch, head, query = (code.variable(0, size) for size in shape[:3])
    shared = head.index // (shape[1] // keys.variables[1].extent)
    slots, depth = (variable.extent for variable in keys.variables[2:])

    def row(view: View, *at: Index) -> Expression:
        return substitute(view.element, dict(zip(view.variables, (*at, ZERO), strict=True)))

    at = (batch.index, head.index, query.index)
    mask = row(work.mask, *at)
    alike = query not in mask.variables and work.query.stride(2) is not None
    grouped = alike and _fills_groups(code, shape[2], max(depth, shape[3]))
    if grouped:
        code.headers.add("rushlight_attention_group.h")
        at = (*at[:2], ZERO)
    loops = [variable for variable in (batch, head, query)[: 3 - grouped] if variable.extent > 1]
    outer = max(
        (n + 1 for n, variable in enumerate(loops) if variable in mask.variables), default=0
    )
    with ExitStack() as stack:
        for variable in loops[:outer]:
            stack.enter_context(code.loop(variable))
        if isinstance(mask, Literal):
            pointer = "&" + code.define(C_TYPES[mask.dtype], scalar(code, mask))
        else:
            pointer = address(code, mask)
        pointers = f"{pointer}, NULL" if mask.dtype == BOOL else f"NULL, {pointer}"
        seen = code.define(
            "mask_row", f"mask_of({pointers}, {work.mask.stride(3)}, {slots})", "mask"
        )
        for variable in loops[outer:]:
            stack.enter_context(code.loop(variable))
        arguments = [
            address(code, Load(FLOAT32, work.target, flatten((*at, ZERO), shape))),
            address(code, row(work.query, *at)),
            *[f"{work.query.stride(2)}, {shape[2]}"] * grouped,
            f"{address(code, row(keys, batch.index, shared, ZERO))}, {keys.stride(2)}, {depth}",
            address(code, row(values, batch.index, shared, ZERO)),
            f"{values.stride(2)}, {shape[3]}",
            f"&{seen}, {scalar(code, literal(work.scale, FLOAT32))}",
        ]
        code.line(f"{'attend_in_groups' if grouped else 'attend'}({', '.join(arguments)});")


def _fills_groups(code: Code, queries: int, width: int) -> bool:
    """Whether there are the queries, and the registers, for `attend_in_groups` to be faster."""
    target = code.target
    has_registers = target.lanes > 1 and target.accumulators >= _GROUP_SUMS
    return has_registers and queries > 1.5 * target.lanes and width <= _GROUP_WIDEST


def write_sort(code: Code, work: Sort) -> None:
    code.headers.add("rushlight_sort.h")
    run = work.length * work.stride
    outer, inner = code.variable(0, work.target.size // run), code.variable(0, work.stride)
    for (start,), _ in nest(code, [outer, inner], (outer.index * run + inner.index,)):
        rows = (address(code, Load(v.dtype, v, start)) for v in (work.target, work.source))
        settings = f"{work.length}, {work.stride}, {-1 if work.descending else 1}"
        code.line(f"{C_TYPES[work.source.dtype]}_sort({', '.join(rows)}, {settings});")
