"""Float functions that TOSA lacks, composed from those it has. They may use one another."""

import math
from collections.abc import Callable

from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import Scalar

_ALL_WHOLE = 2.0**23
"""Every float32 of this size or more is a whole number."""
_LARGEST_QUOTIENT = 2.0**22


def is_finite(b: Builder, x: Value) -> Value:
    return b.apply("less", b.apply("abs", x), math.inf)


def _where_less(b: Builder, x: Value, limit: Value | Scalar, *choices: Value | Scalar) -> Value:
    return b.apply("select", b.apply("less", x, limit), *choices)


def _is_negative(b: Builder, x: Value) -> Value:
    """Whether `x` is below zero, or is minus zero."""
    return b.apply("less", b.apply("add", x, b.apply("divide", 1, x)), 0)


def _copysign(b: Builder, x: Value, sign: Value) -> Value:
    size = b.apply("abs", x)
    return b.apply("select", _is_negative(b, sign), b.apply("negate", size), size)


def _trunc(b: Builder, x: Value) -> Value:
    return _where_less(b, x, 0, b.apply("ceil", x), b.apply("floor", x))


def _rint(b: Builder, x: Value) -> Value:
    size = b.apply("abs", x)
    rounded = b.apply("subtract", b.apply("add", size, _ALL_WHOLE), _ALL_WHOLE)
    return _where_less(b, size, _ALL_WHOLE, _copysign(b, rounded, x), x)


def residual(b: Builder, total: Value, x: Value, y: Value) -> Value:
    """`total - x * y`, without rounding the product: Dekker's halves multiply exactly."""

    def halves(value: Value) -> list[Value]:
        spread = b.apply("multiply", value, 4097)
        high = b.apply("subtract", spread, b.apply("subtract", spread, value))
        return [high, b.apply("subtract", value, high)]

    error = rounded = b.apply("multiply", x, y)
    for first in halves(x):
        for second in halves(y):
            error = b.apply("subtract", error, b.apply("multiply", first, second))
    return b.apply("add", b.apply("subtract", total, rounded), error)


def _fmod(b: Builder, x: Value, y: Value) -> Value:
    size, step = b.apply("abs", x), b.apply("abs", y)
    times = b.apply("rint", b.apply("divide", size, step))
    rest = residual(b, size, times, step)
    rest = _where_less(b, rest, 0, b.apply("add", rest, step), rest)
    result = _where_less(b, size, step, x, _copysign(b, rest, x))
    has_value = b.apply("and", is_finite(b, x), b.apply("less", 0, step))
    exact = b.apply("and", b.apply("less", times, _LARGEST_QUOTIENT), is_finite(b, result))
    ok = b.apply("or", exact, b.apply("not", has_value))
    message = f"in TOSA, a float remainder needs a quotient below {_LARGEST_QUOTIENT:,.0f}"
    return b.guard(result, ok, "assertion", message)


def power(b: Builder, x: Value, y: Value) -> Value:
    """`pow` for all operands, from a `pow` that takes only finite ones and a positive base."""
    size = b.apply("abs", x)
    finite = b.apply("and", is_finite(b, x), is_finite(b, y))
    plain = b.apply("and", finite, b.apply("less", 0, size))
    usual = b.apply("pow", b.apply("select", plain, size, 1), b.apply("select", plain, y, 1))
    unusual = b.apply("exp", b.apply("multiply", y, b.apply("log", size)))
    is_one = b.apply("or", b.apply("equal", y, 0), b.apply("equal", x, 1))
    infinite = b.apply("equal", b.apply("abs", y), math.inf)
    is_one = b.apply("or", is_one, b.apply("and", b.apply("equal", x, -1), infinite))
    result = b.apply("select", is_one, 1, b.apply("select", plain, usual, unusual))
    whole = _is_whole(b, y)
    odd = b.apply("and", whole, b.apply("not", _is_whole(b, b.apply("multiply", y, 0.5))))
    flips = b.apply("and", odd, _is_negative(b, x))
    complex_ = b.apply("and", b.apply("and", plain, b.apply("less", x, 0)), b.apply("not", whole))
    signed = b.apply("select", flips, b.apply("negate", result), result)
    return b.apply("select", complex_, math.nan, signed)


def _is_whole(b: Builder, x: Value) -> Value:
    return b.apply("equal", b.apply("floor", x), x)


def _bounded_power(b: Builder, base: float, x: Value) -> Value:
    number = b.apply("equal", x, x)
    bounded = b.clamp(b.apply("select", number, x, 0), -200, 200)
    return b.apply("select", number, b.apply("pow", base, bounded), x)


def _logarithm(base: int) -> Callable[[Builder, Value], Value]:
    def compose(b: Builder, x: Value) -> Value:
        near = b.apply("multiply", b.apply("log", x), 1 / math.log(base))
        whole = b.apply("floor", b.apply("add", near, 0.5))
        return b.apply("select", b.apply("equal", _bounded_power(b, base, whole), x), whole, near)

    return compose


def _expm1(b: Builder, x: Value) -> Value:
    half = b.apply("tanh", b.apply("multiply", x, 0.5))
    return b.apply("multiply", half, b.apply("add", b.apply("exp", x), 1))


def _log1p(b: Builder, x: Value) -> Value:
    total = b.apply("add", x, 1)
    lost = b.apply("divide", b.apply("subtract", x, b.apply("subtract", total, 1)), total)
    return b.apply("add", b.apply("log", total), b.apply("select", is_finite(b, lost), lost, 0))


def _cosh(b: Builder, x: Value) -> Value:
    root = b.apply("exp", b.apply("multiply", b.apply("abs", x), 0.5))
    half = b.apply("multiply", b.apply("multiply", root, 0.5), root)
    return b.apply("add", half, b.apply("divide", 0.25, half))


def _atanh(b: Builder, x: Value) -> Value:
    gap = b.apply("subtract", _log1p(b, x), _log1p(b, b.apply("negate", x)))
    return b.apply("multiply", gap, 0.5)


def _hypot(b: Builder, x: Value, y: Value) -> Value:
    x, y = b.apply("abs", x), b.apply("abs", y)
    larger = b.apply("maximum", x, y)
    ratio = b.apply("divide", b.apply("minimum", x, y), larger)
    factor = b.apply("sqrt", b.apply("add", b.apply("multiply", ratio, ratio), 1))
    result = b.apply("multiply", larger, b.apply("select", is_finite(b, ratio), factor, 1))
    infinite = b.apply("or", b.apply("equal", x, math.inf), b.apply("equal", y, math.inf))
    return b.apply("select", infinite, math.inf, result)


def _atan2(b: Builder, y: Value, x: Value) -> Value:
    abs_x, abs_y = b.apply("abs", x), b.apply("abs", y)
    ratio = b.apply("divide", b.apply("minimum", abs_x, abs_y), b.apply("maximum", abs_x, abs_y))
    on_diagonal = b.cast(b.apply("less", 0, abs_y), x.dtype)
    ratio = b.apply("select", b.apply("equal", abs_x, abs_y), on_diagonal, ratio)
    hypotenuse = b.apply("sqrt", b.apply("add", b.apply("multiply", ratio, ratio), 1))
    half = b.apply("divide", ratio, b.apply("add", hypotenuse, 1))  # the tangent of half the angle
    square, series = b.apply("multiply", half, half), b.constant(0, x.dtype)
    for odd in range(17, 0, -2):
        series = b.apply("subtract", 2 / odd, b.apply("multiply", series, square))
    angle = b.apply("multiply", series, half)
    angle = _where_less(b, abs_x, abs_y, b.apply("subtract", math.pi / 2, angle), angle)
    angle = b.apply("select", _is_negative(b, x), b.apply("subtract", math.pi, angle), angle)
    return _copysign(b, angle, y)


def _complement(b: Builder, x: Value) -> Value:
    """`sqrt(1 - x * x)`, without cancellation near one."""
    return b.apply("sqrt", b.apply("multiply", b.apply("subtract", 1, x), b.apply("add", x, 1)))


COMPOSED: dict[str, Callable[..., Value]] = {
    "trunc": _trunc,
    "rint": _rint,
    "copysign": _copysign,
    "fmod": _fmod,
    "exp2": lambda b, x: _bounded_power(b, 2, x),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "hypot": _hypot,
    "tan": lambda b, x: b.apply("divide", b.apply("sin", x), b.apply("cos", x)),
    "atan2": _atan2,
    "atan": lambda b, x: _atan2(b, x, b.full(x.shape, 1, x.dtype)),
    "asin": lambda b, x: _atan2(b, x, _complement(b, x)),
    "acos": lambda b, x: _atan2(b, _complement(b, x), x),
    "cosh": _cosh,
    "sinh": lambda b, x: b.apply("multiply", b.apply("tanh", x), _cosh(b, x)),
    "atanh": _atanh,
}
