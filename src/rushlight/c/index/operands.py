"""How products and attention see their operands: as rows in memory, wherever views put them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from rushlight.c.index.expression import (
    Expression,
    Literal,
    Load,
    Variable,
    When,
    flatten,
    unflatten,
    weight,
)
from rushlight.c.index.indexer import Indexer, Indices, indices_of
from rushlight.ir import kinds
from rushlight.ir.kinds import Window
from rushlight.ir.program import Operation, Value

_POINT = Window(1)


@dataclass(frozen=True)
class Geometry:
    """Any product as a 2-D convolution. A matrix's rows are the pixels of an image one high."""

    batch: int
    height: int
    width: int
    down: Window
    across: Window
    groups: int
    columns: int
    """Results per group and pixel."""
    depthwise: bool = False
    """Whether each column reads only its own channel. There is then one group."""

    @property
    def is_padded(self) -> bool:
        return any(window.before or window.after for window in (self.down, self.across))

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """Of the result."""
        pixels = self.down.positions(self.height), self.across.positions(self.width)
        return self.batch, *pixels, self.groups, self.columns


@dataclass(frozen=True)
class View:
    """An operand's element, as a function of some variables. The last runs along a row."""

    variables: tuple[Variable, ...]
    element: Expression

    @property
    def has_rows(self) -> bool:
        return _is_row(self.element, self.variables[-1])

    def stride(self, axis: int) -> int | None:
        """How far apart neighbours along an axis lie, if always equally far."""
        if isinstance(self.element, Load):
            return self.element.position.stride(self.variables[axis])
        return 0 if isinstance(self.element, Literal) else None


def geometry_of(product: Value) -> Geometry:
    x, weights = product.operands
    kind, columns = product.kind, product.shape[-1]
    windows, groups = (
        (kind.windows, kind.groups) if isinstance(kind, kinds.Convolution) else ((), 1)
    )
    if all(window == _POINT for window in windows):
        batch = 1 if windows else prod(weights.shape[:-2])
        image = (batch, 1, prod(x.shape[:-1]) // batch, _POINT, _POINT)
    elif len(windows) == 1:
        image = (x.shape[0], 1, x.shape[1], _POINT, windows[0])
    else:
        image = (x.shape[0], x.shape[1], x.shape[2], windows[0], windows[1])
    if 1 < groups == columns == x.shape[-1]:
        return Geometry(*image, 1, columns, depthwise=True)
    return Geometry(*image, groups, columns // groups)


def image_of(product: Value, indexer: Indexer) -> View:
    """The first operand, by batch, row, pixel and channel."""
    x, geometry = product.operands[0], geometry_of(product)
    pixels = (geometry.batch, geometry.height, geometry.width)
    variables = indexer.variables((*pixels, x.shape[-1]))
    *pixel, channel = indices_of(variables)
    at = (*unflatten(flatten(pixel, pixels), x.shape[:-1]), channel)
    return View(variables, _element(x, at, indexer))


def matrix_of(product: Value, indexer: Indexer) -> View:
    """The second operand, by batch, depth and column. Depth counts taps, then channels."""
    weights = product.operands[1]
    split = weights.rank - 2 if isinstance(product.kind, kinds.MatMul) else 0
    outer, inner = weights.shape[:split], weights.shape[split:-1]
    variables = indexer.variables((prod(outer), prod(inner), weights.shape[-1]))
    batch, depth, column = indices_of(variables)
    at = (*unflatten(batch, outer), *unflatten(depth, inner), column)
    return View(variables, _element(weights, at, indexer))


def attention_operands(attention: Operation, indexer: Indexer) -> list[View]:
    """The query, keys, values and mask, each by its own four axes."""
    views: list[View] = []
    for operand in attention.operands:
        variables = indexer.variables(operand.shape)
        at = indices_of(variables)
        mask = indexer.element(operand, at) if len(views) == 3 else None
        views.append(View(variables, mask or _element(operand, at, indexer)))
    return views


def unreadable_operands(operation: Operation, indexer: Indexer) -> Iterator[Value]:
    """The operands of a product or of attention that must be stored before it can read them."""
    operands = operation.operands
    if isinstance(operation.kind, kinds.Attention):
        query, keys, values, mask = attention_operands(operation, indexer)
        readable = [
            query.has_rows,
            _is_matrix(keys),
            _is_matrix(values),
            mask.stride(-1) is not None,
        ]
    else:
        readable = [
            operands[0].is_constant or image_of(operation.result, indexer).has_rows,
            operands[1].is_constant or _is_matrix(matrix_of(operation.result, indexer)),
        ]
    return (operand for operand, ok in zip(operands, readable, strict=True) if not ok)


def _element(value: Value, at: Indices, indexer: Indexer) -> Expression:
    if value.data is not None:  # in full, however regular it is
        return Load(value.dtype, weight(value.data), flatten(at, value.shape))
    return indexer.element(value, at)


def _is_matrix(view: View) -> bool:
    return view.has_rows and view.stride(-2) is not None


def _is_row(element: Expression, along: Variable) -> bool:
    if isinstance(element, When):
        sides = (element.below, element.otherwise)
        return along not in element.index.variables and all(_is_row(side, along) for side in sides)
    return isinstance(element, Load) and (along.extent == 1 or element.position.stride(along) == 1)
