"""Sampling an image or a volume at coordinates that are known only at run time."""

from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

from rushlight.frontend.rules.indexing import take_along
from rushlight.frontend.rules.table import Expected, rule
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import INDEX

_LINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2


def _coordinate(b: Builder, given: Value, length: int, padding: int, corners: bool) -> Value:
    """Maps a coordinate from the grid's range of -1 to 1 to a position in elements."""
    low, span = (0.0, length - 1) if corners else (-0.5, length)
    distance = b.apply("multiply", b.apply("add", given, 1), span / 2)
    if padding == _REFLECTION and span:
        within = b.apply("fmod", b.apply("abs", distance), 2 * span)
        distance = b.apply("minimum", within, b.apply("subtract", 2 * span, within))
    place = b.apply("add", distance, low)
    return place if padding == _ZEROS else _clamped(b, place, length)


def _clamped(b: Builder, place: Value, length: int) -> Value:
    """NaN becomes zero, so that the result is always a valid index."""
    return b.apply("minimum", b.apply("select", b.apply("less", 0, place), place, 0), length - 1)


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    b: Builder, out: Expected, x: Value, grid: Value, mode: int, padding: int, corners: bool
) -> Any:
    if mode not in (_LINEAR, _NEAREST):
        return NotImplemented
    batch, channels, *lengths = x.shape
    points = b.reshape(grid, (batch, 1, prod(out.shape[2:]), len(lengths)))
    neighbours = []
    for axis, length in enumerate(lengths):
        given = b.reshape(b.slice(points, -1, len(lengths) - 1 - axis, 1), points.shape[:-1])
        place = _coordinate(b, given, length, padding, corners)
        if mode == _NEAREST:
            neighbours.append([(b.apply("rint", place), b.constant(1, x.dtype))])
        else:
            below = b.apply("floor", place)
            share = b.apply("subtract", place, below)
            above = b.apply("add", below, 1)
            neighbours.append([(below, b.apply("subtract", 1, share)), (above, share)])

    planes = b.reshape(x, (batch, channels, prod(lengths)))
    terms = []
    for corner in product(*neighbours):
        index, weight, inside = b.constant(0, INDEX), b.constant(1, x.dtype), b.constant(True)
        for (place, share), length in zip(corner, lengths, strict=True):
            clamped = _clamped(b, place, length)
            index = b.apply("add", b.apply("multiply", index, length), b.cast(clamped, INDEX))
            weight = b.apply("multiply", weight, share)
            inside = b.apply("and", inside, b.apply("equal", clamped, place))
        seen = take_along(b, planes, 2, b.broadcast(index, (batch, channels, index.shape[2])))
        terms.append(b.apply("multiply", b.apply("select", inside, seen, 0), weight))
    return reduce(partial(b.apply, "add"), terms)
