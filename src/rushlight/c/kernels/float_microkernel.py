"""The microkernel for float inputs, which reads them where they lie, through one pointer a pixel.

A tile within one row gets code that leaves out the taps in the padding. A tile that spans rows
points those taps at zeros.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rushlight.c.index.expression import ZERO, Index, Load
from rushlight.c.index.indexer import tap_position
from rushlight.c.kernels.elements import address
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Form, Local, Store, call
from rushlight.c.kernels.register_tile import RegisterTile
from rushlight.c.kernels.tiling import Taps, Tile, TileRun, Tiling
from rushlight.c.schedule.steps import Gemm
from rushlight.ir.types import FLOAT32

_MOST_UNROLLED_TAPS = 3
_MOST_HELD_TAPS = 7


class FloatMicrokernel:
    def __init__(self, b: KernelBuilder, gemm: Gemm, tiling: Tiling) -> None:
        self.b, self.gemm, self.geometry = b, gemm, gemm.geometry
        self.sums = b.array("sums", FLOAT32, tiling.runs[0].pixels * tiling.columns)
        if tiling.spans_rows and gemm.geometry.is_padded:
            self.zeros = b.array("zeros", FLOAT32, gemm.depth)
            b.emit(call("v_clear", self.zeros, gemm.depth))

    def compute(self, tile: Tile) -> None:
        terms, sums = self.gemm.depth * self.geometry.taps, Load(FLOAT32, self.sums, ZERO)
        for run, first in tile.each_run(self.b):
            registers = RegisterTile(self.b, self.gemm, tile, run.pixels, terms, sums)
            walk = self.across_rows if tile.tiling.spans_rows else self.along_a_row
            walk(registers, run, first)
            registers.store()

    def pointer(self, tile: Tile, y: Index, x: Index) -> Local:
        channel = tile.column if self.geometry.depthwise else tile.group * self.gemm.depth
        first = address(self.b, self.gemm.input.at(tile.batch, y, x, channel))
        return self.b.let(FLOAT32, first, Form.POINTER)

    def along_a_row(self, registers: RegisterTile, run: TileRun, x: Index) -> None:
        b, geometry, tile, window = self.b, self.geometry, registers.tile, self.geometry.x_window
        y_window, height = geometry.y_window, geometry.height
        with (
            b.each(y_window.size, parallel=False) as y_tap,
            b.within((tap_position(y_window, tile.row, y_tap), height)) as ([y], _),
        ):
            if geometry.depthwise:
                for met in self.channel_taps(run.taps, x, y_tap * window.size):
                    inputs = [(self.pointer(tile, y, seen), uses) for seen, uses in met.items()]
                    registers.accumulate_channels(inputs)
                return
            for taps in run.taps:
                for x_tap, steps in self.stretches(taps):
                    pointers = {
                        pixel: self.pointer(tile, y, tap_position(window, x + pixel, x_tap))
                        for pixel in taps.pixels
                    }
                    row = (y_tap * window.size + x_tap) * self.gemm.depth
                    registers.accumulate(pointers, row, steps)

    def channel_taps(
        self, groups: Sequence[Taps], x: Index, row: Index
    ) -> Iterator[dict[Index, list[tuple[int, Index]]]]:
        """Yields the inputs of some taps of a depthwise layer, with the pixels and rows they meet.

        A large core takes a row's taps together, so that it loads each input once.
        """
        window = self.geometry.x_window
        together = self.b.target.is_large_core and window.size <= _MOST_HELD_TAPS
        met: dict[Index, list[tuple[int, Index]]] = defaultdict(list)
        for taps in groups:
            for tap in (ZERO + n for n in taps.taps) if together else self.each_tap(taps, True):
                for pixel in taps.pixels:
                    met[tap_position(window, x + pixel, tap)].append((pixel, row + tap))
                if not together:
                    yield met
                    met.clear()
        yield met

    def stretches(self, taps: Taps) -> Iterator[tuple[Index, int]]:
        """Yields the first tap and the length of each stretch of input that lies in one piece."""
        depth, stride = self.gemm.depth, self.gemm.input.stride(2)
        if stride and stride * self.geometry.x_window.dilation == depth:
            yield ZERO + taps.taps.start, len(taps.taps) * depth
        else:
            yield from ((tap, depth) for tap in self.each_tap(taps, stride is None))

    def each_tap(self, taps: Taps, may_unroll: bool) -> Iterator[Index]:
        if may_unroll and len(taps.taps) <= _MOST_UNROLLED_TAPS:
            yield from (ZERO + tap for tap in taps.taps)
            return
        with self.b.loop(self.b.variable(taps.taps.start, taps.taps.stop), parallel=False) as tap:
            yield tap

    def across_rows(self, registers: RegisterTile, run: TileRun, first: Index) -> None:
        b, geometry, tile, depth = self.b, self.geometry, registers.tile, self.gemm.depth
        places = [tile.place(first + pixel) for pixel in range(run.pixels)]
        with (
            b.each(geometry.y_window.size, parallel=False) as y_tap,
            b.each(geometry.x_window.size, parallel=False) as x_tap,
        ):
            pointers = {}
            for pixel, (y, x) in enumerate(places):
                start = self.zeros if geometry.is_padded else None
                pointers[pixel] = b.let(FLOAT32, start, Form.POINTER, mutable=True)
                top = tap_position(geometry.y_window, y, y_tap), geometry.height
                left = tap_position(geometry.x_window, x, x_tap), geometry.width
                with b.within(top, left) as (seen, _):
                    b.emit(Store(pointers[pixel], self.pointer(tile, *seen)))
            registers.accumulate(pointers, (y_tap * geometry.x_window.size + x_tap) * depth, depth)
