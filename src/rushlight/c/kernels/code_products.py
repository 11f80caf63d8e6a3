"""The loop nest of int8 products, around the dot-product tile of any instruction set.

The inputs that a few pixels see are gathered into a small patch on the stack, unless they lie in
one piece already. One shared routine then multiplies the patch by a block of columns, so the code
of a kernel is little more than its epilogue. Depthwise layers gather pointers instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from rushlight.c.index.expression import ZERO, Index, Load, substitute, unflatten
from rushlight.c.kernels.code import Code
from rushlight.c.kernels.elements import address, index_text
from rushlight.c.kernels.pointwise import write_epilogue
from rushlight.c.schedule.steps import Product, Store
from rushlight.c.weights.int8_prepacking import ChannelGroups, Chunks
from rushlight.ir.kinds import Window
from rushlight.ir.types import INT8
from rushlight.targets.dots import BLOCK

Pixel = tuple[Index, Index, Index]
"""The batch, row and column of a result."""


def write_code_products(code: Code, store: Store) -> None:
    code.uses_integers = True
    _Nest(code, store).write()


class _Nest:
    def __init__(self, code: Code, store: Store) -> None:
        assert store.geometry is not None
        self.code, self.store, self.geometry = code, store, store.geometry
        first = store.products[0].matrix
        self.tile_pixels = first.tile.pixels if isinstance(first, Chunks) else 1
        self.pixels = prod(self.geometry.shape[1:3])

    def write(self) -> None:
        code, geometry, size = self.code, self.geometry, self.tile_pixels
        for number, product in enumerate(self.store.products):
            self.declare(number, product)
        whole, rest = divmod(geometry.columns, BLOCK)
        with (
            code.each(geometry.batch) as batch,
            code.each(geometry.groups) as group,
            code.each(-(-self.pixels // size)) as tile,
        ):
            if whole:
                with code.each(whole) as block:
                    self.block(batch, group, tile * size, block * BLOCK, BLOCK)
            if rest:
                with code.block():
                    self.block(batch, group, tile * size, ZERO + whole * BLOCK, rest)

    def declare(self, number: int, product: Product) -> None:
        code, matrix, geometry = self.code, product.matrix, self.geometry
        code.line(f"i32 sums{number}[{self.tile_pixels * BLOCK}];")
        arrays = []
        if isinstance(matrix, Chunks):
            if not matrix.in_place:
                arrays.append(("i8", f"patch{number}", matrix.depth))
            if matrix.tile.widens:
                arrays.append(("i32", f"pairs{number}", self.tile_pixels * matrix.depth // 2))
            # Whatever lies past the end meets weights of zero, and must only be defined.
            cleared = not matrix.is_full or self.pixels < self.tile_pixels
        else:
            code.line(f"const i8 *taps{number}[{geometry.down.size * geometry.across.size}];")
            arrays += [("i8", f"patch{number}", BLOCK)] * geometry.is_padded
            cleared = True
        for c_type, name, length in arrays:
            code.line(f"{c_type} {name}[{length}];")
            if cleared:
                code.line(f"q_fill({name}, {product.fill}, sizeof {name});")

    @contextmanager
    def each_pixel(self, batch: Index, first: Index) -> Iterator[tuple[Index, Pixel]]:
        """Loops over the pixels of a tile, of which the last may have fewer."""
        code, size = self.code, self.tile_pixels
        with code.each(min(size, self.pixels)) as within:
            at = first + within
            if at.bounds[1] >= self.pixels:
                name = code.define("idx", index_text(code, at), "pixel")
                code.line(f"if ({name} >= {self.pixels}) break;")
                at = code.variable(0, self.pixels, name).index
            y, x = unflatten(at, self.geometry.shape[1:3])
            yield within, (batch, y, x)

    def block(self, batch: Index, group: Index, first: Index, column: Index, count: int) -> None:
        code = self.code
        for number, product in enumerate(self.store.products):
            with code.block():
                if isinstance(product.matrix, Chunks):
                    self.dots(number, product, (batch, group, first, column), count)
                else:
                    with self.each_pixel(batch, first) as (_, pixel):
                        self.depthwise(number, product, pixel, column, count)
        with self.each_pixel(batch, first) as (within, pixel):
            write_epilogue(code, self.store, (*pixel, group, column), count, within * BLOCK)

    def dots(self, number: int, product: Product, at: tuple[Index, ...], count: int) -> None:
        code, chunks, (batch, group, first, column) = self.code, product.matrix, at
        assert isinstance(chunks, Chunks)
        tile, source = chunks.tile, f"patch{number}"
        columns = -(-count // tile.columns) * tile.columns
        for lane in range(tile.pixels):
            code.line(f"q_fill(sums{number} + {lane * BLOCK}, 0, {4 * columns});")
        with code.each(prod(chunks.counts)) as chunk:
            corner = unflatten(chunk, chunks.counts)
            with self.each_pixel(batch, first) as (within, pixel):
                channel = group * product.depth + corner[2] * chunks.shape[2]
                if chunks.in_place:
                    row, seen = self.seen(pixel, ZERO, ZERO)
                    source = self.pointer(product, (batch, row, seen, channel))
                else:
                    self.gather(number, product, pixel, corner, channel)
                if tile.widens:
                    given = f"{index_text(code, within)}, {source}, {chunks.depth}"
                    code.line(f"q_widen_{tile.pixels}(pairs{number}, {given});")
                    source = f"pairs{number}"
            start = chunks.start(group if self.geometry.groups > 1 else batch, chunk, column)
            weights = address(code, Load(INT8, chunks.weight, start))
            given = f"{source}, {weights}, {chunks.depth}, {columns}"
            code.line(f"q_dots_{tile.pixels}(sums{number}, {given});")

    def gather(
        self, number: int, product: Product, pixel: Pixel, corner: tuple[Index, ...], channel: Index
    ) -> None:
        """Copies one chunk of what a pixel sees into the patch."""
        code, geometry, chunks = self.code, self.geometry, product.matrix
        assert isinstance(chunks, Chunks)
        rows, taps, channels = chunks.shape

        def copy(down: Index, across: Index, run: int) -> None:
            """Of `run` neighbouring taps, if they are all inside the image."""
            to = f"patch{number} + {index_text(code, (down * taps + across) * channels)}"
            row, seen = self.seen(pixel, corner[0] * rows + down, corner[1] * taps + across)
            with self.inside(row, seen, run) as (at, can_fail):
                source = self.pointer(product, (pixel[0], *at, channel))
                if last := product.depth % channels:
                    is_last = f"{index_text(code, corner[2])} == {chunks.counts[2] - 1}"
                    code.line(f"if ({is_last}) q_copy({to}, {source}, {last});")
                code.line(f"{'else ' * bool(last)}q_copy({to}, {source}, {run * channels});")
            if can_fail:
                with code.block("else"):
                    if run == 1:
                        code.line(f"q_fill({to}, {product.fill}, {channels});")
                    else:
                        with code.each(taps) as tap:
                            copy(down, tap, 1)

        with code.each(rows) as down:
            if product.image.stride(2) == channels and geometry.across.dilation == 1:
                copy(down, ZERO, taps)
            else:
                with code.each(taps) as tap:
                    copy(down, tap, 1)

    def depthwise(
        self, number: int, product: Product, pixel: Pixel, column: Index, count: int
    ) -> None:
        code, groups, across = self.code, product.matrix, self.geometry.across.size
        assert isinstance(groups, ChannelGroups)
        with code.each(self.geometry.down.size) as down, code.loop(tap := code.variable(0, across)):
            slot = f"taps{number}[{index_text(code, down * across + tap.index)}]"
            with self.inside(*self.seen(pixel, down, tap.index), 1) as (at, can_fail):
                code.line(f"{slot} = {self.pointer(product, (pixel[0], *at, column))};")
            if can_fail:
                code.line(f"else {slot} = patch{number};")
        whole, given = count - count % groups.width, f"sums{number}, taps{number}, {groups.taps}"
        for name, first, limits in (("", 0, [whole]), ("_rest", whole, [whole, count])):
            if first < limits[-1]:
                weights = address(code, Load(INT8, groups.weight, (column + first) * groups.taps))
                code.line(f"q_depthwise{name}({given}, {weights}, {', '.join(map(str, limits))});")

    def seen(self, pixel: Pixel, down: Index, across: Index) -> tuple[Index, Index]:
        """The place in the image of one tap of a pixel's window."""

        def along(window: Window, position: Index, tap: Index) -> Index:
            return position * window.stride + tap * window.dilation - window.before

        geometry = self.geometry
        return along(geometry.down, pixel[1], down), along(geometry.across, pixel[2], across)

    @contextmanager
    def inside(self, row: Index, seen: Index, run: int) -> Iterator[tuple[list[Index], bool]]:
        """A block for when `run` places of a row are in the image. Says if they may not be."""
        code, tests, at = self.code, [], []
        for index, stop in ((row, self.geometry.height), (seen, self.geometry.width - run + 1)):
            low, high = index.bounds
            if low < 0 or high >= stop:
                name = code.define("idx", index_text(code, index), "at")
                tests.append(f"{name} >= 0 && {name} < {stop}")
                index = code.variable(0, max(stop, 1), name).index
            at.append(index)
        with code.block(f"if ({' && '.join(tests)})" if tests else ""):
            yield at, bool(tests)

    def pointer(self, product: Product, at: tuple[Index, ...]) -> str:
        image = product.image
        element = substitute(image.element, dict(zip(image.variables, at, strict=True)))
        return address(self.code, element)
