"""What a rule takes and gives: traced tensors, constant tensors, and vectors of varying sizes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rushlight.graph.torch_internals import FakeTensor, outside_the_trace
from rushlight.ir.types import Array, DType

Tensor = torch.Tensor


class Refused(Exception):
    """A rule cannot take this use of its operator. The message ends a sentence about the node."""


@dataclass(frozen=True)
class Sizes:
    """An integer tensor of which some elements are sizes that vary, as a shape's may be."""

    array: Array
    """Of Python objects: integers and `SymInt`s."""
    dtype: torch.dtype = torch.int64

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def to(self, dtype: torch.dtype) -> "Value":
        """They stay sizes in a type that holds any size."""
        is_wide = dtype in (torch.int32, torch.int64)
        return Sizes(self.array, dtype) if is_wide else self.as_tensor().to(dtype)

    def as_tensor(self) -> Tensor:
        parts = [torch.scalar_tensor(n, dtype=self.dtype) for n in self.array.flat]
        return torch.stack(parts).reshape(self.array.shape)


Value = Tensor | Sizes


def sizes(
    numbers: Iterable[Any], shape: tuple[int, ...] = (-1,), dtype: torch.dtype = torch.int64
) -> Value:
    """A constant, unless one of the numbers varies."""
    listed = list(numbers)
    array = np.empty(len(listed), object)
    array[:] = listed
    if any(isinstance(each, torch.SymInt) for each in listed):
        return Sizes(array.reshape(shape), dtype)
    with outside_the_trace():
        whole = array.astype(np.int64).reshape(shape if listed or shape != (-1,) else 0)
        return constant(whole).to(dtype)


def torch_type(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype) or dtype.name not in _TYPES:
        raise Refused(f"has the type {dtype.name}, which rushlight lacks")
    return found


_TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def constant(data: Any, dtype: DType | type | None = None) -> Tensor:
    array = np.require(np.asarray(data, dtype), requirements=["C", "W"])
    wanted = torch_type(array.dtype)
    with outside_the_trace():
        if wanted is torch.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(wanted)
        return torch.from_numpy(array)


def is_constant(value: Value | None) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, FakeTensor)


def array_of(value: Value, what: str) -> Array:
    """The elements of something that must be known at compile time."""
    if isinstance(value, Sizes):
        return value.array
    if not is_constant(value):
        raise Refused(
            f"needs {what} at compile time. If that comes from an input, fix it with "
            "constants= (--constant)"
        )
    with outside_the_trace():
        array: Array = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    return array


def numbers(value: Value, what: str) -> list[Any]:
    """As `array_of`, as a flat list. A size that varies is a `SymInt`."""
    return list(array_of(value, what).reshape(-1).tolist())


def number(value: Value, what: str) -> Any:
    if len(found := numbers(value, what)) != 1:
        raise Refused(f"needs one number as {what}, and has {len(found)}")
    return found[0]
