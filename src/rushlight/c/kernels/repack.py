"""The kernel that copies between a tensor padded to its bounds and its dense form."""

from contextlib import ExitStack
from math import prod

from rushlight.c.index.expression import ZERO, Apply, Iota, Load, as_index, flatten, literal
from rushlight.c.kernels.elements import scalar
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Store, call
from rushlight.c.schedule.steps import Repack
from rushlight.ir.types import INDEX


def build_repack(b: KernelBuilder, work: Repack) -> None:
    padded = work.source if work.packs else work.output
    shape, dtype = work.shape, padded.dtype
    whole = [length is literal(n, INDEX) for length, n in zip(work.lengths, shape, strict=True)]
    last = max((axis for axis in range(len(shape)) if not whole[axis]), default=0)
    # The looser bound keeps a loop of at most one trip a loop.
    *outer, length = (
        b.bind(scalar(b, work.lengths[axis]), 0, shape[axis] + 2) for axis in range(last + 1)
    )
    run = length * prod(shape[last + 1 :])
    packed = b.let(INDEX, literal(0, INDEX), mutable=True)
    with ExitStack() as loops:
        at = [
            loops.enter_context(b.loop(b.variable(0, n + 1), 1, (ZERO, stop), parallel=False))
            for n, stop in zip(shape, outer, strict=False)
        ]
        places = as_index(packed), flatten([*at, *[ZERO] * (len(shape) - last)], shape)
        to, source = places if work.packs else places[::-1]
        ends = Load(dtype, work.output, to), Load(dtype, work.source, source)
        b.emit(call("copy_bytes", *map(Address, ends), run * dtype.itemsize))
        b.emit(Store(packed, Apply(INDEX, "add", (packed, Iota(INDEX, run)))))
