"""The microkernel for float inputs: a tile of sums in vector registers, generated for each shape.

The input is read where it lies, through one pointer a pixel. Tiles at the border get code that
leaves out the taps in the padding. Narrow weights are widened as they are loaded.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import product

from rushlight.c.index.expression import ZERO, Index, Load, literal
from rushlight.c.index.indexer import tap_position
from rushlight.c.index.operands import OperandView
from rushlight.c.kernels.accumulators import splat
from rushlight.c.kernels.elements import address, load_floats
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Local, Store, call, offset_of
from rushlight.c.kernels.tiling import Taps, Tile, TileRun, Tiling
from rushlight.c.schedule.steps import Gemm
from rushlight.ir.types import FLOAT32

_MOST_UNROLLED_TAPS = 3
_MOST_COPIES = 4
_LONGEST_PLAIN_SUM = 1024
_SUM_BLOCK = 256
"""A longer sum leaves its registers after so many steps, which keeps its rounding error small."""
_SHORTEST_BLOCK = 32
_ZEROS = splat(literal(0, FLOAT32))


class FloatMicrokernel:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tiling: Tiling) -> None:
        self.b, self.gemm = b, gemm
        self.sums = b.array("sums", FLOAT32, tiling.runs[0].pixels * tiling.columns)

    def compute(self, tile: Tile, runs: Sequence[TileRun] = ()) -> None:
        """Branches to the code for the tile's run."""
        b, (run, *later) = self.b, runs or tile.tiling.runs
        with b.when(tile.number - run.tiles.stop):
            number = b.bind(tile.number, run.tiles.start, run.tiles.stop) - run.tiles.start
            x = number * run.pixels + run.first_pixel
            _RegisterTile(b, self.gemm, tile, run, self.sums).build(x)
        if later:
            with b.otherwise():
                self.compute(tile, later)


class _RegisterTile:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tile: Tile, run: TileRun, sums: Local) -> None:
        self.b, self.gemm, self.tile, self.run, self.sums = b, gemm, tile, run, sums
        self.offsets = range(0, tile.columns, b.target.lanes)
        """The first column of each vector."""
        self.cells = list(product(range(run.pixels), self.offsets))
        # A small tile has several copies of its sums, which take steps in turn to hide latency.
        wanted = min(b.target.chains // len(self.cells), _MOST_COPIES)
        steps = gemm.depth * gemm.geometry.x_window.size
        copies = wanted if wanted > 1 and steps >= 4 * wanted and not gemm.geometry.depthwise else 1
        self.registers = [
            {cell: b.let(FLOAT32, _ZEROS, Form.VECTOR, mutable=True) for cell in self.cells}
            for _ in range(copies)
        ]
        self.in_blocks = gemm.depth * gemm.geometry.taps > _LONGEST_PLAIN_SUM * copies

    def build(self, x: Index) -> None:
        b, geometry, tile = self.b, self.gemm.geometry, self.tile
        channel = tile.column if geometry.depthwise else tile.group * self.gemm.depth
        if self.in_blocks:
            b.emit(*(call("v_store", self.slot(*cell), _ZEROS) for cell in self.cells))
        with (
            b.each(geometry.y_window.size, parallel=False) as y_tap,
            b.within((tap_position(geometry.y_window, tile.row, y_tap), geometry.height)) as (
                [y],
                _,
            ),
        ):
            for taps in self.run.taps:
                for x_tap, steps in self.stretches(taps):
                    inputs = {}
                    for pixel in taps.pixels:
                        seen = tap_position(geometry.x_window, x + pixel, x_tap)
                        first = address(b, self.gemm.input.at(tile.batch, y, seen, channel))
                        inputs[pixel] = b.let(FLOAT32, first, Form.POINTER)
                    row = (y_tap * geometry.x_window.size + x_tap) * self.gemm.depth
                    self.accumulate(inputs, self.weights(row), steps)
        self.store()

    def stretches(self, taps: Taps) -> Iterator[tuple[Index, int]]:
        """Yields the first tap and the length of each stretch of input that lies in one piece."""
        geometry, depth, stride = self.gemm.geometry, self.gemm.depth, self.gemm.input.stride(2)
        if stride and stride * geometry.x_window.dilation == depth and not geometry.depthwise:
            yield ZERO + taps.taps.start, len(taps.taps) * depth
        elif len(taps.taps) <= _MOST_UNROLLED_TAPS and (stride is None or geometry.depthwise):
            yield from ((ZERO + tap, depth) for tap in taps.taps)
        else:
            with self.b.loop(
                self.b.variable(taps.taps.start, taps.taps.stop), parallel=False
            ) as tap:
                yield tap, depth

    def weights(self, row: Index) -> dict[int, tuple[Local, int, int]]:
        """For each vector of columns: a pointer, an offset from it, and the stride of a step."""
        b, matrix, tile = self.b, self.gemm.weights, self.tile
        if isinstance(matrix, OperandView):
            first = matrix.at(
                tile.batch, row, tile.group * self.gemm.geometry.columns + tile.column
            )
            pointer = b.let(FLOAT32, address(b, first), Form.POINTER)
            return {offset: (pointer, offset, matrix.stride(1) or 0) for offset in self.offsets}
        dtype, found = matrix.weight.data.dtype, {}
        start = matrix.start(self.gemm.matrix_number(tile.batch, tile.group), tile.column)
        pointers: dict[int, Local] = {}
        for offset in self.offsets:
            width, within = matrix.width_at(tile.column.offset + offset), offset % matrix.width
            if width not in pointers:
                first = Load(dtype, matrix.weight, start + row * width)
                pointers[width] = b.let(dtype, Address(first), Form.POINTER)
            found[offset] = pointers[width], (offset - within) * matrix.depth + within, width
        return found

    def accumulate(
        self, inputs: dict[int, Local], weights: dict[int, tuple[Local, int, int]], steps: int
    ) -> None:
        copies = len(self.registers)
        looped = 0 if steps <= self.b.target.unrolled_steps else steps - steps % copies
        if looped:
            for first in self.step_loop(looped, copies):
                for copy in range(copies):
                    self.step(inputs, weights, first + copy, copy)
        for number in range(looped, steps):
            self.step(inputs, weights, ZERO + number, number % copies)

    def step_loop(self, steps: int, copies: int) -> Iterator[Index]:
        """Yields inside a loop over the steps. In a long sum, each block of them is then stored."""
        b, bounds, size = self.b, (ZERO, ZERO + steps), _SUM_BLOCK * copies
        stores = self.in_blocks and steps >= _SHORTEST_BLOCK
        blocked = stores and steps > size
        with b.blocks(bounds, size, parallel=False) if blocked else nullcontext(bounds) as block:
            with b.loop(b.variable(0, steps), copies, block, parallel=False) as step:
                yield step
            if stores:
                self.store()
                b.emit(*(Store(each, _ZEROS) for copy in self.registers for each in copy.values()))

    def step(
        self,
        inputs: dict[int, Local],
        weights: dict[int, tuple[Local, int, int]],
        step: Index,
        copy: int,
    ) -> None:
        """One multiply-add for each pixel and vector of columns."""
        b, gemm, columns = self.b, self.gemm, self.tile.columns

        def load_weights(offset: int) -> Local:
            pointer, start, stride = weights[offset]
            at = offset_of(pointer, step * stride + start)
            if isinstance(gemm.weights, OperandView):
                return b.let(FLOAT32, load_floats(b, at, columns - offset), Form.VECTOR)
            return b.let(FLOAT32, call(gemm.microkernel.intrinsic, at), Form.VECTOR)

        def load_input(pixel: int) -> Local:
            return b.let(FLOAT32, splat(Load(FLOAT32, inputs[pixel], step)), Form.VECTOR)

        def add(pixel: int, offset: int, x: Argument, w: Local) -> None:
            total = self.registers[copy][pixel, offset]
            b.emit(Store(total, call("v_fma", x, w, total)))

        if gemm.geometry.depthwise:
            for offset in self.offsets:
                w = load_weights(offset)
                for pixel, pointer in inputs.items():
                    add(
                        pixel,
                        offset,
                        load_floats(b, offset_of(pointer, ZERO + offset), columns - offset),
                        w,
                    )
        elif len(inputs) < len(self.offsets):  # hold whichever of the two needs fewer registers
            held = {pixel: load_input(pixel) for pixel in inputs}
            for offset in self.offsets:
                w = load_weights(offset)
                for pixel, x in held.items():
                    add(pixel, offset, x, w)
        else:
            held = {offset: load_weights(offset) for offset in self.offsets}
            for pixel in inputs:
                x = load_input(pixel)
                for offset, w in held.items():
                    add(pixel, offset, x, w)

    def slot(self, pixel: int, offset: int) -> Address:
        return offset_of(self.sums, ZERO + (pixel * self.tile.tiling.columns + offset))

    def store(self) -> None:
        for cell in self.cells:
            total: Argument = self.registers[0][cell]
            for copy in self.registers[1:]:
                total = call("v_add", total, copy[cell])
            if self.in_blocks:
                total = call("v_add", call("v_load", self.slot(*cell)), total)
            self.b.emit(call("v_store", self.slot(*cell), total))
