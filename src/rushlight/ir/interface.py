"""The signature of a method. It is plain data, which a saved model's manifest keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rushlight.ir.quantization import Quantization
from rushlight.ir.sizes import ARITHMETIC
from rushlight.ir.types import Shape, TensorType


@dataclass(frozen=True)
class Formula:
    """A length, as a number, the name of a size, or a function of `sizes.ARITHMETIC`."""

    head: int | str
    operands: tuple["Formula", ...] = ()
    text: str = ""

    def value(self, sizes: Mapping[str, int]) -> int:
        if isinstance(self.head, int):
            return self.head
        if not self.operands:
            return sizes[self.head]
        return ARITHMETIC[self.head](*(each.value(sizes) for each in self.operands))

    def __str__(self) -> str:
        return self.text or str(self.head)


@dataclass(frozen=True)
class Port:
    """One tensor or size that a method takes or gives."""

    name: str
    dtype: str
    shape: Shape
    mutated: bool = False
    torch_dtype: str | None = None
    """The module's own type where that differs, such as `bfloat16` for a float32 port."""
    quantization: Quantization | None = None
    """The scale and zero point of a port that holds codes."""
    lengths: tuple[Formula, ...] | None = None
    """The actual shape, if it varies. `shape` then has the bounds."""
    bounds: tuple[int, int] | None = None
    """The range of a port that is a size. Sizes come first among inputs, last among outputs."""

    def shape_at(self, sizes: Mapping[str, int]) -> Shape:
        return tuple(max(n.value(sizes), 0) for n in self.lengths) if self.lengths else self.shape

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(map(str, self.lengths or self.shape))}]"

    @property
    def type(self) -> TensorType:
        return TensorType(np.dtype(self.dtype), self.shape)


@dataclass(frozen=True)
class Structure:
    """How ports nest in Python arguments or results. Its leaves take the ports in order.

    A `tensor` is one port, and so is a `number`, which Python sees as an int, float or bool.
    A `complex` tensor is one float port, with a last axis for the real and imaginary parts.
    A `constant` is a `value` fixed at compile time. A `record` is a named tuple, a dataclass or
    another class that is made from its `keys`, with the class's qualified name as its `value`.
    """

    kind: Literal["tensor", "number", "complex", "constant", "tuple", "list", "dict", "record"]
    children: tuple["Structure", ...] = ()
    keys: tuple[str | int, ...] = ()
    value: bool | int | float | str | None = None
    rebuild: Callable[[Sequence[Any]], Any] | None = field(default=None, compare=False, repr=False)
    """Makes a record from its children. It is not saved."""


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    arguments: Structure
    """A `dict` from the name of each of the method's parameters, positional ones first."""
    results: Structure

    @property
    def ports(self) -> tuple[Port, ...]:
        """In the order of a call's arguments in C."""
        return (*self.inputs, *self.outputs)

    @property
    def written(self) -> tuple[bool, ...]:
        """For each of `ports`, whether a call writes it."""
        return (*(port.mutated for port in self.inputs), *(True for _ in self.outputs))

    @property
    def sizes(self) -> tuple[Port, ...]:
        """The ports of the sizes that the caller passes."""
        return tuple(port for port in self.inputs if port.bounds)

    @property
    def tensor_inputs(self) -> tuple[Port, ...]:
        return tuple(port for port in self.inputs if not port.bounds)

    @property
    def tensor_outputs(self) -> tuple[Port, ...]:
        return tuple(port for port in self.outputs if not port.bounds)
