"""Folds a scale and shift per channel, such as batch norm, into the product before it.

%1 = convolution %x, weights
%2 = add %1, bias                     %1 = convolution %x, weights * scale
%3 = multiply %2, scale         ->    %2 = add %1, bias * scale + shift
%4 = add %3, shift
"""

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite, users_in
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT32, Array, compact

_ADD, _MULTIPLY = kinds.Elementwise("add"), kinds.Elementwise("multiply")


def fold_scales(program: Program) -> Program:
    users = users_in(program)

    def private(value: Value) -> bool:
        """Whether nothing else needs the product that this value is, or adds a bias to."""
        inner = value.operands[:1] if value.kind == _ADD else ()
        return all(len(users.get(v, ())) == 1 for v in (value, *inner))

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if operation.kind not in (_ADD, _MULTIPLY) or not private(operation.operands[0]):
            return None
        product, factor = operands[0], _per_channel(operands[1])
        bias = _per_channel(product.operands[1]) if product.kind == _ADD else None
        if bias is not None:
            product = product.operands[0]
        if factor is None or not has_trait(product.kind, Trait.CONTRACTION):
            return None
        assert product.operation is not None
        b.origin = product.operation.origin
        x, weights = product.operands
        if operation.kind == _ADD:
            return None if bias is None else b.apply("add", product, b.constant(bias + factor))
        if not isinstance(weights.kind, kinds.Constant) or weights.dtype != FLOAT32:
            return None
        if factor.size == 1:  # one factor is not worth a copy of the weights
            return None
        scaled = b.emit(product.operation.kind, x, b.apply("multiply", weights, b.constant(factor)))
        return scaled if bias is None else b.apply("add", scaled, b.constant(bias * factor))

    return rewrite(program, rule)


def _per_channel(value: Value) -> Array | None:
    if value.data is None or value.dtype != FLOAT32 or not value.rank:
        return None
    small = compact(value.data)
    return small.reshape(-1) if small.size == small.shape[-1] and np.isfinite(small).all() else None
