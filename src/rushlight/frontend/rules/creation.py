"""Tensors made from a shape or a number, and changes of type."""

import math
from typing import Any

import numpy as np
import torch

from rushlight.frontend.rules.arithmetic import clamp
from rushlight.frontend.rules.table import Expected, Operand, as_assigned, as_value, rule
from rushlight.frontend.tensors import HALVES, Unsupported
from rushlight.graph.operators import name_of
from rushlight.graph.torch_internals import pytree
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, FLOAT32, INT32, INT64, UINT8, DType


@rule("scalar_tensor")
def _filled(b: Builder, out: Expected, value: Operand) -> Value:
    return as_assigned(b, value, out.dtype, out.shape)


@rule("full", "full_like", "fill", "copy", "prims.fill")
def _fill(b: Builder, out: Expected, like: Any, value: Operand, *_: Any) -> Value:
    return _filled(b, out, value)


@rule("new_full")
def _new_full(b: Builder, out: Expected, like: Value, shape: Any, value: Operand) -> Value:
    return _filled(b, out, value)


@rule("zeros_like", "new_zeros", "zero", "empty", "empty_like", "empty_strided", "empty_permuted")
@rule("zeros", "new_empty", "new_empty_strided", "dim_order_ops._empty_dim_order")
def _zeros(b: Builder, out: Expected, *_: Any) -> Value:
    return _filled(b, out, 0)


@rule("ones", "ones_like", "new_ones")
def _ones(b: Builder, out: Expected, *_: Any) -> Value:
    return _filled(b, out, 1)


@rule("arange.start", "arange.start_step")
def _arange(b: Builder, out: Expected, start: Operand, end: Operand, step: Operand = 1) -> Value:
    steps = b.apply(
        "multiply", b.cast(b.arange(out.shape[0]), out.dtype), as_value(b, step, out.dtype)
    )
    return b.apply("add", as_value(b, start, out.dtype), steps)


rule("arange.default")(lambda b, out, end: _arange(b, out, 0, end))


@rule("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "positive")
@rule("item", "_local_scalar_dense", "resolve_conj", "resolve_neg", "conj_physical")
@rule("prims.view_of", "dim_order_ops._clone_dim_order")
def _same(b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    return x


@rule("to", "_to_copy", "type_as", "prims.convert_element_type", "dim_order_ops._to_dim_order_copy")
def _convert(b: Builder, out: Expected, x: Value, *_: Any) -> Value:
    """Rounds a cast to a 16-bit float, unless only other 16-bit operators read it.

    Those run in float32, so rounding before them would cost time and accuracy.
    """
    dtype = out.traced.dtype
    following = pytree.tree_leaves([user.meta.get("val") for user in out.node.users])
    returned = any(user.op == "output" for user in out.node.users)
    leaves = returned or any(getattr(result, "dtype", dtype) != dtype for result in following)
    if dtype not in HALVES or dtype == out.source.dtype or not leaves:
        return x
    limits, x = torch.finfo(dtype), b.cast(x, FLOAT32)
    exponent = b.apply("and", b.emit(kinds.Bitcast(INT32), x), 0x7F800000)
    binade = clamp(b, b.emit(kinds.Bitcast(FLOAT32), exponent), limits.tiny, 2.0**127)
    spacing = b.apply("multiply", binade, limits.eps)
    rounded = b.apply("multiply", b.apply("rint", b.apply("divide", x, spacing)), spacing)
    overflows = b.apply("less", limits.max, b.apply("abs", rounded))
    return b.apply("select", overflows, b.apply("multiply", x, math.inf), rounded)


@rule("_assert_tensor_metadata")
def _checked_by_export(b: Builder, out: Expected, *_: Any) -> None:
    return None


@rule("sym_size.int")
def _length(b: Builder, out: Expected, x: Value, axis: int) -> int:
    return x.shape[axis]


@rule("sym_numel")
def _size(b: Builder, out: Expected, x: Value) -> int:
    return x.size


rule("sym_stride.int")(lambda b, out, x, axis: out.sizes.size(out.source.stride(axis)))
rule("sym_is_contiguous")(lambda b, out, x, form: out.source.is_contiguous())


@rule("sym_storage_offset")
def _offset(b: Builder, out: Expected, x: Value) -> int:
    """Where it depends on data, export asks for it only to assert that it is not negative."""
    if (offset := out.sizes.known(out.source.storage_offset())) is not None:
        return offset
    if not all("assert" in name_of(user) for test in out.node.users for user in test.users):
        raise Unsupported("depends on data")
    return 0


@rule("view.dtype")
def _reinterpret(b: Builder, out: Expected, x: Value, dtype: torch.dtype) -> Value:
    """Reinterprets bits. Between widths, it splits or joins little-endian integers."""
    if dtype in HALVES or out.source.dtype in HALVES:
        raise Unsupported("reads the bits of a 16-bit float, which is computed as float32")
    old, new = x.dtype.itemsize, out.dtype.itemsize
    if x.dtype == BOOL:
        x = b.cast(x, UINT8)
    if old != new:
        narrow = min(old, new)
        shifts = b.constant(range(0, 8 * max(old, new), 8 * narrow), INT64)
        bits = b.cast(b.emit(kinds.Bitcast(_integer(old)), x), INT64)
        if new < old:
            bits = b.apply("shift_right", b.reshape(bits, (x.size, 1)), shifts)
        else:
            pieces = b.reshape(
                b.apply("and", bits, 256**old - 1), (x.size * old // new, new // old)
            )
            bits = b.reduce("add", b.apply("shift_left", pieces, shifts), [1])
        x = b.cast(bits, _integer(new))
    return x if out.dtype == BOOL else b.emit(kinds.Bitcast(out.dtype), x)


def _integer(width: int) -> DType:
    return np.dtype(f"i{width}")
