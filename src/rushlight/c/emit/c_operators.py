"""How C spells each scalar function. One that is not named here comes from <math.h>."""

import math
from collections.abc import Sequence

import numpy as np

from rushlight.c.index.expression import Literal
from rushlight.ir.types import BOOL, FLOAT32, FLOAT64, SHORT_NAMES, DType

C_TYPES = {**SHORT_NAMES, np.dtype(np.float16): "f16"}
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
    "at_least": "{0} < {1} ? {1} : {0}",
    "at_most": "{0} > {1} ? {1} : {0}",
    "cast_in_range": "f_to_small({0})",
    **{name: f"f_{name}({{0}}, {{1}})" for name in ("equal", "less", "less_equal")},
    **{name: f"v_first(v_{name}(v_splat({{0}})))" for name in _OWN},
}
# Each product is rounded by itself, as Python's is, and is never fused with a sum.
_DOUBLE = {
    **{name: _FLOAT[name] for name in ("negate", "add", "subtract", "divide")},
    "abs": "RL_LIBM(fabs)({0})",
    "multiply": "d_rounded({0} * {1})",
    "maximum": "{1} > {0} ? {1} : {0}",
    "minimum": "{1} < {0} ? {1} : {0}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
}
# Unsigned arithmetic wraps around, where signed overflow is undefined.
_INTEGER = {
    "negate": "0 - ({unsigned}){0}",
    "add": "({unsigned}){0} + ({unsigned}){1}",
    "subtract": "({unsigned}){0} - ({unsigned}){1}",
    "multiply": "({unsigned}){0} * ({unsigned}){1}",
    "wrap": "wrap({0}, {1})",
    "rescale": "rescale({0}, {1}, {2})",
    "shift_round": "shift_round({0}, {1})",
    "rescale_high": "rescale_high({0}, {1}, {2})",
    "rescale_high_plus": "rescale_high_plus({0}, {1}, {2}, {3})",
    "rescale_twice": "rescale_twice({0}, {1}, {2})",
    "rescale_high_twice": "rescale_high_twice({0}, {1}, {2})",
    "rescale_high_twice_plus": "rescale_high_twice_plus({0}, {1}, {2}, {3})",
    "not": "~{0}",
    "quantize": "f_quantize({0}, {1}, {2}, {3})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}


def literal_text(literal: Literal) -> str:
    number = literal.number
    if literal.dtype.kind == "f":
        if not math.isfinite(number):
            return "RL_NAN" if math.isnan(number) else "-" * bool(number < 0) + "RL_INFINITY"
        suffix = "f" * (literal.dtype == FLOAT32)
        return f"{number!s}{suffix}"  # the shortest digits that give this float back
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
    if dtype == FLOAT64:
        spelling = _DOUBLE.get(function)
        return spelling.format(*operands) if spelling else f"RL_LIBM({function})({listed})"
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
    if dtype == FLOAT64 and result.kind == "i":
        x = f"d_to_integer({x})"
    if dtype == FLOAT32 and result != FLOAT64:
        x = f"f_bits({x})" if function == "bitcast" else f"f_to_integer({x})"
    if function == "bitcast" and result == FLOAT32:
        return f"f_from_bits((uint32_t){x})"
    return f"f_apart((f32){x})" if result == FLOAT32 else f"({C_TYPES[result]}){x}"
