"""The innermost part of a float product: a tile of sums that stays in vector registers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from rushlight.c.index.expression import ZERO, Expression, Index, Load, substitute
from rushlight.c.index.operands import Geometry, View
from rushlight.c.kernels.code import C_TYPES, Code
from rushlight.c.kernels.elements import address, index_text, load_text
from rushlight.c.schedule.steps import Product
from rushlight.c.weights.prepacking import Panels
from rushlight.ir.types import FLOAT32

_LONGEST_PLAIN_SUM = 1024
_BLOCK = 256


@dataclass(frozen=True)
class Span:
    """`length` steps of the sum, over inputs that are consecutive in memory for each pixel."""

    starts: dict[int, Expression]
    """The first input of each pixel that takes part."""
    first: Index
    """The first row of the weights."""
    length: int
    batch: Index
    group: Index
    column: Index


class FloatTile:
    def __init__(
        self,
        code: Code,
        geometry: Geometry,
        product: Product,
        pixels: int,
        columns: int,
        array: str,
        stride: int,
    ) -> None:
        self.code, self.geometry, self.product = code, geometry, product
        self.pixels, self.columns = pixels, columns
        self.vectors = -(-columns // code.target.lanes)
        # A small tile takes its steps in turns into several sets of sums, to hide their latency.
        wanted = min(code.target.chains // (pixels * self.vectors), 4)
        steps = product.depth * geometry.across.size
        self.turns = wanted if wanted > 1 and steps >= 4 * wanted and not geometry.depthwise else 1
        self.array, self.stride = array, stride
        self.spills = steps * geometry.down.size > _LONGEST_PLAIN_SUM * self.turns
        """Whether blocks of steps are summed on their own, which keeps rounding errors small."""
        if self.spills:
            for pixel, vector in self.registers():
                code.line(f"v_store({self.slot(pixel, vector)}, v_splat(0.0f));")
        for turn in range(self.turns):
            for pixel in range(pixels):
                names = (self.sum(pixel, vector, turn) for vector in range(self.vectors))
                code.line(f"vf {', '.join(f'{name} = v_splat(0.0f)' for name in names)};")

    def sum(self, pixel: int, vector: int, turn: int) -> str:
        return f"s{pixel}{'abcdefgh'[vector]}{turn if self.turns > 1 else ''}"

    def accumulate(self, span: Span) -> None:
        code = self.code
        inputs = {
            p: code.define("f32 *", address(code, start), "p") for p, start in span.starts.items()
        }
        weights = self.weights(span)
        short = span.length <= code.target.unrolled_steps
        looped = 0 if short else span.length - span.length % self.turns
        if looped:
            step, block = code.variable(0, looped), _BLOCK * self.turns
            with ExitStack() as stack:
                if self.spills and looped > block:
                    stack.enter_context(
                        code.blocked_loop(step, self.turns, looped, [_BLOCK], self.spilled)
                    )
                else:
                    if self.spills and looped >= _BLOCK // 8:
                        stack.enter_context(self.spilled())
                    stack.enter_context(code.loop(step, self.turns))
                for turn in range(self.turns):
                    self.step(inputs, weights, step.index + turn, turn)
        for number in range(looped, span.length):
            self.step(inputs, weights, ZERO + number, number % self.turns)

    def weights(self, span: Span) -> list[tuple[str, int, int]]:
        """For each vector of columns: a pointer, an offset from it, and the stride of a step."""
        code, matrix, lanes = self.code, self.product.matrix, self.code.target.lanes
        offsets = range(0, self.columns, lanes)
        if isinstance(matrix, View):
            at = (span.batch, span.first, span.group * self.geometry.columns + span.column)
            start = substitute(matrix.element, dict(zip(matrix.variables, at, strict=True)))
            pointer = code.define("f32 *", address(code, start), "b")
            return [(pointer, offset, matrix.stride(1) or 0) for offset in offsets]
        assert isinstance(matrix, Panels)
        # Either there is a matrix for each batch, or one for each group.
        number = span.group if self.geometry.groups > 1 else span.batch
        number = number if len(matrix.weight.data) > 1 else ZERO
        dtype, found = matrix.weight.data.dtype, []
        pointers: dict[int, str] = {}
        for offset in offsets:
            panel, within = offset - offset % matrix.width, offset % matrix.width
            width = matrix.width_at(span.column.offset + offset)
            if width not in pointers:
                start = Load(
                    dtype, matrix.weight, matrix.start(number, span.column) + span.first * width
                )
                pointers[width] = code.define(f"{C_TYPES[dtype]} *", address(code, start), "b")
            found.append((pointers[width], panel * matrix.depth + within, width))
        return found

    def step(
        self, inputs: dict[int, str], weights: list[tuple[str, int, int]], step: Index, turn: int
    ) -> None:
        code, lanes = self.code, self.code.target.lanes

        def weight(vector: int) -> str:
            pointer, offset, stride = weights[vector]
            pointer = f"{pointer} + {index_text(code, step * stride + offset)}".removesuffix(" + 0")
            matrix = self.product.matrix
            if not isinstance(matrix, Panels):
                return code.define(
                    "vf", load_text(code, pointer, self.columns - vector * lanes), "v"
                )
            dtype = matrix.weight.data.dtype
            suffix = "" if dtype == FLOAT32 else f"_{C_TYPES[dtype]}"
            return code.define("vf", f"v_load{suffix}({pointer})", "v")

        def splat(pixel: int) -> str:
            return code.define("vf", f"v_splat({inputs[pixel]}[{index_text(code, step)}])", "v")

        def add(pixel: int, vector: int, a: str, b: str) -> None:
            name = self.sum(pixel, vector, turn)
            code.line(f"{name} = v_fma({a}, {b}, {name});")

        vectors = range(self.vectors)
        if self.geometry.depthwise:
            for vector in vectors:
                held, offset = weight(vector), vector * lanes
                for pixel, pointer in inputs.items():
                    own = f"{pointer} + {offset}".removesuffix(" + 0")
                    add(pixel, vector, load_text(code, own, self.columns - offset), held)
        elif len(inputs) < self.vectors:  # hold whichever of the two needs fewer registers
            splats = {pixel: splat(pixel) for pixel in inputs}
            for vector in vectors:
                held = weight(vector)
                for pixel in inputs:
                    add(pixel, vector, splats[pixel], held)
        else:
            rows = [weight(vector) for vector in vectors]
            for pixel in inputs:
                held = splat(pixel)
                for vector in vectors:
                    add(pixel, vector, held, rows[vector])

    def registers(self) -> list[tuple[int, int]]:
        return [(pixel, vector) for pixel in range(self.pixels) for vector in range(self.vectors)]

    def slot(self, pixel: int, vector: int) -> str:
        return f"{self.array} + {pixel * self.stride + vector * self.code.target.lanes}"

    @contextmanager
    def spilled(self) -> Iterator[None]:
        yield
        self.store()
        for pixel, vector in self.registers():
            for turn in range(self.turns):
                self.code.line(f"{self.sum(pixel, vector, turn)} = v_splat(0.0f);")

    def store(self) -> None:
        for pixel, vector in self.registers():
            total, slot = self.sum(pixel, vector, 0), self.slot(pixel, vector)
            for turn in range(1, self.turns):
                total = f"v_add({total}, {self.sum(pixel, vector, turn)})"
            if self.spills:
                total = f"v_add(v_load({slot}), {total})"
            self.code.line(f"v_store({slot}, {total});")
