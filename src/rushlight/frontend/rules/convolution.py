"""Convolutions of every kind, as the IR's channels-last convolution over one or two axes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

from rushlight.frontend.rules.movement import reverse
from rushlight.frontend.rules.table import Expected, per_axis, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.kinds import Window
from rushlight.ir.program import Value
from rushlight.ir.sizes import at_bounds
from rushlight.ir.types import FLOAT32, Shape, resized

Numbers = Sequence[int]


@rule("conv1d", "conv2d", "conv3d")
def _conv(b: Builder, out: Expected, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(b, out, x, weight, bias, stride, padding, dilation, False, (), groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(b: Builder, out: Expected, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, extra, groups, dilation = arguments
    return _convolution(b, out, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("convolution", "_convolution")
def _convolution(
    b: Builder,
    out: Expected,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Numbers,
    padding: Numbers | str,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: int,
    *_: Any,
) -> Value:
    if out.dtype != FLOAT32:
        raise Unsupported("is not supported on integers", "Convert its arguments with float().")
    axes = weight.rank - 2
    geometry = zip(weight.shape[2:], per_axis(stride, axes), per_axis(dilation, axes), strict=True)
    windows = [Window(*numbers) for numbers in geometry]
    for axis, window in enumerate(windows):
        if isinstance(padding, str):
            total = (window.size - 1) * window.dilation if padding == "same" else 0
        else:
            total = 2 * per_axis(padding, axes)[axis]
        windows[axis] = replace(window, before=total // 2, after=total - total // 2)
    x = b.move_axis(x if x.rank == weight.rank else b.reshape(x, (1, *x.shape)), 1, -1)
    if transposed:
        y = _transposed(b, x, weight, windows, groups, out.shape[-axes:])
    else:
        y = _convolve(b, x, b.transpose(weight, (*range(2, weight.rank), 1, 0)), windows, groups)
    return b.move_axis(b.apply("add", y, bias) if bias else y, -1, 1)


def _convolve(b: Builder, x: Value, weight: Value, windows: Sequence[Window], groups: int) -> Value:
    """Emits a convolution. One in 3D becomes a sum of 2D ones, one for each tap in depth."""
    if len(windows) < 3:
        return b.emit(kinds.Convolution(tuple(windows), groups), x, weight)
    depth, *plane = windows
    count = depth.positions(x.shape[1])
    padded = b.pad(x, 1, depth.before, depth.after)
    terms = []
    for tap in range(depth.size):
        planes = b.slice(padded, 1, tap * depth.dilation, count, depth.stride)
        planes = b.reshape(planes, (x.shape[0] * count, *x.shape[2:]))
        taps = b.reshape(b.slice(weight, 0, tap, 1), weight.shape[1:])
        terms.append(_convolve(b, planes, taps, plane, groups))
    total = reduce(partial(b.apply, "add"), terms)
    return b.reshape(total, (x.shape[0], count, *total.shape[1:]))


def _transposed(
    b: Builder, x: Value, weight: Value, windows: Sequence[Window], groups: int, lengths: Shape
) -> Value:
    """The polyphase form, which multiplies no inserted zeros of the input.

    With stride `s`, output `q * s + phase` meets only the taps `phase`, `phase + s` and so on. So
    one ordinary convolution gives every phase as further channels, and those are interleaved.
    """
    axes, strides = len(windows), [window.stride for window in windows]
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    weight = b.reshape(weight, (groups, inputs, *weight.shape[1:]))
    inner, starts = [], []
    for number, (window, length) in enumerate(zip(windows, lengths, strict=True)):
        axis, stride = 3 + 2 * number, window.stride
        weight = _phases(b, weight, axis, window)
        taps, dilation = weight.shape[axis], window.dilation if stride == 1 else 1
        reach = (taps - 1) * dilation
        skipped = min(window.before // stride, reach)
        (after,) = at_bounds([(window.before + length - 1) // stride + 1 - x.shape[1 + number]])
        inner.append(Window(taps, 1, dilation, reach - skipped, after))
        starts.append(window.before - skipped * stride)
    weight = b.transpose(weight, (*range(3, weight.rank, 2), 1, 0, *range(4, weight.rank, 2), 2))
    weight = b.reshape(weight, (*weight.shape[:axes], inputs, groups * prod(strides) * outputs))

    y = _convolve(b, x, weight, inner, groups)
    batch, *positions, _ = y.shape
    y = b.reshape(y, (batch * positions[0], *positions[1:], groups, *strides, outputs))
    interleaved = [axis for n in range(axes) for axis in (n, axes + 1 + n)]
    y = b.transpose(y, (*interleaved, axes, -1))
    spread = [count * stride for count, stride in zip(positions, strides, strict=True)]
    y = b.reshape(y, (batch, *spread, groups * outputs))
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True), 1):
        y = b.slice(y, axis, start, length)
    return y


def _phases(b: Builder, weight: Value, axis: int, window: Window) -> Value:
    """Replaces a window's axis by two: the tap, last first, and the phase."""
    stride, step = window.stride, window.dilation if window.stride > 1 else 1
    taps = (window.size - 1) * step // stride + 1
    empty = b.full(resized(weight.shape, axis, taps * stride), 0, FLOAT32)
    spaced = b.update_slice(empty, axis, 0, weight, step)
    return reverse(b, b.reshape(spaced, resized(weight.shape, axis, taps, stride)), axis)
