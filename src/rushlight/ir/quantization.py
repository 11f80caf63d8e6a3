"""The affine map between real numbers and int8."""

from dataclasses import dataclass

import numpy as np

from rushlight.ir.types import FLOAT32, INT8, Array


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
        """Whether all these reals survive quantising and dequantising unchanged."""
        return np.array_equal(self.dequantize(self.quantize(reals)), reals)
