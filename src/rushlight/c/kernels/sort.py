"""The sort kernel: a loop around the routine of rushlight_sort.h."""

from functools import partial

from rushlight.c.index.expression import Load
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, call
from rushlight.c.kernels.loop_nest import nest
from rushlight.c.schedule.steps import Sort
from rushlight.ir.types import SHORT_NAMES


def build_sort(b: KernelBuilder, work: Sort) -> None:
    b.headers.add("rushlight_sort.h")
    run, routine = work.length * work.stride, f"{SHORT_NAMES[work.source.dtype]}_sort"
    outer, inner = b.variable(0, work.output.size // run), b.variable(0, work.stride)
    starts = (outer.index * run + inner.index,)
    for (start,), _ in nest(b, [outer, inner], starts, partial(b.loop, parallel=True)):
        rows = (Address(Load(v.dtype, v, start)) for v in (work.output, work.source))
        b.emit(call(routine, *rows, work.length, work.stride, -1 if work.descending else 1))
