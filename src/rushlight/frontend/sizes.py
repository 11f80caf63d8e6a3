"""Lengths that export left symbolic, and what lowering has since learnt about them."""

from typing import Any

import torch

from rushlight.frontend.tensors import Unsupported
from rushlight.graph.torch_internals import expression_of
from rushlight.ir.types import Shape


class Sizes:
    """Export cannot see into constants, so `x[self.mask]` has a symbol for its length."""

    def __init__(self) -> None:
        self._learnt: dict[Any, int] = {}

    def learn(self, traced: Any, actual: Any) -> None:
        """Notes that a traced tensor or integer turned out to be `actual`."""
        if isinstance(traced, torch.Tensor):
            for length, found in zip(traced.shape, actual.shape, strict=False):
                self.learn(length, found)
        elif isinstance(traced, torch.SymInt) and isinstance(actual, int):
            symbol = expression_of(traced)
            if symbol.is_Symbol:
                self._learnt[symbol] = actual

    def integer(self, traced: Any) -> int | None:
        if not isinstance(traced, torch.SymInt):
            return traced if isinstance(traced, int) else None
        expression = expression_of(traced).subs(self._learnt)
        return int(expression) if expression.is_number else None

    def is_static(self, traced: Any) -> bool:
        return all(self.integer(length) is not None for length in getattr(traced, "shape", ()))

    def shape(self, traced: Any) -> Shape:
        if not self.is_static(traced):
            raise shape_depends_on_data()
        return tuple(self.integer(length) or 0 for length in getattr(traced, "shape", ()))


def shape_depends_on_data() -> Unsupported:
    return Unsupported(
        "gives a tensor whose shape depends on data",
        "Keep shapes fixed: choose with torch.where in place of a mask, and bound the start of a "
        "slice with torch._check.",
    )
