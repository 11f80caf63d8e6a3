"""Cuts a product into tiles that fit the registers, and blocks that fit the cache."""

from dataclasses import dataclass
from itertools import groupby

from rushlight.c.operands import Geometry
from rushlight.c.targets import Target

CACHED_INPUT_BYTES = 192 * 1024
"""How much of the input is passed under one panel of weights before the next panel starts."""
_WIDEST_TILE = 8
"""In vectors."""


@dataclass(frozen=True)
class Taps:
    """Neighbouring taps of the window that fall inside the image for the same pixels of a tile."""

    first: int
    count: int
    pixels: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """Neighbouring tiles of one row that meet the border in the same way, and so share code."""

    start: int
    stop: int
    pixels: int
    taps: tuple[Taps, ...]


@dataclass(frozen=True)
class Tiling:
    runs: tuple[Run, ...]
    pixels: int
    """The most in any tile."""
    columns: int
    """Of every tile but the last. It is a whole number of panels."""


def tile(geometry: Geometry, target: Target) -> Tiling:
    width = geometry.shape[2]
    vectors = -(-geometry.columns // target.lanes)
    most = min(target.accumulators // min(vectors, target.panel_vectors), _WIDEST_TILE)
    count = -(-width // most)
    size, larger = divmod(width, count)
    sizes = [size + 1] * larger + [size] * (count - larger)
    panels = min(target.accumulators // sizes[0], _WIDEST_TILE) // target.panel_vectors

    runs, start = [], 0
    starts = [(start := start + pixels) - pixels for pixels in sizes]
    tiles = zip(starts, sizes, strict=True)
    for (pixels, taps), alike in groupby(tiles, lambda t: (t[1], _taps(geometry, *t))):
        firsts = [first for first, _ in alike]
        runs.append(Run(firsts[0], firsts[-1] + pixels, pixels, taps))
    return Tiling(tuple(runs), sizes[0], max(panels, 1) * target.panel_width)


def _taps(geometry: Geometry, start: int, pixels: int) -> tuple[Taps, ...]:
    window = geometry.across
    first = start * window.stride - window.before
    last = first + (pixels - 1) * window.stride + (window.size - 1) * window.dilation
    if first >= 0 and last < geometry.width:
        return (Taps(0, window.size, tuple(range(pixels))),)

    def inside(tap: int) -> tuple[int, ...]:
        seen = first + tap * window.dilation
        return tuple(p for p in range(pixels) if 0 <= seen + p * window.stride < geometry.width)

    groups = ((chosen, list(taps)) for chosen, taps in groupby(range(window.size), inside))
    return tuple(Taps(taps[0], len(taps), chosen) for chosen, taps in groups if chosen)
