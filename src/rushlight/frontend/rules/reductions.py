"""Reductions and running totals."""

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import Any, Literal

import numpy as np

from rushlight.frontend.rules.activations import log_add_exp
from rushlight.frontend.rules.arithmetic import power, square
from rushlight.frontend.rules.table import (
    Expected,
    Operand,
    as_value,
    combiner_for,
    flat,
    ranked,
    rule,
)
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.kinds import Combiner
from rushlight.ir.program import Value
from rushlight.ir.sizes import bounds_of
from rushlight.ir.types import BOOL, FLOAT32, INDEX

Axes = int | Sequence[int] | None
Extreme = Literal["maximum", "minimum"]

_LONGEST_SHORT_ROW = 4096
"""No element of such a row lies more than 64 standard deviations from the mean."""


def _reduced_axes(x: Value, axes: Axes) -> list[int]:
    """The axes to reduce. In PyTorch, an empty list means every axis."""
    if not x.rank:
        return []
    return [axes] if isinstance(axes, int) else list(axes or range(x.rank))


def _reduce(
    function: Combiner, b: Builder, out: Expected, x: Value, axes: Axes = None, *_: Any
) -> Value:
    return b.reduce(combiner_for(out.dtype, function), b.cast(x, out.dtype), _reduced_axes(x, axes))


rule("sum", "prims.sum")(partial(_reduce, "add"))
rule("prod", "prims.prod")(partial(_reduce, "multiply"))
rule("amax", "max.default")(partial(_reduce, "maximum"))
rule("amin", "min.default")(partial(_reduce, "minimum"))


def _any_or_all(
    function: Extreme, b: Builder, out: Expected, x: Value, axes: Axes = None, *_: Any
) -> Value:
    return b.reduce(function, b.cast(x, BOOL), [] if axes == [] else _reduced_axes(x, axes))


rule("any")(partial(_any_or_all, "maximum"))
rule("all")(partial(_any_or_all, "minimum"))


def mean(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.apply("divide", b.reduce("add", x, axes), prod(x.shape[axis] for axis in axes))


def centre_of(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """The mean, for subtracting from `x`: it is accurate beside the spread, whatever the offset.

    It averages the distances from an estimate, so a constant signal gives exactly itself. In a
    short row any element is near enough to the mean to be that estimate.
    """
    estimate, (fewest, most) = x, bounds_of(prod(x.shape[axis] for axis in axes))
    if fewest > 0 and most <= _LONGEST_SHORT_ROW:
        for axis in axes:
            estimate = b.slice(estimate, axis, 0, 1)
    else:
        estimate = mean(b, x, axes)
    return b.apply("add", estimate, mean(b, b.apply("subtract", x, estimate), axes))


@rule("mean")
def _mean(b: Builder, out: Expected, x: Value, axes: Axes = None, *_: Any) -> Value:
    return mean(b, b.cast(x, FLOAT32), _reduced_axes(x, axes))


@rule("var.correction", "var_mean.correction")
def _variance(
    b: Builder, out: Expected, x: Value, axes: Axes, correction: Operand | None, keepdim: bool
) -> list[Value]:
    axes = _reduced_axes(x, axes)
    centre = centre_of(b, x, axes)
    squares = b.reduce("add", square(b, b.apply("subtract", x, centre)), axes)
    lost = as_value(b, 1 if correction is None else correction, FLOAT32)
    count = prod(x.shape[axis] for axis in axes)
    degrees_of_freedom = b.apply("maximum", b.apply("subtract", count, lost), 0)
    return [b.apply("divide", squares, degrees_of_freedom), centre]


@rule("std.correction", "std_mean.correction")
def _deviation(b: Builder, out: Expected, x: Value, axes: Axes, **options: Any) -> list[Value]:
    variance, centre = _variance(b, out, x, axes, **options)
    return [b.apply("sqrt", variance), centre]


def vector_norm(b: Builder, x: Value, order: float, axes: Sequence[int]) -> Value:
    if order == 0:
        return b.reduce("add", b.cast(b.cast(x, BOOL), FLOAT32), axes)
    size = x if order == 2 else b.apply("abs", x)
    if abs(order) == inf:
        return b.reduce("maximum" if order > 0 else "minimum", size, axes)
    total = b.reduce("add", power(b, size, b.constant(order, FLOAT32)), axes)
    return power(b, total, b.constant(1 / order, FLOAT32))


@rule("linalg_vector_norm")
def _vector_norm(b: Builder, out: Expected, x: Value, order: Any, axes: Axes, *_: Any) -> Any:
    if isinstance(order, Value):
        return NotImplemented
    return vector_norm(b, x, order, _reduced_axes(x, axes))


# ---- Where the extreme is ----


def _index_of_extreme(
    function: Extreme, b: Builder, out: Expected, x: Value, axis: int | None, *_: Any
) -> Value:
    x = flat(b, x) if axis is None else ranked(b, x)
    return b.emit(kinds.ArgReduce(function, (axis or 0) % x.rank), x)


def _extreme(
    function: Extreme, b: Builder, out: Expected, x: Value, axis: int, *_: Any
) -> list[Value]:
    return [_reduce(function, b, out, x, axis), _index_of_extreme(function, b, out, x, axis)]


rule("argmax")(partial(_index_of_extreme, "maximum"))
rule("argmin")(partial(_index_of_extreme, "minimum"))
rule("max.dim")(partial(_extreme, "maximum"))
rule("min.dim")(partial(_extreme, "minimum"))


# ---- Running totals ----


def cumulate(b: Builder, function: Combiner, x: Value, axis: int) -> Value:
    function = combiner_for(x.dtype, function)
    return b.emit(kinds.Cumulate(function, axis % x.rank), x) if x.rank else x


rule("cumsum")(lambda b, out, x, axis: cumulate(b, "add", b.cast(x, out.dtype), axis))
rule("cumprod")(lambda b, out, x, axis: cumulate(b, "multiply", b.cast(x, out.dtype), axis))


@rule("logcumsumexp")
def _log_cumulate(b: Builder, out: Expected, x: Value, axis: int) -> Value:
    """A parallel scan, since subtracting one shared maximum would lose the small early terms."""
    x, distance = ranked(b, x), 1
    while distance < bounds_of(length := x.shape[axis])[1]:
        earlier = b.slice(b.pad(x, axis, distance, 0, -inf), axis, 0, length)
        x, distance = log_add_exp(b, x, earlier), 2 * distance
    return x


# ---- Distances ----


@rule("_cdist_forward", "cdist")
def _distances(b: Builder, out: Expected, x: Value, y: Value, order: float, *_: Any) -> Value:
    rows = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    columns = b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    if not x.shape[-1]:
        return b.full(out.shape, 0, FLOAT32)
    return vector_norm(b, b.apply("subtract", rows, columns), order, [-1])


@rule("_pdist_forward", "pdist")
def _pair_distances(b: Builder, out: Expected, x: Value, order: float) -> Value:
    pairs = (b.gather(x, 0, b.constant(rows, INDEX)) for rows in np.triu_indices(x.shape[0], 1))
    if not x.shape[-1]:
        return b.full(out.shape, 0, FLOAT32)
    return vector_norm(b, b.apply("subtract", *pairs), order, [-1])
