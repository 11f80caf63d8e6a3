"""The attention kernel: loops around a routine from one of the two attention headers."""

import math
from contextlib import AbstractContextManager, ExitStack

from rushlight.c.index.expression import ZERO, Index, Literal, Load, Variable, flatten, literal
from rushlight.c.kernels.elements import address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Local, call
from rushlight.c.schedule.steps import Attend
from rushlight.ir.types import BOOL, FLOAT32, INT8, round_up

_GROUP_SUMS, _GROUP_QUERIES = 12, 64
"""As in rushlight_attention_group.h."""
_GROUP_WIDEST = 128
"""The longest query or value that goes in groups, which bounds their room on the stack."""


def build_attention(b: KernelBuilder, work: Attend) -> None:
    """Queries go in groups if that pays, and otherwise one by one."""
    shape, depth = work.output.shape, work.keys.variables[3].extent
    evenly_apart = None not in (work.query.stride(2), work.mask.stride(2))
    b.headers.add("rushlight_attention.h")
    if (
        evenly_apart
        and not any(_are_codes(work))
        and _fills_groups(b, shape[2], max(depth, shape[3]))
    ):
        _attend_in_groups(b, work)
    else:
        _attend_one_by_one(b, work)


def _attend_one_by_one(b: KernelBuilder, work: Attend) -> None:
    pending = list(work.query.variables[:3])
    at = tuple(variable.index for variable in pending)
    mask = work.mask.at(*at, ZERO)
    with ExitStack() as stack:
        while not mask.variables.isdisjoint(pending):  # the mask's row is scanned outside the rest
            stack.enter_context(_each(b, pending.pop(0)))
        seen = _mask_row(b, work, at)
        for variable in pending:
            stack.enter_context(_each(b, variable))
        codes: list[Argument] = [
            *map(int, _are_codes(work)),
            literal(work.kind.zero_point, FLOAT32),
        ]
        b.emit(call("attend", *_rows(b, work, at), *_slots(b, work, at, seen), *codes))


def _each(b: KernelBuilder, variable: Variable) -> AbstractContextManager[Index]:
    return b.loop(variable, 1, (ZERO, b.stop_of(variable)), parallel=True)


def _are_codes(work: Attend) -> tuple[bool, bool]:
    return work.keys.element.dtype == INT8, work.values.element.dtype == INT8


def _attend_in_groups(b: KernelBuilder, work: Attend) -> None:
    b.headers.add("rushlight_attention_group.h")
    (*_, queries, width), (batches, heads, query_rows, _) = work.output.shape, work.query.variables
    slots, depth = (variable.extent for variable in work.keys.variables[2:])
    lanes, most = b.target.lanes, 2 if b.target.lanes < 16 else 4
    per_call = -(-queries // -(-queries // _GROUP_QUERIES))
    vectors = min(-(-per_call // lanes), most)
    per_call = round_up(per_call, lanes)
    room = b.array("room", FLOAT32, round_up(per_call, most * lanes) * (depth + width))
    with (
        _each(b, batches) as batch,
        _each(b, heads) as head,
        b.blocks((ZERO, b.stop_of(query_rows)), per_call, parallel=True) as (first, stop),
    ):
        at = batch, head, first
        rows = *_rows(b, work, at), work.query.stride(2), stop - first
        rest = *_slots(b, work, at, _mask_row(b, work, at)), work.mask.stride(2), slots, room
        b.emit(call("attend_in_groups", *rows, *rest, vectors))


def _mask_row(b: KernelBuilder, work: Attend, at: tuple[Index, ...]) -> Local:
    """Declares the row of the mask for `at`, which is a batch, a head and a query."""
    mask, slots = work.mask.at(*at, ZERO), work.keys.variables[2].extent
    row = Address(b.let(mask.dtype, mask)) if isinstance(mask, Literal) else address(b, mask)
    pointers = (row, None) if mask.dtype == BOOL else (None, row)
    return b.let(BOOL, call("mask_of", *pointers, work.mask.stride(3), slots), Form.MASK_ROW)


def _rows(b: KernelBuilder, work: Attend, at: tuple[Index, ...]) -> list[Argument]:
    """The addresses of a query's result and of the query."""
    result = Load(FLOAT32, work.output, flatten((*at, ZERO), work.output.shape))
    return [Address(result), address(b, work.query.at(*at, ZERO))]


def _slots(b: KernelBuilder, work: Attend, at: tuple[Index, ...], seen: Local) -> list[Argument]:
    """The arguments that give a query its keys, values and mask, the scale, and `empty`."""
    shape, keys, values = work.output.shape, work.keys, work.values
    shared = (at[0], at[1] // (shape[1] // keys.variables[1].extent), ZERO, ZERO)
    return [
        *(address(b, keys.at(*shared)), keys.stride(2), keys.variables[3].extent),
        *(address(b, values.at(*shared)), values.stride(2), shape[3]),
        *(Address(seen), literal(work.kind.scale, FLOAT32)),
        literal(math.nan if work.kind.plain_softmax else 0, FLOAT32),
    ]


def _fills_groups(b: KernelBuilder, queries: int, width: int) -> bool:
    """Whether there are the queries, and the registers, for `attend_in_groups` to be faster."""
    has_registers = b.target.lanes > 1 and b.target.accumulators >= _GROUP_SUMS
    return has_registers and queries > 1.5 * min(b.target.lanes, 8) and width <= _GROUP_WIDEST
