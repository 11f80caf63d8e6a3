"""Rewrites the operations that have no kernel of their own into those that do.

%1 = softmax %x axis=1     ->     %1 = exp (subtract %x, (reduce %x function=maximum))
                                  %2 = divide %1, (reduce %1 function=add)
"""

import math
from dataclasses import replace

from rushlight.c.passes.legalize_int8 import FilledConvolution
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import is_transposed, matmul_by_reduction, softmax
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32, reorders

_MOST_PADDED_TAPS = 7
"""Each way in which a window overhangs the border costs code, so wider ones get real padding."""
_FEW_ROWS = 4


def legalize(program: Program) -> Program:
    return rewrite(program, _rule)


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    match operation.kind, operands:
        case kinds.Softmax(axis), [x]:
            return softmax(b, x, axis)
        case kinds.Elementwise("divide"), [x, y] if x.dtype == FLOAT32 and (n := _exact_inverse(y)):
            return b.apply("multiply", x, n)
        case kinds.Transpose(permutation), [x] if not reorders(permutation, x.shape):
            return b.reshape(x, operation.result.shape)
        case kinds.Convolution() as kind, [x, weights]:
            return _convolution(b, kind, x, weights)
        case kinds.MatMul(), [_, columns] if columns.dtype != FLOAT32:
            return None
        case kinds.MatMul(), [rows, columns] if _weights_come_first(rows, columns):
            swapped = b.matmul(_transposed(b, columns), _transposed(b, rows))
            return _transposed(b, swapped)
        case kinds.MatMul(), [rows, columns] if _is_dot_products(rows, columns):
            return matmul_by_reduction(b, rows, columns)
    return None


def _exact_inverse(divisor: Value) -> float | None:
    """The reciprocal of a power of two, or else None. Multiplying by it is exact, and faster."""
    number = float(uniform(divisor) or 0)
    fraction, exponent = math.frexp(number)
    return 1 / number if abs(fraction) == 0.5 and abs(exponent) < 126 else None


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


def _is_dot_products(rows: Value, columns: Value) -> bool:
    """A few rows by a transposed matrix, which then needs no copy, or one vector by another."""
    if is_transposed(columns):
        return rows.shape[-2] <= _FEW_ROWS
    return rows.shape[-2] == columns.shape[-1] == 1 and not columns.is_constant


def _transposed(b: Builder, matrix: Value) -> Value:
    return b.reshape(matrix, matrix.shape[::-1]) if 1 in matrix.shape else b.move_axis(matrix, 0, 1)
