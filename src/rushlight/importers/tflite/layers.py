"""Matrix products, softmax, norms and reductions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers.operators import cumulate, mean
from rushlight.importers.tflite.scales import Scale
from rushlight.importers.tflite.table import SAME_SCALE, Scaling, alike, rule
from rushlight.importers.values import Sizes, Tensor, Value, number, numbers, sizes

_SMALLEST_NORM = 1e-6


@rule("FULLY_CONNECTED", scaling=Scaling(biases={2: (0, 1)}))
def _fully_connected(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, keep_num_dims: bool = False
) -> Tensor:
    units, depth = weight.shape
    bias = None if bias is None else alike(bias, x)[0].reshape(units)
    x, weight = alike(x if keep_num_dims else x.reshape(-1, depth), weight)
    return F.linear(x, weight, bias)


@rule("BATCH_MATMUL")
def _matmul(x: Tensor, y: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    return torch.matmul(*alike(x.mT if adj_x else x, y.mT if adj_y else y))


@rule("SOFTMAX")
def _softmax(x: Tensor, *, scales: Sequence[Scale | None], beta: float = 0.0) -> Tensor:
    if beta == 1:
        return x.softmax(-1)
    if (scale := scales[0]) and beta > 0:  # as part of the scale, it leaves the softmax integer
        return replace(scale, steps=scale.steps * beta).dequantize(scale.quantize(x)).softmax(-1)
    return (x * beta).softmax(-1)


@rule("LOG_SOFTMAX")
def _log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


@rule("L2_NORMALIZATION")
def _normalize(x: Tensor) -> Tensor:
    return x / (x * x).sum(-1, True).sqrt().clamp(min=_SMALLEST_NORM)


def _place(function: Callable[..., Tensor], x: Tensor, axis: Tensor) -> Tensor:
    return function(x, number(axis, "its axis"))


rule("CUMSUM")(partial(cumulate, torch.cumsum, 0))
rule("ARG_MAX")(partial(_place, torch.argmax))
rule("ARG_MIN")(partial(_place, torch.argmin))


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    """An axis may be named twice. With no axes nothing is reduced, where PyTorch reduces all."""
    chosen = {range(x.ndim)[axis] for axis in numbers(axes, "its axes") if x.ndim}
    return function(x, sorted(chosen), keep_dims) if chosen else x


def _product(x: Tensor, axes: list[int], keeps: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keeps, dtype=x.dtype)
    return x


def _product_of_sizes(x: Value, axes: Value, *, keep_dims: bool = False) -> Any:
    if (
        not isinstance(x, Sizes)
        or x.array.ndim != 1
        or numbers(axes, "its axes") not in ([0], [-1])
    ):
        return None
    return sizes([prod(x.array.tolist())], (1,) if keep_dims else ())


rule("MEAN")(partial(_reduce, mean))
rule("SUM")(partial(_reduce, lambda x, axes, keeps: x.sum(axes, keeps, dtype=x.dtype)))
rule("REDUCE_PROD", on_sizes=_product_of_sizes)(partial(_reduce, _product))
rule("REDUCE_ALL")(partial(_reduce, torch.all))
rule("REDUCE_ANY")(partial(_reduce, torch.any))
rule("REDUCE_MAX", scaling=SAME_SCALE)(partial(_reduce, torch.amax))
rule("REDUCE_MIN", scaling=SAME_SCALE)(partial(_reduce, torch.amin))
