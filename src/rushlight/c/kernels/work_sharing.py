"""Shares the outer parallel loops of a large kernel between threads.

A task's *share* is a stretch of the range from zero to `RL_WHOLE`, and so of each parallel loop. A
loop with too few trips to share evenly passes each trip's part of the stretch to the loops inside:

    for i < 3: for j < 100: ...     the first half runs i = 0, and i = 1 with j < 50

Every trip runs once, with the same code whoever runs it. So the bits do not depend on the shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from rushlight.c.index.expression import Apply, Index, Load, Node, Reduction, Variable, walk
from rushlight.c.kernels.generators import Generated
from rushlight.c.kernels.kernel_builder import Bounds, KernelBuilder
from rushlight.c.kernels.loop_ir import (
    Address,
    For,
    IfThenElse,
    Intrinsic,
    Let,
    Statement,
    Store,
    call,
)
from rushlight.c.schedule.steps import Attend, Compute, Fft, Gemm, Sort
from rushlight.c.weights.prepacking import Panels
from rushlight.ir.program import Value

THREADS_HEADER = "rushlight_threads.h"
FEWEST_CYCLES = 16_000
"""A shorter task gains less than it costs to hand it over and to fetch its results."""
_WHOLE = 1 << 20
"""The same as `RL_WHOLE` in rushlight_threads.h."""
_TRIPS_PER_TASK = 16
"""With so many trips in each task, one more or less hardly unbalances them."""
_WEIGHT_BYTES_PER_CYCLE = 16
_LIKELY_SLOTS = 256
"""Attention skips the empty slots of a cache, so a long cache alone is no reason for threads."""


@dataclass(frozen=True)
class WorkSharing:
    tasks: int
    share: tuple[Variable, Variable]
    """The kernel's last parameters: where its share starts and stops."""


def share_work(b: KernelBuilder, work: Generated, threads: int) -> WorkSharing | None:
    """Rewrites the kernel's body, unless it is best run by one thread."""
    if threads == 1 or not _is_divisible(b.body):
        return None
    tasks = min(threads, _cycles(work, b.target.lanes) // FEWEST_CYCLES, _trips(b.body))
    if tasks < 2:
        return None
    first, stop = b.variable(0, _WHOLE + 1), b.variable(0, _WHOLE + 1)
    whole, b.body = b.body, []
    _share(b, whole, (first.index, stop.index), tasks * _TRIPS_PER_TASK)
    b.headers.add(THREADS_HEADER)
    return WorkSharing(tasks, (first, stop))


def _share(b: KernelBuilder, statements: Sequence[Statement], share: Bounds, wanted: int) -> None:
    """Goes inwards until the loops have `wanted` trips between them."""
    for each in statements:
        if not isinstance(each, For):
            b.emit(each)
        elif each.trips >= wanted or not _is_divisible(each.body):
            b.emit(_narrowed(b, each, share, ("share_nearest", "share_nearest")))
        else:
            with b.scope() as body:
                inner = share if each.trips == 1 else _share_of_trip(b, each, share)
                _share(b, each.body, inner, -(-wanted // each.trips))
            loop = replace(each, body=body)
            touched = ("share_below", "share_above")
            b.emit(loop if each.trips == 1 else _narrowed(b, loop, share, touched))


def _narrowed(b: KernelBuilder, loop: For, share: Bounds, roundings: tuple[str, str]) -> For:
    length = loop.stop - loop.start
    start, stop = (
        loop.start
        + b.bind(call(name, edge, length, loop.step), 0, length.bounds[1] + loop.step + 1)
        for name, edge in zip(roundings, share, strict=True)
    )
    return replace(loop, start=start, stop=stop)


def _share_of_trip(b: KernelBuilder, loop: For, share: Bounds) -> Bounds:
    place = loop.stop - loop.start, loop.variable.index - loop.start, loop.step
    first, stop = (b.bind(call("share_within", edge, *place), 0, _WHOLE + 1) for edge in share)
    return first, stop


def _is_divisible(statements: Sequence[Statement]) -> bool:
    """Whether these are parallel loops over the result, and set-up that each task can repeat."""
    loops = [each for each in statements if isinstance(each, For)]
    others = (each for each in statements if not isinstance(each, For | Let))
    return (
        bool(loops)
        and all(loop.parallel and _writes_result(loop) for loop in loops)
        and all(isinstance(each, Intrinsic) and not _writes_result(each) for each in others)
    )


def _writes_result(statement: Statement) -> bool:
    """A routine is taken to write a buffer whose address comes first among its arguments."""
    match statement:
        case For(body=body):
            return any(map(_writes_result, body))
        case IfThenElse(_, then, otherwise):
            return any(map(_writes_result, (*then, *otherwise)))
        case Store(Load(source=Value())) | Intrinsic(_, (Address(Load(source=Value())), *_)):
            return True
    return False


def _trips(statements: Sequence[Statement]) -> int:
    """At most how many pieces the statements can be cut into."""
    if not _is_divisible(statements):
        return 1
    return max(each.trips * _trips(each.body) for each in statements if isinstance(each, For))


def _cycles(work: Generated, lanes: int) -> int:
    """A low estimate, for a core that does two vector operations a cycle."""
    match work:
        case Attend():
            *rows, width = work.output.shape
            slots, depth = (variable.extent for variable in work.keys.variables[2:])
            seen = min(slots, max(rows[-1], _LIKELY_SLOTS))
            return prod(rows) * seen * (depth + width) // lanes
        case Sort():
            return work.output.size * work.length.bit_length()
        case Fft():
            return work.output.size * work.kind.length.bit_length() // lanes
        case Compute():
            each = _operations(work.element, work.position) + 1
            stores = prod(variable.extent for variable in work.variables) * each // (2 * lanes)
            return stores + sum(_gemm_cycles(gemm, lanes) for gemm in work.gemms)
    return 0


def _gemm_cycles(gemm: Gemm, lanes: int) -> int:
    size = gemm.weights.weight.data.nbytes if isinstance(gemm.weights, Panels) else 0
    return max(gemm.multiply_adds // (2 * lanes), size // _WEIGHT_BYTES_PER_CYCLE)


def _operations(element: Node, *positions: Index) -> int:
    """How many loads and functions it takes to compute one element."""
    nodes = list(walk(element, *positions, through=_outside_reductions))
    sums = (node for node in nodes if isinstance(node, Reduction))
    terms = sum(prod(v.extent for v in each.over) * (_operations(each.body) + 1) for each in sums)
    return terms + sum(isinstance(node, Apply | Load) for node in nodes)


def _outside_reductions(node: Node) -> Sequence[Node]:
    return () if isinstance(node, Reduction) else node.children
