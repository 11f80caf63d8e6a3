"""Codes with a file's own scales, as PT2E's operators, which the compiler makes integers of."""

from typing import cast

import numpy as np
import torch

from rushlight.importers.values import Tensor, constant
from rushlight.ir.types import Array

_MARKED = (torch.int8, torch.uint8, torch.int16)
"""The types for which PT2E has operators. A wider one is a bias, which becomes float."""


def _along(x: Tensor, numbers: Array, axis: int) -> Tensor:
    shape = [-1 if n == axis % x.ndim else 1 for n in range(x.ndim)] if numbers.size > 1 else []
    return constant(numbers.reshape(shape), np.float32)


def _settings(scales: Array, zero_points: Array, dtype: torch.dtype) -> tuple[object, ...]:
    if not (np.isfinite(scales).all() and (scales > 0).all()):
        raise ValueError("its scale is not a positive number")
    limits = torch.iinfo(dtype)
    return float(scales.flat[0]), int(zero_points.flat[0]), limits.min, limits.max, dtype


def quantize(
    x: Tensor, scales: Array, zero_points: Array, dtype: torch.dtype, axis: int = 0
) -> Tensor:
    """There is one scale, or one for each index along the axis. So it is with zero points."""
    if scales.size == 1 and dtype in _MARKED:
        operator = torch.ops.quantized_decomposed.quantize_per_tensor
        codes: Tensor = operator(x.float(), *_settings(scales, zero_points, dtype))
        return codes
    steps = (x / _along(x, scales, axis)).round() + _along(x, zero_points, axis)
    return steps.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dequantize(codes: Tensor, scales: Array, zero_points: Array, axis: int = 0) -> Tensor:
    operators = torch.ops.quantized_decomposed
    if codes.dtype not in _MARKED or not (scales > 0).all():
        return (codes.float() - _along(codes, zero_points, axis)) * _along(codes, scales, axis)
    settings = _settings(scales, zero_points, codes.dtype)
    if scales.size == 1:
        return cast(Tensor, operators.dequantize_per_tensor(codes, *settings))
    zeros = constant(np.broadcast_to(zero_points.reshape(-1), scales.size), np.int64)
    by_channel = constant(scales.reshape(-1), np.float32), zeros, axis % codes.ndim
    return cast(Tensor, operators.dequantize_per_channel(codes, *by_channel, *settings[2:]))
