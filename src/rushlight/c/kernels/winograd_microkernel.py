"""The microkernel for Winograd's F(2x2, 3x3), which `rushlight_winograd.h` explains.

A tile's lanes are squares of 2 by 2 pixels. Its inputs are transformed a few channels at a time,
into a small array on the stack, so neither transformed tensor is ever whole.
"""

from rushlight.c.index.expression import ZERO, Load
from rushlight.c.kernels.elements import address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Form, call, offset_of
from rushlight.c.kernels.register_tile import RegisterTile
from rushlight.c.kernels.tiling import Tile, Tiling
from rushlight.c.passes.winograd import CHANNEL_STEP
from rushlight.c.schedule.steps import Gemm
from rushlight.ir.types import FLOAT32, round_up

_SIDE = 4
"""The side of a transformed square."""
_MOST_TRANSFORMED = 3584
"""So many floats leave room in the first level of cache."""


class WinogradMicrokernel:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tiling: Tiling) -> None:
        b.headers.add("rushlight_winograd.h")
        self.b, self.gemm, self.lanes = b, gemm, tiling.runs[0].pixels
        sizes = range(CHANNEL_STEP, _MOST_TRANSFORMED // (_SIDE * self.lanes) + 1, CHANNEL_STEP)
        self.channels = max(size for size in sizes if not gemm.depth % size)
        self.sums = b.array("sums", FLOAT32, 4 * self.lanes * tiling.columns)
        self.inputs = b.array("inputs", FLOAT32, _SIDE * self.lanes * self.channels)
        self.products = b.array("products", FLOAT32, _SIDE * self.lanes * tiling.columns)

    def compute(self, tile: Tile) -> None:
        b, gemm, geometry, lanes = self.b, self.gemm, self.gemm.geometry, self.lanes
        channels, columns = self.channels, tile.tiling.columns
        b.emit(call("v_clear", self.sums, self.sums.length))
        with (
            b.each(_SIDE, parallel=False) as row,
            b.each(gemm.depth // channels, parallel=False) as chunk,
        ):
            source = address(b, gemm.input.at(tile.batch, ZERO, ZERO, chunk * channels))
            shape = geometry.height, geometry.width, gemm.input.stride(1), gemm.input.stride(2)
            for lane, y, x in tile.each_lane(b):
                to = offset_of(self.inputs, lane * channels), lanes * channels, channels
                corner = y * 2 - geometry.y_window.before, x * 2 - geometry.x_window.before
                b.emit(call("winograd_input", *to, row, source, *shape, *corner))
            for run, _ in tile.each_run(b):
                with b.each(_SIDE, parallel=False) as place:
                    first = offset_of(self.inputs, place * (lanes * channels))
                    first_row = (row * _SIDE + place) * gemm.depth + chunk * channels
                    sums = Load(FLOAT32, self.products, place * (lanes * columns))
                    inputs = b.let(FLOAT32, first, Form.POINTER)
                    pointers = {
                        n: b.let(FLOAT32, offset_of(inputs, ZERO + n * channels), Form.POINTER)
                        for n in range(run.pixels)
                    }
                    registers = RegisterTile(b, gemm, tile, run.pixels, channels, sums)
                    registers.accumulate(pointers, first_row, channels)
                    registers.store()
            sizes = lanes, tile.pixels, columns, round_up(tile.columns, b.target.lanes)
            b.emit(call("winograd_output", self.sums, self.products, row, *sizes))
