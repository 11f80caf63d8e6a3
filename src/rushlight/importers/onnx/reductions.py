"""Reductions and running totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from rushlight.importers.onnx.movement import Axes, axes_of
from rushlight.importers.onnx.table import rule
from rushlight.importers.operators import cumulate, mean
from rushlight.importers.values import Sizes, Tensor, Value, sizes
from rushlight.ir.elementwise import identity_of

Reducer = Callable[[Tensor, list[int]], Tensor]
"""Keeps the axes that it reduces."""


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, True) if axes else x


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x


def _extreme(function: str, x: Tensor, axes: list[int]) -> Tensor:
    if any(type(x.shape[axis]) is int and not x.shape[axis] for axis in axes):
        dtype = np.dtype(
            "float32" if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        )
        return torch.full_like(_sum(x, axes), identity_of(function, dtype).item(), dtype=x.dtype)
    return (x.amax if function == "maximum" else x.amin)(axes, True) if axes else x


_REDUCERS: dict[str, Reducer] = {
    "Sum": _sum,
    "Mean": lambda x, axes: mean(x, axes, True) if axes else x,
    "Prod": _product,
    "Max": partial(_extreme, "maximum"),
    "Min": partial(_extreme, "minimum"),
    "L1": lambda x, axes: _sum(x.abs(), axes),
    "L2": lambda x, axes: _sum(x.square(), axes).sqrt(),
    "SumSquare": lambda x, axes: _sum(x.square(), axes),
    "LogSum": lambda x, axes: _sum(x, axes).log(),
    "LogSumExp": lambda x, axes: x.logsumexp(axes, True) if axes else x,
}


def _reduce(
    reducer: Reducer,
    x: Tensor,
    given: Value | None = None,
    *,
    axes: Axes = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = list(axes_of(given, axes) or (() if noop_with_empty_axes else range(x.ndim)))
    reduced = reducer(x, chosen).to(x.dtype)
    return reduced if keepdims else reduced.squeeze(tuple(chosen))


def _count(shape: Value, *_: Any, keepdims: int = 1, **options: Any) -> Value | None:
    """The product of a shape."""
    if not isinstance(shape, Sizes) or shape.array.ndim != 1 or options.get("noop_with_empty_axes"):
        return None
    return sizes([math.prod(shape.array)], (1,) * keepdims, shape.dtype)


for _name, _reducer in _REDUCERS.items():
    rule(f"Reduce{_name}", on_sizes=_count if _name == "Prod" else None)(partial(_reduce, _reducer))


def _locate(
    find: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


rule("ArgMax")(partial(_locate, torch.argmax))
rule("ArgMin")(partial(_locate, torch.argmin))
rule("CumSum")(partial(cumulate, torch.cumsum, 0))
rule("CumProd")(partial(cumulate, torch.cumprod, 1))
