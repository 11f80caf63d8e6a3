"""The loop nest of every GEMM and convolution, whatever its element types.

    for batch, group, block of pixels that fits the cache, block of columns, row, tile:
        microkernel: the tile's sums, into a small array on the stack
        for pixel, column: the epilogue, which reads that array

So the epilogue is generated once however large the tile is. There is no im2col buffer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rushlight.c.index.expression import ZERO, GemmResult, Index, Load, Node, Variable, substitute
from rushlight.c.kernels.float_microkernel import FloatMicrokernel
from rushlight.c.kernels.grouped_microkernel import GroupedMicrokernel
from rushlight.c.kernels.int8_microkernel import Int8Microkernel
from rushlight.c.kernels.kernel_builder import Bounds, KernelBuilder
from rushlight.c.kernels.loop_ir import Local, call
from rushlight.c.kernels.needed_tiles import NeededTiles, needed_tiles
from rushlight.c.kernels.pointwise import build_stores
from rushlight.c.kernels.tiling import Tile, Tiling, choose_tiling
from rushlight.c.kernels.winograd_microkernel import WinogradMicrokernel
from rushlight.c.schedule.steps import Compute, Gemm
from rushlight.c.weights.grouped_panels import GroupedPanels
from rushlight.ir.types import INT32

_Generator = FloatMicrokernel | WinogradMicrokernel | Int8Microkernel | GroupedMicrokernel


def build_gemm(b: KernelBuilder, work: Compute) -> None:
    geometry, tiling = work.gemms[0].geometry, choose_tiling(work.gemms, b.target)
    tiling = replace(tiling, varies=bool(work.pixel_limits))
    microkernels = [_generator(gemm)(b, gemm, tiling) for gemm in work.gemms]
    needed = needed_tiles(b, work, tiling)
    with (
        b.loop(b.variable(0, geometry.batch), 1, (ZERO, needed.batches), parallel=True) as batch,
        b.each(geometry.groups, parallel=True) as group,
    ):
        for tile in _tiles(b, tiling, needed, batch, group):
            for microkernel in microkernels:
                microkernel.compute(tile)
            _epilogue(b, work, tile, [microkernel.sums for microkernel in microkernels])


def _tiles(
    b: KernelBuilder, tiling: Tiling, needed: NeededTiles, batch: Index, group: Index
) -> Iterator[Tile]:
    """Yields inside the loops over blocks, columns and tiles."""

    def each_tile(rows: Bounds, tiles: Bounds) -> Iterator[tuple[Index, ...]]:
        with (
            b.loop(b.variable(0, tiling.rows), 1, rows, parallel=True) as row,
            b.loop(b.variable(0, tiling.tiles), 1, tiles, parallel=True) as number,
        ):
            in_block = (row - rows[0]) * tiling.tiles + number - tiles[0]
            first, pixels = _tile_extent(b, tiling, number)
            with b.when(*needed.tests(first, pixels.bounds[1])):
                yield row, number, in_block, first, pixels

    with _cache_blocks(b, tiling, needed) as block:
        if tiling.cached_tiles == 1:
            pairs = ((t, c) for t in each_tile(*block) for c in _column_blocks(b, tiling))
        else:
            pairs = ((t, c) for c in _column_blocks(b, tiling) for t in each_tile(*block))
        for (row, number, in_block, first, pixels), columns in pairs:
            yield Tile(tiling, batch, group, row, number, in_block, first, pixels, *columns)


def _generator(gemm: Gemm) -> type[_Generator]:
    """The class that generates this GEMM's microkernel."""
    if gemm.geometry.winograd:
        return WinogradMicrokernel
    if isinstance(gemm.weights, GroupedPanels):
        return GroupedMicrokernel
    return FloatMicrokernel if gemm.microkernel.inputs == "float32" else Int8Microkernel


@contextmanager
def _cache_blocks(
    b: KernelBuilder, tiling: Tiling, needed: NeededTiles
) -> Iterator[tuple[Bounds, Bounds]]:
    """A loop over parts of the input that fit the cache. Gives the rows and the tiles of each."""
    rows, tiles = (ZERO, needed.rows), (ZERO, needed.tiles)
    if not 1 < tiling.cached_tiles < tiling.rows * tiling.tiles:
        yield rows, tiles
    elif tiling.rows > 1:
        with b.blocks(rows, max(tiling.cached_tiles // tiling.tiles, 1), parallel=True) as some:
            yield some, tiles
    else:
        with b.blocks(tiles, tiling.cached_tiles, parallel=True) as some:
            yield rows, some


def _column_blocks(b: KernelBuilder, tiling: Tiling) -> Iterator[tuple[Index, int]]:
    """Yields each block's first column and count: in a loop over whole ones, then for the rest."""
    size = tiling.columns
    whole, rest = divmod(tiling.geometry.columns, size)
    if whole:
        with b.each(whole, parallel=True) as block:
            yield block * size, size
    if rest:
        yield ZERO + whole * size, rest


def _tile_extent(b: KernelBuilder, tiling: Tiling, number: Index) -> tuple[Index, Index]:
    """A tile's first pixel and its count. In each row, the first few tiles have one pixel more."""
    size, larger = divmod(tiling.width, tiling.tiles)
    if not larger:
        return number * size, ZERO + size
    before = b.bind(call("idx_minimum", number, larger), 0, larger + 1)
    return number * size + before, b.bind(call("idx_less", number, larger), 0, 2) + size


def _epilogue(b: KernelBuilder, work: Compute, tile: Tile, sums: list[Local]) -> None:
    def store(pixel: Sequence[Index], column: Index, variables: tuple[Variable, ...]) -> None:
        lane, y, x = pixel
        at = (tile.batch, y, x, tile.group, tile.column + column)
        new: dict[Node, Node] = dict(zip(work.variables, at, strict=True))
        for number, array in enumerate(sums):
            position = lane * tile.tiling.columns + column
            new[GemmResult(array.dtype, number)] = Load(array.dtype, array, position)
        position, element = substitute(work.position, new), substitute(work.element, new)
        build_stores(b, replace(work, variables=variables, position=position, element=element))

    if b.target.lanes == 1 and sums[0].dtype == INT32 and tile.pixels.bounds[1] > 1:
        # The pixels go innermost, and so share the loads of each column's bias and scale.
        with b.each(tile.columns, parallel=True) as number:
            for pixel in tile.unrolled_pixels(b):
                store(pixel, number, ())
        return
    for pixel in tile.each_pixel(b):
        column = b.variable(0, tile.columns)
        store(pixel, column.index, (column,))
