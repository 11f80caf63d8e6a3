"""Cuts a GEMM into tiles that fit the registers, and blocks of tiles that fit the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from rushlight.c.index.expression import Index, unflatten
from rushlight.c.index.operands import Geometry
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.schedule.steps import Gemm
from rushlight.targets import Target

CACHED_INPUT_BYTES = 192 * 1024
"""How much of the input is passed under one block of columns before the next block starts."""
_FEWEST_CACHED_TILES = 8
_LOAD_COST = 0.05
"""As a share of a multiply-add, even when it overlaps with them."""


@dataclass(frozen=True)
class Taps:
    """Neighbouring taps of the window that fall inside the input for the same pixels of a tile."""

    taps: range
    pixels: tuple[int, ...]


@dataclass(frozen=True)
class TileRun:
    """Neighbouring tiles of one row that meet the border in the same way, and so share code."""

    tiles: range
    first_pixel: int
    pixels: int
    taps: tuple[Taps, ...]


@dataclass(frozen=True)
class Tiling:
    """The result's pixels as `rows` of `width`, each cut into the tiles of `runs`."""

    geometry: Geometry
    rows: int
    width: int
    runs: tuple[TileRun, ...]
    columns: int
    """The columns of every tile but the last. With several tiles, it is a multiple of a panel."""
    cached_tiles: int
    """How many tiles go through all the columns before the next ones start."""

    @property
    def tiles(self) -> int:
        """How many tiles each row has."""
        return self.runs[-1].tiles.stop


@dataclass(frozen=True)
class Tile:
    """The part of the result that one trip of the loop nest computes."""

    tiling: Tiling
    batch: Index
    group: Index
    row: Index
    number: Index
    first_pixel: Index
    pixels: Index
    column: Index
    columns: int

    def each_pixel(self, b: KernelBuilder) -> Iterator[tuple[Index, Index, Index]]:
        """Yields, inside a loop, a pixel's number in the tile and its y and x in the result."""
        _, height, width, _, _ = self.tiling.geometry.shape
        # With a constant trip count the C compiler can unroll this, and keep the sums in registers.
        with b.each(self.pixels.bounds[1], parallel=False) as lane, b.when(lane - self.pixels):
            pixel = b.bind(self.first_pixel + lane, 0, self.tiling.width)
            y, x = unflatten(self.row * self.tiling.width + pixel, (height, width))
            yield lane, y, x


def choose_tiling(gemms: Sequence[Gemm], target: Target) -> Tiling:
    """The cheapest of the tiles that the microkernel offers. The GEMMs share one geometry."""
    geometry, microkernel = gemms[0].geometry, gemms[0].microkernel
    tiled = geometry.flattened() if microkernel.gathers else geometry
    _, rows, width, _, columns = tiled.shape
    channels = sum(gemm.input.variables[-1].extent for gemm in gemms) // geometry.groups
    strides = geometry.y_window.stride * geometry.x_window.stride
    pixel_bytes = channels * strides * gemms[0].input.element.dtype.itemsize

    def tiling(most_pixels: int, tile_columns: int) -> Tiling:
        runs = _cut_row(tiled, most_pixels)
        cached = max(CACHED_INPUT_BYTES // pixel_bytes // runs[0].pixels, _FEWEST_CACHED_TILES)
        reused = tile_columns < columns
        return Tiling(geometry, rows, width, runs, tile_columns, cached if reused else rows * width)

    covering = [tile for tile in microkernel.tiles if tile[1] >= columns][:1]
    narrower = [t for t in microkernel.tiles if t[1] < columns and not t[1] % microkernel.panel]
    options = (tiling(*tile) for tile in reversed(narrower + covering))
    return min(options, key=lambda option: _cost(option, target))


def _cut_row(geometry: Geometry, most: int) -> tuple[TileRun, ...]:
    """As few tiles as can be, of at most so many pixels, with the larger ones first."""
    count = -(-geometry.shape[2] // most)
    size, larger = divmod(geometry.shape[2], count)

    def first_pixel(number: int) -> int:
        return number * size + min(number, larger)

    def form(number: int) -> tuple[int, tuple[Taps, ...]]:
        pixels = size + (number < larger)
        return pixels, _taps(geometry, first_pixel(number), pixels)

    groups = ((list(numbers), key) for key, numbers in groupby(range(count), form))
    return tuple(TileRun(range(n[0], n[-1] + 1), first_pixel(n[0]), *key) for n, key in groups)


def _taps(geometry: Geometry, start: int, pixels: int) -> tuple[Taps, ...]:
    window = geometry.x_window
    first = start * window.stride - window.before
    last = first + (pixels - 1) * window.stride + (window.size - 1) * window.dilation
    if first >= 0 and last < geometry.width:
        return (Taps(range(window.size), tuple(range(pixels))),)

    def inside(tap: int) -> tuple[int, ...]:
        seen = first + tap * window.dilation
        return tuple(p for p in range(pixels) if 0 <= seen + p * window.stride < geometry.width)

    groups = ((chosen, list(taps)) for chosen, taps in groupby(range(window.size), inside))
    return tuple(Taps(range(taps[0], taps[-1] + 1), chosen) for chosen, taps in groups if chosen)


def _cost(tiling: Tiling, target: Target) -> float:
    """A step takes its multiply-adds, or its loads, or the latency of one sum, if longer."""
    geometry = tiling.geometry

    def row(columns: int) -> float:
        vectors, total = -(-columns // target.lanes), 0.0
        for run in tiling.runs:
            copies = max(target.chains // (run.pixels * vectors), 1)
            for taps in run.taps:
                sums = len(taps.pixels) * vectors
                # Weights count twice, since they may come from the second level of cache.
                loads = vectors + sums if geometry.depthwise else 2 * vectors + len(taps.pixels)
                step = max(sums, loads, (target.chains + 1) / copies) + loads * _LOAD_COST
                total += step * len(taps.taps) * len(run.tiles)
        return total

    whole, rest = divmod(geometry.columns, tiling.columns)
    return whole * row(tiling.columns) + (row(rest) if rest else 0)
