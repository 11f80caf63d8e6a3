"""How GEMMs and attention see their operands: as rows in memory, wherever views put them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from rushlight.c.index.expression import (
    Expression,
    Index,
    Indices,
    Literal,
    Load,
    Variable,
    When,
    flatten,
    substitute,
    unflatten,
    weight,
)
from rushlight.c.index.indexer import Indexer, indices_of
from rushlight.c.passes.winograd import WinogradConvolution
from rushlight.ir import kinds
from rushlight.ir.kinds import Window
from rushlight.ir.program import Operation, Value

_POINT = Window(1)
_MANY_QUERIES = 256


@dataclass(frozen=True)
class Geometry:
    """Any GEMM as a 2-D convolution. The rows of a matrix are the pixels of an input one high."""

    batch: int
    height: int
    width: int
    y_window: Window
    x_window: Window
    groups: int
    columns: int
    """The output channels of one group."""
    depthwise: bool = False
    """Whether each column reads only its own channel. There is then one group."""
    winograd: bool = False
    """Whether it is computed in squares of 2 by 2 pixels, from transformed inputs."""

    @property
    def taps(self) -> int:
        return self.y_window.size * self.x_window.size

    @property
    def is_padded(self) -> bool:
        return any(window.before or window.after for window in (self.y_window, self.x_window))

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """The result's batch, height, width, groups and columns."""
        pixels = self.y_window.positions(self.height), self.x_window.positions(self.width)
        return self.batch, *pixels, self.groups, self.columns

    @property
    def grid(self) -> tuple[int, int]:
        """The result's height and width, in squares for Winograd's method."""
        height, width = self.shape[1:3]
        return (-(-height // 2), -(-width // 2)) if self.winograd else (height, width)

    def flattened(self) -> "Geometry":
        """The grid as one row, with no window."""
        return replace(self, height=1, width=prod(self.grid), y_window=_POINT, x_window=_POINT)


@dataclass(frozen=True)
class OperandView:
    """An operand's element, as a function of some variables. The last runs along a row."""

    variables: tuple[Variable, ...]
    element: Expression

    @property
    def has_rows(self) -> bool:
        return _is_row(self.element, self.variables[-1])

    def at(self, *indices: Index) -> Expression:
        return substitute(self.element, dict(zip(self.variables, indices, strict=True)))

    def stride(self, axis: int) -> int | None:
        """How far apart neighbours along an axis lie, if always equally far."""
        if isinstance(self.element, Load):
            return self.element.position.stride(self.variables[axis])
        return 0 if isinstance(self.element, Literal) else None


def geometry_of(gemm: Value) -> Geometry:
    x, weights, *_ = gemm.operands
    kind, columns = gemm.kind, gemm.shape[-1]
    windows, groups = (
        (kind.windows, kind.groups) if isinstance(kind, kinds.Convolution) else ((), 1)
    )
    if all(window == _POINT for window in windows):
        batch = 1 if windows else prod(weights.shape[:-2])
        layout = (batch, 1, prod(x.shape[:-1]) // batch, _POINT, _POINT)
    elif len(windows) == 1:
        layout = (x.shape[0], 1, x.shape[1], _POINT, windows[0])
    else:
        layout = (x.shape[0], x.shape[1], x.shape[2], windows[0], windows[1])
    if 1 < groups == columns == x.shape[-1]:
        return Geometry(*layout, 1, columns, depthwise=True)
    return Geometry(
        *layout, groups, columns // groups, winograd=isinstance(kind, WinogradConvolution)
    )


def input_of(gemm: Value, indexer: Indexer, number: int = 0) -> OperandView:
    """The first operand, or one that is shaped like it, by batch, row, pixel and channel."""
    x, geometry = gemm.operands[number], geometry_of(gemm)
    pixels = (geometry.batch, geometry.height, geometry.width)
    variables = indexer.variables((*pixels, x.shape[-1]))
    *pixel, channel = indices_of(variables)
    at = (*unflatten(flatten(pixel, pixels), x.shape[:-1]), channel)
    return OperandView(variables, _element(x, at, indexer))


def companions_of(gemm: Value, indexer: Indexer) -> tuple[OperandView, ...]:
    """The operands that describe blocks of the first one."""
    return tuple(input_of(gemm, indexer, number) for number in range(2, len(gemm.operands)))


def matrix_of(gemm: Value, indexer: Indexer) -> OperandView:
    """The second operand, by batch, depth and column. Depth counts taps, then channels."""
    weights = gemm.operands[1]
    split = weights.rank - 2 if isinstance(gemm.kind, kinds.MatMul) else 0
    outer, inner = weights.shape[:split], weights.shape[split:-1]
    variables = indexer.variables((prod(outer), prod(inner), weights.shape[-1]))
    batch, depth, column = indices_of(variables)
    at = (*unflatten(batch, outer), *unflatten(depth, inner), column)
    return OperandView(variables, _element(weights, at, indexer))


def attention_operands(attention: Operation, indexer: Indexer) -> list[OperandView]:
    """The query, keys, values and mask, each by its own four axes."""
    views: list[OperandView] = []
    for operand in attention.operands:
        variables = indexer.variables(operand.shape)
        at = indices_of(variables)
        mask = indexer.element(operand, at) if len(views) == 3 else None
        views.append(OperandView(variables, mask or _element(operand, at, indexer)))
    return views


def unreadable_operands(operation: Operation, indexer: Indexer) -> Iterator[Value]:
    """The operands of a GEMM or of attention that must be stored before it can read them."""
    operands = operation.operands
    if isinstance(operation.kind, kinds.Attention):
        query, keys, values, mask = attention_operands(operation, indexer)
        readable = [
            query.has_rows,
            *(_is_matrix(each) and not _is_worth_packing(each, query) for each in (keys, values)),
            mask.stride(-1) is not None,
        ]
    else:
        readable = [
            operands[0].is_constant or _is_readable_input(operation.result, indexer),
            operands[1].is_constant or _is_matrix(matrix_of(operation.result, indexer)),
            *(view.has_rows for view in companions_of(operation.result, indexer)),
        ]
    return (operand for operand, ok in zip(operands, readable, strict=True) if not ok)


def _element(value: Value, at: Indices, indexer: Indexer) -> Expression:
    if value.data is not None:  # stored in full, since the kernel needs rows in memory
        return Load(value.dtype, weight(value.data), flatten(at, value.shape))
    return indexer.element(value, at)


def _is_readable_input(gemm: Value, indexer: Indexer) -> bool:
    """Winograd's transform also needs constant strides between pixels and between rows."""
    view = input_of(gemm, indexer)
    if geometry_of(gemm).winograd:
        return _is_matrix(view) and view.stride(-3) is not None
    return view.has_rows


def _is_worth_packing(slots: OperandView, query: OperandView) -> bool:
    """Whether to copy interleaved heads apart. Their rows share few cache sets, which is slow."""
    queries, (count, length) = query.variables[2].extent, (v.extent for v in slots.variables[2:])
    return slots.stride(2) != length and queries >= max(_MANY_QUERIES, count // 2)


def _is_matrix(view: OperandView) -> bool:
    return view.has_rows and view.stride(-2) is not None


def _is_row(element: Expression, along: Variable) -> bool:
    if isinstance(element, When):
        sides = (element.below, element.otherwise)
        return along not in element.index.variables and all(_is_row(side, along) for side in sides)
    return isinstance(element, Load) and (along.extent == 1 or element.position.stride(along) == 1)
