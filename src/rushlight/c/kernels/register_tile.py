"""A tile of float sums in vector registers, and the multiply-adds that fill it.

Narrow weights are widened as they are loaded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product

from rushlight.c.index.expression import ZERO, Index, Load, literal
from rushlight.c.index.operands import OperandView
from rushlight.c.kernels.accumulators import splat
from rushlight.c.kernels.elements import address, load_floats
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Local, Store, call, offset_of
from rushlight.c.kernels.prefetching import prefetch_weights
from rushlight.c.kernels.tiling import Tile
from rushlight.c.schedule.steps import Gemm
from rushlight.ir.types import FLOAT32

_MOST_COPIES = 4
_LONGEST_PLAIN_SUM = 1024
_SUM_BLOCK = 256
"""A longer sum leaves its registers after so many steps, which keeps its rounding error small."""
_SHORTEST_BLOCK = 32
_ZEROS = splat(literal(0, FLOAT32))


@dataclass(frozen=True)
class _WeightVector:
    """Where one vector of columns has its weights, from some row of the matrix on."""

    pointer: Local
    offset: int
    stride: int


class RegisterTile:
    """Sums `terms` products for each pixel and column, and stores them in rows of `sums`."""

    def __init__(
        self, b: KernelBuilder, gemm: Gemm, tile: Tile, pixels: int, terms: int, sums: Load
    ) -> None:
        self.b, self.gemm, self.tile, self.sums = b, gemm, tile, sums
        self.offsets = range(0, tile.columns, b.target.lanes)
        """The first column of each vector."""
        self.cells = list(product(range(pixels), self.offsets))
        # A small tile has several copies of its sums, which take steps in turn to hide latency.
        wanted = min(b.target.chains // len(self.cells), _MOST_COPIES)
        steps = gemm.depth * gemm.geometry.x_window.size
        copies = wanted if wanted > 1 and steps >= 4 * wanted and not gemm.geometry.depthwise else 1
        self.registers = [
            {cell: b.let(FLOAT32, _ZEROS, Form.VECTOR, mutable=True) for cell in self.cells}
            for _ in range(copies)
        ]
        self.in_blocks = terms > _LONGEST_PLAIN_SUM * copies
        if self.in_blocks:
            b.emit(*(call("v_store", self.slot(*cell), _ZEROS) for cell in self.cells))

    def accumulate(self, inputs: Mapping[int, Local], row: Index, steps: int) -> None:
        """Multiplies what each pixel's pointer leads to by so many rows of weights."""
        copies, weights = len(self.registers), self.weights(row)
        looped = 0 if steps <= self.b.target.unrolled_steps else steps - steps % copies
        if looped:
            for first in self.step_loop(looped, copies):
                prefetch_weights(self.b, self.gemm, self.tile, row + first, copies)
                for copy in range(copies):
                    self.step(inputs, weights, first + copy, copy)
        for number in range(looped, steps):
            self.step(inputs, weights, ZERO + number, number % copies)

    def accumulate_channels(
        self, inputs: Sequence[tuple[Local, Sequence[tuple[int, Index]]]]
    ) -> None:
        """For a depthwise layer. Each input comes with the pixels and rows of weights it meets."""
        b, columns = self.b, self.tile.columns
        rows = {row: None for _, uses in inputs for _, row in uses}
        weights = {row: self.weights(row) for row in rows}
        for offset in self.offsets:
            held = {row: self.load(vectors, offset, ZERO) for row, vectors in weights.items()}
            for pointer, uses in inputs:
                loaded = load_floats(b, offset_of(pointer, ZERO + offset), columns - offset)
                x = b.let(FLOAT32, loaded, Form.VECTOR)
                for pixel, row in uses:
                    self.add(self.registers[0][pixel, offset], x, held[row])

    def store(self) -> None:
        for cell in self.cells:
            total: Argument = self.registers[0][cell]
            for copy in self.registers[1:]:
                total = call("v_add", total, copy[cell])
            if self.in_blocks:
                total = call("v_add", call("v_load", self.slot(*cell)), total)
            self.b.emit(call("v_store", self.slot(*cell), total))

    def weights(self, row: Index) -> dict[int, _WeightVector]:
        b, matrix, tile = self.b, self.gemm.weights, self.tile
        if isinstance(matrix, OperandView):
            column = tile.group * self.gemm.geometry.columns + tile.column
            pointer = b.let(FLOAT32, address(b, matrix.at(tile.batch, row, column)), Form.POINTER)
            return {n: _WeightVector(pointer, n, matrix.stride(1) or 0) for n in self.offsets}
        dtype, found = matrix.weight.data.dtype, {}
        start = matrix.start(self.gemm.matrix_number(tile.batch, tile.group), tile.column)
        pointers: dict[int, Local] = {}
        for offset in self.offsets:
            width, within = matrix.width_at(tile.column.offset + offset), offset % matrix.width
            if width not in pointers:
                first = Load(dtype, matrix.weight, start + row * width)
                pointers[width] = b.let(dtype, Address(first), Form.POINTER)
            panel = (offset - within) * matrix.depth
            found[offset] = _WeightVector(pointers[width], panel + within, width)
        return found

    def load(self, weights: Mapping[int, _WeightVector], offset: int, step: Index) -> Local:
        b, vector = self.b, weights[offset]
        at = offset_of(vector.pointer, step * vector.stride + vector.offset)
        if isinstance(self.gemm.weights, OperandView):
            return b.let(FLOAT32, load_floats(b, at, self.tile.columns - offset), Form.VECTOR)
        return b.let(FLOAT32, call(self.gemm.microkernel.intrinsic, at), Form.VECTOR)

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
        inputs: Mapping[int, Local],
        weights: Mapping[int, _WeightVector],
        step: Index,
        copy: int,
    ) -> None:
        """One multiply-add for each pixel and vector of columns."""
        totals = self.registers[copy]

        def load_input(pixel: int) -> Local:
            return self.b.let(FLOAT32, splat(Load(FLOAT32, inputs[pixel], step)), Form.VECTOR)

        if len(inputs) < len(self.offsets):  # hold whichever of the two needs fewer registers
            held = {pixel: load_input(pixel) for pixel in inputs}
            for offset in self.offsets:
                w = self.load(weights, offset, step)
                for pixel, x in held.items():
                    self.add(totals[pixel, offset], x, w)
        else:
            held = {offset: self.load(weights, offset, step) for offset in self.offsets}
            for pixel in inputs:
                x = load_input(pixel)
                for offset, w in held.items():
                    self.add(totals[pixel, offset], x, w)

    def add(self, total: Local, x: Local, w: Local) -> None:
        self.b.emit(Store(total, call("v_fma", x, w, total)))

    def slot(self, pixel: int, offset: int) -> Address:
        position = self.sums.position + (pixel * self.tile.tiling.columns + offset)
        return Address(Load(FLOAT32, self.sums.source, position))
