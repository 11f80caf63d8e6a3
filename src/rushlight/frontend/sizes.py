"""Lengths that export left symbolic: as numbers that lowering has learnt, or as varying sizes."""

from functools import reduce
from math import prod
from typing import Any

import torch

from rushlight.frontend.tensors import Unsupported
from rushlight.graph.torch_internals import expression_of, known_range
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.sizes import Named, Undecided, larger, smaller
from rushlight.ir.types import INDEX, Shape

_LARGEST_BOUND = 2**31 - 1
_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: prod(factors),
    "Pow": lambda base, power: prod([base] * power),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "CeilDiv": lambda x, y: -(-x // y),
    **dict.fromkeys(("Identity", "ToFloat", "TruncToInt"), lambda x: x),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda x, y: x // y),
    **dict.fromkeys(("Mod", "PythonMod"), lambda x, y: x % y),
}
"""The functions that a symbolic length may use, by their class name in SymPy or torch."""


class Sizes:
    """Resolves export's symbols. Even `x[self.mask]`, with a constant mask, has one."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._learnt: dict[Any, int] = {}
        self._numbers: dict[Any, tuple[Value, int, int]] = {}
        """The numbers that come from data and have bounds, so that they can serve as sizes."""
        self._named: dict[Value, Named] = {}

    def learn(self, traced: Any, actual: Any) -> None:
        """Notes that a traced tensor or integer turned out to be `actual`."""
        if isinstance(traced, torch.Tensor):
            for length, found in zip(traced.shape, actual.shape, strict=False):
                self.learn(length, found)
        elif isinstance(traced, torch.SymInt) and (symbol := expression_of(traced)).is_Symbol:
            low, high = known_range(traced)
            if not isinstance(actual, Value | torch.Tensor):
                self._learnt.setdefault(symbol, actual)
            elif isinstance(actual, Value) and low is not None and high is not None:
                self._numbers.setdefault(symbol, (actual, low, high))

    def name(self, symbol: Any, size: int) -> None:
        """Binds a symbol to a size of the method's inputs."""
        self._learnt.setdefault(symbol, size)

    def declared(self, count: Value, low: int, high: int) -> int:
        """A size that depends on data. The call fails if it is out of these bounds."""
        count = self._b.reshape(count, ())
        if count.data is not None and low <= count.data <= high:
            return int(count.data)
        named = self._named.setdefault(count, Named(f"count{len(self._named)}#", low, high))
        self._b.emit(kinds.Declare(named), count)
        return named.size

    def integer(self, traced: Any) -> int | None:
        """The value of a traced integer, or None unless it is fixed."""
        return size if isinstance(size := self.known(traced), int) else None

    def known(self, traced: Any) -> int | None:
        """The value of a traced integer, or None unless it follows from the sizes of tensors."""
        if not isinstance(traced, torch.SymInt):
            return traced if isinstance(traced, int) else None
        return self._size(expression_of(traced), declares=False)

    def size(self, traced: Any) -> int | None:
        """The value of a traced integer, which may depend on data. None if it has no bound."""
        if not isinstance(traced, torch.SymInt):
            return self.integer(traced)
        return self._size(expression_of(traced), declares=True)

    def _size(self, expression: Any, declares: bool) -> int | None:
        if expression.is_Integer or (expression.is_Float and float(expression).is_integer()):
            return int(expression)
        if expression in self._learnt:
            return self._learnt[expression]
        if expression in self._numbers and declares:
            count, low, high = self._numbers[expression]
            fits = max(-low, high) <= _LARGEST_BOUND
            offset = min(low, 0)  # a named size is never negative
            moved = self._b.apply("subtract", count, offset)
            return self.declared(moved, low - offset, high - offset) + offset if fits else None
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            return None
        operands = [self._size(each, declares) for each in expression.args]
        try:
            return None if None in operands else function(*operands)
        except Undecided:
            raise needs_fixed_sizes() from None

    def is_bounded(self, traced: Any) -> bool:
        return all(self.size(length) is not None for length in getattr(traced, "shape", ()))

    def shape(self, traced: Any) -> Shape:
        if not self.is_bounded(traced):
            raise shape_depends_on_data()
        return tuple(self.size(length) or 0 for length in getattr(traced, "shape", ()))

    def resized(self, x: Value, shape: Shape) -> Value:
        """`x` under another name for its sizes, where export has found or assumed them equal."""
        b = self._b
        for own, wanted in zip(x.shape, shape, strict=True):
            if own != wanted:
                ok = b.apply("equal", b.constant(own, INDEX), wanted)
                b.guard(ok, ok, "assertion", "two sizes that must be equal differ")
        return b.emit(kinds.Resize(shape), x)


def shape_depends_on_data() -> Unsupported:
    return Unsupported(
        "gives a tensor whose shape depends on data, and has no bound",
        "Bound each number from item() on both sides with torch._check, or keep the shape fixed "
        "by choosing with torch.where.",
    )


def needs_fixed_sizes() -> Unsupported:
    return Unsupported(
        "is not supported on a size that varies",
        "Compile one method for each size, or pad to the bound if that leaves the result the same.",
    )
