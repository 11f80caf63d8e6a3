"""The IR of the functions that get and set one PyTorch buffer, however it is stored."""

from collections.abc import Sequence

from rushlight.ir.builder import Builder
from rushlight.ir.program import Region, State, Value
from rushlight.ir.types import INDEX, TensorType, inverse


def stored_parts(states: Sequence[State], number: int) -> list[int]:
    """The states that make up one PyTorch buffer: itself, and its head if it is a ring."""
    ring = states[number].format.ring
    return [number, ring.head] if ring else [number]


def getter(states: Sequence[State], number: int) -> Region:
    """From the stored parts to the buffer in PyTorch's layout."""
    b, format_ = Builder(), states[number].format

    def read(stored: Value, *head: Value) -> list[Value]:
        if ring := format_.ring:
            length = stored.shape[ring.axis]
            slots = b.apply("wrap", b.apply("add", head[0], b.arange(length)), length)
            stored = b.gather(stored, ring.axis, slots)
        return [b.transpose(stored, inverse(format_.permutation))]

    return b.region([states[part].type for part in stored_parts(states, number)], read)


def setter(state: State, given: TensorType) -> Region:
    """From the buffer in PyTorch's layout to the stored parts. A ring starts again at zero."""
    b, format_ = Builder(), state.format
    head = [b.constant(0, INDEX)] if format_.ring else []
    return b.region([given], lambda value: [b.transpose(value, format_.permutation), *head])
