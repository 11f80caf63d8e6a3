"""Finds state whose next value is itself, shifted along one axis, with new elements at one end.

The next value may be made by slicing, concatenating, padding and updating, and in another layout
than the state's: behind transposes and reshapes.
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.simplify import progression, uniform
from rushlight.ir.types import INDEX, resized

SMALLEST_KEPT_BYTES = 128
"""Moving less than this is cheaper than keeping a ring's head."""
_SEARCH_DEPTH = 16
_MOST_LAPS = 4
"""State becomes a ring only if a new block is at most this many times as long as the state."""


@dataclass(frozen=True)
class Piece:
    """A slice of `source` that is part of the next value."""

    source: Value
    axis: int
    start: int
    size: int
    views: tuple[tuple[kinds.Transpose | kinds.Reshape, int], ...] = ()
    """What brings it to the state's layout, in order, each with where it leaves the axis."""

    @property
    def elements(self) -> int:
        return self.size * _step(self.source, self.axis)

    def build(self, b: Builder, source: Value) -> Value:
        """The piece of a value that stands for its source, in the state's layout."""
        x = b.slice(source, self.axis, self.start, self.size)
        for view, axis in self.views:
            if isinstance(view, kinds.Reshape):
                length = x.size * view.shape[axis] // prod(view.shape)
                view = kinds.Reshape(resized(view.shape, axis, length))
            x = b.emit(view, x)
        return x


@dataclass(frozen=True)
class Shift:
    axis: int
    pieces: tuple[Piece, ...]
    """The next value, in order along the axis."""
    kept: Piece
    distance: int
    """How far the kept piece moves towards index zero."""


def find_shift(state: Value, following: Value) -> Shift | None:
    for axis, length in enumerate(state.shape if state.size else ()):
        pieces = tuple(_pieces(Piece(following, axis, 0, length), state, _SEARCH_DEPTH))
        for kept, position in ((pieces[0], 0), (pieces[-1], length - pieces[-1].size)):
            # It must keep most of the state, and push the rest out at one end.
            pushes = {kept.start, position} == {0, length - kept.size} and kept.start != position
            large = kept.elements * state.dtype.itemsize >= SMALLEST_KEPT_BYTES
            own = (kept.source, kept.axis) == (state, axis)
            if own and pushes and large and 2 * kept.size >= length and _views_cancel(kept):
                return Shift(axis, pieces, kept, kept.start - position)
    return None


@dataclass(frozen=True)
class VaryingShift:
    """The next value is the end of the state followed by the first `count` of `new`."""

    axis: int
    new: Value
    count: Value


def find_varying_shift(state: Value, following: Value) -> VaryingShift | None:
    """`cat(state, x)[-length:]`, as `pad_to_bounds` leaves it where the size of `x` varies."""
    if not isinstance(kind := following.kind, kinds.Gather) or following.operands[1].rank != 1:
        return None
    (joined, places), axis = following.operands, kind.axis
    if joined.kind != kinds.Truncate(axis) or places.kind != kinds.Elementwise("add"):
        return None
    (whole, total), (steps, count) = joined.operands, places.operands
    if whole.kind != kinds.Concat(axis) or whole.operands[:-1] != (state,):
        return None
    length, count = state.shape[axis], _without_views(count)
    added = _without_views(total)
    ends_there = added.kind == kinds.Elementwise("add") and added.operands[0] is count
    if not ends_there or uniform(added.operands[1]) != length:
        return None
    if progression(steps) != range(length):
        return None
    new = whole.operands[1]
    pays = state.type.nbytes >= SMALLEST_KEPT_BYTES and length * _MOST_LAPS >= new.shape[axis]
    return VaryingShift(axis, new, count) if pays else None


def _without_views(number: Value) -> Value:
    while isinstance(number.kind, kinds.Broadcast | kinds.Reshape | kinds.Transpose):
        number = number.operands[0]
    return number


def _views_cancel(piece: Piece) -> bool:
    """Whether the piece's views leave every element in place, found by applying them to indices."""
    if not piece.views:
        return True
    b = Builder()
    numbers = b.constant(np.arange(piece.source.size, dtype=INDEX).reshape(piece.source.shape))
    viewed, plain = (each.build(b, numbers).data for each in (piece, replace(piece, views=())))
    return viewed is not None and plain is not None and np.array_equal(viewed, plain)


def _pieces(piece: Piece, state: Value, depth: int) -> list[Piece]:
    """The same elements, as pieces of the values from which the source was made."""
    kind, operands, axis = piece.source.kind, piece.source.operands, piece.axis
    if not depth:
        return [piece]
    match kind:
        case kinds.Transpose() | kinds.Reshape():
            inner = _before_view(piece, kind)
            found = _pieces(inner, state, depth - 1) if inner else []
            whole = all(each.elements % _step(piece.source, axis) == 0 for each in found)
            return found if whole and any(each.source is state for each in found) else [piece]
        case kinds.Slice(along, start, size, 1) if along == axis:
            parts = [(operands[0], start, size)]
        case kinds.Concat(along) if along == axis:
            parts = [(operand, 0, operand.shape[axis]) for operand in operands]
        case kinds.Pad(along, before, after, value) if along == axis:
            (x,), fill = operands, Builder().full(piece.source.shape, value, piece.source.dtype)
            parts = [(fill, 0, before), (x, 0, x.shape[axis]), (fill, 0, after)]
        case kinds.UpdateSlice(along, start, 1) if along == axis:
            (x, update), stop = operands, start + operands[1].shape[axis]
            parts = [(x, 0, start), (update, 0, stop - start), (x, stop, x.shape[axis] - stop)]
        case _:
            return [piece]
    found, skipped = [], piece.start
    for source, start, size in parts:
        first, stop = max(skipped, 0), min(skipped + piece.size, size)
        if first < stop:
            part = replace(piece, source=source, start=start + first, size=stop - first)
            found += _pieces(part, state, depth - 1)
        skipped -= size
    return found


def _before_view(piece: Piece, view: kinds.Transpose | kinds.Reshape) -> Piece | None:
    """The same elements as a piece of the view's operand, if they are one slice of it."""
    (x,), views = piece.source.operands, ((view, piece.axis), *piece.views)
    if isinstance(view, kinds.Transpose):
        return replace(piece, source=x, axis=view.permutation[piece.axis], views=views)
    outer, skipped = prod(view.shape[: piece.axis]), piece.start * _step(piece.source, piece.axis)
    for axis in reversed(range(x.rank)):
        step = _step(x, axis)
        if prod(x.shape[:axis]) == outer and skipped % step == piece.elements % step == 0:
            return Piece(x, axis, skipped // step, piece.elements // step, views)
    return None


def _step(value: Value, axis: int) -> int:
    """How many elements share one index along the axis."""
    return prod(resized(value.shape, axis))
