"""Prefetches a GEMM's next block of weights while its tiles work through the present one.

Otherwise the first tile of each block would wait for main memory, and the others leave it idle.
"""

from rushlight.c.index.expression import Index, Load
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, call
from rushlight.c.kernels.tiling import Tile
from rushlight.c.schedule.steps import Gemm
from rushlight.c.weights.prepacking import Panels

_CACHE_LINE = 64
_FEWEST_BYTES = 64 * 1024
_LIKELY_TILES = 4
"""Where sizes vary, so many tiles fetch a whole block between them."""


def prefetch_weights(b: KernelBuilder, gemm: Gemm, tile: Tile, row: Index, rows: int) -> None:
    """Prefetches this tile's share of the next block, while it uses `rows` of the present one."""
    panels, tiling = gemm.weights, tile.tiling
    tiles = min(tiling.cached_tiles, tiling.rows * tiling.tiles)
    if not b.target.is_large_core or not isinstance(panels, Panels) or tiles == 1:
        return
    if (data := panels.weight.data).nbytes < _FEWEST_BYTES:
        return
    matrix = gemm.matrix_number(tile.batch, tile.group)
    first = Address(Load(data.dtype, panels.weight, panels.start(matrix, tile.column)))
    share = -(-tiling.columns // (min(tiles, _LIKELY_TILES) if tiling.varies else tiles))
    ahead = (tile.in_block * panels.depth + row) * share + tile.columns * panels.depth
    for line in range(0, rows * share * data.itemsize, _CACHE_LINE):
        b.emit(call("prefetch", first, ahead * data.itemsize + line))
