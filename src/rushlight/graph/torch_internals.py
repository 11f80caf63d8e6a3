"""Every private torch API that rushlight uses, so that a new torch release breaks one file."""

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "higher_order",
    "pytree",
]

higher_order = torch.ops.higher_order
