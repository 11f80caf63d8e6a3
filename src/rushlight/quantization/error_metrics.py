"""The relative error between the actual and the expected outputs of a model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from typing import Any

import torch
from torch.fx import Node

_SAMPLE_TYPES = (torch.int16, torch.uint8)
"""The integer types of audio samples and of pixels."""


def _holds_amounts(x: torch.Tensor) -> bool:
    """Whether the tensor holds quantities rather than labels, which are right or wrong."""
    return x.is_floating_point() or x.is_complex() or x.dtype in _SAMPLE_TYPES


class RelativeError:
    """The L2 norm of a difference over that of the truth, or the share of labels that differ."""

    def __init__(self) -> None:
        self.gap = self.size = 0.0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        if actual.shape != expected.shape:
            self.gap, self.size = self.gap + 1, self.size + 1
        elif _holds_amounts(expected):
            if expected.dtype in _SAMPLE_TYPES:
                actual, expected = actual.float(), expected.float()
            known = expected.isfinite()
            gaps = (actual - expected)[known].abs().double().nan_to_num(inf)
            self.gap += float(gaps.square().sum())
            self.size += float(expected[known].abs().double().square().sum())
        else:
            self.gap += float((actual != expected).sum())
            self.size += expected.numel()

    @property
    def relative(self) -> float:
        return sqrt(self.gap / self.size) if self.size else inf if self.gap else 0.0


@dataclass(frozen=True)
class OutputErrors:
    overall: float
    """The error of all outputs but labels together, or of the labels if there is nothing else."""
    each: tuple[float, ...]
    endless: Node | None = None
    """A loop that the rounding keeps from ending."""

    @property
    def worst(self) -> float:
        return max(self.each, default=0.0)


def compare(calls: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> OutputErrors:
    """Measures the errors, given the actual and the expected outputs of each call."""
    each, amounts = defaultdict[int, RelativeError](RelativeError), set[int]()
    for pair in calls:
        tensors = ([x for x in side if isinstance(x, torch.Tensor)] for side in pair)
        for number, (actual, expected) in enumerate(zip(*tensors, strict=True)):
            each[number].add(actual, expected)
            amounts |= {number} if _holds_amounts(expected) else set()
    total = RelativeError()
    for number in amounts or each:
        total.gap, total.size = total.gap + each[number].gap, total.size + each[number].size
    powers = {number: 1 if number in amounts else 2 for number in each}
    errors = tuple(error.relative ** powers[number] for number, error in each.items())
    return OutputErrors(total.relative ** (1 if amounts else 2), errors)
