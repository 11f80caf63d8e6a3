"""Computes int8 depthwise convolutions of images in float32, where a core has memory to spare.

    %1 = convolution %x, codes zero_point=3   ->   %1 = convolution (cast %x) - 3, codes
                                                   %2 = cast %1

Every sum is a whole number that a float holds, so the bits stay the same. Integer instructions
want the terms of one sum side by side, and in a depthwise layer they lie a pixel apart.
"""

from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32, INT8, INT32

_ROUNDER = np.float32(1.5 * 2**23)
"""Adding this leaves a whole number in the low bits of a float, unless it is too large."""
_LARGEST_SUM = 2**22 - 1
_LARGEST_PRODUCT = 255 * 128
_FEWEST_PIXELS = 16
_FEWEST_READS = 2
"""Converting an input to float pays only if it is read so many times."""


def depthwise_in_float(program: Program) -> Program:
    return rewrite(program, _rule) if any(map(_gains, program.walk())) else program


def _gains(operation: Operation) -> bool:
    if not isinstance(kind := operation.kind, kinds.Convolution) or len(kind.windows) != 2:
        return False
    x, (_, *pixels, columns) = operation.operands[0], operation.result.shape
    taps = prod(window.size for window in kind.windows)
    is_exact = taps * _LARGEST_PRODUCT <= _LARGEST_SUM
    is_depthwise = 1 < kind.groups == columns == x.shape[-1]
    reads = operation.result.size * taps
    pays = prod(pixels) >= _FEWEST_PIXELS and reads >= _FEWEST_READS * x.size
    return x.dtype == INT8 and is_depthwise and is_exact and pays


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if not _gains(operation):
        return None
    kind, (x, weights) = operation.kind, operands
    assert isinstance(kind, kinds.Convolution) and weights.data is not None
    centred = b.cast(_centred(b, x, kind.zero_point), FLOAT32)
    codes = kinds.EncodedConstant(weights.data, np.ones((1,) * weights.rank, FLOAT32), 8)
    sums = b.emit(kinds.Convolution(kind.windows, kind.groups), centred, b.encoded(codes))
    bits = b.emit(kinds.Bitcast(INT32), b.apply("add", sums, float(_ROUNDER)))
    return b.apply("add", bits, -int(_ROUNDER.view(INT32)))


def _centred(b: Builder, codes: Value, zero_point: int) -> Value:
    """The codes less their zero point, which a requantisation then need not add."""
    if not isinstance(kind := codes.kind, kinds.Requantize) or kind.zero_point != zero_point:
        return b.apply("subtract", b.cast(codes, INT32), zero_point)
    steps = b.apply("maximum", b.apply(kind.function, *codes.operands), kind.low - zero_point)
    return b.apply("minimum", steps, kind.high - zero_point)
