"""Turns state that shifts along an axis into a ring, so that a call costs what it touches.

    %1 = slice %history start=1 size=255            %1 = wrap (add %head, [0]), 256
    %2 = concat %1, %frame                    ->    %2 = scatter %ring, %1, %frame
    yield %2                                        yield %2, wrap (add %head, 1), 256

Whoever read the history reads a gather of the ring instead, which is only a view.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rushlight.ir.builder import Builder
from rushlight.ir.passes.shifts import Piece, Shift, VaryingShift, find_shift, find_varying_shift
from rushlight.ir.program import Method, Operation, Program, State, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.state_format import Ring, StateFormat
from rushlight.ir.types import INDEX


def make_rings(program: Program) -> Program:
    shifts = [_shifts(method) for method in program.methods]
    axes = {number: shift.axis for found in shifts for number, shift in found.items()}
    if not axes:
        return program
    states, rings = list(program.states), {}
    for number, axis in axes.items():
        rings[number] = ring = Ring(axis, head=len(states))
        states[number] = replace(states[number], format=replace(states[number].format, ring=ring))
        states.append(State(StateFormat((), ()), np.zeros((), INDEX)))
    b, methods = Builder(), []
    for method, found in zip(program.methods, shifts, strict=True):
        maker = _RingMaker(b, method, rings, found)
        methods.append(maker.method(method, states, maker.pack, maker.unpack))
    return Program(tuple(states), tuple(methods))


def _shifts(method: Method) -> dict[int, Shift | VaryingShift]:
    next_values = method.next_values
    pairs = ((state, next_values[state]) for state in method.states)
    found = (find_shift(*pair) or find_varying_shift(*pair) for pair in pairs)
    return {number: shift for number, shift in enumerate(found) if shift}


class _RingMaker(Rewriter):
    """Rewrites one method to use rings. `rings` and `shifts` are keyed by the state's number."""

    def __init__(
        self,
        b: Builder,
        method: Method,
        rings: dict[int, Ring],
        shifts: dict[int, Shift | VaryingShift],
    ) -> None:
        super().__init__(self.as_view, b)
        self.rings = rings
        self.shifts = {n: shift for n, shift in shifts.items() if shift.axis == rings[n].axis}
        next_values = method.next_values
        self.writers = {n: next_values[method.states[n]].operation for n in self.shifts}
        self.shift_by_writer = {self.writers[n]: shift for n, shift in self.shifts.items()}

    def as_view(self, b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        """Readers of the shifted value get a concatenation, which needs no memory."""
        shift = self.shift_by_writer.get(operation)
        if not isinstance(shift, Shift):
            return None
        return b.concat([*map(self.piece, shift.pieces)], shift.axis)

    def unpack(self, stored: Sequence[Value]) -> list[Value]:
        self.stored, self.buffers = stored, list(stored[: -len(self.rings)])
        for number, ring in self.rings.items():
            length = stored[number].shape[ring.axis]
            in_order = self.slots(stored[ring.head], 0, length, length)
            self.buffers[number] = self.b.gather(stored[number], ring.axis, in_order)
        return self.buffers

    def pack(self, buffers: Sequence[Value]) -> list[Value]:
        following = [*buffers, *self.stored[len(buffers) :]]
        for number, ring in self.rings.items():
            if number in self.shifts:
                following[number], following[ring.head] = self.advance(number)
            elif buffers[number] is self.buffers[number]:
                following[number] = self.stored[number]
            else:
                following[ring.head] = self.b.constant(0, INDEX)
        return following

    def advance(self, number: int) -> tuple[Value, Value]:
        """The ring with the new elements written over the oldest, and its next head."""
        b, shift, writer = self.b, self.shifts[number], self.writers[number]
        ring, head = self.stored[number], self.stored[self.rings[number].head]
        b.origin = writer.origin if writer else b.origin
        if isinstance(shift, VaryingShift):
            return self.advance_by_count(ring, head, shift)
        length, start = ring.shape[shift.axis], shift.distance
        for piece in shift.pieces:
            size = piece.elements * length // ring.size
            if piece is not shift.kept:
                written = self.slots(head, start % length, size, length)
                ring = b.scatter(ring, shift.axis, written, self.piece(piece), unique=True)
            start += size
        return ring, b.reshape(self.slots(head, shift.distance % length, 1, length), ())

    def advance_by_count(
        self, ring: Value, head: Value, shift: VaryingShift
    ) -> tuple[Value, Value]:
        """`advance` for a count that varies. Of a block longer than the ring, the end is kept."""
        b, axis, new, count = self.b, shift.axis, self.value(shift.new), self.value(shift.count)
        length, most = ring.shape[axis], new.shape[axis]
        function = "wrap" if most <= length else "fmod"
        slots = b.apply(function, b.apply("add", head, b.arange(most)), length)
        ring = b.scatter(ring, axis, b.truncate(slots, 0, count, -1), new, unique=most <= length)
        return ring, b.apply(function, b.apply("add", head, count), length)

    def piece(self, piece: Piece) -> Value:
        return piece.build(self.b, self.value(piece.source))

    def slots(self, head: Value, start: int, count: int, length: int) -> Value:
        offsets = self.b.constant(np.arange(start, start + count), INDEX)
        return self.b.apply("wrap", self.b.apply("add", head, offsets), length)
