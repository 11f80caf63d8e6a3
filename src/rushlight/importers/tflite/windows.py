"""Convolutions and pooling.

The file has channels last and PyTorch has them first. The compiler works with channels last too,
so the transposes written here cancel against its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from rushlight.importers.operators import lowest, same_padding
from rushlight.importers.tflite.movement import Pairs, padded
from rushlight.importers.tflite.table import SAME_SCALE, Scaling, alike, rule
from rushlight.importers.values import Refused, Tensor, Value, numbers

SAME, VALID = range(2)
Numbers = Sequence[int]


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _widths(padding: int, lengths: Numbers, reaches: Numbers, strides: Numbers) -> Pairs:
    """The padding before and after each axis. An odd element goes after."""
    if padding not in (SAME, VALID) or min(*reaches, *strides) < 1:
        raise Refused("has an impossible window")
    axes = zip(lengths, reaches, strides, strict=True)
    totals = (same_padding(n, reach, stride) for n, reach, stride in axes)
    return [(total // 2, total - total // 2) if padding == SAME else (0, 0) for total in totals]


def _is_symmetric(pairs: Pairs) -> bool:
    return all(type(before) is type(after) is int and before == after for before, after in pairs)


def _with_padding(x: Tensor, pairs: Pairs, value: float = 0) -> tuple[Tensor, list[int]]:
    """The input with its channels first, and the padding that is left to PyTorch's operator."""
    if _is_symmetric(pairs):
        return _channels_first(x), [before for before, _ in pairs]
    return _channels_first(padded(x, [*pairs, (0, 0)], value)), [0, 0]


def _convolution(
    order: Numbers,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Tensor:
    """`order` brings the weights to PyTorch's layout."""
    x, weight = alike(x, weight.permute(*order))
    strides, gaps = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    reaches = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    x, margins = _with_padding(x, _widths(padding, x.shape[1:3], reaches, strides))
    groups = x.shape[1] // weight.shape[1]
    return _channels_last(F.conv2d(x, weight, _bias(bias, weight), strides, margins, gaps, groups))


def _bias(bias: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if bias is None else alike(bias, weight)[0].reshape(weight.shape[0])


rule("CONV_2D", scaling=Scaling(biases={2: (0, 1)}))(partial(_convolution, (0, 3, 1, 2)))
rule("DEPTHWISE_CONV_2D", scaling=Scaling(biases={2: (0, 1)}))(partial(_convolution, (3, 0, 1, 2)))


@rule("TRANSPOSE_CONV", sizes=[0], scaling=Scaling(biases={3: (2, 1)}))
def _transposed_convolution(
    shape: Value,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
) -> Tensor:
    """The padding is that of the convolution which would make the input from the output."""
    _, *lengths, _ = numbers(shape, "its shape")
    sizes, strides = weight.shape[1:3], (stride_h, stride_w)
    starts = [before for before, _ in _widths(padding, lengths, sizes, strides)]
    axes = zip(x.shape[1:3], sizes, strides, starts, lengths, strict=True)
    extra = [torch.sym_max(at + n - (old - 1) * step - size, 0) for old, size, step, at, n in axes]
    x, kernel = alike(_channels_first(x), weight.permute(3, 0, 1, 2))
    y = _channels_last(F.conv_transpose2d(x, kernel, _bias(bias, weight), strides, 0, extra))
    return y.narrow(1, starts[0], lengths[0]).narrow(2, starts[1], lengths[1])


def _maximum(x: Tensor, sizes: Numbers, strides: Numbers, pairs: Pairs) -> Tensor:
    x, margins = _with_padding(x, pairs, lowest(x))
    return F.max_pool2d(x, [*sizes], [*strides], margins)


def _average(x: Tensor, sizes: Numbers, strides: Numbers, pairs: Pairs) -> Tensor:
    """The padding does not count."""

    def mean(y: Tensor) -> Tensor:
        y, margins = _with_padding(y, pairs)
        return F.avg_pool2d(y, [*sizes], [*strides], margins, count_include_pad=False)

    if not x.is_floating_point():
        raise Refused("has an input with no scale")
    return mean(x) if _is_symmetric(pairs) else mean(x) / mean(x.new_ones(1, *x.shape[1:3], 1))


def _root_mean_square(x: Tensor, *window: Any) -> Tensor:
    return _average(x * x, *window).sqrt()


def _pool(
    function: Any,
    x: Tensor,
    *,
    padding: int = SAME,
    stride_h: int = 0,
    stride_w: int = 0,
    filter_height: int = 0,
    filter_width: int = 0,
) -> Tensor:
    sizes, strides = (filter_height, filter_width), (stride_h, stride_w)
    pairs = _widths(padding, x.shape[1:3], sizes, strides)
    return _channels_last(function(x, sizes, strides, pairs))


rule("AVERAGE_POOL_2D", scaling=SAME_SCALE)(partial(_pool, _average))
rule("MAX_POOL_2D", scaling=SAME_SCALE)(partial(_pool, _maximum))
rule("L2_POOL_2D")(partial(_pool, _root_mean_square))
