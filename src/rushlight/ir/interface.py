"""What a caller sees of a program. It is all plain data, which a saved model's manifest keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rushlight.ir.types import FLOAT32, INT8, Array, Shape, TensorType, inverse


@dataclass(frozen=True)
class Quantization:
    """An int8 code stands for the real `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    low: int = -128
    high: int = 127

    def quantize(self, reals: Array) -> Array:
        """The nearest codes, rounded as PyTorch rounds them."""
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(reals, FLOAT32) * np.float32(1 / self.scale))
        return np.asarray(
            np.clip(np.nan_to_num(steps) + self.zero_point, self.low, self.high), INT8
        )

    def dequantize(self, codes: Array) -> Array:
        return np.asarray((np.asarray(codes, FLOAT32) - self.zero_point) * np.float32(self.scale))

    def holds(self, reals: Array) -> bool:
        """Whether each of these has a code that stands for it exactly."""
        return np.array_equal(self.dequantize(self.quantize(reals)), reals)


@dataclass(frozen=True)
class Port:
    """One tensor that a method takes or gives."""

    name: str
    dtype: str
    shape: Shape
    mutated: bool = False
    torch_dtype: str | None = None
    """The module's own type where that differs, such as `bfloat16` for a float32 port."""
    quantization: Quantization | None = None
    """What the codes of an int8 port stand for."""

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


@dataclass(frozen=True)
class Ring:
    """Along stored axis `axis`, PyTorch's first element lies where state number `head` says."""

    axis: int
    head: int


@dataclass(frozen=True)
class StateFormat:
    """How a stored tensor relates to the buffer that PyTorch has."""

    names: tuple[str, ...]
    """Several for a tied buffer, and none for what the compiler keeps for itself."""
    permutation: Shape
    """The stored tensor is the buffer transposed by this."""
    ring: Ring | None = None
    torch_dtype: str | None = None
    quantization: Quantization | None = None
    """Set if a float buffer is stored as int8."""
    former_names: tuple[str, ...] = ()
    """What earlier releases called it. State dicts and C accessors still take these."""

    def to_buffer(self, stored: Array, states: Sequence[Array]) -> Array:
        if self.ring:
            stored = np.roll(stored, -int(states[self.ring.head]), self.ring.axis)
        if self.quantization:
            stored = self.quantization.dequantize(stored)
        return np.array(stored.transpose(inverse(self.permutation)), order="C")

    def to_stored(self, buffer: Array) -> Array:
        """For a ring, the form in which its head is zero."""
        if self.quantization:
            buffer = self.quantization.quantize(buffer)
        return buffer.transpose(self.permutation)
