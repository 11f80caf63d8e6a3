"""Rewrites int8 GEMMs into what microkernels compute: constant weights, and no zero points.

%1 = mat_mul %x, weights zero_points=(3, 0)        %1 = mat_mul %x, weights
%2 = add %1, bias                            ->    %2 = add %1, (bias - 3 * sum(weights))
%3 = rescale %2, multipliers, 40                   %3 = rescale_high %2, multipliers, -8
"""

from dataclasses import dataclass

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import saturate
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import INT8, INT32, compact

_HIGH_FORMS = {"rescale": ("rescale_high", 32), "rescale_twice": ("rescale_high_twice", 31)}
"""The faster form of each rescale, and how many low bits of the product it drops."""


@dataclass(frozen=True)
class FilledConvolution(kinds.Convolution):
    """Its zero point has moved into the bias, so its padding must hold that code and not zero."""

    fill: int = 0


def legalize_int8(program: Program) -> Program:
    has_codes = any(
        v.dtype in CODE_TYPES for op in program.walk() for v in (*op.operands, *op.results)
    )
    return rewrite(program, _rule) if has_codes else program


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    match operation.kind, operands:
        case kinds.MatMul((first, second)), [x, y] if x.dtype == INT8:
            if y.data is None or second:
                return _as_reduction(b, x, first, y, second)
            return _subtract_zero_point(
                b, b.matmul(x, y), first, y.data.sum(-2, INT32, keepdims=True)
            )
        case kinds.Convolution(zero_point=zero) as kind, [x, y] if x.dtype == INT8:
            assert y.data is not None
            sums = b.emit(FilledConvolution(kind.windows, kind.groups, fill=zero), x, y)
            return _subtract_zero_point(
                b, sums, zero, y.data.reshape(-1, y.shape[-1]).sum(0, INT32)
            )
        case kinds.Elementwise("add"), [x, y] if x.kind == operation.kind and x.dtype == INT32:
            if y.data is not None and x.operands[1].data is not None:
                return b.apply("add", x.operands[0], b.apply("add", x.operands[1], y))
        case kinds.Elementwise(function), _ if function in _HIGH_FORMS:
            return _rescale(b, function, *operands)
        case kinds.Requantize() as kind, _:
            return saturate(b, _rescale(b, kind.function, *operands), kind)
    return None


def _rescale(b: Builder, function: str, x: Value, multiplier: Value, shift: Value) -> Value:
    high, bits = _HIGH_FORMS[function]
    if shift.data is not None and compact(shift.data).min() > bits:
        return b.apply(high, x, multiplier, b.apply("subtract", bits, shift))
    return b.apply(function, x, multiplier, shift)


def _subtract_zero_point(
    b: Builder, sums: Value, zero_point: int, totals: np.typing.ArrayLike
) -> Value:
    return b.apply("add", sums, b.apply("multiply", b.constant(totals), -zero_point))


def _as_reduction(b: Builder, x: Value, first: int, y: Value, second: int) -> Value:
    """Each operand is widened after it is repeated, so that neither is ever stored wide."""
    shape = (*x.shape, y.shape[-1])
    rows, columns = b.reshape(x, (*x.shape, 1)), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    factors = (
        b.apply("subtract", b.cast(b.broadcast(codes, shape), INT32), zero)
        for codes, zero in ((rows, first), (columns, second))
    )
    sums = b.reduce("add", b.apply("multiply", *factors), [-2])
    return b.reshape(sums, (*x.shape[:-1], y.shape[-1]))
