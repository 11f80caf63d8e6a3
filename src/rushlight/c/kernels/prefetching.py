"""Asks for a GEMM's next block of weights while its tiles work through the present one.

Otherwise the first tile of each block would wait for main memory, and the others leave it idle.
"""

from rushlight.c.index.expression import Index, Load
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, call
from rushlight.c.kernels.tiling import Tile
from rushlight.c.schedule.steps import Gemm
from rushlight.c.weights.prepacking import Panels

CACHE_LINE = 64
_FEWEST_BYTES = 64 * 1024


def next_block(b: KernelBuilder, gemm: Gemm, tile: Tile) -> tuple[Address, int] | None:
    """This tile's part of the next block, and how many bytes of it go with one row of weights."""
    panels, tiling = gemm.weights, tile.tiling
    if not b.target.is_large_core or not isinstance(panels, Panels) or tiling.cached_tiles == 1:
        return None
    data = panels.weight.data
    if data.nbytes < _FEWEST_BYTES:
        return None
    matrix = gemm.matrix_number(tile.batch, tile.group) * panels.chunk_count
    elements = -(-tiling.columns // min(tiling.cached_tiles, tiling.rows * tiling.tiles))
    first = Address(Load(data.dtype, panels.weight, panels.start(matrix, tile.column)))
    return first, elements


def prefetch_weights(b: KernelBuilder, gemm: Gemm, tile: Tile, row: Index, rows: int) -> None:
    """Goes with the use of so many rows of the present block."""
    if not (found := next_block(b, gemm, tile)):
        return
    assert isinstance(gemm.weights, Panels)
    (first, elements), depth, size = found, gemm.weights.depth, gemm.weights.weight.data.itemsize
    ahead = ((tile.in_block * depth + row) * elements + tile.columns * depth) * size
    for line in range(0, rows * elements * size, CACHE_LINE):
        b.emit(call("prefetch", first, ahead + line))
