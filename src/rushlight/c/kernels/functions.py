"""How C spells each elementwise function. One that is not named here comes from <math.h>."""

import math
from collections.abc import Sequence

import numpy as np

from rushlight.c.index.expression import Apply, Expression, Literal
from rushlight.c.kernels.code import C_TYPES
from rushlight.ir.types import BOOL, FLOAT32, INT8, INT32, DType

_OWN = ("exp", "log", "tanh", "sigmoid", "erf")
SPECIAL = {
    *("expm1", "log1p", "sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan"),
    *("atan2", "hypot", "pow", "erfc", "lgamma", "nextafter"),
}
"""These come through rushlight_special.h, since a bare-metal toolchain may lack them."""
_EVERY_TYPE = {"select": "{0} ? {1} : {2}"}
_FLOAT = {
    "negate": "-({0})",
    "abs": "RL_LIBM(fabsf)({0})",
    "rint": "f_rint({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "f_maximum({0}, {1})",
    "minimum": "f_minimum({0}, {1})",
    **{name: f"f_{name}({{0}}, {{1}})" for name in ("equal", "less", "less_equal")},
    **{name: f"v_first(v_{name}(v_splat({{0}})))" for name in _OWN},
}
# Unsigned arithmetic wraps around, where signed overflow is undefined.
_INTEGER = {
    "negate": "0 - ({unsigned}){0}",
    "add": "({unsigned}){0} + ({unsigned}){1}",
    "subtract": "({unsigned}){0} - ({unsigned}){1}",
    "multiply": "({unsigned}){0} * ({unsigned}){1}",
    "wrap": "wrap({0}, {1})",
    "rescale": "rescale({0}, {1}, {2})",
    "shift_round": "rescale({0}, 2, {1} + 1)",
    "rescale_high": "rescale_high({0}, {1}, {2})",
    "not": "~{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_VECTOR = {
    *("negate", "abs", "add", "subtract", "multiply", "divide", "maximum", "minimum", "sqrt"),
    *("floor", "ceil", "trunc", "rint", "equal", "less", "less_equal", "select", *_OWN),
}
_INTEGER_VECTOR = {
    INT32: {"add", "subtract", "multiply", "maximum", "minimum", "rescale_high"},
    INT8: {"maximum", "minimum"},
}
IN_VECTORS = {FLOAT32: "v", INT32: "i", INT8: "i"}
"""The types that have vectors, with the prefix of their operations."""
_MASK = {"not": "not", "and": "and", "or": "or", "xor": "xor", "maximum": "or", "minimum": "and"}


def literal_text(literal: Literal) -> str:
    number = literal.number
    if literal.dtype == FLOAT32:
        if not math.isfinite(number):
            return "RL_NAN" if math.isnan(number) else "-" * bool(number < 0) + "RL_INFINITY"
        return f"{number!s}f"  # the shortest digits that give this float back
    return "INT64_MIN" if int(number) == -(2**63) else str(int(number))


def scalar_call(function: str, dtype: DType, result: DType, operands: Sequence[str]) -> str:
    """`dtype` is the type of the last operand."""
    if function in ("cast", "bitcast"):
        return _converted(function, dtype, result, operands[0])
    if function in _EVERY_TYPE:
        return _EVERY_TYPE[function].format(*operands)
    listed = ", ".join(operands)
    if dtype == FLOAT32:
        spelling = _FLOAT.get(function)
        return spelling.format(*operands) if spelling else f"{_library_name(function)}({listed})"
    if dtype == BOOL and function == "not":
        return f"!{operands[0]}"
    bits = 64 if dtype.itemsize == 8 else 32
    spelling = _INTEGER.get(function)
    if spelling:
        return f"({C_TYPES[result]})({spelling.format(*operands, unsigned=f'uint{bits}_t')})"
    return f"({C_TYPES[result]})i{bits}_{function}({listed})"


def _library_name(function: str) -> str:
    return f"RL_SPECIAL({function})" if function in SPECIAL else f"RL_LIBM({function}f)"


def _converted(function: str, dtype: DType, result: DType, x: str) -> str:
    if C_TYPES[dtype] == "f16":
        return f"f_from_half({x})"
    if result == BOOL:
        return f"{x} != 0"
    if dtype == FLOAT32:
        x = f"f_bits({x})" if function == "bitcast" else f"f_to_integer({x})"
    if function == "bitcast" and result == FLOAT32:
        return f"f_from_bits((uint32_t){x})"
    return f"f_apart((f32){x})" if result == FLOAT32 else f"({C_TYPES[result]}){x}"


def bounding(node: Apply) -> str | None:
    """If a float is only held to a number, the comparison under which the number is taken."""
    last = node.operands[-1]
    if isinstance(last, Literal) and last.dtype == FLOAT32 and last.number == last.number:
        return {"maximum": "<", "minimum": ">"}.get(node.function)
    return None


def fits(cast: Apply) -> bool:
    """Whether a cast to a signed integer is known to lose no high bits."""
    (low, high), limits = _range(cast.operands[0]), np.iinfo(cast.dtype)
    return limits.min <= low and high <= limits.max


def _range(node: Expression) -> tuple[float, float]:
    match node:
        case Literal() if node.number == node.number:
            return float(node.number), float(node.number)
        case Apply(_, "maximum" | "minimum" as function, operands):
            lows, highs = zip(*map(_range, operands), strict=True)
            pick = max if function == "maximum" else min
            return pick(lows), pick(highs)
    if node.dtype.kind in "iu":
        return np.iinfo(node.dtype).min, np.iinfo(node.dtype).max
    return -math.inf, math.inf


def vector_template(node: Apply) -> str | None:
    """The call on vectors, with a field for each operand, if there is one."""
    function, last = node.function, node.operands[-1]
    fields = ", ".join(f"{{{number}}}" for number in range(len(node.operands)))
    if last.dtype == BOOL:
        if function == "cast" and node.dtype == FLOAT32:
            return "v_select({0}, v_splat(1.0f), v_splat(0.0f))"
        return f"m_{_MASK[function]}({fields})" if function in _MASK else None
    if function == "cast" and {node.dtype, last.dtype} <= IN_VECTORS.keys():
        if node.dtype == FLOAT32:
            return "i_to_floats({0})"
        return ("i_from_floats({0})" if last.dtype == FLOAT32 else "{0}") if fits(node) else None
    if function in _INTEGER_VECTOR.get(last.dtype, ()):
        return f"i_{function}({fields})"
    if last.dtype != FLOAT32 or function not in _VECTOR:
        return None
    if bounding(node):
        return f"v_at_{'least' if function == 'maximum' else 'most'}({fields})"
    return f"v_{function}({fields})"
