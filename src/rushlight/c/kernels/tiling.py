"""Cuts a product into tiles that fit the registers, and blocks that fit the cache."""

from dataclasses import dataclass
from itertools import accumulate, groupby

from rushlight.c.index.operands import Geometry
from rushlight.targets import Target

CACHED_INPUT_BYTES = 192 * 1024
"""How much of the input is passed under one panel of weights before the next panel starts."""
_WIDEST_TILE = 8
"""In vectors."""
_LOAD_COST = 0.05
"""As a share of a multiply-add, even when it overlaps with them."""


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
    """Of every tile but the last. If there are several, it is a whole number of panels."""


def tile(geometry: Geometry, target: Target) -> Tiling:
    """The cheapest of the tiles that fit the registers."""
    vectors = -(-geometry.columns // target.lanes)
    widths = {*range(target.panel_vectors, vectors, target.panel_vectors), vectors}
    tilings = []
    widest = min(_WIDEST_TILE, target.accumulators)
    for width in sorted((w for w in widths if w <= widest), reverse=True):
        runs = cut_row(geometry, min(target.accumulators // width, _WIDEST_TILE))
        tilings.append(Tiling(runs, runs[0].pixels, width * target.lanes))
    return min(tilings, key=lambda tiling: _cost(tiling, geometry, target))


def cut_row(geometry: Geometry, most: int) -> tuple[Run, ...]:
    """As few tiles as can be, of at most so many pixels, with the larger ones first."""
    width = geometry.shape[2]
    count = -(-width // most)
    size, larger = divmod(width, count)
    sizes = [size + 1] * larger + [size] * (count - larger)
    tiles = zip(accumulate(sizes, initial=0), sizes, strict=False)
    runs = []
    for (pixels, taps), alike in groupby(tiles, lambda t: (t[1], _taps(geometry, *t))):
        firsts = [first for first, _ in alike]
        runs.append(Run(firsts[0], firsts[-1] + pixels, pixels, taps))
    return tuple(runs)


def _cost(tiling: Tiling, geometry: Geometry, target: Target) -> float:
    """A step takes its multiply-adds, or its loads, or the latency of one sum, if longer."""

    def row(columns: int) -> float:
        vectors, total = -(-columns // target.lanes), 0.0
        for run in tiling.runs:
            turns = max(target.chains // (run.pixels * vectors), 1)
            for taps in run.taps:
                sums = len(taps.pixels) * vectors
                # Weights count twice, since they may come from the second level of cache.
                loads = vectors + sums if geometry.depthwise else 2 * vectors + len(taps.pixels)
                step = max(sums, loads, (target.chains + 1) / turns) + loads * _LOAD_COST
                total += step * taps.count * (run.stop - run.start) / run.pixels
        return total

    whole, rest = divmod(geometry.columns, tiling.columns)
    return whole * row(tiling.columns) + (row(rest) if rest else 0)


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
