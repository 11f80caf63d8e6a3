"""The affine map between real numbers and codes, which are int8 or int16."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rushlight.ir.types import FLOAT32, INT8, INT16, Array, DType

CODE_TYPES = (INT8, INT16)


def all_codes(dtype: DType) -> Array:
    """Every value of the type, from the least."""
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@dataclass(frozen=True)
class Quantization:
    """A code stands for the real `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    low: int = -128
    high: int = 127
    bits: Literal[8, 16] = 8

    @property
    def dtype(self) -> DType:
        return INT8 if self.bits == 8 else INT16

    @property
    def reach(self) -> int:
        """The largest magnitude of any code of its type, less the zero point."""
        half = 1 << self.bits - 1
        return max(half - 1 - self.zero_point, self.zero_point + half)

    def quantize(self, reals: Array) -> Array:
        """The nearest codes, rounded as PyTorch rounds them."""
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(reals, FLOAT32) * np.float32(1 / self.scale))
        return np.asarray(
            np.clip(np.nan_to_num(steps) + self.zero_point, self.low, self.high), self.dtype
        )

    def dequantize(self, codes: Array) -> Array:
        return np.asarray((np.asarray(codes, FLOAT32) - self.zero_point) * np.float32(self.scale))

    def holds(self, reals: Array) -> bool:
        """Whether all these reals survive quantising and dequantising unchanged."""
        return np.array_equal(self.dequantize(self.quantize(reals)), reals)
