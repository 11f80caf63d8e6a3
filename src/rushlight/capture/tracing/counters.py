"""Python numbers that change from call to call, traced as symbols and stored as tensors."""

import builtins
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from rushlight.capture.heap.snapshots import NUMBER_TYPES
from rushlight.graph.origins import is_library
from rushlight.graph.torch_internals import FakeTensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def dtype_of(number: Any) -> torch.dtype:
    return DTYPES[NUMBER_TYPES[type(number)]]


def as_tensor(number: Any) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=dtype_of(number))


@contextmanager
def passing_for_numbers(on_misuse: Callable[[Any], None]) -> Iterator[None]:
    """Makes `isinstance` take a symbol for the `int` or `float` that it stands for, outside torch.

    A symbol cannot be made into text or a key, so `on_misuse` is told of each that is.
    """

    def get_attribute(number: Any, name: str) -> Any:
        if name == "__class__" and _caller_is_outside_torch():
            return NUMBER_TYPES.get(type(number), type(number))
        return object.__getattribute__(number, name)

    def noting(original: Callable[[Any], Any]) -> Callable[..., Any]:
        def method(number: Any, *form: str) -> Any:
            if _caller_is_outside_torch():
                on_misuse(number)
            return original(number)

        return method

    with ExitStack() as patches:
        for kind in SYMBOLIC:
            text, key = noting(kind.__repr__), noting(kind.__hash__)
            methods: dict[str, Any] = {"__repr__": text, "__format__": text, "__hash__": key}
            patches.enter_context(
                mock.patch.multiple(kind, __getattribute__=get_attribute, **methods)
            )
        yield


def _caller_is_outside_torch() -> bool:
    frame: Any = sys._getframe(2)
    if frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not (is_library(file) or "sympy" in file or file.startswith("<string>"))


def _number(value: Any) -> Any:
    is_one_number = isinstance(value, FakeTensor) and value.numel() == 1
    value = value.item() if is_one_number else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


def _conversion(plain: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return plain(*args, **kwargs)
        number = _number(args[0])
        return symbolic(number) if isinstance(number, SYMBOLIC) else plain(number)

    return convert


def _on_several(name: str, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        are_numbers = len(args) > 1 and all(type(each) in NUMBER_TYPES for each in args)
        if are_numbers and not kwargs and any(isinstance(each, SYMBOLIC) for each in args):
            return reduce(symbolic, args)
        return getattr(builtins, name)(*args, **kwargs)

    return function


def _type(*args: Any) -> Any:
    return NUMBER_TYPES.get(kind := type(*args), kind)


def _through_torch(name: str) -> Callable[..., Any]:
    def symbolic(number: Any) -> Any:
        return getattr(torch, name)(as_tensor(torch.sym_float(number))).item()

    return _conversion(getattr(math, name), symbolic)


_MATH = {name: _through_torch(name) for name in ("cos", "exp", "log", "sin", "sqrt")}
_MATH_MODULE = SimpleNamespace(**vars(math) | _MATH | {"pow": lambda x, y: x**y})
_BUILT_IN = {
    "divmod": _on_several("divmod", lambda x, y: (x // y, x % y)),
    "float": _conversion(float, torch.sym_float),
    "int": _conversion(int, torch.sym_int),
    "max": _on_several("max", torch.sym_max),
    "min": _on_several("min", torch.sym_min),
    "type": _type,
}


def symbolic_form(namespace: dict[str, Any], name: str, is_called: bool) -> Any:
    """What to load in place of a global that would force a symbol to a value, or else None."""
    if name not in namespace:
        return _BUILT_IN.get(name) if is_called else None
    if namespace[name] is math:
        return _MATH_MODULE
    forms = (form for each, form in _MATH.items() if namespace[name] is getattr(math, each))
    return next(forms, None) if is_called else None
