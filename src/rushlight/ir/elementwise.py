"""The one table of elementwise functions.

Operands have one shape and one type, apart from the condition of `select`. Integers wrap around.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rushlight.ir.types import Array


@dataclass(frozen=True)
class Primitive:
    """One elementwise function: the types that it takes, and its meaning in NumPy."""

    arity: int
    kinds: str
    """NumPy's letters for the types that it takes: float, integer, unsigned and bool."""
    evaluate: Callable[..., Any]
    compares: bool = False
    """Whether the result is bool, and not the type of the operands."""


def _transcendental(evaluate: Callable[..., Any], arity: int = 1) -> Primitive:
    return Primitive(arity, "f", evaluate)


def _quotient(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _rescale(x: Array, multiplier: Array, shift: Array) -> Any:
    return ((x * multiplier.astype(np.int64) >> (shift - 1)) + 1) >> 1


def _rescale_twice(x: Array, multiplier: Array, shift: Array) -> Any:
    nudge = np.where(shift > 31, np.where(x < 0, -(2**30), 2**30), 0)
    return (((x * multiplier.astype(np.int64) + nudge) >> (shift - 1)) + 1) >> 1


def _log_gamma(x: float) -> float:
    return math.inf if x <= 0 and float(x).is_integer() else math.lgamma(x)


def _shift(shift: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(a: Array, count: Array) -> Any:
        bits = 8 * a.itemsize
        within = (count >= 0) & (count < bits)
        return np.where(within, shift(a, count), shift(shift(a, bits - 1), 1))

    return evaluate


FUNCTIONS: dict[str, Primitive] = {
    "negate": Primitive(1, "fiu", np.negative),
    "abs": Primitive(1, "fiu", np.abs),
    "add": Primitive(2, "fiu", np.add),
    "subtract": Primitive(2, "fiu", np.subtract),
    "multiply": Primitive(2, "fiu", np.multiply),
    "divide": Primitive(2, "f", np.divide),
    # Both round towards zero, as C's do. An integer divided by zero gives zero.
    "quotient": Primitive(2, "iu", _quotient),
    "fmod": Primitive(2, "fiu", np.fmod),
    # `a % n` for `0 <= a < 2n`, which is all that a ring needs.
    "wrap": Primitive(2, "i", lambda a, n: np.where(a >= n, a - n, a)),
    # Both keep a NaN.
    "maximum": Primitive(2, "fiub", np.maximum),
    "minimum": Primitive(2, "fiub", np.minimum),
    "equal": Primitive(2, "fiub", np.equal, compares=True),
    "less": Primitive(2, "fiub", np.less, compares=True),
    "less_equal": Primitive(2, "fiub", np.less_equal, compares=True),
    "select": Primitive(3, "fiub", np.where),
    "not": Primitive(1, "iub", np.invert),
    "and": Primitive(2, "iub", np.bitwise_and),
    "or": Primitive(2, "iub", np.bitwise_or),
    "xor": Primitive(2, "iub", np.bitwise_xor),
    # A count outside the type's width shifts every bit out.
    "shift_left": Primitive(2, "iu", _shift(np.left_shift)),
    "shift_right": Primitive(2, "iu", _shift(np.right_shift)),
    # Divides an int32 by two to a power from 0 to 31, and rounds half up.
    "shift_round": Primitive(2, "i", lambda x, n: _rescale(x, np.full_like(x, 2), n + 1)),
    # `(x * multiplier + 2 ** (shift - 1)) >> shift` on int32, through 64 bits, as TOSA's RESCALE.
    # The multiplier is not negative, and the shift is from 2 to 62.
    "rescale": Primitive(3, "i", _rescale),
    # The same for a shift over 32, where the product's upper half decides. It takes `32 - shift`.
    "rescale_high": Primitive(3, "i", lambda x, m, n: _rescale(x, m, 32 - n)),
    # As TensorFlow Lite does, and TOSA's DOUBLE_ROUND: it rounds after 31 bits of the shift, and
    # again, half away from zero, after the rest. The multiplier is at least 2 ** 30.
    "rescale_twice": Primitive(3, "i", _rescale_twice),
    # The same for a shift over 31. It takes `31 - shift`.
    "rescale_high_twice": Primitive(3, "i", lambda x, m, n: _rescale_twice(x, m, 31 - n)),
    "floor": Primitive(1, "f", np.floor),
    "ceil": Primitive(1, "f", np.ceil),
    "trunc": Primitive(1, "f", np.trunc),
    "rint": Primitive(1, "f", np.rint),
    "copysign": Primitive(2, "f", np.copysign),
    "sigmoid": _transcendental(lambda x: 1 / (1 + np.exp(-x))),
    # From here on the names are those of C's <math.h>, which computes any that a target does not.
    "sqrt": _transcendental(np.sqrt),
    "exp": _transcendental(np.exp),
    "expm1": _transcendental(np.expm1),
    "log": _transcendental(np.log),
    "log1p": _transcendental(np.log1p),
    "exp2": _transcendental(np.exp2),
    "log2": _transcendental(np.log2),
    "log10": _transcendental(np.log10),
    "hypot": _transcendental(np.hypot, arity=2),
    "nextafter": _transcendental(np.nextafter, arity=2),
    "lgamma": _transcendental(np.vectorize(_log_gamma, otypes=[float])),
    "erfc": _transcendental(np.vectorize(math.erfc, otypes=[float])),
    "pow": _transcendental(np.power, arity=2),
    "erf": _transcendental(np.vectorize(math.erf, otypes=[float])),
    "sin": _transcendental(np.sin),
    "cos": _transcendental(np.cos),
    "tan": _transcendental(np.tan),
    "asin": _transcendental(np.arcsin),
    "acos": _transcendental(np.arccos),
    "atan": _transcendental(np.arctan),
    "atan2": _transcendental(np.arctan2, arity=2),
    "sinh": _transcendental(np.sinh),
    "cosh": _transcendental(np.cosh),
    "tanh": _transcendental(np.tanh),
    "asinh": _transcendental(np.arcsinh),
    "acosh": _transcendental(np.arccosh),
    "atanh": _transcendental(np.arctanh),
}


def identity_of(function: str, dtype: np.dtype[Any]) -> Any:
    """The value that a reduction by `add`, `multiply`, `maximum` or `minimum` starts from."""
    if function in ("add", "multiply"):
        return dtype.type(function == "multiply")
    if dtype.kind == "b":
        return dtype.type(function == "minimum")
    if dtype.kind == "f":
        return dtype.type(math.inf if function == "minimum" else -math.inf)
    return dtype.type(np.iinfo(dtype).max if function == "minimum" else np.iinfo(dtype).min)
