"""Arithmetic, comparisons, logic, activations and changes of type."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers.onnx.table import element_type, rule
from rushlight.importers.operators import divide
from rushlight.importers.shape_arithmetic import by_element, decided, truncated
from rushlight.importers.values import Refused, Tensor, Value, is_constant, number

_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Relu Round "
    "Sigmoid Sign Sin Sinh Sqrt Tan Tanh IsNaN"
)
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _UNARY.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{n}": getattr(torch, f"bitwise_{n.lower()}") for n in ("And", "Or", "Xor", "Not")},
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_ON_SIZES_TOO: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "Add": (torch.add, by_element(operator.add)),
    "Sub": (torch.sub, by_element(operator.sub)),
    "Mul": (torch.mul, by_element(operator.mul)),
    "Div": (divide, by_element(truncated)),
    "Neg": (torch.neg, by_element(operator.neg)),
    "Equal": (torch.eq, decided(operator.eq)),
    "Greater": (torch.gt, decided(operator.gt)),
    "GreaterOrEqual": (torch.ge, decided(operator.ge)),
    "Less": (torch.lt, decided(operator.lt)),
    "LessOrEqual": (torch.le, decided(operator.le)),
    "Where": (torch.where, by_element(lambda test, first, second: first if test else second)),
}


def _without_attributes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*inputs)


def _of_all(function: Callable[..., Any], *inputs: Any) -> Any:
    return reduce(function, inputs)


for _name, _function in _PLAIN.items():
    rule(_name)(_without_attributes(_function))
for _name, (_function, _on_sizes) in _ON_SIZES_TOO.items():
    rule(_name, on_sizes=_on_sizes)(_without_attributes(_function))
rule("Max", on_sizes=by_element(partial(_of_all, torch.sym_max)))(partial(_of_all, torch.maximum))
rule("Min", on_sizes=by_element(partial(_of_all, torch.sym_min)))(partial(_of_all, torch.minimum))
rule("Sum")(partial(_of_all, torch.add))


@rule("Mean")
def _mean(*inputs: Tensor) -> Tensor:
    return reduce(torch.add, inputs) / len(inputs)


@rule("Mod", on_sizes=by_element(lambda x, y: None if truncated(x, y) is None else x % y))
def _remainder(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(x, y) if fmod else torch.remainder(x, y)


@rule("Pow")
def _power(x: Tensor, y: Tensor) -> Any:
    if is_constant(y) and y.numel() == 1 and y.ndim <= x.ndim:
        return (x ** number(y, "its exponent")).to(x.dtype)
    power = x**y
    return (power if x.is_floating_point() or not power.is_floating_point() else power.trunc()).to(
        x.dtype
    )


@rule("BitShift")
def _shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@rule("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & torch.where(x > 0, bool(detect_positive), bool(detect_negative))


@rule("Clip")
def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for limit, clamp in ((low, torch.clamp_min), (high, torch.clamp_max)):
        if limit is not None:
            x = clamp(x, number(limit, "its limit") if is_constant(limit) else limit)
    return x


@rule("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@rule("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@rule("Selu")
def _selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return F.elu(x, alpha) * gamma


@rule("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@rule("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@rule("PRelu")
def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    shape = (1,) * (x.ndim - slopes.ndim) + tuple(slopes.shape)
    if x.is_floating_point() and slopes.numel() == (*shape, 1, 1)[1]:
        return F.prelu(x, slopes.reshape(-1))
    return torch.where(x > 0, x, x * slopes)


@rule("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@rule("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@rule("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@rule("Dropout")
def _dropout(x: Tensor, _: Any = None, training: Tensor | None = None, **__: Any) -> list[Tensor]:
    if training is not None and number(training, "its mode"):
        raise Refused("is in training mode. Export the model for inference")
    return [x, torch.ones_like(x, dtype=torch.bool)]


@rule("Cast", sizes=[0])
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.to(element_type(to))


@rule("CastLike", sizes=[0, 1])
def _cast_like(x: Value, like: Value, **_: Any) -> Value:
    return x.to(like.dtype)


@rule("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(element_type(to))
