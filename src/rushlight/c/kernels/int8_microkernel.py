"""The microkernel for int8 weights, by int8 or int16 inputs: calls of the target's routines.

The inputs that a few pixels see are gathered into a small patch on the stack, unless they lie in
one piece already. The routine then multiplies the patch by a block of columns, so the code of a
kernel is little more than its epilogue. Depthwise layers gather pointers instead.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from rushlight.c.index.expression import ZERO, Index, Load, unflatten
from rushlight.c.index.indexer import tap_position
from rushlight.c.kernels.elements import INTEGER_HEADER, address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, Form, Local, Store, call, offset_of
from rushlight.c.kernels.tiling import Tile, Tiling
from rushlight.c.schedule.steps import Gemm
from rushlight.c.weights.prepacking import Chunks, Panels
from rushlight.ir.types import INT8, INT32, DType, round_up

_Finder = Callable[[Index, Index], Argument]


class Int8Microkernel:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tiling: Tiling) -> None:
        assert isinstance(gemm.weights, Panels)
        b.headers.add(INTEGER_HEADER)
        self.b, self.gemm, self.panels = b, gemm, gemm.weights
        self.pixels, chunks = gemm.microkernel.tiles[0][0], gemm.weights.chunks
        self.dtype = gemm.input.element.dtype
        self.sums = b.array("sums", INT32, self.pixels * tiling.columns)
        self.patches = self.pixels if b.target.is_large_core else 1
        """A large core would stall on loading a patch that it has only just stored in pieces."""
        # Whatever lies past the end meets weights of zero, and must only be defined.
        filled = not chunks or not chunks.is_full or tiling.runs[-1].pixels < self.pixels

        def array(hint: str, dtype: DType, length: int) -> Local:
            made = b.array(hint, dtype, length)
            if filled:
                b.emit(call("q_fill", made, gemm.fill, length * dtype.itemsize))
            return made

        if not chunks:
            self.taps = b.array("taps", self.dtype, gemm.geometry.taps, Form.POINTER)
            if gemm.geometry.is_padded:
                self.padding = array("padding", self.dtype, tiling.columns)
        if chunks and not chunks.in_place:
            self.patch = array("patch", self.dtype, self.patches * self.panels.depth)
        if gemm.microkernel.widen:
            self.pairs = array("pairs", INT32, self.pixels * self.panels.depth // 2)

    def compute(self, tile: Tile) -> None:
        if self.panels.chunks:
            self.dense(tile, self.panels.chunks)
        else:
            self.depthwise(tile)

    def weights(self, matrix: Index, column: Index) -> Address:
        return Address(Load(INT8, self.panels.weight, self.panels.start(matrix, column)))

    def tap(self, y: Index, x: Index, y_tap: Index, x_tap: Index) -> tuple[Index, Index]:
        """The place in the input of one tap of a pixel's window."""
        geometry = self.gemm.geometry
        return tap_position(geometry.y_window, y, y_tap), tap_position(geometry.x_window, x, x_tap)

    def dense(self, tile: Tile, chunks: Chunks) -> None:
        b, gemm, depth, count = self.b, self.gemm, self.panels.depth, prod(chunks.counts)
        columns = round_up(tile.columns, self.panels.width)
        for pixel in range(self.pixels):
            row = offset_of(self.sums, ZERO + pixel * tile.tiling.columns)
            b.emit(call("q_fill", row, 0, 4 * columns))
        with b.each(count, parallel=False) as chunk:
            corner = unflatten(chunk, chunks.counts)
            channel = tile.group * gemm.depth + corner[2] * chunks.shape[2]
            gathers_ahead = self.patches > 1 and not chunks.in_place
            for lane, y, x in tile.each_pixel(b) if gathers_ahead else ():
                self.gather(chunks, corner, (tile.batch, y, x, channel), lane * depth)
            for lane, y, x in tile.each_pixel(b):
                inputs: Argument
                if chunks.in_place:
                    inputs = address(
                        b, gemm.input.at(tile.batch, *self.tap(y, x, ZERO, ZERO), channel)
                    )
                elif gathers_ahead:
                    inputs = offset_of(self.patch, lane * depth)
                else:
                    self.gather(chunks, corner, (tile.batch, y, x, channel), ZERO)
                    inputs = self.patch
                if widen := gemm.microkernel.widen:
                    b.emit(call(widen, self.pairs, lane, inputs, depth))
                    inputs = self.pairs
            matrix = gemm.matrix_number(tile.batch, tile.group) * count + chunk
            weights = self.weights(matrix, tile.column)
            b.emit(call(gemm.microkernel.intrinsic, self.sums, inputs, weights, depth, columns))

    def gather(
        self, chunks: Chunks, corner: tuple[Index, ...], at: tuple[Index, ...], start: Index
    ) -> None:
        """Copies one chunk of what a pixel sees into the patch, from `start` on."""
        b, gemm, geometry = self.b, self.gemm, self.gemm.geometry
        (rows, taps, channels), (batch, y, x, channel) = chunks.shape, at
        size = self.dtype.itemsize

        def copy(row: Index, tap: Index, run: int) -> None:
            """Copies `run` neighbouring taps at once if they are all inside the input."""
            to = offset_of(self.patch, start + (row * taps + tap) * channels)
            top, left = self.tap(y, x, corner[0] * rows + row, corner[1] * taps + tap)
            limits = (top, geometry.height), (left, geometry.width - run + 1)
            with b.within(*limits) as (seen, fails):
                source = address(b, gemm.input.at(batch, *seen, channel))
                last = gemm.depth % channels
                with b.when(*[corner[2] - (chunks.counts[2] - 1)] if last else ()):
                    b.emit(call("q_copy", to, source, run * channels * size))
                if last:
                    with b.otherwise():
                        b.emit(call("q_copy", to, source, last * size))
            if fails:
                with b.otherwise():
                    if run == 1:
                        b.emit(call("q_fill", to, gemm.fill, channels * size))
                    else:
                        one_by_one(row)

        def one_by_one(row: Index) -> None:
            with b.each(taps, parallel=False) as tap:
                copy(row, tap, 1)

        with b.each(rows, parallel=False) as row:
            if gemm.input.stride(2) == channels and geometry.x_window.dilation == 1:
                copy(row, ZERO, taps)
            else:
                one_by_one(row)

    def each_tap(self, tile: Tile, y: Index) -> Iterator[tuple[Index, Index, _Finder]]:
        """Yields inside loops over a window's rows and taps, with what points to an input."""
        b, geometry, x = self.b, self.gemm.geometry, self.gemm.input

        def find(top: Index, left: Index) -> Argument:
            return address(b, x.at(tile.batch, top, left, tile.column))

        def in_row(start: Local, stride: int, top: Index, left: Index) -> Argument:
            return offset_of(start, left * stride)

        with b.each(geometry.y_window.size, parallel=False) as row:
            finder: _Finder = find
            top = tap_position(geometry.y_window, y, row)
            is_inside = top.bounds[0] >= 0 and top.bounds[1] < geometry.height
            if is_inside and x.stride(1) is None and (stride := x.stride(2)):
                # A row of a ring is found once, since C would do so again in each tap's branch.
                start = b.let(x.element.dtype, find(top, ZERO), Form.POINTER)
                finder = partial(in_row, start, stride)
            with b.each(geometry.x_window.size, parallel=False) as tap:
                yield row, tap, finder

    def depthwise(self, tile: Tile) -> None:
        b, geometry, size = self.b, self.gemm.geometry, self.gemm.geometry.x_window.size
        for _, y, x in tile.each_pixel(b):
            for row, tap, find in self.each_tap(tile, y):
                slot = Load(self.dtype, self.taps, row * size + tap)
                top, left = self.tap(y, x, row, tap)
                with b.within((top, geometry.height), (left, geometry.width)) as (seen, fails):
                    b.emit(Store(slot, find(*seen)))
                if fails:
                    with b.otherwise():
                        b.emit(Store(slot, self.padding))
        whole = tile.columns - tile.columns % self.panels.width
        routine = self.gemm.microkernel.intrinsic
        common: tuple[Argument, ...] = (self.sums, self.taps, geometry.taps)
        if whole:
            b.emit(call(routine, *common, self.weights(ZERO, tile.column), whole))
        if whole < tile.columns:
            rest = self.weights(ZERO, tile.column + whole)
            b.emit(call(f"{routine}_rest", *common, rest, whole, tile.columns))
