"""Unrolls the convolutions of a network that has too few channels to fill a vector.

    %1 = transpose %x permutation=(0, 2, 1)          %1 = multiply (slice %x start=0), tap_0
    %2 = convolution %1, weights size=2        ->    %2 = multiply (slice %x start=1), tap_1
    %3 = transpose %2 permutation=(0, 2, 1)          %3 = add %1, %2

Its tensors then stay channels first, as PyTorch has them, and vectors run along time. So this goes
before layouts are chosen, and takes all of a network's convolutions or none.
"""

from functools import partial, reduce
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.passes.channels_last import choose_layouts
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32, Array, reorders, resized

_MOST_TERMS = 32
"""The most terms in one unrolled sum. Each is a line of C."""
_SHORTEST = 32
_MOST_SEAMS = 2


def unroll_thin_convolutions(program: Program, lanes: int) -> Program:
    found = [each for each in program.walk() if isinstance(each.kind, kinds.Convolution)]
    if not found or not all(_is_thin(each, lanes) for each in found):
        return program
    unrolled = choose_layouts(rewrite(program, _rule))
    return program if any(map(_changes_layout, unrolled.walk())) else unrolled


def _is_thin(operation: Operation, lanes: int) -> bool:
    (x, weights, *_), (*_, length, columns) = operation.operands, operation.result.shape
    assert isinstance(operation.kind, kinds.Convolution)
    if weights.data is None or weights.dtype != FLOAT32 or prod(weights.shape[:-1]) > _MOST_TERMS:
        return False
    fills_vectors = length >= _SHORTEST and operation.kind.windows[-1].stride == 1
    return fills_vectors and 2 * max(x.shape[-1], columns) <= lanes


def _changes_layout(operation: Operation) -> bool:
    if not isinstance(kind := operation.kind, kinds.Transpose):
        return False
    return reorders(kind.permutation, operation.operands[0].shape)


def _padded(b: Builder, x: Value, axis: int, window: kinds.Window) -> Value:
    """Pads one axis. If many taps cross a border, each splitting the loop, it pads in memory."""
    length = x.shape[axis]
    meeting_a_seam = min(window.size - 1, -(-window.positions(length) // window.dilation))
    if axis < x.rank - 1 or meeting_a_seam <= _MOST_SEAMS:
        return b.pad(x, axis, window.before, window.after)
    # Without one spare element, the update of a whole tensor would be simplified away.
    shape = resized(x.shape, axis, window.before + length + window.after + 1)
    return b.update_slice(b.full(shape, 0, FLOAT32), axis, window.before, x)


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if not isinstance(kind := operation.kind, kinds.Convolution):
        return None
    (x, weights), (batch, *positions, columns) = operands, operation.result.shape
    assert weights.data is not None
    x = b.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))
    for axis, window in enumerate(kind.windows, start=2):
        x = _padded(b, x, axis, window)
    by_group = (batch, kind.groups, columns // kind.groups, *positions)
    x = b.reshape(x, (batch, kind.groups, weights.shape[-2], *x.shape[2:]))

    def term(at: tuple[int, ...], factors: Array) -> Value:
        *taps, channel = at
        seen = b.slice(x, 2, channel, 1)
        for axis, (window, tap) in enumerate(zip(kind.windows, taps, strict=True), start=3):
            seen = b.slice(seen, axis, tap * window.dilation, by_group[axis], window.stride)
        spread = b.reshape(b.broadcast(seen, by_group), (batch, columns, *positions))
        return b.apply("multiply", spread, b.constant(factors.reshape(-1, *[1] * len(positions))))

    terms = (term(at, weights.data[at]) for at in np.ndindex(weights.shape[:-1]))
    total = reduce(partial(b.apply, "add"), terms)
    return b.transpose(total, (0, *range(2, total.rank), 1))
