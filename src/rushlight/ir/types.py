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
FLOAT64: DType = np.dtype(np.float64)
"""Only single numbers have this type: the Python floats that a model counts with."""

FLOAT16: DType = np.dtype(np.float16)
"""Only the codes of an encoded constant have this type. No value does."""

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
    FLOAT64: "f64",
}
"""Every element type of the IR."""

_FEWEST_FOR_DIAGONALS = 1024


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


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def inverse(permutation: Shape) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def reorders(permutation: Shape, shape: Shape) -> bool:
    """Whether transposing a tensor of this shape moves any element in memory."""
    long = [axis for axis in permutation if shape[axis] != 1]
    return long != sorted(long)


def compact(array: Array) -> Array:
    """The array with each broadcast axis cut to length one."""
    return array[(..., *(slice(0, 1) if step == 0 else slice(None) for step in array.strides))]


def diagonals(array: Array) -> Array | None:
    """The diagonals of large matrices that are constant along each, such as a causal mask.

    For `rows` by `columns` matrices, `array[..., i, j]` is `diagonals[..., j - i + rows - 1]`.
    """
    if array.ndim < 2 or prod(array.shape[-2:]) < _FEWEST_FOR_DIAGONALS or 1 in array.shape[-2:]:
        return None
    bits = array.view(f"u{array.itemsize}")
    for row in range(1, array.shape[-2]):
        if not np.array_equal(bits[..., row, 1:], bits[..., row - 1, :-1]):
            return None
    lines: Array = np.concatenate([array[..., :0:-1, 0], array[..., 0, :]], -1)
    return lines
