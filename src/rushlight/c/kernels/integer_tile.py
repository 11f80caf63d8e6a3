"""The innermost part of an int8 product, in portable C."""

from rushlight.c.expression import ZERO, Load, substitute
from rushlight.c.kernels.code import Code
from rushlight.c.kernels.elements import address, scalar
from rushlight.c.kernels.float_tile import Span
from rushlight.c.operands import Geometry
from rushlight.c.packing import Panels
from rushlight.c.steps import Product
from rushlight.ir.types import INT8


class IntegerTile:
    def __init__(
        self, code: Code, geometry: Geometry, product: Product, pixels: int, columns: int
    ) -> None:
        self.code, self.geometry, self.product = code, geometry, product
        self.pixels, self.columns = pixels, columns
        code.line(f"i32 s[{pixels}][{columns}] = {{{{0}}}};")

    def accumulate(self, span: Span) -> None:
        code, matrix = self.code, self.product.matrix
        first, second = self.product.zero_points or (0, 0)
        inputs = {p: code.define("i8 *", address(code, at), "p") for p, at in span.starts.items()}
        width = matrix.width if isinstance(matrix, Panels) else self.columns
        for offset in range(0, self.columns, width):
            step, column = (
                code.variable(0, span.length),
                code.variable(0, min(width, self.columns - offset)),
            )
            with code.loop(step), code.loop(column):
                row = span.first + step.index
                if isinstance(matrix, Panels):
                    number = span.group if self.geometry.groups > 1 else span.batch
                    start = matrix.start(
                        number if len(matrix.weight.data) > 1 else ZERO, span.column + offset
                    )
                    place = (
                        start + row * matrix.width_at(span.column.offset + offset) + column.index
                    )
                    weight = scalar(code, Load(INT8, matrix.weight, place))
                else:
                    at = (
                        span.batch,
                        row,
                        span.group * self.geometry.columns + span.column + column.index,
                    )
                    weight = scalar(
                        code,
                        substitute(matrix.element, dict(zip(matrix.variables, at, strict=True))),
                    )
                own = f"{offset} + {code.recall(column)}"
                for pixel, pointer in inputs.items():
                    x = f"{pointer}[{own if self.geometry.depthwise else code.recall(step)}]"
                    code.line(f"s[{pixel}][{own}] += ({x} - ({first})) * ({weight} - ({second}));")

    def store(self, array: str, stride: int) -> None:
        for pixel in range(self.pixels):
            self.code.line(f"copy_bytes({array} + {pixel * stride}, s[{pixel}], sizeof s[0]);")
