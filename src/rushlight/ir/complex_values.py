"""Complex tensors, as two real ones or as one whose last axis holds pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.simplify import uniform
from rushlight.ir.types import Shape


@dataclass(frozen=True)
class Complex:
    """A complex tensor. The IR sees only its two parts."""

    real: Value
    imag: Value

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def moved(self, move: Callable[[Value], Value]) -> "Complex":
        """Applies one function to both parts."""
        return Complex(move(self.real), move(self.imag))


def from_pairs(b: Builder, x: Value) -> Complex:
    return Complex(*(b.reshape(b.slice(x, -1, part, 1), x.shape[:-1]) for part in (0, 1)))


def to_pairs(b: Builder, z: Complex) -> Value:
    """Interleaves the parts. If they came from `from_pairs`, it reuses the original tensor."""
    if (pairs := _source(z.real, 0)) and pairs is _source(z.imag, 1):
        return b.reshape(pairs, (*z.shape, 2))
    return b.concat([b.reshape(part, (*z.shape, 1)) for part in (z.real, z.imag)], -1)


def _source(part: Value, number: int) -> Value | None:
    """The tensor of pairs from which `part` was sliced: `number` 0 is real, and 1 imaginary."""
    column = part.operands[0] if isinstance(part.kind, kinds.Reshape) else part
    if column.kind == kinds.Slice(column.rank - 1, number, 1) and column.operands[0].shape[-1] == 2:
        return column.operands[0]
    return None


def conjugate(b: Builder, z: Complex) -> Complex:
    return Complex(z.real, b.apply("negate", z.imag))


def scale(b: Builder, function: str, z: Complex, factor: Value | float) -> Complex:
    return Complex(b.apply(function, z.real, factor), b.apply(function, z.imag, factor))


def product(b: Builder, z: Complex, w: Complex, times: Any = None) -> Complex:
    """`times` is the product of two real tensors, by default element by element."""
    times = times or partial(b.apply, "multiply")
    if uniform(w.imag) == 0:
        return Complex(times(z.real, w.real), times(z.imag, w.real))
    if uniform(z.imag) == 0:
        return Complex(times(z.real, w.real), times(z.real, w.imag))
    return Complex(
        b.apply("subtract", times(z.real, w.real), times(z.imag, w.imag)),
        b.apply("add", times(z.real, w.imag), times(z.imag, w.real)),
    )
