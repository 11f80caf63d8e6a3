"""Python numbers that change from call to call, traced as symbols and stored as tensors."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import sympy
import torch

from rushlight.capture.heap.snapshots import NUMBER_TYPES
from rushlight.capture.model_code import is_model_file

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}
REMAINDER = "#remainder"
"""Ends the path of what a Python float holds beyond its nearest float32."""

_WELL_CONDITIONED = ("exp", "log", "sqrt", "tanh")
"""Functions of `math` that float32 serves as well for a large counter as for a small one."""


def dtype_of(number: Any) -> torch.dtype:
    return DTYPES[NUMBER_TYPES[type(number)]]


def stored_parts(path: str, number: Any) -> dict[str, Any]:
    """By path, the numbers that the state keeps for a Python number."""
    if type(number) is not float:
        return {path: number}
    with np.errstate(over="ignore"):
        nearest = float(np.float32(number))
    return {path: nearest, path + REMAINDER: number - nearest if math.isfinite(nearest) else 0.0}


def next_parts(path: str, number: Any, symbols: dict[Any, list[torch.Tensor]]) -> dict[str, Any]:
    """As `stored_parts`, for a symbolic number. `symbols` gives the parts of each counter."""
    whole = _as_tensor(number, dtype_of(number))
    if not isinstance(number, torch.SymFloat):
        return {path: whole}
    step, rest = number.node.expr.as_coeff_Add()
    if len(symbols.get(rest, ())) != 2:
        return {path: whole, path + REMAINDER: 0.0}
    # In float32 alone, `self.time += 0.01` would drift from Python's float64. So the rounding error
    # of each addition is found, by Knuth's two-sum, and is carried to the next.
    (old, remainder), (step, fine_step) = symbols[rest], stored_parts("", float(step)).values()
    total = old + step
    added = total - old
    error = (old - (total - added)) + (step - added) + (remainder + fine_step)
    whole = total + error
    return {path: whole, path + REMAINDER: error - (whole - total)}


def _as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=dtype)


def may_overflow(old: Any, new: Any) -> bool:
    """Python's integers have no limit, and a counter that is multiplied soon outgrows int64."""
    if not isinstance(old, torch.SymInt) or not isinstance(new, torch.SymInt):
        return False
    parts = (part for part in sympy.preorder_traversal(new.node.expr) if part.has(old.node.expr))
    return any(
        "Pow" in type(part).__name__ or (part.is_Mul and not (-part).is_Symbol) for part in parts
    )


@contextmanager
def passing_for_numbers(on_text: Callable[[Any], None]) -> Iterator[None]:
    """Lets the model's code take a symbol for the `int` or `float` that it stands for.

    Text cannot hold a symbol, so `on_text` is told of each that the model formats.
    """

    def get_attribute(number: Any, name: str) -> Any:
        if name == "__class__" and _caller_is_model():
            return NUMBER_TYPES.get(type(number), type(number))
        return object.__getattribute__(number, name)

    def text(number: Any, form: str = "") -> str:
        if _caller_is_model():
            on_text(number)
        return str(number.node)

    with ExitStack() as patches:
        for kind in SYMBOLIC:
            patches.enter_context(mock.patch.object(kind, "__getattribute__", get_attribute))
            for name in ("__repr__", "__format__"):
                patches.enter_context(mock.patch.object(kind, name, text))
        for name in _WELL_CONDITIONED:
            patches.enter_context(mock.patch.object(math, name, _symbolic(name)))
        yield


def _caller_is_model() -> bool:
    frame: Any = sys._getframe(2)
    if frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    return is_model_file(frame.f_code.co_filename)


def _symbolic(name: str) -> Callable[..., Any]:
    original = getattr(math, name)

    def function(number: Any, *others: Any) -> Any:
        if others or not isinstance(number, SYMBOLIC):
            return original(number, *others)
        return getattr(torch, name)(_as_tensor(number, torch.float32)).item()

    return function
