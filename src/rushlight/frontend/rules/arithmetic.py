"""Arithmetic, comparisons and logic, with PyTorch's type promotion."""

import math
import re
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from rushlight.frontend.rules.table import Expected, Operand, as_value, pointwise, rule
from rushlight.frontend.tensors import element_type
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.simplify import uniform
from rushlight.ir.types import BOOL, FLOAT32, INT32, INT64, DType

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 hypot lgamma "
    "log log10 log1p log2 maximum minimum nextafter sigmoid sin sinh sqrt tan tanh"
)
_EXPORTS_WORDING = re.compile(r"^Runtime assertion failed for expression (.*) on node .*$")
_RENAMED = {
    "negate": ["neg", "_neg_view"],
    "maximum": ["max.other", "clamp_min"],
    "minimum": ["min.other", "clamp_max"],
    "not": ["bitwise_not"],
    "and": ["bitwise_and", "__and__"],
    "or": ["bitwise_or", "__or__"],
    "xor": ["bitwise_xor", "__xor__"],
    "shift_left": ["bitwise_left_shift", "__lshift__"],
    "shift_right": ["bitwise_right_shift", "__rshift__"],
}


def _apply(function: str, b: Builder, *operands: Value) -> Value:
    return b.apply(function, *operands)


for _function in _SAME_NAME.split():
    pointwise(_function)(partial(_apply, _function))
for _function, _names in _RENAMED.items():
    pointwise(*_names)(partial(_apply, _function))


# ---- Sums and products ----


@pointwise("add")
def add(b: Builder, x: Value, y: Value, alpha: Operand = 1) -> Value:
    scaled = multiply(b, y, as_value(b, alpha, y.dtype))
    return b.apply("or" if x.dtype == BOOL else "add", x, scaled)


@rule("sym_sum")
def _sum_of_numbers(b: Builder, out: Expected, *given: Operand | Sequence[Operand]) -> Value:
    terms = [term for each in given for term in (each if isinstance(each, Sequence) else [each])]
    return reduce(partial(add, b), (as_value(b, term, out.dtype) for term in terms))


@pointwise("sub")
def _subtract(b: Builder, x: Value, y: Value, alpha: Operand = 1) -> Value:
    return b.apply("subtract", x, multiply(b, y, as_value(b, alpha, y.dtype)))


@pointwise("rsub")
def _subtract_from(b: Builder, x: Value, y: Value, alpha: Operand = 1) -> Value:
    return _subtract(b, y, x, alpha)


@pointwise("mul")
def multiply(b: Builder, x: Value, y: Value) -> Value:
    return b.apply("and" if x.dtype == BOOL else "multiply", x, y)


@pointwise("abs")
def _abs(b: Builder, x: Value) -> Value:
    return x if x.dtype == BOOL else b.apply("abs", x)


@pointwise("sign", "sgn")
def sign(b: Builder, x: Value) -> Value:
    if x.dtype == BOOL:
        return x
    above, below = (b.cast(b.apply("less", *pair), x.dtype) for pair in ((0, x), (x, 0)))
    return b.apply("subtract", above, below)


@pointwise("angle")
def _angle(b: Builder, x: Value) -> Value:
    return b.apply(
        "select",
        is_nan(b, x),
        x,
        b.apply("multiply", b.cast(b.apply("less", x, 0), x.dtype), math.pi),
    )


# ---- Division ----


@pointwise("div", "true_divide")
def _divide(b: Builder, x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(b, x, y)
    if x.dtype != FLOAT32:
        return b.apply("quotient", x, _divisor(b, y))
    exact = b.apply("divide", x, y)
    return b.apply("trunc", exact) if rounding_mode else exact


@pointwise("floor_divide")
def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    y = _divisor(b, y)
    rest = b.apply("fmod", x, y)
    borrow = b.cast(_signs_differ(b, rest, y), x.dtype)
    if x.dtype != FLOAT32:
        return b.apply("subtract", b.apply("quotient", x, y), borrow)
    # Flooring `x / y` would be off by one wherever the division rounds up to a whole number.
    whole = b.apply("rint", b.apply("divide", b.apply("subtract", x, rest), y))
    exact = b.apply("divide", x, y)
    floored = b.apply("copysign", b.apply("subtract", whole, borrow), exact)
    return b.apply("select", b.apply("equal", y, 0), exact, floored)


@pointwise("fmod")
def _fmod(b: Builder, x: Value, y: Value) -> Value:
    return b.apply("fmod", x, _divisor(b, y))


@pointwise("remainder")
def remainder(b: Builder, x: Value, y: Value) -> Value:
    rest = _fmod(b, x, y)
    return b.apply("select", _signs_differ(b, rest, y), b.apply("add", rest, y), rest)


def _divisor(b: Builder, y: Value) -> Value:
    if y.dtype == FLOAT32:
        return y
    return b.guard(y, b.cast(y, BOOL), "division", "integer division by zero")


def _signs_differ(b: Builder, rest: Value, y: Value) -> Value:
    negative = b.apply("less", y, 0)
    return b.apply("select", negative, b.apply("less", 0, rest), b.apply("less", rest, 0))


@pointwise("reciprocal")
def _reciprocal(b: Builder, x: Value) -> Value:
    return b.apply("divide", 1, x)


# ---- Powers ----


@pointwise("rsqrt")
def rsqrt(b: Builder, x: Value) -> Value:
    return b.apply("divide", 1, b.apply("sqrt", x))


@pointwise("square")
def square(b: Builder, x: Value) -> Value:
    return multiply(b, x, x)


@pointwise("pow")
def power(b: Builder, x: Value, exponent: Value) -> Value:
    fixed = None if exponent.rank else uniform(exponent)
    if fixed in (0.5, -0.5):
        return b.apply("sqrt", x) if fixed == 0.5 else rsqrt(b, x)
    if fixed in range(9):
        return _whole_power(b, x, int(fixed or 0))
    if x.dtype == BOOL:
        return b.apply("or", x, b.apply("not", exponent))
    if x.dtype != FLOAT32:
        return _integer_power(b, x, exponent)
    if fixed in (-1, -2):
        return _reciprocal(b, x if fixed == -1 else square(b, x))
    return b.apply("pow", x, exponent)


def _whole_power(b: Builder, x: Value, exponent: int) -> Value:
    if not exponent:
        return b.full(x.shape, 1, x.dtype)
    even = _whole_power(b, square(b, x), exponent // 2)
    return multiply(b, even, x) if exponent % 2 else even


def _integer_power(b: Builder, x: Value, exponent: Value) -> Value:
    def step(_: Value, product: Value, base: Value, bits: Value) -> list[Value]:
        factor = b.apply("select", b.cast(b.apply("and", bits, 1), BOOL), base, 1)
        return [multiply(b, product, factor), square(b, base), b.apply("shift_right", bits, 1)]

    shape = np.broadcast_shapes(x.shape, exponent.shape)
    starts = [b.full(shape, 1, x.dtype), b.broadcast(x, shape), b.broadcast(exponent, shape)]
    product = b.repeat(8 * x.dtype.itemsize, starts, step)[0]
    unit = b.apply("equal", b.apply("abs", x), 1)
    return b.apply("select", b.apply("or", unit, b.apply("less_equal", 0, exponent)), product, 0)


# ---- Rounding and limits ----


def _round(function: str, b: Builder, out: Expected, x: Value, decimals: int | None = 0) -> Value:
    if x.dtype != FLOAT32:
        return x
    decimals = decimals or 0
    there, back = ("multiply", "divide") if decimals >= 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return b.apply(back, b.apply(function, b.apply(there, x, scale)), scale)


for _name in ("floor", "ceil", "trunc", "round"):
    rule(_name)(partial(_round, "rint" if _name == "round" else _name))


@pointwise("clamp", "clip", "hardtanh")
def clamp(b: Builder, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else b.apply("maximum", x, low)
    return x if high is None else b.apply("minimum", x, high)


def _ignoring_nan(function: str, b: Builder, x: Value, y: Value) -> Value:
    either = b.apply("select", is_nan(b, y), x, b.apply(function, x, y))
    return b.apply("select", is_nan(b, x), y, either)


pointwise("fmax")(partial(_ignoring_nan, "maximum"))
pointwise("fmin")(partial(_ignoring_nan, "minimum"))


# ---- Comparisons and logic ----


def common_type(*operands: Operand) -> DType:
    """Tensors outrank those of rank 0 and those outrank numbers, but for a higher category."""

    def standing(x: Operand) -> tuple[int, int]:
        kind = (x.dtype if isinstance(x, Value) else np.asarray(x).dtype).kind
        return {"b": 0, "f": 2}.get(kind, 1), min(x.rank, 1) if isinstance(x, Value) else -1

    highest = max(map(standing, operands))
    deciding = [x.dtype for x in operands if isinstance(x, Value) and standing(x) == highest]
    return reduce(np.promote_types, deciding) if deciding else (BOOL, INT64, FLOAT32)[highest[0]]


def _compare(function: str, b: Builder, out: Expected, x: Operand, y: Operand) -> Value:
    for traced in (source.meta["val"] for source in out.node.all_input_nodes):
        if getattr(traced, "ndim", 0):
            element_type(traced.dtype)  # narrowing a float64 constant could change the answer
    dtype = common_type(x, y)
    return b.apply(function, as_value(b, x, dtype), as_value(b, y, dtype))


rule("eq")(partial(_compare, "equal"))
rule("lt")(partial(_compare, "less"))
rule("le")(partial(_compare, "less_equal"))
rule("ne")(lambda b, out, x, y: b.apply("not", _compare("equal", b, out, x, y)))
rule("gt")(lambda b, out, x, y: _compare("less", b, out, y, x))
rule("ge")(lambda b, out, x, y: _compare("less_equal", b, out, y, x))
for _function in ("not", "and", "or", "xor"):
    pointwise(f"logical_{_function}")(partial(_apply, _function))


def is_nan(b: Builder, x: Value) -> Value:
    return b.apply("not", b.apply("equal", x, x))


def magnitude(b: Builder, x: Value) -> Value:
    return b.apply("abs", b.cast(x, FLOAT32))


rule("isnan")(lambda b, out, x: is_nan(b, x))
rule("isinf")(lambda b, out, x: b.apply("equal", magnitude(b, x), math.inf))
rule("isfinite")(lambda b, out, x: b.apply("less", magnitude(b, x), math.inf))


@rule("signbit")
def _signbit(b: Builder, out: Expected, x: Value) -> Value:
    bits = b.emit(kinds.Bitcast(INT32), x) if x.dtype == FLOAT32 else x
    return b.apply("less", bits, 0)


@rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def where(b: Builder, out: Expected, condition: Operand, x: Operand, y: Operand) -> Value:
    choices = (as_value(b, choice, out.dtype) for choice in (x, y))
    return b.apply("select", as_value(b, condition, BOOL), *choices)


@rule("masked_fill")
def _masked_fill(b: Builder, out: Expected, x: Value, mask: Value, value: Operand) -> Value:
    return where(b, out, mask, value, x)


@rule("_assert_scalar", "_assert_async", "_functional_assert_async", "_functional_assert_scalar")
def _assert(b: Builder, out: Expected, holds: Operand, message: str = "", *token: Any) -> Any:
    ok = as_value(b, holds, BOOL)
    message = _EXPORTS_WORDING.sub(r"a number from item() breaks the condition \1", message)
    b.guard(ok, ok, "assertion", message or "an assertion failed")
    return next(iter(token), None)


@rule("sym_constrain_range", "sym_constrain_range_for_size")
def _constrain(b: Builder, out: Expected, x: Operand, **limits: int | None) -> None:
    for name, order in (("min", 1), ("max", -1)):
        if (limit := limits[name]) is not None:
            ok = b.apply("less_equal", *(limit, as_value(b, x, INT64))[::order])
            _assert(b, out, ok, f"a number lies beyond its {name} of {limit}")
