"""The table of ONNX's rules, and what several families of them need."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx.helper import tensor_dtype_to_np_dtype

from rushlight.importers.rules import Function, Rules
from rushlight.importers.shape_arithmetic import rearranging
from rushlight.importers.values import torch_type

RULES = rule = Rules()


def element_type(number: int) -> torch.dtype:
    return torch_type(np.dtype(tensor_dtype_to_np_dtype(number)))


def moving(
    *operators: str, count: int | None = 1, **options: Any
) -> Callable[[Function], Function]:
    """As `rule`, for an operator that only rearranges its first `count` inputs, or all of them.

    The same function then also rearranges `Sizes`.
    """
    return lambda function: rule(*operators, on_sizes=rearranging(function, count), **options)(
        function
    )
