"""Turns state that shifts along an axis into a ring, so that a call costs what it touches.

    %1 = slice %history start=1 size=255            %1 = wrap (add %head, [0]), 256
    %2 = concat %1, %frame                    ->    %2 = scatter %ring, %1, %frame
    yield %2                                        yield %2, wrap (add %head, 1), 256

Whoever read the history reads a gather of the ring instead, which is only a view.
"""

from dataclasses import dataclass, replace

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Method, Operation, Program, State, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.state_format import Ring, StateFormat
from rushlight.ir.types import INDEX

SMALLEST_KEPT_BYTES = 128
"""Moving less than this is cheaper than keeping a head."""
_SEARCH_DEPTH = 16


@dataclass(frozen=True)
class _Piece:
    source: Value
    start: int
    size: int


@dataclass(frozen=True)
class _Shift:
    axis: int
    pieces: tuple[_Piece, ...]
    """The next value, in order along the axis."""
    kept: _Piece
    distance: int
    """How far the kept piece moves towards index zero."""


def make_rings(program: Program) -> Program:
    shifts = [_shifts(method) for method in program.methods]
    axes = {number: shift.axis for found in shifts for number, shift in found.items()}
    if not axes:
        return program
    states = list(program.states)
    for number, axis in axes.items():
        ring = Ring(axis, head=len(states))
        states[number] = replace(states[number], format=replace(states[number].format, ring=ring))
        states.append(State(StateFormat((), ()), np.zeros((), INDEX)))
    b = Builder()
    methods = (_with_rings(b, *pair, states) for pair in zip(program.methods, shifts, strict=True))
    return Program(tuple(states), tuple(methods))


def _with_rings(
    b: Builder, method: Method, shifts: dict[int, _Shift], states: list[State]
) -> Method:
    rings = {n: state.format.ring for n, state in enumerate(states) if state.format.ring}
    shifts = {n: shift for n, shift in shifts.items() if shift.axis == rings[n].axis}
    next_values = method.next_values
    shifted = {next_values[method.states[number]]: shift for number, shift in shifts.items()}

    def part(piece: _Piece, axis: int) -> Value:
        return b.slice(rewriter.value(piece.source), axis, piece.start, piece.size)

    def as_view(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        """Readers of the shifted value get a concatenation, which needs no memory."""
        shift = shifted.get(operation.results[0]) if operation.results else None
        return b.concat([part(p, shift.axis) for p in shift.pieces], shift.axis) if shift else None

    def slots(head: Value, start: int, count: int, length: int) -> Value:
        offsets = b.constant(np.arange(start, start + count), INDEX)
        return b.apply("wrap", b.apply("add", head, offsets), length)

    def body(*parameters: Value) -> list[Value]:
        inputs, stored = parameters[: len(method.inputs)], parameters[len(method.inputs) :]
        buffers = list(stored[: len(method.states)])
        for number, ring in rings.items():
            length = stored[number].shape[ring.axis]
            in_order = slots(stored[ring.head], 0, length, length)
            buffers[number] = b.gather(stored[number], ring.axis, in_order)
        results = rewriter.inline(method.body, [*inputs, *buffers])
        first = len(results) - len(buffers)
        following = [*results[first:], *stored[len(buffers) :]]
        for number, ring in rings.items():
            if number in shifts:
                following[number], following[ring.head] = advance(
                    stored[number], stored[ring.head], shifts[number]
                )
            elif following[number] is buffers[number]:
                following[number] = stored[number]
            else:
                following[ring.head] = b.constant(0, INDEX)
        return [*results[:first], *following]

    def advance(ring: Value, head: Value, shift: _Shift) -> tuple[Value, Value]:
        writer = next(value.operation for value in shifted if shifted[value] is shift)
        b.origin = writer.origin if writer else b.origin
        length, position = ring.shape[shift.axis], 0
        for piece in shift.pieces:
            if piece is not shift.kept:
                start = (position + shift.distance) % length
                written = slots(head, start, piece.size, length)
                ring = b.scatter(ring, shift.axis, written, part(piece, shift.axis), unique=True)
            position += piece.size
        return ring, b.reshape(slots(head, shift.distance % length, 1, length), ())

    rewriter = Rewriter(b, as_view)
    types = [*(value.type for value in method.inputs), *(state.type for state in states)]
    return replace(method, body=b.region(types, body))


def _shifts(method: Method) -> dict[int, _Shift]:
    next_values = method.next_values
    found = (_shift(state, next_values[state]) for state in method.states)
    return {number: shift for number, shift in enumerate(found) if shift}


def _shift(state: Value, following: Value) -> _Shift | None:
    if not isinstance(following.kind, kinds.Concat | kinds.UpdateSlice):
        return None
    axis = following.kind.axis
    length = state.shape[axis]
    pieces = tuple(_pieces(_Piece(following, 0, length), axis, _SEARCH_DEPTH))
    for kept, position in ((pieces[0], 0), (pieces[-1], length - pieces[-1].size)):
        # It must keep most of the state, and push the rest out at one end.
        pushes = {kept.start, position} == {0, length - kept.size} and kept.start != position
        worthwhile = kept.size * state.type.nbytes // length >= SMALLEST_KEPT_BYTES
        if kept.source is state and pushes and worthwhile and 2 * kept.size >= length:
            return _Shift(axis, pieces, kept, kept.start - position)
    return None


def _pieces(piece: _Piece, axis: int, depth: int) -> list[_Piece]:
    """The same elements, as pieces of the values that were sliced, joined or updated."""
    kind, operands = piece.source.kind, piece.source.operands
    if not depth or getattr(kind, "axis", None) != axis:
        return [piece]
    match kind:
        case kinds.Slice(start=start, size=size, step=1):
            parts = [_Piece(operands[0], start, size)]
        case kinds.Concat():
            parts = [_Piece(operand, 0, operand.shape[axis]) for operand in operands]
        case kinds.UpdateSlice(start=start, step=1):
            base, size = operands[0], operands[1].shape[axis]
            after = _Piece(base, start + size, base.shape[axis] - start - size)
            parts = [_Piece(base, 0, start), _Piece(operands[1], 0, size), after]
        case _:
            return [piece]
    found, start = [], piece.start
    for part in parts:
        first, stop = max(start, 0), min(start + piece.size, part.size)
        if first < stop:
            found += _pieces(_Piece(part.source, part.start + first, stop - first), axis, depth - 1)
        start -= part.size
    return found
