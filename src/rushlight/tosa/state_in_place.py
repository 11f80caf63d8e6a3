"""Keeps large state out of an NPU's partitions, so that a call copies only what it touches.

A convolution over a history takes only the frames that its taps meet:

    %2 = concat %history, %x                  %2 = slice %history size=2 step=128
    %3 = convolution %2 dilation=128    ->    %3 = convolution (concat %2, %x)

Such slices stay in C, and so does the write of the new frame, which C makes in place.
"""

from collections.abc import Iterator
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.passes.shifts import find_shift
from rushlight.ir.program import Method, Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.traits import Trait, has_trait

_REASON = "the state stays in place, and the NPU gets only what it reads"


def slice_to_taps(program: Program) -> Program:
    return rewrite(program, _on_taps_alone)


def _on_taps_alone(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if not isinstance(kind := operation.kind, kinds.Convolution):
        return None
    x, *others = operands
    if not isinstance(x.kind, kinds.Concat) or not 0 < (axis := x.kind.axis) <= len(kind.windows):
        return None
    window = kind.windows[axis - 1]
    if window.dilation == 1 or window.before or window.after or operation.result.shape[axis] > 1:
        return None
    taps, parts, start = range(0, window.size * window.dilation, window.dilation), [], 0
    for part in x.operands:
        if own := [tap - start for tap in taps if 0 <= tap - start < part.shape[axis]]:
            step = window.dilation if len(own) > 1 else 1
            parts.append(b.emit(kinds.Slice(axis, own[0], len(own), step), part))
        start += part.shape[axis]
    windows = (*kind.windows[: axis - 1], kinds.Window(window.size), *kind.windows[axis:])
    return b.emit(replace(kind, windows=windows), b.concat(parts, axis), *others)


def touching_state(method: Method) -> Iterator[tuple[Operation, str]]:
    """The slices of state, and the shifts and updates of it that nothing reads in this call."""
    users, next_values = method.body.users(), method.next_values
    for state in method.states:
        for reader in set(users[state]).intersection(method.body.operations):
            if reader and isinstance(reader.kind, kinds.Slice):
                yield reader, _REASON
        following = next_values[state]
        updates = has_trait(following.kind, Trait.UPDATE) and following.operands[0] is state
        is_unread = users[following] == [None]
        if following.operation and is_unread and (updates or find_shift(state, following)):
            yield following.operation, _REASON
