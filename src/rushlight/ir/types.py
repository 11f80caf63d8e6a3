"""Element types and static shapes."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)

INDEX = INT32
"""The type of every index inside the IR."""

SHORT_NAMES = {
    BOOL: "b8",
    UINT8: "u8",
    INT8: "i8",
    INT16: "i16",
    INT32: "i32",
    INT64: "i64",
    FLOAT32: "f32",
}
"""Every element type of the IR."""


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{SHORT_NAMES.get(self.dtype, self.dtype)}[{','.join(map(str, self.shape))}]"


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def inverse(permutation: Shape) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def compact(array: Array) -> Array:
    """The array with each broadcast axis cut to length one."""
    return array[(..., *(slice(0, 1) if step == 0 else slice(None) for step in array.strides))]
