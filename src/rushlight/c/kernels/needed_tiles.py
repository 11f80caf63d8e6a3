"""Which of a GEMM's tiles hold pixels that are needed, where sizes vary."""

from dataclasses import dataclass

from rushlight.c.index.expression import ZERO, Index
from rushlight.c.kernels.elements import limit_of
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import call
from rushlight.c.kernels.tiling import Tiling
from rushlight.c.schedule.steps import Compute


@dataclass
class NeededTiles:
    batches: Index
    rows: Index
    tiles: Index
    """Where each of the three loops stops."""
    periods: list[tuple[int, Index]]
    """Pairs `(period, count)`: in a row of tiles, the first `count` of each `period` pixels."""

    def tests(self, first: Index, pixels: int) -> list[Index]:
        """All are negative for a tile that is needed, judged by where its last pixel lies."""
        return [(first + pixels - 1) % period - stop - pixels + 1 for period, stop in self.periods]


def needed_tiles(b: KernelBuilder, work: Compute, tiling: Tiling) -> NeededTiles:
    geometry = tiling.geometry
    batch, height, width = geometry.shape[:3]
    needed = NeededTiles(ZERO + batch, ZERO + tiling.rows, ZERO + tiling.tiles, [])
    for period, count in work.pixel_limits:
        stop = limit_of(b, count, period)
        if period > height * width:
            if period == batch * height * width:
                needed.batches = _ceiling(stop, height * width)
        elif geometry.winograd:
            if period == height * width:
                squares = _ceiling(stop, 2 * width) * geometry.grid[1]
                needed.tiles = _tiles_over(b, tiling, squares)
        elif period == tiling.width:
            needed.tiles = _tiles_over(b, tiling, stop)
        elif period == height * width:
            needed.rows = _ceiling(stop, width)
        elif not tiling.width % period:
            needed.periods.append((period, stop))
    return needed


def _tiles_over(b: KernelBuilder, tiling: Tiling, pixels: Index) -> Index:
    """How many tiles cover a row's first `pixels`. The first few tiles have one pixel more."""
    size, larger = divmod(tiling.width, tiling.tiles)
    if not larger:
        return _ceiling(pixels, size)
    beyond = b.bind(call("idx_maximum", pixels - larger, 0), 0, tiling.width - larger + 1)
    count = call("idx_maximum", _ceiling(pixels, size + 1), _ceiling(beyond, size))
    return b.bind(count, 0, tiling.tiles + 1)


def _ceiling(index: Index, divisor: int) -> Index:
    return (index + divisor - 1) // divisor
