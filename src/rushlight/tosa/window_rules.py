"""The rules for matrix products, convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.kinds import Window
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.types import FLOAT32, INT8, INT16, INT32, Array, Shape
from rushlight.tosa.graph import INT48, Graph, NotInTosa, Tensor
from rushlight.tosa.patterns import is_linear, per_channel

_SUMS = {FLOAT32: FLOAT32, INT8: INT32, INT16: INT48}


def with_bias(g: Graph, value: Value) -> Tensor | None:
    """Matches a convolution plus a bias, which is one operator in TOSA."""
    if value.kind != kinds.Elementwise("add"):
        return None
    operation = value.operands[0].operation
    if not operation or not _is_convolution(operation):
        return None
    bias = per_channel(value.operands[1])
    return None if bias is None else _convolve(g, operation, bias)


def _is_convolution(operation: Operation) -> bool:
    """NPUs compress the weights of a convolution, so a quantised linear layer becomes one."""
    if isinstance(operation.kind, kinds.MatMul):
        x, weights = operation.operands
        return x.dtype in CODE_TYPES and is_linear(operation.kind, weights)
    return isinstance(operation.kind, kinds.Convolution)


def contraction(g: Graph, kind: kinds.MatMul | kinds.Convolution, operation: Operation) -> Tensor:
    result = operation.result
    if isinstance(kind, kinds.Convolution) or _is_convolution(operation):
        return _convolve(g, operation, np.zeros(1, result.dtype))
    x, weights = operation.operands
    batch, (depth, width) = prod(weights.shape[:-2]), weights.shape[-2:]
    rows = g.reshape(g.tensor(x), (batch, x.size // batch // depth, depth))
    columns = g.reshape(g.tensor(weights), (batch, depth, width))
    inputs = [rows, columns, *(g.constant(point, x.dtype) for point in kind.zero_points)]
    return g.reshape(g.emit("MATMUL", inputs, result.dtype, (*rows.shape[:2], width)), result.shape)


def _convolve(g: Graph, operation: Operation, bias: Array) -> Tensor:
    kind, (x, weights), result = operation.kind, operation.operands, operation.result
    if isinstance(kind, kinds.MatMul):
        source = g.reshape(g.tensor(x), (1, x.size // x.shape[-1], x.shape[-1]))
        kind = kinds.Convolution((Window(1),), zero_point=kind.zero_points[0])
    else:
        source = g.tensor(x)
    assert isinstance(kind, kinds.Convolution)
    source, windows, positions = _fitted(g, source, kind.windows)
    sizes, (depth, width) = tuple(window.size for window in windows), weights.shape[-2:]
    keep, sums = g.weight if x.dtype == FLOAT32 else g.constant, _SUMS[x.dtype]
    taps = (
        keep(weights.kind.data) if isinstance(weights.kind, kinds.Constant) else g.tensor(weights)
    )
    bias = np.broadcast_to(bias, width)

    def emit(name: str, source: Tensor, taps: Tensor, bias: Array) -> Tensor:
        zero_points = g.constant(kind.zero_point, x.dtype), g.constant(0, weights.dtype)
        made = g.emit(
            name,
            [source, taps, keep(bias.astype(sums)), *zero_points],
            sums,
            (*positions, len(bias)),
            pad=_padding(windows),
            stride=[window.stride for window in windows],
            dilation=[window.dilation for window in windows],
            local_bound=False,
            acc_type=sums,
        )
        return _narrowed(g, made) if sums == INT48 else made

    share = width // kind.groups
    if depth == 1 and kind.groups > 1:
        taps = g.reshape(taps, (*sizes, kind.groups, share))
        return g.reshape(emit("DEPTHWISE_CONV2D", source, taps, bias), result.shape)
    taps = g.transpose(g.reshape(taps, (*sizes, depth, width)), (3, 0, 1, 2))
    parts = [
        emit(
            "CONV2D",
            g.slice(source, 3, group * depth, depth),
            g.slice(taps, 0, group * share, share),
            bias[group * share :][:share],
        )
        for group in range(kind.groups)
    ]
    return g.reshape(g.concat(parts, 3), result.shape)


def _narrowed(g: Graph, sums: Tensor) -> Tensor:
    """Narrows int48 sums to int32, in which `lower_quantized` has proved that they fit."""
    one = [g.constant(1 << 14, INT16), g.constant(14, INT8)]
    inputs = [sums, *one, g.constant(0, INT48), g.constant(0, INT32)]
    settings = dict.fromkeys(("per_channel", "input_unsigned", "output_unsigned"), False)
    return g.emit(
        "RESCALE",
        inputs,
        INT32,
        sums.shape,
        scale32=False,
        rounding_mode="SINGLE_ROUND",
        **settings,
    )


def maximum_pool(g: Graph, kind: kinds.Pool, operation: Operation) -> Tensor:
    source, windows, positions = _fitted(g, g.tensor(operation.operands[0]), kind.windows)
    pooled = g.emit(
        "MAX_POOL2D",
        [source],
        source.dtype,
        (*positions, source.shape[3]),
        kernel=[window.size for window in windows],
        stride=[window.stride for window in windows],
        pad=_padding(windows),
        nan_mode="PROPAGATE",
    )
    return g.reshape(pooled, operation.result.shape)


def _padding(windows: Sequence[Window]) -> list[int]:
    return [width for window in windows for width in (window.before, window.after)]


def _fitted(
    g: Graph, source: Tensor, windows: Sequence[Window]
) -> tuple[Tensor, list[Window], Shape]:
    """Gives the input two spatial axes, and trims it so that the last window ends at its edge.

    TOSA requires both. Also returns the windows to use, and the result's leading shape.
    """
    if len(windows) == 1:
        source = g.reshape(source, (source.shape[0], 1, *source.shape[1:]))
        windows = (Window(1), *windows)
    fitted, positions = [], [source.shape[0]]
    for axis, window in enumerate(windows, 1):
        length, count = source.shape[axis], window.positions(source.shape[axis])
        span = (count - 1) * window.stride + (window.size - 1) * window.dilation + 1
        if span <= window.before:
            raise NotInTosa("every window lies wholly in the padding")
        source = g.slice(source, axis, 0, min(span - window.before, length))
        after = max(span - window.before - length, 0)
        fitted.append(replace(window, after=after, stride=window.stride if count > 1 else 1))
        positions.append(count)
    return source, fitted, tuple(positions)
