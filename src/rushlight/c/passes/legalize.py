"""Rewrites the operations that have no kernel of their own into those that do.

%1 = softmax %x axis=1     ->     %1 = exp (subtract %x, (reduce %x function=maximum))
                                  %2 = divide %1, (reduce %1 function=add)
"""

from dataclasses import replace

from rushlight.c.passes.legalize_int8 import FilledConvolution
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.passes.channels_last import reorders
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32

_MOST_PADDED_TAPS = 7
"""Each way in which a window overhangs the border costs code, so wider ones get real padding."""
_FEW_ROWS = 4


def prepare(program: Program) -> Program:
    return rewrite(program, _rule)


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    match operation.kind, operands:
        case kinds.Softmax(axis), [x]:
            powers = b.apply("exp", b.apply("subtract", x, b.reduce("maximum", x, [axis])))
            return b.apply("divide", powers, b.reduce("add", powers, [axis]))
        case kinds.Transpose(permutation), [x] if not reorders(permutation, x.shape):
            return b.reshape(x, operation.result.shape)
        case kinds.Convolution() as kind, [x, weights]:
            return _convolution(b, kind, x, weights)
        case kinds.MatMul(), [_, columns] if columns.dtype != FLOAT32:
            return None
        case kinds.MatMul(), [rows, columns] if _weights_come_first(rows, columns):
            swapped = b.matmul(_transposed(b, columns), _transposed(b, rows))
            return _transposed(b, swapped)
        case kinds.MatMul(), [rows, columns] if rows.shape[-2] <= _FEW_ROWS:
            return _dot_products(b, rows, columns)
    return None


def _convolution(b: Builder, kind: kinds.Convolution, x: Value, weights: Value) -> Value | None:
    *outer, last = kind.windows
    if last.size <= _MOST_PADDED_TAPS:
        return None
    fill = kind.fill if isinstance(kind, FilledConvolution) else 0
    padded = b.pad(x, -2, last.before, last.after, fill)
    return b.emit(
        replace(kind, windows=(*outer, replace(last, before=0, after=0))), padded, weights
    )


def _weights_come_first(rows: Value, columns: Value) -> bool:
    return rows.is_constant and rows.rank == 2 and columns.shape[-1] <= _FEW_ROWS


def _transposed(b: Builder, matrix: Value) -> Value:
    return b.reshape(matrix, matrix.shape[::-1]) if 1 in matrix.shape else b.move_axis(matrix, 0, 1)


def _dot_products(b: Builder, rows: Value, columns: Value) -> Value | None:
    """A few rows by a transposed matrix: dot products read it as it lies, with no copy."""
    kind = columns.kind
    if not isinstance(kind, kinds.Transpose) or kind.permutation[-2] != columns.rank - 1:
        return None
    *batch, count, depth = rows.shape
    stored = b.move_axis(columns, -1, -2)
    stored = b.reshape(stored, (*stored.shape[:-2], 1, *stored.shape[-2:]))
    terms = b.apply("multiply", b.reshape(rows, (*batch, count, 1, depth)), stored)
    return b.reshape(b.reduce("add", terms, [-1]), terms.shape[:-1])
