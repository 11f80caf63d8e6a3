"""Chooses the scales of activations and weights. Those of int8 come from torchao's observers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, log2
from typing import Any

import torch
from torch.fx import Node

from rushlight.errors import missing_extra
from rushlight.graph.operators import arguments_of
from rushlight.graph.quiet import quiet
from rushlight.ir.quantization import Quantization
from rushlight.quantization.calibration import Range
from rushlight.quantization.dataflow import Dataflow

_SMALLEST_SCALE = 2.0**-60
"""This replaces torchao's default, which is too coarse for tiny weights."""
_HEADROOM = 1.5
"""int16 holds at least so many times what calibration saw."""
_LARGEST_BIAS = 2**29
"""In units of the accumulator. Weights that are tiny beside their bias get a coarser scale."""


def observers() -> Any:
    try:
        with quiet():
            from torchao.quantization.pt2e import observer
    except ImportError:
        raise missing_extra("Quantising", "int8") from None
    return observer


def activation_scale(ranges: Iterable[Range], bits: int) -> Quantization:
    """int16 is symmetric, with a power of two as its scale, so that rescaling is often a shift."""
    lows, highs = zip(*ranges, strict=True)
    low, high = (min(lows), max(highs)) if min(lows) < max(highs) else (-1.0, 1.0)
    if bits == 8:
        return _int8_scale(low, high)
    scale = max(2.0 ** ceil(log2(max(-low, high) * _HEADROOM / 2**15)), _SMALLEST_SCALE)
    return Quantization(scale, 0, -(2**15), 2**15 - 1, 16)


@lru_cache(maxsize=4096)
def _int8_scale(low: float, high: float) -> Quantization:
    observer = observers().MinMaxObserver(torch.int8, eps=_SMALLEST_SCALE)
    observer(torch.tensor([low, high]))
    scale, zero_point = observer.calculate_qparams()
    return Quantization(float(scale), int(zero_point))


@dataclass(frozen=True)
class RoundedWeight:
    data: torch.Tensor
    scales: torch.Tensor
    """Symmetric: one for each index along the axis, or one for the whole tensor."""
    axis: int | None

    @property
    def codes(self) -> torch.Tensor:
        return (self.data / self._spread).round().clamp(-127, 127).to(torch.int8)

    @property
    def reals(self) -> torch.Tensor:
        return self.codes * self._spread

    @property
    def _spread(self) -> torch.Tensor:
        return self.scales.reshape([-1 if n == self.axis else 1 for n in range(self.data.dim())])


def round_weight(
    flow: Dataflow, user: Node, weight: Node, axis: int | None, inputs: Quantization | None
) -> RoundedWeight:
    """`inputs` is the quantisation of what the weight multiplies."""
    data = flow.value_of(weight)
    observer = observers().PerChannelMinMaxObserver(
        axis or 0,
        torch.int8,
        torch.per_channel_symmetric,
        quant_min=-127,
        quant_max=127,
        eps=_SMALLEST_SCALE,
    )
    observer(data.reshape(1, -1) if axis is None else data)
    scales: torch.Tensor = observer.calculate_qparams()[0]
    if (bias := arguments_of(user).get("bias")) and inputs:
        floor = flow.value_of(bias).abs() / (inputs.scale * _LARGEST_BIAS)
        scales = scales.maximum(floor if floor.shape == scales.shape else floor.max())
    return RoundedWeight(data, scales, axis)
