"""Cuts a GEMM into tiles that fit the registers, and blocks of tiles that fit the cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby

from rushlight.c.index.expression import ZERO, Index, unflatten
from rushlight.c.index.operands import Geometry
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.schedule.steps import Gemm
from rushlight.c.weights.prepacking import Panels
from rushlight.targets import Target

CACHED_INPUT_BYTES = 192 * 1024
"""How much of the input is passed under one block of columns before the next block starts."""
_FEWEST_CACHED_TILES = 8
_NEAREST_WEIGHT_BYTES = 64 * 1024
"""With no more weights, each tile goes through all the columns, and memory is walked in order."""
_WIDEST_SPANNED_ROW = 16
_DEEPEST_SPANNED = 2048
"""This bounds the row of zeros on the stack."""
_LOAD_COST = 0.05
"""As a share of a multiply-add, even when it overlaps with them."""
_POINTER_COST = 8
"""In multiply-adds, to find one pixel's input for one tap, in a tile that spans rows."""
_TRANSFORM_COST = 3
"""In multiply-adds, for one vector of Winograd's inputs."""
_UNCACHED_COST = 1.3
"""How much slower a tile is whose block of weights does not stay in the cache."""
_CACHE_SLACK = 1.2
"""A block may exceed the target's share of the cache by so much, and still mostly stay there."""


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
    varies: bool = False
    """Whether a call may need only some of its tiles."""

    @property
    def tiles(self) -> int:
        """How many tiles each row has."""
        return self.runs[-1].tiles.stop

    @property
    def spans_rows(self) -> bool:
        return self.rows < self.geometry.grid[0]


@dataclass(frozen=True)
class Tile:
    """The part of the result that one trip of the loop nest computes."""

    tiling: Tiling
    batch: Index
    group: Index
    row: Index
    number: Index
    in_block: Index
    """How many tiles have gone through these columns since the block of cached tiles began."""
    first_pixel: Index
    pixels: Index
    column: Index
    columns: int

    def place(self, pixel: Index) -> tuple[Index, ...]:
        """The y and x in the geometry's grid of a pixel of this tile's row."""
        return unflatten(self.row * self.tiling.width + pixel, self.tiling.geometry.grid)

    def each_lane(self, b: KernelBuilder) -> Iterator[tuple[Index, Index, Index]]:
        """Yields, inside a loop, a number in the tile and its y and x in the geometry's grid."""
        # With a constant trip count the C compiler can unroll this, and keep the sums in registers.
        with b.each(self.pixels.bounds[1], parallel=False) as lane, b.when(lane - self.pixels):
            y, x = self.place(b.bind(self.first_pixel + lane, 0, self.tiling.width))
            yield lane, y, x

    def each_pixel(self, b: KernelBuilder) -> Iterator[tuple[Index, Index, Index]]:
        """Yields, inside a loop, a pixel's row of sums and its y and x in the result."""
        _, height, width, _, _ = self.tiling.geometry.shape
        for lane, y, x in self.each_lane(b):
            if not self.tiling.geometry.winograd:
                yield lane, y, x
                continue
            with (
                b.each(2, parallel=False) as dy,
                b.each(2, parallel=False) as dx,
                b.within((y * 2 + dy, height), (x * 2 + dx, width)) as (pixel, _),
            ):
                yield lane * 4 + dy * 2 + dx, pixel[0], pixel[1]

    def unrolled_pixels(self, b: KernelBuilder) -> Iterator[tuple[Index, Index, Index]]:
        """As `each_lane`, with no loop. What is computed for one pixel stays in scope."""
        with ExitStack() as branches:
            for lane in range(self.pixels.bounds[1]):
                branches.enter_context(b.when(ZERO + lane - self.pixels))
                y, x = self.place(b.bind(self.first_pixel + lane, 0, self.tiling.width))
                yield ZERO + lane, y, x

    def each_run(self, b: KernelBuilder, skipped: int = 0) -> Iterator[tuple[TileRun, Index]]:
        """Yields inside a branch for each run, with the tile's first pixel."""
        run, *later = self.tiling.runs[skipped:]
        with b.when(self.number - run.tiles.stop):
            number = b.bind(self.number, run.tiles.start, run.tiles.stop) - run.tiles.start
            yield run, number * run.pixels + run.first_pixel
        if later:
            with b.otherwise():
                yield from self.each_run(b, skipped + 1)


def choose_tiling(gemms: Sequence[Gemm], target: Target) -> Tiling:
    """The cheapest of the tiles that the microkernel offers. The GEMMs share one geometry."""
    geometry, microkernel = gemms[0].geometry, gemms[0].microkernel
    columns, depth = geometry.columns, sum(gemm.depth for gemm in gemms)
    channels = sum(gemm.input.variables[-1].extent for gemm in gemms) // geometry.groups
    strides = geometry.y_window.stride * geometry.x_window.stride * (4 if geometry.winograd else 1)
    pixel_bytes = channels * strides * gemms[0].input.element.dtype.itemsize
    column_bytes = sum(map(_column_bytes, gemms))
    stays_near = geometry.depthwise or columns * column_bytes <= _NEAREST_WEIGHT_BYTES

    def tiling(tiled: Geometry, most_pixels: int, tile_columns: int) -> Tiling:
        _, rows, width, _, _ = tiled.shape
        runs = _cut_row(tiled, most_pixels)
        cached = max(CACHED_INPUT_BYTES // pixel_bytes // runs[0].pixels, _FEWEST_CACHED_TILES)
        if tile_columns >= columns:
            cached = rows * width
        elif stays_near and target.is_large_core:
            cached = 1
        return Tiling(geometry, rows, width, runs, tile_columns, cached)

    layouts = [geometry.flattened() if microkernel.gathers or geometry.winograd else geometry]
    narrow = layouts[0].shape[1] > 1 and layouts[0].shape[2] <= _WIDEST_SPANNED_ROW
    if narrow and target.is_large_core and not geometry.depthwise and depth <= _DEEPEST_SPANNED:
        layouts.append(geometry.flattened())
    covering = [tile for tile in microkernel.tiles if tile[1] >= columns][:1]
    narrower = [t for t in microkernel.tiles if t[1] < columns and not t[1] % microkernel.panel]
    options = (tiling(each, *tile) for each in layouts for tile in reversed(narrower + covering))
    return min(options, key=lambda option: _cost(option, target, depth, column_bytes))


def _column_bytes(gemm: Gemm) -> int:
    if not isinstance(panels := gemm.weights, Panels):
        return 4 * gemm.depth * gemm.geometry.taps
    return panels.depth * panels.chunk_count * panels.weight.data.itemsize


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


def _cost(tiling: Tiling, target: Target, depth: int, column_bytes: int) -> float:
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
                total += (step + each_pixel * len(taps.pixels)) * len(taps.taps) * len(run.tiles)
        return total

    each_pixel = _POINTER_COST / depth if tiling.spans_rows else 0
    each_pixel = _TRANSFORM_COST / target.lanes if geometry.winograd else each_pixel
    window, height = geometry.y_window, geometry.height
    starts = (y * window.stride - window.before for y in range(tiling.rows))
    seen = sum(
        0 <= y + tap * window.dilation < height for y in starts for tap in range(window.size)
    )
    whole, rest = divmod(geometry.columns, tiling.columns)
    cost = whole * row(tiling.columns) + (row(rest) if rest else 0)
    if (
        0 < _CACHE_SLACK * target.cache_bytes < tiling.columns * column_bytes
        and tiling.rows * tiling.tiles > 1
    ):
        cost *= _UNCACHED_COST
    return cost * (geometry.taps if tiling.spans_rows else max(seen, 1))
