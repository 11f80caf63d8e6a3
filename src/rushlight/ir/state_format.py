"""How state lies in memory. It is plain data, which a saved model's manifest keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.ir.quantization import Quantization
from rushlight.ir.types import Array, Shape, TensorType, inverse

ROUNDING_ERROR = "_rounding_error"
"""In the name of a buffer that holds only what rounding took from a stream's running total."""
ALIGNMENT = 64
"""Memory that starts at a multiple of this suits any state, scratch or argument."""


@dataclass(frozen=True)
class Ring:
    """A circular buffer along a stored axis. The state numbered `head` indexes its first
    element."""

    axis: int
    head: int


@dataclass(frozen=True)
class StateFormat:
    """How a stored tensor relates to the buffer that PyTorch has."""

    names: tuple[str, ...]
    """The buffer's names: several if it is tied, and none for state that the compiler added."""
    permutation: Shape
    """The stored tensor is the buffer transposed by this."""
    ring: Ring | None = None
    torch_dtype: str | None = None
    quantization: Quantization | None = None
    """Set if a float buffer is stored as codes."""
    former_names: tuple[str, ...] = ()
    """What earlier releases called it. State dicts and C accessors still take these."""

    @property
    def is_optional(self) -> bool:
        """Whether a state dict may lack it, which sets it to zero."""
        return all(ROUNDING_ERROR in name for name in self.names)

    def to_buffer(self, stored: Array, states: Sequence[Array]) -> Array:
        if self.ring:
            stored = np.roll(stored, -int(states[self.ring.head]), self.ring.axis)
        if self.quantization:
            stored = self.quantization.dequantize(stored)
        return np.array(stored.transpose(inverse(self.permutation)), order="C")

    def to_stored(self, buffer: Array) -> Array:
        """The inverse of `to_buffer`. A ring's head must then be set to zero."""
        if self.quantization:
            buffer = self.quantization.quantize(buffer)
        return buffer.transpose(self.permutation)


def lay_out_state(types: Sequence[TensorType]) -> tuple[list[int], int]:
    """The offset of each tensor in the block of state, and the block's size.

    Sizes that are multiples of larger powers of two go first, which aligns all without padding.
    """
    alignments = [min(t.nbytes & -t.nbytes, ALIGNMENT) for t in types]
    offsets, end = [0] * len(types), 0
    for number in sorted(range(len(types)), key=lambda n: -alignments[n]):
        offsets[number], end = end, end + types[number].nbytes
    return offsets, end
