"""Chooses scales with torchao's observers."""

from collections.abc import Callable, Iterable
from math import inf
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import missing_extra
from rushlight.graph.quiet import quiet
from rushlight.graph.torch_internals import pytree
from rushlight.ir.quantization import Quantization
from rushlight.quantization.running import run

_SMALLEST_SCALE = 2.0**-60
"""torchao's default is coarser than some weights are."""


def observers() -> Any:
    try:
        with quiet():
            from torchao.quantization.pt2e import observer
    except ImportError:
        raise missing_extra("Quantising", "int8") from None
    return observer


def observe(
    program: ExportedProgram, calls: Iterable[list[Any]], constants: set[Node]
) -> dict[Node, tuple[float, float]]:
    """The range of each node that ran, widened to include zero. NaN counts as infinity."""
    ranges: dict[Node, tuple[float, float]] = {}

    def step(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        low, high = ranges.get(node, (0.0, 0.0))
        for leaf in () if node in constants and node in ranges else pytree.tree_leaves(value):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel():
                least, most = map(float, torch.aminmax(leaf))
                low, high = min(low, least), max(high, most) if most == most else inf
        ranges[node] = low, high
        return value

    for _ in run(program, calls, step):
        pass
    return ranges


def activation_scale(ranges: Iterable[tuple[float, float]]) -> Quantization:
    ends = torch.tensor(list(ranges))
    observer = observers().MinMaxObserver(torch.int8, eps=_SMALLEST_SCALE)
    observer(ends if ends.any() else torch.tensor([-1.0, 1.0]))
    scale, zero_point = observer.calculate_qparams()
    return Quantization(float(scale), int(zero_point))


def weight_scales(weight: torch.Tensor, axis: int | None) -> torch.Tensor:
    """Symmetric scales: one for each index along the axis, or one for the whole tensor."""
    observer = observers().PerChannelMinMaxObserver(
        axis or 0,
        torch.int8,
        torch.per_channel_symmetric,
        quant_min=-127,
        quant_max=127,
        eps=_SMALLEST_SCALE,
    )
    observer(weight.reshape(1, -1) if axis is None else weight)
    scales: torch.Tensor = observer.calculate_qparams()[0]
    return scales
