"""The arithmetic of folding a batch norm, for the IR's pass and for `quantize` alike."""

from rushlight.ir.builder import Builder
from rushlight.ir.program import Value


def as_affine(
    b: Builder, mean: Value, variance: Value, epsilon: float, gain: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    """The scale and shift of each channel, with which the norm is `x * scale + shift`."""
    scale = b.apply("divide", 1, b.apply("sqrt", b.apply("add", variance, epsilon)))
    scale = b.apply("multiply", scale, gain) if gain else scale
    return scale, _affine(b, b.apply("negate", mean), scale, bias)


def fold_affine(
    b: Builder, weights: Value, bias: Value | None, scale: Value, shift: Value | None
) -> tuple[Value, Value | None]:
    """The weights and bias of a layer that also scales and shifts. Channels are the last axis."""
    return b.apply("multiply", weights, scale), _affine(b, bias, scale, shift) if bias else shift


def _affine(b: Builder, x: Value, scale: Value, shift: Value | None) -> Value:
    scaled = b.apply("multiply", x, scale)
    return b.apply("add", scaled, shift) if shift else scaled
