"""Single float64 numbers, in which the arithmetic of a model's Python floats arrives.

Tensors of float64 are not supported. A Python float needs the precision, since it may count for
hours or be compared exactly, and one number a call is cheap even without the hardware.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from rushlight.graph.operators import name_of
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, FLOAT64, INT64

_EXPONENT_BITS = 6
"""A whole exponent of up to so many bits is taken by repeated squaring."""


def _remainder(b: Builder, x: Value, y: Value) -> Value:
    """Python's `%`, whose result has the sign of the divisor."""
    rest = b.apply("fmod", x, y)
    signs_differ = b.apply("less", b.apply("multiply", rest, y), 0)
    return b.apply("select", signs_differ, b.apply("add", rest, y), rest)


def _floor_divide(b: Builder, x: Value, y: Value) -> Value:
    return _round(b, b.apply("divide", b.apply("subtract", x, _remainder(b, x, y)), y))


def _round(b: Builder, x: Value) -> Value:
    """Rounds half to even, by adding and subtracting a number too large to have a fraction."""
    shift = b.apply("select", b.apply("less", x, 0), b.constant(-(2.0**52), FLOAT64), 2.0**52)
    rounded = b.apply("subtract", b.apply("add", x, shift), shift)
    return b.apply("select", b.apply("less", b.apply("abs", x), 2.0**52), rounded, x)


def _power(b: Builder, x: Value, y: Value) -> Value:
    """Computes `x ** y` without `pow`, which a bare-metal toolchain may lack."""
    if y.data is not None and y.data in (0.5, 2):
        return b.apply("sqrt", x) if y.data == 0.5 else b.apply("multiply", x, x)
    size = b.apply("exp", b.apply("multiply", y, b.apply("log", b.apply("abs", x))))
    is_even = b.apply("equal", b.apply("fmod", y, 2), 0)
    is_positive = b.apply("or", is_even, b.apply("less_equal", b.constant(0, FLOAT64), x))
    signed = b.apply("select", is_positive, size, b.apply("negate", size))
    left, square, product = b.apply("abs", y), x, b.constant(1, FLOAT64)
    for _ in range(_EXPONENT_BITS):  # so that 2.0 ** 3 is exactly 8, and not just under it
        is_odd = b.apply("equal", b.apply("fmod", left, 2), 1)
        product = b.apply("select", is_odd, b.apply("multiply", product, square), product)
        square, left = (
            b.apply("multiply", square, square),
            b.apply("floor", b.apply("multiply", left, 0.5)),
        )
    inverse = b.apply("divide", b.constant(1, FLOAT64), product)
    whole = b.apply("select", b.apply("less", y, 0), inverse, product)
    is_small_and_whole = b.apply(
        "and", b.apply("equal", left, 0), b.apply("equal", b.apply("floor", y), y)
    )
    return b.apply("select", is_small_and_whole, whole, signed)


def _apply(function: str, b: Builder, *operands: Value) -> Value:
    return b.apply(function, *operands)


_SAME_NAMES = (
    "abs",
    "add",
    "ceil",
    "cos",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "sin",
    "sqrt",
    "trunc",
)
_RENAMED = {
    "div": "divide",
    "eq": "equal",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "neg": "negate",
    "sub": "subtract",
}
_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_apply, name) for name in _SAME_NAMES},
    **{name: partial(_apply, function) for name, function in _RENAMED.items()},
    **dict.fromkeys(("clone", "item", "scalar_tensor"), lambda b, x: x),
    "copy": lambda b, old, new: new,
    "floor_divide": _floor_divide,
    "ge": lambda b, x, y: b.apply("less_equal", y, x),
    "gt": lambda b, x, y: b.apply("less", y, x),
    "ne": lambda b, x, y: b.apply("not", b.apply("equal", x, y)),
    "pow": _power,
    "remainder": _remainder,
    "round": _round,
}


def is_double(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dtype is torch.float64 and item.ndim == 0
    return isinstance(item, Value) and item.dtype == FLOAT64


def lower_double(b: Builder, node: Node, args: Any) -> Value | None:
    """The result of an operator on single float64 numbers, or None for any other call."""
    name, traced = name_of(node).removeprefix("aten::"), node.meta.get("val")
    has_double = any(isinstance(each, Value) and is_double(each) for each in args)
    if name == "_to_copy" and has_double and traced.dtype is torch.int64:  # type: ignore[union-attr]
        return b.cast(args[0], INT64)
    starts_one = name == "scalar_tensor" and is_double(traced)
    has_options = name not in ("clone", "scalar_tensor") and node.kwargs
    if name not in _RULES or has_options or not (starts_one or has_double):
        return None
    if any(getattr(each, "shape", ()) != () for each in args):
        return None
    operands = (
        b.cast(each, FLOAT64) if isinstance(each, Value) else b.constant(float(each), FLOAT64)
        for each in args
    )
    return _RULES[name](b, *operands)


def narrowed(b: Builder, item: Any) -> Any:
    """A Python float joins a float32 tensor as float32."""
    return b.cast(item, FLOAT32) if isinstance(item, Value) and is_double(item) else item
