"""The loop nest of float matrix-vector and matrix products, convolution and depthwise convolution.

Each tile of pixels by columns is summed in registers and left in a small array on the stack. The
epilogue then reads that array, so it is written once however large the tile is. The input is read
where it lies, through one pointer a pixel: there is no im2col buffer, and padding costs nothing.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from rushlight.c.index.expression import Expression, Index, substitute
from rushlight.c.kernels.code import Code
from rushlight.c.kernels.elements import index_text
from rushlight.c.kernels.float_tile import FloatTile, Span
from rushlight.c.kernels.pointwise import write_epilogue
from rushlight.c.kernels.tiling import CACHED_INPUT_BYTES, Run, Taps, tile
from rushlight.c.schedule.steps import Product, Store

_MOST_UNROLLED_TAPS = 3


@dataclass(frozen=True)
class _Columns:
    batch: Index
    group: Index
    first: Index
    count: int


def write_products(code: Code, store: Store) -> None:
    _Nest(code, store).write()


class _Nest:
    def __init__(self, code: Code, store: Store) -> None:
        assert store.geometry is not None
        self.code, self.store, self.geometry = code, store, store.geometry
        self.tiling = tile(self.geometry, code.target)
        _, self.height, self.width, _, _ = self.geometry.shape

    def write(self) -> None:
        code, geometry, tiling = self.code, self.geometry, self.tiling
        for number in range(len(self.store.products)):
            code.line(f"f32 sums{number}[{tiling.pixels * tiling.columns}];")
        with code.each(geometry.batch) as batch, code.each(geometry.groups) as group:
            for limits in self.cache_blocks():
                whole, rest = divmod(geometry.columns, tiling.columns)
                if whole:
                    with code.each(whole) as block:
                        first = block * tiling.columns
                        self.pixels(_Columns(batch, group, first, tiling.columns), *limits)
                if rest:
                    first = Index((), whole * tiling.columns)
                    with code.block():
                        self.pixels(_Columns(batch, group, first, rest), *limits)

    def cache_blocks(self) -> Iterator[tuple[str, str]]:
        """Loops over parts of the image. Yields the headers of the loops over `y` and `x`."""
        code, geometry = self.code, self.geometry
        channels = sum(p.image.variables[-1].extent for p in self.store.products) // geometry.groups
        pixel_bytes = 4 * channels * geometry.across.stride * geometry.down.stride
        pixels = max(CACHED_INPUT_BYTES // pixel_bytes, 8 * self.tiling.pixels)
        rows, across = f"idx y = 0; y < {self.height}", f"idx x = 0; x < {self.width}"
        if geometry.columns <= self.tiling.columns or pixels >= self.height * self.width:
            yield rows, across
        elif self.height > 1:
            step = max(pixels // self.width, 1)
            with code.block(f"for (idx top = 0; top < {self.height}; top += {step})"):
                yield f"idx y = top; y < top + {step} && y < {self.height}", across
        else:
            with code.block(f"for (idx left = 0, x; left < {self.width}; left = x)"):
                yield rows, f"x = left; x < left + {pixels} && x < {self.width}"

    def pixels(self, columns: _Columns, rows: str, across: str) -> None:
        code, runs = self.code, self.tiling.runs
        with ExitStack() as stack:
            if self.height > 1:
                stack.enter_context(code.block(f"for ({rows}; y++)"))
            y = code.variable(0, self.height, "y").index
            count = str(self.tiling.pixels)
            if self.width > self.tiling.pixels:
                stack.enter_context(code.block(f"for ({across};)"))
                shorter = next((run for run in runs if run.pixels < self.tiling.pixels), None)
                if shorter:
                    count = code.define("idx", f"x < {shorter.start} ? {count} : {shorter.pixels}")
                stack.callback(code.line, f"x += {count};")
            for run in runs:
                test = f"if (x < {run.stop})" if run is not runs[-1] else ""
                with code.block(f"{'else ' * (run is not runs[0])}{test}".strip()):
                    x = code.variable(run.start, run.stop - run.pixels + 1, "x").index
                    for number, product in enumerate(self.store.products):
                        self.tile(number, product, columns, run, y, x)
            self.epilogue(columns, y, count)

    def tile(
        self, number: int, product: Product, columns: _Columns, run: Run, y: Index, x: Index
    ) -> None:
        code, geometry = self.code, self.geometry
        down = geometry.down
        with ExitStack() as stack:
            if len(self.store.products) > 1:
                stack.enter_context(code.block())
            sums = FloatTile(
                code,
                geometry,
                product,
                run.pixels,
                columns.count,
                f"sums{number}",
                self.tiling.columns,
            )
            with (
                code.each(down.size) as tap,
                self.inside(y * down.stride + tap * down.dilation - down.before) as row,
            ):
                for taps in run.taps:
                    for span in self.spans(product, columns, taps, tap, row, x):
                        sums.accumulate(span)
            sums.store()

    @contextmanager
    def inside(self, row: Index) -> Iterator[Index]:
        """Skips a row of the window that lies in the padding."""
        low, high = row.bounds
        if low >= 0 and high < self.geometry.height:
            yield row
            return
        name = self.code.define("idx", index_text(self.code, row), "row")
        with self.code.block(f"if ({name} >= 0 && {name} < {self.geometry.height})"):
            yield self.code.variable(0, self.geometry.height, name).index

    def spans(
        self, product: Product, columns: _Columns, taps: Taps, down: Index, row: Index, x: Index
    ) -> Iterator[Span]:
        """Opens loops over the taps, and yields each stretch of input that lies in one piece."""
        code, geometry, depth = self.code, self.geometry, product.depth
        window, image = geometry.across, product.image
        channel = columns.first if geometry.depthwise else columns.group * depth

        def span(tap: Index, length: int) -> Span:
            def start(pixel: int) -> Expression:
                seen = (x + pixel) * window.stride + tap * window.dilation - window.before
                at = (columns.batch, row, seen, channel)
                return substitute(image.element, dict(zip(image.variables, at, strict=True)))

            first = (down * window.size + tap) * depth
            starts = {pixel: start(pixel) for pixel in taps.pixels}
            return Span(starts, first, length, columns.batch, columns.group, columns.first)

        stride = image.stride(2)
        if stride is not None and stride * window.dilation == depth and not geometry.depthwise:
            with code.block():
                yield span(Index((), taps.first), taps.count * depth)
        elif taps.count <= _MOST_UNROLLED_TAPS and (stride is None or geometry.depthwise):
            for tap in range(taps.first, taps.first + taps.count):
                with code.block():
                    yield span(Index((), tap), depth)
        else:
            with code.loop(each := code.variable(taps.first, taps.first + taps.count)):
                yield span(each.index, depth)

    def epilogue(self, columns: _Columns, y: Index, count: str) -> None:
        code, tiling = self.code, self.tiling
        with code.block(f"for (idx pixel = 0; pixel < {count}; pixel++)" if count != "1" else ""):
            pixel = code.variable(0, tiling.pixels, "pixel")
            x = (
                pixel
                if self.width == tiling.pixels
                else code.variable(0, self.width, "x" if count == "1" else "(x + pixel)")
            )
            at = (columns.batch, y, x.index, columns.group, columns.first)
            write_epilogue(code, self.store, at, columns.count, pixel.index * tiling.columns)
