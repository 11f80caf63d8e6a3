"""Softmax and the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from rushlight.frontend.rules.arithmetic import rsqrt, square
from rushlight.frontend.rules.reductions import centre_of, mean
from rushlight.frontend.rules.table import Expected, along, ranked, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir import kinds
from rushlight.ir.batch_norm import as_affine
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import log_softmax
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32


@rule("softmax", "_softmax", "special_softmax")
def _softmax(b: Builder, out: Expected, x: Value, axis: int, *_: Any) -> Value:
    x = ranked(b, b.cast(x, FLOAT32))
    return b.emit(kinds.Softmax(axis % x.rank), x)


@rule("_safe_softmax")
def _safe_softmax(b: Builder, out: Expected, x: Value, axis: int, *_: Any) -> Value:
    peak = b.reduce("maximum", ranked(b, b.cast(x, FLOAT32)), [axis])
    return b.apply("select", b.apply("equal", peak, -math.inf), 0, _softmax(b, out, x, axis))


@rule("log_softmax", "_log_softmax", "special_log_softmax")
def _log_softmax(b: Builder, out: Expected, x: Value, axis: int, *_: Any) -> Value:
    return log_softmax(b, ranked(b, b.cast(x, FLOAT32)), axis)


def _standardise(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> list[Value]:
    """The result, the mean, and the reciprocal of the deviation."""
    centre = centre_of(b, x, axes)
    centred = b.apply("subtract", x, centre)
    scale = rsqrt(b, b.apply("add", mean(b, square(b, centred), axes), epsilon))
    return [b.apply("multiply", centred, scale), centre, scale]


def _affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = b.apply("multiply", x, weight) if weight else x
    return b.apply("add", x, bias) if bias else x


def _channel_affine(b: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(b, x, weight and along(b, weight, 1, x.rank), bias and along(b, bias, 1, x.rank))


@rule("layer_norm", "native_layer_norm")
def _layer_norm(
    b: Builder,
    out: Expected,
    x: Value,
    shape: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: Any,
) -> list[Value]:
    y, *statistics = _standardise(b, x, range(-len(shape), 0), epsilon)
    return [_affine(b, y, weight, bias), *statistics]


@rule("rms_norm", "_fused_rms_norm")
def _rms_norm(
    b: Builder,
    out: Expected,
    x: Value,
    shape: Sequence[int],
    weight: Value | None,
    epsilon: float | None,
) -> list[Value]:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    scale = rsqrt(b, b.apply("add", mean(b, square(b, x), range(-len(shape), 0)), epsilon))
    return [_affine(b, b.apply("multiply", x, scale), weight, None), scale]


@rule("group_norm")
def _group_norm(
    b: Builder,
    out: Expected,
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: Any,
) -> list[Value]:
    grouped = b.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    y, *statistics = _standardise(b, grouped, [2], epsilon)
    return [_channel_affine(b, b.reshape(y, x.shape), weight, bias), *statistics]


@rule("native_group_norm")
def _native_group_norm(
    b: Builder, out: Expected, x: Value, weight: Value | None, bias: Value | None, *sizes: Any
) -> list[Value]:
    *_, groups, epsilon = sizes
    return _group_norm(b, out, x, groups, weight, bias, epsilon)


@rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _running_norm(
    b: Builder,
    out: Expected,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    centre: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    """A multiplication and an addition by constants, which `fold_scales` can fold into weights."""
    return [_channel_affine(b, x, *as_affine(b, centre, variance, epsilon, weight, bias))]


@rule("_native_batch_norm_legit.no_stats")
def _batch_statistics_norm(
    b: Builder, out: Expected, x: Value, weight: Value | None, bias: Value | None, *options: Any
) -> list[Value]:
    y, *statistics = _standardise(b, x, [0, *range(2, x.rank)], options[-1])
    return [_channel_affine(b, y, weight, bias), *statistics]


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _batch_norm(b: Builder, out: Expected, *arguments: Any) -> Any:
    x, weight, bias, centre, variance, training, momentum, epsilon = arguments[:8]
    if not training:
        return _running_norm(b, out, x, weight, bias, centre, variance, momentum, epsilon)
    if centre is not None:
        raise Unsupported("updates running statistics as it trains", "Call eval() on the model.")
    return _batch_statistics_norm(b, out, x, weight, bias, epsilon)
