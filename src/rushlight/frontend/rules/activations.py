"""Activations, composed from the functions that back ends vectorise."""

import math
from typing import Any

from rushlight.frontend.rules.arithmetic import clamp, square
from rushlight.frontend.rules.table import Expected, Operand, along, pointwise, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value


@pointwise("relu")
def relu(b: Builder, x: Value) -> Value:
    return b.apply("maximum", x, 0)


@pointwise("relu6")
def _relu6(b: Builder, x: Value) -> Value:
    return clamp(b, x, 0, 6)


@pointwise("leaky_relu", "_prelu_kernel")
def _leaky_relu(b: Builder, x: Value, slope: Operand) -> Value:
    return b.apply("select", b.apply("less", 0, x), x, b.apply("multiply", x, slope))


@rule("prelu")
def _prelu(b: Builder, out: Expected, x: Value, slopes: Value) -> Value:
    return _leaky_relu(b, x, along(b, slopes, 1, x.rank) if x.rank > 1 else slopes)


@pointwise("elu")
def _elu(b: Builder, x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    decayed = b.apply("subtract", b.apply("exp", b.apply("multiply", x, input_scale)), 1)
    below = b.apply("multiply", decayed, b.apply("multiply", alpha, scale))
    return b.apply("select", b.apply("less", 0, x), b.apply("multiply", x, scale), below)


@pointwise("celu")
def _celu(b: Builder, x: Value, alpha: Value) -> Value:
    return _elu(b, x, alpha, b.constant(1, x.dtype), b.apply("divide", 1, alpha))


@pointwise("gelu")
def _gelu(b: Builder, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        slope = b.apply("add", b.apply("multiply", square(b, x), 0.044715), 1)
        inner = b.apply("multiply", b.apply("multiply", x, math.sqrt(2 / math.pi)), slope)
        step = b.apply("tanh", inner)
    else:
        step = b.apply("erf", b.apply("multiply", x, math.sqrt(0.5)))
    return b.apply("multiply", b.apply("multiply", x, 0.5), b.apply("add", step, 1))


@pointwise("silu")
def _silu(b: Builder, x: Value) -> Value:
    return b.apply("multiply", x, b.apply("sigmoid", x))


@pointwise("hardsigmoid")
def _hardsigmoid(b: Builder, x: Value) -> Value:
    return b.apply("divide", _relu6(b, b.apply("add", x, 3)), 6)


@pointwise("hardswish")
def _hardswish(b: Builder, x: Value) -> Value:
    return b.apply("multiply", x, _hardsigmoid(b, x))


def log1p_exp(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, with a correction for the rounding error of adding one."""
    small = b.apply("exp", b.apply("negate", b.apply("abs", x)))
    total = b.apply("add", small, 1)
    lost = b.apply("divide", b.apply("subtract", small, b.apply("subtract", total, 1)), total)
    return b.apply("add", relu(b, x), b.apply("add", b.apply("log", total), lost))


@pointwise("logaddexp")
def log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    # The difference of equal infinities would be NaN.
    gap = b.apply("select", b.apply("equal", x, y), 0, b.apply("subtract", x, y))
    larger = b.apply("maximum", x, y)
    return b.apply("add", larger, log1p_exp(b, b.apply("negate", b.apply("abs", gap))))


@pointwise("softplus")
def _softplus(b: Builder, x: Value, beta: Value, threshold: Value) -> Value:
    scaled = b.apply("multiply", x, beta)
    curved = b.apply("divide", log1p_exp(b, scaled), beta)
    return b.apply("select", b.apply("less", threshold, scaled), x, curved)


@pointwise("log_sigmoid")
def _log_sigmoid(b: Builder, x: Value) -> Value:
    return b.apply("negate", log1p_exp(b, b.apply("negate", x)))


@pointwise("mish")
def _mish(b: Builder, x: Value) -> Value:
    return b.apply("multiply", x, b.apply("tanh", log1p_exp(b, x)))


@rule("glu")
def _glu(b: Builder, out: Expected, x: Value, axis: int) -> Value:
    half = x.shape[axis] // 2
    gate = b.apply("sigmoid", b.slice(x, axis, half, half))
    return b.apply("multiply", b.slice(x, axis, 0, half), gate)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(b: Builder, out: Expected, x: Value, probability: float, train: bool | None) -> Value:
    if probability and train is not False:
        return NotImplemented  # type: ignore[no-any-return]
    return x


@rule("native_dropout")
def _native_dropout(b: Builder, out: Expected, x: Value, *options: Any) -> Any:
    kept = _dropout(b, out, x, *options)
    return kept if kept is NotImplemented else [kept, b.full(x.shape, 1, x.dtype)]


@rule("rrelu")
def _rrelu(
    b: Builder, out: Expected, x: Value, low: float, high: float, train: bool, generator: None
) -> Value:
    if train:
        raise Unsupported("is not supported in training mode", "Call eval() on the model.")
    return _leaky_relu(b, x, (low + high) / 2)


@rule("rrelu_with_noise_functional")
def _rrelu_with_noise(b: Builder, out: Expected, x: Value, noise: Value, *rest: Any) -> list[Value]:
    return [_rrelu(b, out, x, *rest), noise]
