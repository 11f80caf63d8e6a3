"""Tells the model's own code from that of Python, torch and NumPy, and reads the names it uses."""

import dis
import os
import random
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import sympy

from rushlight.errors import Origin
from rushlight.graph.origins import innermost, is_library, running_model_frames

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FOUNDATIONS = (
    *(os.path.dirname(package.__file__ or "") + os.sep for package in (np, sympy)),
    "<frozen",
    "<eval_with_key",
)
_GENERATORS = (random.Random, np.random.RandomState)
"""Of `random` and `numpy.random`, whose functions are methods of one hidden instance."""
_GLOBAL_ACCESSES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


@lru_cache(maxsize=4096)
def is_model_code(file: str) -> bool:
    """Installed packages count as the model's code: transformers' caches hold state too."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or is_library(file) or file.startswith(_FOUNDATIONS))


def is_model_class(kind: type) -> bool:
    name = str(kind.__module__)
    return _is_model_module(sys.modules.get(name) or ModuleType(name))


def _is_model_module(module: ModuleType) -> bool:
    members = getattr(module, "__dict__", {})
    if file := members.get("__file__"):
        return is_model_code(file)
    package = str(members.get("__name__")).partition(".")[0]
    return package not in sys.stdlib_module_names and package != "torch"


def running_line() -> Origin:
    """While the model is running, the innermost line of its code."""
    return innermost(running_model_frames())


def globals_used(
    code: CodeType, namespace: dict[str, Any], modules: list[ModuleType]
) -> Iterator[tuple[dict[str, Any], str]]:
    """The namespace and name of each global that `code` may use, its own or one of `modules`.

    Functions that it names in its own file count too. They may be the bodies of branches and loops,
    which torch reads without running them.
    """
    codes, names, modules = [code], set[str](), list(modules)
    for each in codes:
        own, imported = _names_in(each)
        names.update(each.co_names)
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        modules += [sys.modules[name] for name in imported if name in sys.modules]
        for name in own:
            yield namespace, name
            value = namespace.get(name)
            if type(value) is FunctionType and value.__globals__ is namespace:
                codes += [value.__code__] * (value.__code__ not in codes)
            elif issubclass(type(value), ModuleType):
                modules.append(namespace[name])
    for module in modules:
        members = vars(module)
        is_own = _is_model_module(module)
        for name in sorted(names & members.keys()):
            if issubclass(type(members[name]), ModuleType):
                modules += [members[name]] * all(members[name] is not other for other in modules)
            elif is_own or isinstance(getattr(members[name], "__self__", None), _GENERATORS):
                yield members, name


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that it uses, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    used = [each.argval for each in instructions if each.opname in _GLOBAL_ACCESSES]
    imported = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
    return list(dict.fromkeys(used)), imported
