"""The operators with which PT2E marks what is quantised.

Codes of 8 or 16 bits with a fixed scale become the IR's markers, in which they are always signed.
Any other width is computed in float. So is scaling by a number that is chosen at run time.
"""

from typing import Any

from rushlight.frontend.rules.table import Expected, Operand, along, as_value, rule
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, DType

_OFFSETS = {INT8: 0, UINT8: 128}
"""What to subtract from each type of code to make it int8."""


@rule("quantized_decomposed.quantize_per_tensor")
def _quantize(b: Builder, out: Expected, x: Value, *parameters: Operand) -> Value:
    scale, zero_point, low, high = parameters[:4]
    numbers: list[Any] = [uniform(p) if isinstance(p, Value) else p for p in parameters[:4]]
    if not (found := _signed(out.dtype, numbers)):
        return rounded(b, out.dtype, x, scale, zero_point, low, high)
    quantization, offset = found
    return moved_codes(b, b.emit(kinds.Quantize(quantization), x), offset, out.dtype)


@rule("quantized_decomposed.dequantize_per_tensor")
def _dequantize(b: Builder, out: Expected, x: Value, *parameters: Operand, **_: Any) -> Value:
    numbers: list[Any] = [uniform(p) if isinstance(p, Value) else p for p in parameters[:4]]
    if not (found := _signed(x.dtype, numbers)) or (x.is_constant and x.dtype not in _OFFSETS):
        return dequantized(b, x, *parameters[:2])
    quantization, offset = found
    return b.emit(kinds.Dequantize(quantization), moved_codes(b, x, -offset, quantization.dtype))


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
        signed = moved_codes(b, x, -_OFFSETS[x.dtype], INT8)
        x = b.emit(kinds.Dequantize(Quantization(1.0, 0)), signed)
    return _scaled(b, b.cast(x, FLOAT32), along(b, scales, axis, x.rank), zeros)


def _signed(dtype: DType, numbers: list[Any]) -> tuple[Quantization, int] | None:
    """Converts a scale, a zero point and two limits to signed codes. Also gives their offset."""
    if None in numbers or dtype not in (*_OFFSETS, INT16, INT32):
        return None
    scale, (zero_point, low, high) = float(numbers[0]), map(int, numbers[1:])
    if dtype in _OFFSETS:
        offset = _OFFSETS[dtype]
        return Quantization(scale, zero_point - offset, low - offset, high - offset), offset
    offset = 2**15 if high >= 2**15 else 0  # PT2E keeps unsigned 16-bit codes in int32
    zero_point, low, high = zero_point - offset, low - offset, high - offset
    fits = -(2**15) <= low <= zero_point <= high < 2**15
    return (Quantization(scale, zero_point, low, high, 16), offset) if fits else None


def rounded(b: Builder, dtype: DType, x: Value, *parameters: Operand) -> Value:
    """The nearest codes, for any scale, zero point, and least and greatest code."""
    scale, zero_point, low, high = parameters
    inverse = b.apply("divide", 1, scale) if isinstance(scale, Value) else 1 / scale
    zero, least, most = (as_value(b, each, FLOAT32) for each in (zero_point, low, high))
    codes = b.apply("add", b.apply("rint", b.apply("multiply", x, inverse)), zero)
    if dtype not in _OFFSETS or x.is_constant or isinstance(low, Value) or isinstance(high, Value):
        return b.clamp(codes, least, most)
    offset = _OFFSETS[dtype]
    unscaled = Quantization(1.0, -offset, int(low) - offset, int(high) - offset)
    codes = b.emit(kinds.Quantize(unscaled), codes)
    return moved_codes(b, codes, offset, dtype)


def dequantized(b: Builder, codes: Value, scale: Operand, zero_point: Operand) -> Value:
    """Dequantises with float arithmetic. uint8 codes are first converted to int8."""
    zero = as_value(b, zero_point, FLOAT32)
    if codes.dtype == UINT8:
        codes = moved_codes(b, codes, -_OFFSETS[UINT8], INT8)
        zero = b.apply("subtract", zero, _OFFSETS[UINT8])
    return _scaled(b, b.cast(codes, FLOAT32), scale, zero)


def _scaled(b: Builder, codes: Value, scale: Operand, zero_point: Operand) -> Value:
    steps = b.apply("subtract", codes, as_value(b, zero_point, FLOAT32))
    return b.apply("multiply", steps, as_value(b, scale, FLOAT32))


def moved_codes(b: Builder, codes: Value, step: int, dtype: DType) -> Value:
    """Adds `step` and casts. An opposite move cancels, so `Quantize` can meet `Dequantize`."""

    def move(x: Value, step: int, dtype: DType) -> Value:
        return b.cast(b.apply("add", b.cast(x, INT32), step), dtype)

    if not step and codes.dtype == dtype:
        return codes
    origin = codes
    for _ in range(3):
        origin = origin.operands[0] if origin.operands else origin
        is_alike = (origin.dtype, origin.shape) == (dtype, codes.shape)
        if is_alike and move(origin, -step, codes.dtype) is codes:
            return origin
    return move(codes, step, dtype)
