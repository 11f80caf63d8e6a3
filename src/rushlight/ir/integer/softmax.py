"""Softmax from codes to codes, with only tables, 32-bit products and rounding shifts."""

from math import ceil, log2

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.integer.sums import Sum, requantize
from rushlight.ir.program import Value
from rushlight.ir.quantization import Quantization, all_codes
from rushlight.ir.types import INT8, INT16, INT32

LONGEST_ROW = 2**13
"""In a longer row, the rounding errors of the exponentials could add up to a whole code."""
_MANTISSA_BITS = 14
"""Fraction bits of a fixed-point number below two, so that a product of two fits in int32."""
_WIDEST_GAP = 16
_GAPS = Quantization(_WIDEST_GAP / 2**15, 0, -(2**15), 0, 16)
"""How far an int16 score lies below the largest. Any wider gap counts as the widest."""


def softmax(b: Builder, codes: Value, scale: float, axis: int, largest: float) -> Sum:
    """`scale` is that of the codes. Probabilities above `largest` may come out as less."""
    codes = b.move_axis(codes, axis, -1)
    doublings = max(ceil(log2(codes.shape[-1])), 1)
    bits = min(30 - doublings, 20)
    peak = b.cast(b.reduce("maximum", codes, [-1]), INT32)
    below = b.apply("minimum", b.apply("subtract", b.cast(codes, INT32), peak), 0)
    powers = (_exponentials if codes.dtype == INT8 else _wide_exponentials)(b, below, scale, bits)

    # The total is `mantissa * 2 ** exponent`, where the mantissa is from one to two.
    total = b.reduce("add", powers, [-1])
    halved = b.apply("shift_round", total, b.constant(bits + 2 + np.arange(doublings), INT32))
    exponent = b.reduce("add", b.apply("minimum", halved, 1), [-1])
    mantissa = b.apply("shift_round", total, b.apply("add", exponent, bits - _MANTISSA_BITS))

    dropped = max(bits - _MANTISSA_BITS + ceil(log2(min(largest, 1))), 0)
    shares = b.apply("shift_round", powers, b.apply("add", exponent, dropped))
    shares = b.apply("minimum", shares, 2 << _MANTISSA_BITS)
    result = b.move_axis(b.apply("multiply", shares, _reciprocal(b, mantissa)), -1, axis)
    return Sum.of(result, 2.0 ** (dropped - bits - _MANTISSA_BITS - 1), 2**30 + 2**20)


def _exponentials(b: Builder, below: Value, scale: float, bits: int) -> Value:
    """`2 ** bits * exp(below * scale)`, from three tables, since an NPU's tables hold int8."""
    gaps = b.cast(b.apply("add", below, 127), INT8)
    exact = np.rint(np.exp((all_codes(INT8) - 127.0) * scale) * 2**bits).astype(INT32)
    total = b.full(below.shape, 0, INT32)
    for place in (14, 7, 0):
        digits = b.emit(kinds.Table((exact >> place & 127).astype(INT8).tobytes(), INT8), gaps)
        total = b.apply("add", total, b.apply("multiply", b.cast(digits, INT32), 1 << place))
    return total


def _wide_exponentials(b: Builder, below: Value, scale: float, bits: int) -> Value:
    """The same for int16. A table gives the square root, so small results keep their digits."""
    bound = 2**16
    if scale > 1:  # as after a mask. The widest gaps would not fit a rescale.
        scale, bound = min(scale, _WIDEST_GAP), _WIDEST_GAP
        below = b.apply("maximum", below, -bound)
    gaps = requantize(b, Sum.of(below, scale, bound), _GAPS)
    assert gaps is not None
    knots = np.minimum(np.arange(-256, 257), 0) * kinds.Interpolate.SPACING * _GAPS.scale
    entries = np.rint(np.exp(knots / 2) * 2**_MANTISSA_BITS).astype(INT16)
    roots = b.apply("shift_round", b.emit(kinds.Interpolate(entries.tobytes()), gaps), 6)
    return b.apply("shift_round", b.apply("multiply", roots, roots), 2 * _MANTISSA_BITS + 2 - bits)


def _reciprocal(b: Builder, mantissa: Value) -> Value:
    """Two steps of Newton's method from the best straight line. The result has one more bit."""
    one = 2 << _MANTISSA_BITS
    slope = b.apply("multiply", mantissa, round(8 / 17 * one))
    guess = b.apply("subtract", round(24 / 17 * one), b.apply("shift_round", slope, _MANTISSA_BITS))
    for _ in range(2):
        near_one = b.apply("shift_round", b.apply("multiply", mantissa, guess), _MANTISSA_BITS)
        corrected = b.apply("multiply", guess, b.apply("subtract", 2 * one, near_one))
        guess = b.apply("shift_round", corrected, _MANTISSA_BITS + 1)
    return guess
