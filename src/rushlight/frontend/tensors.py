"""What stands for a tensor during lowering, and how PyTorch's constants become the IR's."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from rushlight.ir import kinds, types
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, Array, DType

_DTYPES = {
    torch.bool: types.BOOL,
    torch.uint8: types.UINT8,
    torch.int8: types.INT8,
    torch.int16: types.INT16,
    torch.int32: types.INT32,
    torch.int64: types.INT64,
    torch.float16: FLOAT32,
    torch.bfloat16: FLOAT32,
    torch.float32: FLOAT32,
    torch.complex64: FLOAT32,
}
HALVES = (torch.float16, torch.bfloat16)


class Unsupported(Exception):
    """Why one node cannot be lowered. Whoever walks the graph adds the place."""

    def __init__(self, reason: str = "is not supported", fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def element_type(dtype: torch.dtype) -> DType:
    """The type that the IR computes in: for a complex type, that of its parts."""
    if dtype not in _DTYPES:
        nearest = "complex64" if dtype.is_complex else "float32"
        nearest = nearest if dtype.is_complex or dtype.is_floating_point else "int64"
        raise Unsupported(
            f"has type {dtype_name(dtype)}, which is not supported",
            f"Use {nearest} in place of {dtype_name(dtype)}.",
        )
    return _DTYPES[dtype]


def torch_dtype_of(example: Any) -> torch.dtype:
    """The type of a tensor, or the one that holds a Python or symbolic number at run time."""
    if isinstance(example, torch.Tensor):
        return example.dtype
    if isinstance(example, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(example, int | torch.SymInt) else torch.float32


def is_known(item: Any) -> bool:
    """Whether a node's result is known at compile time. Encoded weights are not, or PyTorch would
    fold them into floats."""
    if isinstance(item, Complex):
        return is_known(item.real) and is_known(item.imag)
    return not isinstance(item, Value) or isinstance(item.kind, kinds.Constant)


def to_torch(item: Any, example: Any) -> Any:
    """A known item as a tensor or number of the type that export traced as `example`."""
    if isinstance(item, Complex):
        return torch.complex(to_torch(item.real, example.real), to_torch(item.imag, example.real))
    if not isinstance(item, Value) or item.data is None:
        return item
    if not isinstance(example, torch.Tensor):
        return item.data.item()
    data = item.data.copy() if min(item.data.strides, default=0) < 0 else item.data
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which we only read
        tensor = torch.from_numpy(data).to(example.dtype)
    return as_learned(tensor) if item.is_learned else tensor


def as_learned(tensor: torch.Tensor) -> Parameter:
    """Marks a constant as one that `weight_dtype` may round. It copies nothing."""
    return Parameter(tensor, requires_grad=False)


def same_contents(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two tensors bit for bit, so that NaN equals itself."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (first, second)))


class TorchConstants:
    """Makes constants that are views of the programs' tensors, with one copy of each."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._alike: dict[Hashable, list[torch.Tensor]] = defaultdict(list)
        self._widened: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def shared(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first tensor seen with these contents, whatever its name. A parameter stays one."""
        first = self._first_like(tensor.detach().cpu())
        return as_learned(first) if isinstance(tensor, Parameter) else first

    def _first_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel() or tensor.layout != torch.strided:
            return tensor
        corners = (repr(tensor[(end,) * tensor.ndim].item()) for end in (0, -1))
        alike = self._alike[tensor.dtype, tensor.shape, tensor.stride(), *corners]
        for other in alike:
            if other.data_ptr() == tensor.data_ptr() or same_contents(other, tensor):
                return other
        alike.append(tensor)
        return tensor

    def value(self, tensor: torch.Tensor) -> Value | Complex:
        if tensor.layout != torch.strided:
            raise Unsupported("takes a sparse tensor", "Store it with to_dense().")
        if tensor.is_complex():
            parts = torch.view_as_real(tensor.resolve_conj()).unbind(-1)
            return Complex(*(self._b.constant(self._array(part)) for part in parts))
        return self._b.constant(self._array(tensor), learned=isinstance(tensor, Parameter))

    def _array(self, tensor: torch.Tensor) -> Array:
        if tensor.dtype in HALVES and tensor.numel():
            tensor = self._widen(tensor)
        elif tensor.is_floating_point():
            tensor = tensor.float()
        element_type(tensor.dtype)
        array: Array = tensor.resolve_neg().numpy()
        bits = array.view(f"u{array.itemsize}")
        if array.size > 1 and bits.flat[0] == bits.flat[-1] and bits.min() == bits.max():
            return np.broadcast_to(array.flat[0], array.shape)
        return array

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        """Converts the whole storage, so that views of one weight still share their memory."""
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), tensor.dtype)
        if key not in self._widened:
            whole = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            self._widened[key] = (whole, whole.float())  # while `whole` lives, its key is unique
        wide = self._widened[key][1]
        return wide.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
