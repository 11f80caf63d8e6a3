"""The figures of a report: what each kernel does, what is copied, and what lies in the arena."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from rushlight.bundle.report import Copy, KernelUse, ScratchTensor
from rushlight.c.emit.kernel_set import Invocation
from rushlight.c.index.expression import Computed, Literal, Load, Reduction, Weight, walk
from rushlight.c.kernels.generators import family_of
from rushlight.c.memory.planning import Plan
from rushlight.c.schedule.steps import Attend, Compute, Kernel, leaves, reads_of, writes_of
from rushlight.errors import Origin
from rushlight.ir.types import Array


def kernel_use(method: str, invocation: Invocation, kernel: Kernel) -> KernelUse:
    work, multiply_adds = kernel.work, 0
    weights = [each for each in invocation.arguments if isinstance(each, Weight)]
    weights.sort(key=lambda each: -each.data.nbytes)
    size = sum(each.data.nbytes for each in weights)
    if isinstance(work, Compute) and work.gemms:
        multiply_adds = sum(gemm.multiply_adds for gemm in work.gemms)
    elif isinstance(work, Attend):
        multiply_adds = _attention_multiply_adds(work)
    elif isinstance(work, Compute) and _only_looks_up(work):
        size = min(size, _stored_bytes(work))  # a look-up reads only its rows
    use = KernelUse(method, invocation.function, kernel.origin, multiply_adds, size)
    listed = tuple(
        (each.digest.hex()[:8], each.data.dtype.name, each.data.nbytes) for each in weights
    )
    return replace(with_tensors(use, kernel), weights=listed)


def with_tensors(use: KernelUse, kernel: Kernel) -> KernelUse:
    read = dict.fromkeys(value for value in reads_of(kernel) if value not in kernel.writes)
    operands = tuple((value.dtype.name, value.shape) for value in read)
    written = ((value.dtype.name, value.shape) for value in kernel.writes)
    return replace(use, operands=operands, result=next(written, None))


def _only_looks_up(work: Compute) -> bool:
    """Whether it gathers from a table. A sparse product does too, but reads all its weights."""
    nodes = list(walk(work.element))
    is_sparse = any(isinstance(n, Reduction) and n.stop for n in nodes)
    return not is_sparse and any(isinstance(n, Computed) for n in nodes)


def _attention_multiply_adds(work: Attend) -> int:
    """Counts the unmasked slots. With a mask that depends on data, it counts one a query."""
    *rows, width = work.output.shape
    mask, variables = work.mask.element, work.mask.variables
    strides = [work.mask.stride(axis) for axis in range(4)]
    seen = prod(rows)
    if isinstance(mask, Literal):
        seen *= variables[3].extent
    elif isinstance(mask, Load) and isinstance(mask.source, Weight) and None not in strides:
        data = mask.source.data.reshape(-1)
        visible = data if data.dtype.kind == "b" else data != -np.inf
        extents = [v.extent if stride else 1 for v, stride in zip(variables, strides, strict=True)]
        steps = [stride or 0 for stride in strides]
        view: Array = np.ndarray(extents, bool, visible, mask.position.offset, steps)
        seen = int(np.count_nonzero(view)) * (seen * variables[3].extent // max(view.size, 1))
    return seen * (work.keys.variables[3].extent + width)


def copies_of(plan: Plan) -> Iterator[Copy]:
    """The moves that became copies, and the kernels that only rearrange buffers."""
    yield from plan.copies
    for leaf in leaves(plan.steps):
        if not isinstance(leaf, Kernel) or not isinstance(store := leaf.work, Compute):
            continue
        if family_of(store) != "copy" or not leaf.elementwise_loads:
            continue
        if leaf.updated:
            reason = "a part that already lies in memory goes into a larger tensor"
            yield Copy(f"part of {store.output.type}", _stored_bytes(store), reason, leaf.origin)
        else:
            reason = "its reader needs the elements in one piece and in this order"
            yield Copy(f"a view, as {store.output.type}", _stored_bytes(store), reason, leaf.origin)


def arena_of(method: str, plan: Plan) -> Iterator[ScratchTensor]:
    steps = reversed(list(leaves(plan.steps)))
    writers = {value: leaf.origin for leaf in steps for value in writes_of(leaf)}
    for value, spans in plan.spans.items():
        origin = writers.get(value, Origin(operator="a value set aside"))
        where = plan.places[value].offset, value.type.nbytes
        yield ScratchTensor(method, str(value.type), origin, *where, tuple(spans))


def _stored_bytes(store: Compute) -> int:
    return prod(variable.extent for variable in store.variables) * store.output.dtype.itemsize
