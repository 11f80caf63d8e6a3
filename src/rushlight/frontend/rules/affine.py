"""Quantisation by blocks, and with scales that are chosen on each call, as torchao does both.

Weights become encoded constants. Activations are dequantised as `(codes - zero_points) * scales`,
which the C back end recognises in front of a matrix product.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rushlight.frontend.rules.quantized import dequantized, rounded
from rushlight.frontend.rules.table import Expected, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.grouped_weights import narrowest_encoding
from rushlight.ir.passes.encode_weights import FEWEST_ELEMENTS
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, Shape

Limits = tuple[int, int]
_EPSILON, _TINY = float(np.finfo(FLOAT32).eps), float(np.finfo(FLOAT32).tiny)


class _Blocks:
    """Cuts a tensor into blocks that each have a scale."""

    def __init__(self, shape: Shape, block: Sequence[int]) -> None:
        self.counts = tuple(length // size for length, size in zip(shape, block, strict=True))
        self.split: list[int] = []
        """The shape in which each axis runs either over blocks or within one."""
        self.within: list[int] = []
        for count, size in zip(self.counts, block, strict=True):
            self.split += [count] if count > 1 or size == 1 else []
            if size > 1:
                self.within.append(len(self.split))
                self.split.append(size)

    def aligned(self, b: Builder, parameter: Value | None) -> Value:
        """Scales or zero points, shaped to broadcast over the split tensor."""
        if parameter is None or not parameter.size:
            return b.constant(0, FLOAT32)
        shape = [1 if axis in self.within else size for axis, size in enumerate(self.split)]
        return b.cast(b.reshape(parameter, shape), FLOAT32)


def _tokens(x: Value) -> Shape:
    return (*[1] * (x.rank - 1), x.shape[-1])


def _limits(dtype: torch.dtype, low: int | None = None, high: int | None = None) -> Limits:
    if dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32):
        raise Unsupported(f"is not supported for {dtype}", "Quantise activations to torch.int8.")
    whole = torch.iinfo(dtype)
    return whole.min if low is None else low, whole.max if high is None else high


# ---- Quantising and dequantising ----


@rule("torchao.quantize_affine")
def _quantize(
    b: Builder,
    out: Expected,
    x: Value,
    block: Sequence[int],
    scales: Value,
    zero_points: Value | None,
    dtype: torch.dtype,
    *limits: int | None,
) -> Value:
    blocks = _Blocks(x.shape, block)
    parameters = (blocks.aligned(b, each) for each in (scales, zero_points))
    return rounded(b, out.dtype, b.reshape(x, blocks.split), *parameters, *_limits(dtype, *limits))


@rule("torchao.dequantize_affine")
def _dequantize(
    b: Builder,
    out: Expected,
    codes: Value,
    block: Sequence[int],
    scales: Value,
    zero_points: Value | None,
    *_: Any,
    **options: Any,
) -> Value:
    blocks = _Blocks(codes.shape, block)
    scales, zero_points = (blocks.aligned(b, each) for each in (scales, zero_points))
    steps, zeros = scales.data, b.broadcast(zero_points, scales.shape).data
    if codes.data is not None and steps is not None and zeros is not None:
        parameters = (each.reshape(blocks.counts) for each in (steps, zeros))
        if codes.size >= FEWEST_ELEMENTS and (found := narrowest_encoding(codes.data, *parameters)):
            return b.encoded(found)
    return dequantized(b, b.reshape(codes, blocks.split), scales, zero_points)


@rule("quantized_decomposed.quantize_per_token")
def _quantize_tokens(
    b: Builder, out: Expected, x: Value, scales: Value, zero_points: Value, *rest: Any
) -> Value:
    low, high, dtype = rest
    return _quantize(b, out, x, _tokens(x), scales, zero_points, dtype, low, high)


@rule("quantized_decomposed.dequantize_per_token")
def _dequantize_tokens(
    b: Builder, out: Expected, codes: Value, scales: Value, zero_points: Value, *_: Any
) -> Value:
    return _dequantize(b, out, codes, _tokens(codes), scales, zero_points)


@rule("quantized_decomposed.dequantize_per_channel_group")
def _dequantize_groups(
    b: Builder, out: Expected, codes: Value, scales: Value, zero_points: Value | None, *_: Any
) -> Value:
    return _dequantize(b, out, codes, (1, codes.size // scales.size), scales, zero_points)


# ---- Choosing scales and zero points ----


def _choose(
    b: Builder, x: Value, mapping: str, block: Sequence[int], limits: Limits, least_scale: float
) -> list[Value]:
    """Maps the range of each block, widened to hold zero, to the range of the codes."""
    blocks, (low, high) = _Blocks(x.shape, block), limits
    split = b.reshape(x, blocks.split)
    least = b.apply("minimum", b.reduce("minimum", split, blocks.within), 0)
    most = b.apply("maximum", b.reduce("maximum", split, blocks.within), 0)
    if mapping == "ASYMMETRIC":
        scales = b.apply("divide", b.apply("subtract", most, least), high - low)
    elif mapping == "SYMMETRIC":
        peaks = b.reduce("maximum", b.apply("abs", split), blocks.within)
        scales = b.apply("divide", peaks, (high - low) / 2)
    else:  # symmetric, and so wide that nothing is clipped
        scales = b.apply("maximum", b.apply("divide", least, low), b.apply("divide", most, high))
    scales = b.apply("maximum", scales, least_scale)
    if mapping != "ASYMMETRIC":
        return [scales, b.full(scales.shape, int((low + high + 1) / 2), FLOAT32)]
    zero_points = b.apply("subtract", low, b.apply("rint", b.apply("divide", least, scales)))
    return [scales, b.clamp(zero_points, low, high)]


@rule("torchao.choose_qparams_affine")
def _choose_for_blocks(
    b: Builder, out: Expected, x: Value, mapping: str, block: Sequence[int], *rest: Any
) -> list[Value]:
    dtype, low, high, least_scale = rest[:4]
    least_scale = _TINY if least_scale is None else least_scale
    return _choose(b, x, mapping, block, _limits(dtype, low, high), least_scale)


@rule("quantized_decomposed.choose_qparams")
def _choose_for_tensor(
    b: Builder, out: Expected, x: Value, low: int, high: int, least_scale: float, _: torch.dtype
) -> list[Value]:
    return _choose(b, x, "ASYMMETRIC", x.shape, (low, high), least_scale)


@rule("quantized_decomposed.choose_qparams_symmetric")
def _choose_symmetric_for_tensor(
    b: Builder, out: Expected, x: Value, low: int, high: int, least_scale: float, dtype: torch.dtype
) -> list[Value]:
    scale, _ = _choose(b, x, "SYMMETRIC", x.shape, (low, high), least_scale)
    return [scale, b.constant(128 if dtype == torch.uint8 else 0, FLOAT32)]


@rule("quantized_decomposed.choose_qparams_per_token")
def _choose_symmetric_for_tokens(b: Builder, out: Expected, x: Value, _: Any) -> list[Value]:
    return _choose(b, x, "SYMMETRIC", _tokens(x), (-127, 127), 1e-5 / 127)


@rule("quantized_decomposed.choose_qparams_per_token_asymmetric")
def _choose_for_tokens(b: Builder, out: Expected, x: Value, _: Any) -> list[Value]:
    return _choose(b, x, "ASYMMETRIC", _tokens(x), (-128, 127), _EPSILON)
