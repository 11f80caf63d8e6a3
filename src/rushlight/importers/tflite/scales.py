"""What the codes of a quantised tensor stand for."""

from dataclasses import dataclass

import numpy as np

from rushlight.importers import quantized
from rushlight.importers.values import Tensor, array_of, constant, is_constant, torch_type
from rushlight.ir.types import Array, DType


@dataclass(frozen=True, eq=False)
class Scale:
    """A code stands for `(code - zero point) * step`."""

    dtype: DType
    steps: Array
    """One for the tensor, or one for each index along the axis. So it is with zero points."""
    zero_points: Array
    axis: int = 0

    @staticmethod
    def symmetric(dtype: DType, steps: Array | float) -> "Scale":
        return Scale(dtype, np.asarray(steps, np.float64).reshape(-1), np.zeros(1, np.int64))

    def quantize(self, reals: Tensor) -> Tensor:
        dtype = torch_type(self.dtype)
        return quantized.quantize(reals, self.steps, self.zero_points, dtype, self.axis)

    def dequantize(self, codes: Tensor) -> Tensor:
        """Weights of eight bits stay codes for the compiler. A wider constant folds."""
        if not is_constant(codes) or self.dtype.itemsize == 1:
            return quantized.dequantize(codes, self.steps, self.zero_points, self.axis)
        array = array_of(codes, "its codes").astype(np.float64)
        along = [-1 if axis == self.axis else 1 for axis in range(array.ndim)]
        reals = (array - self.zero_points.reshape(along)) * self.steps.reshape(along)
        return constant(reals, np.float32)

    def rounded(self, reals: Tensor) -> Tensor:
        """The nearest reals that codes can stand for."""
        return self.dequantize(self.quantize(reals))
