"""Folds a scale and shift per channel, such as batch norm, into the product before it.

%1 = convolution %x, weights
%2 = add %1, bias                     %1 = convolution %x, weights * scale
%3 = multiply %2, scale         ->    %2 = add %1, bias * scale + shift
%4 = add %3, shift
"""

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.batch_norm import fold_affine
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite, users_in
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT32, compact

_ADD, _MULTIPLY = kinds.Elementwise("add"), kinds.Elementwise("multiply")


def fold_scales(program: Program) -> Program:
    users = users_in(program)

    def has_one_reader(value: Value) -> bool:
        """Whether the value has one reader, and so has the product that it adds a bias to."""
        inner = value.operands[:1] if value.kind == _ADD else ()
        return all(len(users.get(v, ())) == 1 for v in (value, *inner))

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if operation.kind not in (_ADD, _MULTIPLY) or not has_one_reader(operation.operands[0]):
            return None
        product, factor = operands[0], _per_channel(b, operands[1])
        bias = _per_channel(b, product.operands[1]) if product.kind == _ADD else None
        layer = (product.operands[0] if bias else product).operation
        if not factor or not layer or not has_trait(layer.kind, Trait.CONTRACTION):
            return None
        b.origin, (x, weights) = layer.origin, layer.operands
        if operation.kind == _ADD:
            return bias and b.apply("add", layer.result, b.apply("add", bias, factor))
        if not isinstance(weights.kind, kinds.Constant) or factor.size == 1:
            return None  # one factor is not worth a copy of the weights
        weights, bias = fold_affine(b, weights, bias, factor, None)
        scaled = b.emit(layer.kind, x, weights)
        return b.apply("add", scaled, bias) if bias else scaled

    return rewrite(program, rule)


def _per_channel(b: Builder, value: Value) -> Value | None:
    """A finite float constant that varies only along its last axis, as a vector."""
    if value.data is None or value.dtype != FLOAT32 or not value.rank:
        return None
    small = compact(value.data)
    is_vector = small.size == small.shape[-1] and np.isfinite(small).all()
    return b.constant(small.reshape(-1)) if is_vector else None
