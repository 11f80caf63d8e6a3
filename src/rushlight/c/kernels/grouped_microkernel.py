"""The microkernel for weights in groups, with float inputs or with int8 ones.

A routine of the target multiplies one short block of inputs by a panel, scales the result and adds
it to float sums. The input is read where it lies, and has no padding.
"""

from math import gcd

from rushlight.c.index.expression import ZERO, Index, Load, literal, unflatten
from rushlight.c.index.indexer import tap_position
from rushlight.c.kernels.accumulators import splat
from rushlight.c.kernels.elements import address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Form, Local, Store, call, offset_of
from rushlight.c.kernels.tiling import Tile, Tiling
from rushlight.c.schedule.steps import Gemm
from rushlight.c.weights.grouped_panels import GroupedPanels
from rushlight.ir.grouped_weights import BLOCK
from rushlight.ir.types import FLOAT32, UINT8
from rushlight.targets.microkernels import FLOAT_LOADS


class GroupedMicrokernel:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tiling: Tiling) -> None:
        assert isinstance(gemm.weights, GroupedPanels)
        b.headers.add(b.target.groups_header)
        self.b, self.gemm, self.panels = b, gemm, gemm.weights
        self.pixels, self.block = tiling.runs[0].pixels, gcd(self.panels.group, BLOCK)
        self.sums = b.array("sums", FLOAT32, self.pixels * self.panels.width)

    def compute(self, tile: Tile) -> None:
        b, gemm, panels = self.b, self.gemm, self.panels
        groups, blocks = gemm.depth // panels.group, panels.group // self.block
        matrix = gemm.matrix_number(tile.batch, tile.group)
        row_bytes = panels.width * panels.bits // 8
        self.fill(self.sums, 0)
        with b.each(gemm.geometry.taps, parallel=False) as tap:
            rows = self.rows(tile, tap)
            with b.each(groups, parallel=False) as group:
                place = panels.group_start(matrix, tile.column, tap * groups + group)
                parameters = self.scales(place), self.offsets(place)
                with b.each(blocks, parallel=False) as within:
                    block = group * blocks + within
                    row = tap * gemm.depth + block * self.block
                    first = panels.start(matrix, tile.column) + row * row_bytes
                    weights = Address(Load(UINT8, panels.weight, first)), panels.bits, *parameters
                    tile_and_block = self.sums, self.pixels, block, self.block
                    b.emit(call(gemm.microkernel.intrinsic, *tile_and_block, *weights, *rows))

    def rows(self, tile: Tile, tap: Index) -> list[Local]:
        """For the input and each of its companions, a pointer for each pixel."""
        b, gemm, geometry = self.b, self.gemm, self.gemm.geometry
        views = (gemm.input, *gemm.companions)
        arrays = [b.array("rows", v.element.dtype, self.pixels, Form.POINTER) for v in views]
        y_tap, x_tap = unflatten(tap, (geometry.y_window.size, geometry.x_window.size))
        for lane in range(self.pixels):  # a smaller tile computes a pixel twice
            wanted, last = tile.first_pixel + lane, tile.tiling.width - 1
            pixel = b.bind(call("idx_minimum", wanted, last), 0, last + 1)
            y, x = unflatten(tile.row * tile.tiling.width + pixel, geometry.shape[1:3])
            y = tap_position(geometry.y_window, y, y_tap)
            x = tap_position(geometry.x_window, x, x_tap)
            for view, array in zip(views, arrays, strict=True):
                channel = tile.group * (view.variables[-1].extent // geometry.groups)
                first = address(b, view.at(tile.batch, y, x, channel))
                b.emit(Store(Load(array.dtype, array, ZERO + lane), first))
        return arrays

    def scales(self, place: Index) -> Local:
        b, stored = self.b, self.panels.scales
        scales, dtype = b.array("scales", FLOAT32, self.panels.width), stored.data.dtype
        for column in range(0, scales.length, b.target.lanes):
            loaded = call(FLOAT_LOADS[dtype.name], Address(Load(dtype, stored, place + column)))
            b.emit(call("v_store", offset_of(scales, ZERO + column), loaded))
        return scales

    def offsets(self, place: Index) -> Local:
        b, stored = self.b, self.panels.offsets
        offsets = b.array("offsets", FLOAT32, self.panels.width)
        if not stored:
            self.fill(offsets, self.panels.middle)
            return offsets
        with b.each(offsets.length, parallel=False) as column:
            b.emit(Store(Load(FLOAT32, offsets, column), Load(UINT8, stored, place + column)))
        return offsets

    def fill(self, array: Local, number: int) -> None:
        b = self.b
        with b.loop(b.variable(0, array.length), b.target.lanes, parallel=False) as first:
            b.emit(call("v_store", offset_of(array, first), splat(literal(number, FLOAT32))))
