"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from rushlight.importers.onnx.table import rule
from rushlight.importers.operators import lowest, same_padding
from rushlight.importers.values import Tensor, numbers

Numbers = Sequence[int]


@dataclass(frozen=True)
class _Window:
    """Each field has a number for each spatial axis."""

    sizes: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def reaches(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]

    @property
    def is_symmetric(self) -> bool:
        pairs = zip(self.before, self.after, strict=True)
        return all(
            type(first) is int and type(last) is int and first == last for first, last in pairs
        )

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        return F.pad(x, _last_first(self.before, self.after), value=value)


def _last_first(before: Numbers, after: Numbers) -> list[int]:
    return [width for pair in reversed([*zip(before, after, strict=True)]) for width in pair]


def _halves(totals: Numbers, auto_pad: str) -> tuple[list[int], list[int]]:
    smaller = [total // 2 for total in totals]
    larger = [total - half for total, half in zip(totals, smaller, strict=True)]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _window(
    x: Tensor,
    kernel_shape: Numbers,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> _Window:
    rank = len(kernel_shape)
    pads = list(pads if pads and auto_pad != "VALID" else [0] * 2 * rank)
    steps = list(strides or [1] * rank), list(dilations or [1] * rank)
    window = _Window(list(kernel_shape), *steps, pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.reaches, strict=True)
    totals = [same_padding(n, reach, stride) for n, stride, reach in axes]
    return _Window(window.sizes, *steps, *_halves(totals, auto_pad))


@rule("Conv")
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **options: Any
) -> Any:
    options.pop("kernel_shape", None)
    window = _window(x, weight.shape[2:], **options)
    x, padding = (x, window.before) if window.is_symmetric else (window.padded(x), 0)
    convolve = getattr(F, f"conv{len(window.sizes)}d")
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


@rule("ConvTranspose")
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Numbers = (),
    output_padding: Numbers = (),
    output_shape: Numbers = (),
    **options: Any,
) -> Any:
    window, rank = _window(x, weight.shape[2:], **options), weight.ndim - 2
    extra, before, after = list(output_padding or [0] * rank), window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        axes = list(zip(x.shape[2:], window.strides, window.reaches, extra, strict=True))
        wanted = output_shape[-rank:] or [n * stride for n, stride, _, _ in axes]
        whole = [(n - 1) * stride + reach + more for n, stride, reach, more in axes]
        excess = [n - m for n, m in zip(whole, wanted, strict=True)]
        before, _ = _halves([torch.sym_max(each, 0) for each in excess], auto_pad)
        after = [each - first for each, first in zip(excess, before, strict=True)]
    convolve = getattr(F, f"conv_transpose{rank}d")
    # PyTorch crops both ends alike, and then adds less than a stride to the far one.
    added = [first - last + more for first, last, more in zip(before, after, extra, strict=True)]
    if all(0 <= more < stride for more, stride in zip(added, window.strides, strict=True)):
        return convolve(x, weight, bias, window.strides, before, added, group, window.dilations)
    y = convolve(x, weight, None, window.strides, 0, 0, group, window.dilations)
    ends = [more - last for more, last in zip(extra, after, strict=True)]
    y = F.pad(y, _last_first([-first for first in before], ends))
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _overhang(x: Tensor, window: _Window, ceil_mode: int) -> list[int]:
    """How far the last window passes the padding. With `ceil_mode` it may, if it starts before."""
    found = []
    axes = zip(
        x.shape[2:], window.strides, window.reaches, window.before, window.after, strict=True
    )
    for length, stride, reach, before, after in axes:
        room = length + before + after - reach
        more = -room % stride if ceil_mode else 0
        found.append(0 if ceil_mode and room + more >= length + before else more)
    return found


def _is_pytorchs_own(window: _Window, overhang: Numbers) -> bool:
    fits = all(2 * pad <= size for pad, size in zip(window.before, window.sizes, strict=True))
    return window.is_symmetric and fits and all(statically_known_true(n == 0) for n in overhang)


def _extended(x: Tensor, overhang: Numbers, value: float = 0) -> Tensor:
    return F.pad(x, _last_first([0] * len(overhang), overhang), value=value)


@rule("MaxPool")
def _max_pool(
    x: Tensor,
    *,
    outputs: int,
    kernel_shape: Numbers,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **options: Any,
) -> Any:
    window, shape = _window(x, kernel_shape, **options), x.shape
    overhang, pool = _overhang(x, window, ceil_mode), getattr(F, f"max_pool{len(kernel_shape)}d")
    if outputs == 1 and _is_pytorchs_own(window, overhang):
        return pool(x, window.sizes, window.strides, window.before, window.dilations)
    x = _extended(window.padded(x, lowest(x)), overhang, lowest(x))
    if outputs == 1:
        return pool(x, window.sizes, window.strides, 0, window.dilations)
    y, flat = pool(x, window.sizes, window.strides, 0, window.dilations, return_indices=True)
    index = torch.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(overhang))
    for axis in range(2, x.ndim)[:: -1 if storage_order else 1]:
        place = flat // math.prod(x.shape[axis + 1 :]) % x.shape[axis] - window.before[axis - 2]
        index = index * shape[axis] + place
    return y, index


def _window_sums(x: Tensor, window: _Window) -> Any:
    channels, convolve = x.shape[1], getattr(F, f"conv{len(window.sizes)}d")
    ones = x.new_ones(channels, 1, *window.sizes)
    return convolve(x, ones, None, window.strides, 0, window.dilations, channels)


@rule("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Numbers,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **options: Any,
) -> Any:
    window = _window(x, kernel_shape, **options)
    overhang = _overhang(x, window, ceil_mode)
    if _is_pytorchs_own(window, overhang) and set(window.dilations) == {1} and x.ndim < 5:
        pool = getattr(F, f"avg_pool{len(kernel_shape)}d")
        return pool(x, window.sizes, window.strides, window.before, False, bool(count_include_pad))
    counted = window.padded(x.new_ones(1, 1, *x.shape[2:]), count_include_pad)
    sums, counts = (
        _window_sums(_extended(y, overhang), window) for y in (window.padded(x), counted)
    )
    return sums / counts


@rule("LpPool")
def _norm_pool(
    x: Tensor, *, kernel_shape: Numbers, ceil_mode: int = 0, p: int = 2, **options: Any
) -> Any:
    window = _window(x, kernel_shape, **options)
    powers = _extended(window.padded(x.abs() ** p), _overhang(x, window, ceil_mode))
    return _window_sums(powers, window) ** (1 / p)


@rule("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), True)


@rule("GlobalMaxPool")
def _global_maximum(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), True)


@rule("GlobalLpPool")
def _global_norm(x: Tensor, *, p: int = 2) -> Any:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True)


@rule("Col2Im")
def _fold(
    x: Tensor,
    image: Tensor,
    block: Tensor,
    *,
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Tensor:
    window = _window(
        x, numbers(block, "its block"), dilations=dilations, pads=pads, strides=strides
    )
    padded = [*map(sum, zip(numbers(image, "its shape"), window.before, window.after, strict=True))]
    y = torch.ops.aten.col2im(x, padded, window.sizes, window.dilations, [0, 0], window.strides)
    return F.pad(y, [-width for width in _last_first(window.before, window.after)])
