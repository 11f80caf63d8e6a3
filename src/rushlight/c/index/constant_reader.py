"""Turns the constants of the IR into index expressions, in as little memory as it can.

A repeated number or an arithmetic progression takes none. A matrix that is constant along its
diagonals, such as a causal mask, takes one element for each diagonal.
"""

from collections.abc import Callable

from rushlight.c.index.expression import (
    Apply,
    Expression,
    Indices,
    Iota,
    Load,
    Weight,
    flatten,
    literal,
    weight,
)
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.simplify import progression, uniform
from rushlight.ir.types import Array, compact, diagonals


class ConstantReader:
    def __init__(self) -> None:
        self._weights: list[Weight] = []
        self._scales = Builder()
        self.readers: dict[Value, Callable[[Indices], Expression]] = {}
        """Each gives a constant's stored element: for an encoded constant, its code."""
        self.decoders: dict[Value, Callable[[Indices], Expression]] = {}
        """For the encoded constants whose scales are packed with their codes."""

    @property
    def size(self) -> int:
        return sum(each.data.nbytes for each in self._weights)

    def element(self, value: Value, indices: Indices) -> Expression:
        if value in self.decoders:
            return self.decoders[value](indices)
        if value not in self.readers:
            self.readers[value] = self._reader(value)
        stored = self.readers[value](indices)
        if encoded := value.encoded:
            return self.scaled(Apply(value.dtype, "cast", (stored,)), encoded, indices)
        return stored

    def scaled(self, x: Expression, encoded: kinds.EncodedConstant, at: Indices) -> Expression:
        """`x` less the zero point, and times the scale, of the code at these indices."""
        scales = self._scales.constant(encoded.scales)
        group = tuple(index // size for index, size in zip(at, encoded.group, strict=True))
        if encoded.zero_points is not None:
            zero = self.element(self._scales.constant(encoded.zero_points), group)
            x = Apply(x.dtype, "subtract", (x, Apply(x.dtype, "cast", (zero,))))
        if uniform(scales) == 1:
            return x
        return Apply(scales.dtype, "multiply", (x, self.element(scales, group)))

    def _reader(self, value: Value) -> Callable[[Indices], Expression]:
        if encoded := value.encoded:
            return self._store(encoded.codes)
        assert value.data is not None
        small = compact(value.data)
        if (number := uniform(value)) is not None:
            return lambda _: literal(number, value.dtype)
        span = progression(value) if small.size == value.size else None
        if span and max(abs(span[0]), abs(span[-1])) < 2**30:
            return lambda at: Iota(value.dtype, flatten(at, small.shape) * span.step + span[0])
        if (lines := diagonals(small)) is not None:
            read, last_row = self._store(lines), small.shape[-2] - 1
            return lambda at: read((*at[:-2], at[-1] - at[-2] + last_row))
        return self._store(small)

    def _store(self, array: Array) -> Callable[[Indices], Expression]:
        self._weights.append(stored := weight(array))
        return lambda at: Load(array.dtype, stored, flatten(at, array.shape))
