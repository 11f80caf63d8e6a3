"""Operators that compute each element on its own, with NumPy's broadcasting."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers.operators import divide
from rushlight.importers.shape_arithmetic import by_element, decided, truncated
from rushlight.importers.tflite.scales import Scale
from rushlight.importers.tflite.table import (
    CLAMPS,
    NO_SCALES,
    RELU6,
    RELU_N1_TO_1,
    SAME_SCALE,
    alike,
    rule,
)
from rushlight.importers.values import Refused, Tensor, Value, torch_type
from rushlight.ir.types import DType


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """It rounds the quotient as a float first, which PyTorch's own does not."""
    return (x / y).floor() if x.is_floating_point() else torch.div(x, y, rounding_mode="floor")


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": torch.abs,
    "CEIL": torch.ceil,
    "COS": torch.cos,
    "ELU": F.elu,
    "EXP": torch.exp,
    "FLOOR": torch.floor,
    "HARD_SWISH": F.hardswish,
    "LOG": torch.log,
    "LOGICAL_NOT": torch.logical_not,
    "LOGISTIC": torch.sigmoid,
    "NEG": torch.neg,
    "RELU": torch.relu,
    "RELU6": CLAMPS[RELU6],
    "RELU_0_TO_1": lambda x: x.clamp(0, 1),
    "RELU_N1_TO_1": CLAMPS[RELU_N1_TO_1],
    "ROUND": torch.round,
    "RSQRT": torch.rsqrt,
    "SIN": torch.sin,
    "SQRT": torch.sqrt,
    "SQUARE": lambda x: x * x,
    "TANH": torch.tanh,
}
_BINARY: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Callable[..., Any] | None]] = {
    "ADD": (torch.add, by_element(operator.add)),
    "DIV": (divide, by_element(truncated)),
    "EQUAL": (torch.eq, decided(operator.eq)),
    "FLOOR_DIV": (_floor_divide, by_element(operator.floordiv)),
    "FLOOR_MOD": (torch.remainder, by_element(operator.mod)),
    "GREATER": (torch.gt, decided(operator.gt)),
    "GREATER_EQUAL": (torch.ge, decided(operator.ge)),
    "LESS": (torch.lt, decided(operator.lt)),
    "LESS_EQUAL": (torch.le, decided(operator.le)),
    "LOGICAL_AND": (torch.logical_and, None),
    "LOGICAL_OR": (torch.logical_or, None),
    "MUL": (torch.mul, by_element(operator.mul)),
    "NOT_EQUAL": (torch.ne, decided(operator.ne)),
    "POW": (torch.pow, None),
    "PRELU": (lambda x, slope: torch.where(x > 0, x, x * slope), None),
    "SQUARED_DIFFERENCE": (lambda x, y: (x - y).square(), None),
    "SUB": (torch.sub, by_element(operator.sub)),
}
"""Each with what stands in for it on sizes that vary."""


def _unary(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def _binary(function: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    return function(*alike(x, y))


for _name, _function in _UNARY.items():
    rule(_name)(partial(_unary, _function))
for _name, (_of_two, _on_sizes) in _BINARY.items():
    rule(_name, on_sizes=_on_sizes)(partial(_binary, _of_two))
rule("MAXIMUM", on_sizes=by_element(torch.sym_max), scaling=SAME_SCALE)(
    partial(_binary, torch.maximum)
)
rule("MINIMUM", on_sizes=by_element(torch.sym_min), scaling=SAME_SCALE)(
    partial(_binary, torch.minimum)
)
rule("ZEROS_LIKE", scaling=NO_SCALES)(partial(_unary, torch.zeros_like))


@rule("ADD_N")
def _add_all(*terms: Tensor) -> Tensor:
    return reduce(torch.add, alike(*terms))


@rule("LEAKY_RELU")
def _leaky_relu(x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return F.leaky_relu(x, alpha)


@rule("GELU")
def _gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


@rule("SELECT_V2", scaling=SAME_SCALE)
def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = alike(x, y)
    return torch.where(condition, x, y)


@rule("SELECT", scaling=SAME_SCALE)
def _select_rows(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector of conditions chooses along the first axis."""
    return _select(condition.reshape((*condition.shape, *[1] * (x.ndim - condition.ndim))), x, y)


@rule("CAST", sizes=[0], scaling=NO_SCALES)
def _cast(x: Value, *, types: Sequence[DType]) -> Value:
    return x.to(torch_type(types[0]))


# The reader puts these two around each quantised operator, with a scale. The file's own have none,
# since they are wrapped like any other.


@rule("QUANTIZE", folds=False)
def _quantize(x: Tensor, *, scale: Scale | None = None) -> Tensor:
    return scale.quantize(x) if scale else _as_reals(x)


@rule("DEQUANTIZE", folds=False)
def _dequantize(x: Tensor, *, scale: Scale | None = None) -> Tensor:
    return scale.dequantize(x) if scale else _as_reals(x)


def _as_reals(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise Refused("has an input with no scale")
    return x if x.dtype == torch.float32 else x.float()
