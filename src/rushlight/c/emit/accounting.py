"""The figures of a report: what each kernel does, what is copied, and what lies in the arena."""

from collections.abc import Iterator
from math import prod

from rushlight.bundle.report import Copy, KernelUse, ScratchTensor
from rushlight.c.emit.public_functions import Function
from rushlight.c.index.expression import Computed, Weight, walk
from rushlight.c.kernels.generation import Invocation, family_of
from rushlight.c.schedule.steps import Kernel, Store, leaves, writes_of
from rushlight.errors import Origin


def kernel_use(method: str, invocation: Invocation, kernel: Kernel) -> KernelUse:
    work, multiply_adds = kernel.work, 0
    size = sum(each.data.nbytes for each in invocation.arguments if isinstance(each, Weight))
    if isinstance(work, Store) and (geometry := work.geometry):
        steps = geometry.down.size * geometry.across.size * sum(p.depth for p in work.products)
        multiply_adds = prod(geometry.shape) * steps
    elif isinstance(work, Store) and any(isinstance(n, Computed) for n in walk(work.element)):
        size = min(size, _stored_bytes(work))  # a look-up reads only its rows
    return KernelUse(method, invocation.function, kernel.origin, multiply_adds, size)


def copies_of(function: Function) -> Iterator[Copy]:
    """The moves that survived, and the kernels that only rearrange variables."""
    yield from function.copies
    for leaf in leaves(function.plan.steps):
        if not isinstance(leaf, Kernel) or not isinstance(store := leaf.work, Store):
            continue
        moved = {load.source for load in leaf.streamed} if family_of(store) == "copy" else set()
        if moved and leaf.keeps:
            reason = "a part that already lies in memory goes into a larger tensor"
            yield Copy(f"part of {store.target.type}", _stored_bytes(store), reason, leaf.origin)
        elif moved:
            reason = "its reader needs the elements in one piece and in this order"
            yield Copy(f"a view, as {store.target.type}", _stored_bytes(store), reason, leaf.origin)


def arena_of(function: Function) -> Iterator[ScratchTensor]:
    steps = reversed(list(leaves(function.plan.steps)))
    writers = {value: leaf.origin for leaf in steps for value in writes_of(leaf)}
    for value, spans in function.plan.spans.items():
        origin = writers.get(value, Origin(operator="a value set aside"))
        where = function.plan.places[value].offset, value.type.nbytes
        yield ScratchTensor(function.subject, str(value.type), origin, *where, tuple(spans))


def _stored_bytes(store: Store) -> int:
    return prod(variable.extent for variable in store.variables) * store.target.dtype.itemsize
