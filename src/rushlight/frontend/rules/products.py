"""Matrix products and attention."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rushlight.frontend.rules.arithmetic import add, multiply
from rushlight.frontend.rules.movement import stretch
from rushlight.frontend.rules.quantized import moved_codes
from rushlight.frontend.rules.table import Expected, Operand, as_value, combiner_for, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.sizes import at_bounds, broadcast_shapes
from rushlight.ir.types import BOOL, FLOAT32, INT8, Array

_LONGEST_INT8_SUM = 2**31 // 128**2


def matmul(b: Builder, x: Value, y: Value) -> Value:
    """`torch.matmul`, except that a vector's missing axis stays in the result."""
    x = b.reshape(x, (1, x.size)) if x.rank == 1 else x
    y = b.reshape(y, (y.size, 1)) if y.rank == 1 else y
    if x.dtype != FLOAT32:
        rows, columns = b.reshape(x, (*x.shape, 1)), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
        sums = b.reduce(combiner_for(x.dtype, "add"), multiply(b, rows, columns), [-2])
        return b.reshape(sums, (*sums.shape[:-2], sums.shape[-1]))
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if isinstance(y.kind, kinds.Broadcast) and y.operands[0].shape[-2:] == y.shape[-2:]:
        y = y.operands[0]
    if math.prod(y.shape[:-2]) == 1:
        y = b.reshape(y, y.shape[-2:])
    else:
        y = b.broadcast(y, (*batch, *y.shape[-2:]))
    return b.matmul(b.broadcast(x, (*batch, *x.shape[-2:])), y)


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def _matmul(b: Builder, out: Expected, x: Value, y: Value, *_: Any) -> Value:
    return matmul(b, b.cast(x, out.dtype), b.cast(y, out.dtype))


@rule("_int_mm")
def _integer_matmul(b: Builder, out: Expected, x: Value, y: Value) -> Value:
    if y.dtype != INT8 or x.shape[-1] >= _LONGEST_INT8_SUM // (1 if x.dtype == INT8 else 2):
        return _matmul(b, out, x, y)
    if x.dtype == INT8:
        return b.matmul(x, y)
    return b.emit(kinds.MatMul((-128, 0)), moved_codes(b, x, -128, INT8), y)  # from uint8


@rule("linear")
def _linear(b: Builder, out: Expected, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(b, x, b.transpose(weight, range(weight.rank)[::-1]))
    return add(b, b.reshape(product, out.shape), bias) if bias else product


@rule("addmm", "addmv", "baddbmm", "addbmm")
def _add_product(
    b: Builder, out: Expected, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand
) -> Value:
    product = matmul(b, x, y)
    if x.rank == 3 and len(out.shape) == 2:
        product = b.reduce("add", product, [0])
    product = multiply(b, b.reshape(product, out.shape), as_value(b, alpha, out.dtype))
    return product if beta == 0 else add(b, product, b.cast(bias, out.dtype), beta)


@rule("_trilinear")
def _trilinear(b: Builder, out: Expected, *arguments: Any) -> Value:
    """The core of `nn.Bilinear`: three tensors, the new axes of each, and the axes to sum."""
    product = b.constant(1, out.dtype)
    for x, added in zip(arguments[:3], arguments[3:6], strict=True):
        shape = np.expand_dims(np.broadcast_to(0, x.shape), tuple(added)).shape
        product = multiply(b, product, b.reshape(x, shape))
    return b.reduce("add", product, arguments[6])


def _causal_mask(length: int, slots: int) -> Array:
    """A lower triangle whose rows are overlapping views of one vector, so it takes no memory."""
    return sliding_window_view(np.arange(length + slots) <= length, slots)[:0:-1]


@rule("scaled_dot_product_attention")
def _attention(
    b: Builder,
    out: Expected,
    query: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool = True,
) -> Value:
    if dropout:
        raise Unsupported("is not supported with dropout", "Call eval() on the model.")
    *batch, heads, length, _ = (1, 1, *out.shape)[-max(len(out.shape), 4) :]
    slots, depth = keys.shape[-2:]
    groups = math.lcm(*((1, *x.shape)[-3] for x in (keys, values)))

    def headed(x: Value, count: int, rows: int, columns: int) -> Value:
        if x.rank > 2 and x.shape[-3] not in (1, count):
            x = stretch(b, x, -3, count // x.shape[-3])
        whole = b.broadcast(x, (*batch, count, rows, columns))
        return b.reshape(whole, (math.prod(batch), count, rows, columns))

    seen = b.constant(True)
    if is_causal:
        triangle = b.constant(_causal_mask(*at_bounds([length, slots])))
        seen = b.slice(b.slice(triangle, 0, 0, length), 1, 0, slots)
    if mask and mask.dtype == BOOL:
        seen = b.apply("and", mask, seen)
    elif mask:
        seen = b.apply("select", seen, mask, -math.inf)
    return b.emit(
        kinds.Attention(1 / math.sqrt(depth or 1) if scale is None else scale),
        headed(query, heads, length, depth),
        headed(keys, groups, slots, depth),
        headed(values, groups, slots, values.shape[-1]),
        headed(seen, heads, length, slots),
    )


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    b: Builder, out: Expected, *arguments: Any, attn_mask: Value | None, scale: float | None
) -> list[Value]:
    query, keys, values, dropout, is_causal = arguments
    return [_attention(b, out, query, keys, values, attn_mask, dropout, is_causal, scale)]
