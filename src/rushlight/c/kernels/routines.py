"""Kernels that are loops around a routine from a header: attention and sorting."""

from contextlib import ExitStack
from functools import partial

from rushlight.c.index.expression import ZERO, Literal, Load, flatten, literal
from rushlight.c.kernels.elements import address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Form, call
from rushlight.c.kernels.loop_nest import nest
from rushlight.c.schedule.steps import Attend, Sort
from rushlight.ir.types import BOOL, FLOAT32, SHORT_NAMES

_GROUP_SUMS, _GROUP_WIDEST = 12, 128
"""As in rushlight_attention_group.h."""


def build_attention(b: KernelBuilder, work: Attend) -> None:
    """Queries that share a row of the mask go in groups if that pays, and otherwise one by one."""
    shape, keys, values = work.output.shape, work.keys, work.values
    batch, head, query = (b.variable(0, size) for size in shape[:3])
    slots, depth = (variable.extent for variable in keys.variables[2:])
    mask = work.mask.at(batch.index, head.index, query.index, ZERO)
    alike = query not in mask.variables and work.query.stride(2) is not None
    grouped = alike and _fills_groups(b, shape[2], max(depth, shape[3]))
    b.headers.add("rushlight_attention.h")
    b.headers.update(["rushlight_attention_group.h"] if grouped else [])

    first = (batch.index, head.index, ZERO if grouped else query.index, ZERO)
    shared = (batch.index, head.index // (shape[1] // keys.variables[1].extent), ZERO, ZERO)
    pending = [batch, head] if grouped else [batch, head, query]
    with ExitStack() as stack:
        while not mask.variables.isdisjoint(pending):  # the mask's row is scanned outside the rest
            stack.enter_context(b.loop(pending.pop(0), parallel=True))
        row = Address(b.let(mask.dtype, mask)) if isinstance(mask, Literal) else address(b, mask)
        pointers = (row, None) if mask.dtype == BOOL else (None, row)
        seen = b.let(BOOL, call("mask_of", *pointers, work.mask.stride(3), slots), Form.MASK_ROW)
        for variable in pending:
            stack.enter_context(b.loop(variable, parallel=True))
        arguments = [
            Address(Load(FLOAT32, work.output, flatten(first, shape))),
            address(b, work.query.at(*first)),
            *((work.query.stride(2), shape[2]) if grouped else ()),
            *(address(b, keys.at(*shared)), keys.stride(2), depth),
            *(address(b, values.at(*shared)), values.stride(2), shape[3]),
        ]
        routine = "attend_in_groups" if grouped else "attend"
        b.emit(call(routine, *arguments, Address(seen), literal(work.scale, FLOAT32)))


def _fills_groups(b: KernelBuilder, queries: int, width: int) -> bool:
    """Whether there are the queries, and the registers, for `attend_in_groups` to be faster."""
    has_registers = b.target.lanes > 1 and b.target.accumulators >= _GROUP_SUMS
    return has_registers and queries > 1.5 * min(b.target.lanes, 8) and width <= _GROUP_WIDEST


def build_sort(b: KernelBuilder, work: Sort) -> None:
    b.headers.add("rushlight_sort.h")
    run, routine = work.length * work.stride, f"{SHORT_NAMES[work.source.dtype]}_sort"
    outer, inner = b.variable(0, work.output.size // run), b.variable(0, work.stride)
    starts = (outer.index * run + inner.index,)
    for (start,), _ in nest(b, [outer, inner], starts, partial(b.loop, parallel=True)):
        rows = (Address(Load(v.dtype, v, start)) for v in (work.output, work.source))
        b.emit(call(routine, *rows, work.length, work.stride, -1 if work.descending else 1))
