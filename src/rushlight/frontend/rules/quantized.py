"""The operators with which PT2E marks what is quantised.

Eight-bit codes with a fixed scale become the IR's markers, in which they are always int8. Any
other width is computed in float. So is scaling by a number that is chosen at run time.
"""

from typing import Any

from rushlight.frontend.rules.table import Expected, Operand, along, as_value, rule
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32, INT8, INT32, UINT8, DType

_OFFSETS = {INT8: 0, UINT8: 128}
"""What to subtract from each type of code to make it int8."""


@rule("quantized_decomposed.quantize_per_tensor")
def _quantize(b: Builder, out: Expected, x: Value, *parameters: Operand) -> Value:
    scale, zero_point, low, high = parameters[:4]
    numbers: list[Any] = [uniform(p) if isinstance(p, Value) else p for p in parameters[:4]]
    if out.dtype not in _OFFSETS or None in numbers:
        return rounded(b, out.dtype, x, scale, zero_point, low, high)
    offset = _OFFSETS[out.dtype]
    codes = b.emit(kinds.Quantize(_quantization(offset, *numbers)), x)
    return _swap_signedness(b, codes) if offset else codes


@rule("quantized_decomposed.dequantize_per_tensor")
def _dequantize(b: Builder, out: Expected, x: Value, *parameters: Operand, **_: Any) -> Value:
    numbers: list[Any] = [uniform(p) if isinstance(p, Value) else p for p in parameters[:4]]
    if x.dtype not in _OFFSETS or None in numbers:
        return dequantized(b, x, *parameters[:2])
    quantization = _quantization(_OFFSETS[x.dtype], *numbers)
    return b.emit(kinds.Dequantize(quantization), _as_int8(b, x))


@rule("quantized_decomposed.quantize_per_channel")
def _quantize_channels(
    b: Builder, out: Expected, x: Value, scales: Value, zero_points: Value, axis: int, *limits: Any
) -> Value:
    scales, zero_points = (along(b, each, axis, x.rank) for each in (scales, zero_points))
    return rounded(b, out.dtype, x, scales, zero_points, *limits[:2])


@rule("quantized_decomposed.dequantize_per_channel")
def _dequantize_channels(
    b: Builder,
    out: Expected,
    x: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    *_: Any,
    **options: Any,
) -> Value:
    zeros = b.cast(along(b, zero_points, axis, x.rank), FLOAT32) if zero_points else 0
    if x.dtype in _OFFSETS:
        zeros = b.apply("subtract", as_value(b, zeros, FLOAT32), _OFFSETS[x.dtype])
        x = b.emit(kinds.Dequantize(Quantization(1.0, 0)), _as_int8(b, x))
    return _scaled(b, b.cast(x, FLOAT32), along(b, scales, axis, x.rank), zeros)


def _quantization(offset: int, scale: float, *codes: int) -> Quantization:
    return Quantization(float(scale), *(int(code) - offset for code in codes))


def rounded(b: Builder, dtype: DType, x: Value, *parameters: Operand) -> Value:
    """The nearest codes, for any scale, zero point, and least and greatest code."""
    scale, zero_point, low, high = parameters
    inverse = b.apply("divide", 1, scale) if isinstance(scale, Value) else 1 / scale
    zero, least, most = (as_value(b, each, FLOAT32) for each in (zero_point, low, high))
    codes = b.apply("add", b.apply("rint", b.apply("multiply", x, inverse)), zero)
    if dtype not in _OFFSETS or x.is_constant or isinstance(low, Value) or isinstance(high, Value):
        return b.apply("minimum", b.apply("maximum", codes, least), most)
    unscaled = Quantization(1.0, -_OFFSETS[dtype], *(int(n) - _OFFSETS[dtype] for n in (low, high)))
    codes = b.emit(kinds.Quantize(unscaled), codes)
    return _swap_signedness(b, codes) if _OFFSETS[dtype] else codes


def dequantized(b: Builder, codes: Value, scale: Operand, zero_point: Operand) -> Value:
    """In float, and from int8 if the codes have eight bits."""
    zero = as_value(b, zero_point, FLOAT32)
    if codes.dtype == UINT8:
        codes, zero = _as_int8(b, codes), b.apply("subtract", zero, _OFFSETS[UINT8])
    return _scaled(b, b.cast(codes, FLOAT32), scale, zero)


def _scaled(b: Builder, codes: Value, scale: Operand, zero_point: Operand) -> Value:
    steps = b.apply("subtract", codes, as_value(b, zero_point, FLOAT32))
    return b.apply("multiply", steps, as_value(b, scale, FLOAT32))


def _swap_signedness(b: Builder, codes: Value) -> Value:
    """Between int8 and uint8 codes, in either direction."""
    step, dtype = (128, UINT8) if codes.dtype == INT8 else (-128, INT8)
    return b.cast(b.apply("add", b.cast(codes, INT32), step), dtype)


def _as_int8(b: Builder, codes: Value) -> Value:
    """The codes as int8. Undoes `_swap_signedness`, so that a dequantise meets its quantise."""
    if codes.dtype == INT8:
        return codes
    origin = codes
    for _ in range(3):
        origin = origin.operands[0] if origin.operands else origin
    if (
        origin.dtype == INT8
        and origin.shape == codes.shape
        and _swap_signedness(b, origin) is codes
    ):
        return origin
    return _swap_signedness(b, codes)
