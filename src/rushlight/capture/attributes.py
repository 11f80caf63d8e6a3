"""Records what a module holds in Python, to see what a call changes and to put it back.

Export follows tensors only. A counter, a list or a reassigned attribute keeps, in the exported
program, the value it had when it was traced.
"""

import inspect
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch

from rushlight.errors import Origin
from rushlight.graph.origins import is_library

MISSING: Any = object()
"""Stands for a key that a dictionary does not have."""

_PLAIN = (bool, int, float, complex, str, bytes)
_TORCH_TABLES = ("_parameters", "_buffers", "_modules")
_TORCH_OWN = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}
"""Recurrent layers rebuild their lists of weights during a call, which is harmless."""


@dataclass(frozen=True)
class Change:
    """One thing that differs from the snapshot."""

    label: str
    """As the model's code would write it, such as `self.encoder.count`."""
    holders: tuple[Any, ...]
    """The object that it belongs to, and then those that lead to it."""
    before: Any
    after: Any
    put: Callable[[Any], None]
    """Gives it another value."""
    is_buffer: bool = False
    is_assignment: bool = True
    """False for a list, set or array whose contents changed."""

    @property
    def name(self) -> str:
        return self.label.partition("[")[0].rpartition(".")[2]

    @property
    def origin(self) -> Origin:
        """The first line that looks like the write, in any method but the constructor."""
        assignment = r"(?:\[.*\])?(?:,[\w., ]*)?\)? *[-+*/%&|^]*=(?!=)"
        call = r"\.(?:append|extend|insert|add|update|pop|setdefault)"
        write = re.compile(rf"\b{re.escape(self.name)}(?:{assignment}|{call})")
        methods = (
            (type(holder), each) for holder in self.holders for each in _methods(type(holder))
        )
        for kind, function in methods:
            with suppress(OSError):
                lines, start = inspect.getsourcelines(function)
                for number, line in enumerate(lines, start):
                    if write.search(line):
                        where = f"{kind.__name__}.{function.__name__}"
                        return Origin(function.__code__.co_filename, number, where, line.strip())
        return Origin()


class Snapshot:
    """Everything reachable from a module. Parameters and buffers are noted, and never copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        """Every tensor, under each of its labels."""
        self._seen: set[int] = set()
        self._checks: list[Callable[[], Iterator[Change]]] = []
        self._visit(module, "self", ())

    def changes(self) -> list[Change]:
        return [change for check in self._checks for change in check()]

    def restore(self) -> None:
        for change in self.changes():
            change.put(change.before)

    def _visit(self, value: Any, label: str, holders: tuple[Any, ...]) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[label] = value
            return
        if value is None or isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._add_table(value, lambda key: f"{label}[{key!r}]", holders)
        elif isinstance(value, list | tuple | deque | set | np.ndarray):
            self._add_collection(value, label, holders)
        elif isinstance(value, torch.nn.Module):
            self._add_table(
                vars(value), partial("{}.{}".format, label), (value, *holders), _TORCH_OWN
            )
            for table in _TORCH_TABLES:
                self._add_table(
                    getattr(value, table), partial("{}.{}".format, label), (value, *holders)
                )
            self._add_variables(value)
        elif hasattr(value, "__dict__") and not (
            inspect.isroutine(value) or isinstance(value, type | ModuleType | logging.Logger)
        ):
            self._add_table(vars(value), partial("{}.{}".format, label), (value, *holders))

    def _add_table(
        self,
        table: dict[Any, Any],
        label: Callable[[Any], str],
        holders: tuple[Any, ...],
        ignored: Any = (),
    ) -> None:
        before = dict(table)
        is_buffer = table is getattr(holders[0], "_buffers", None)

        def check() -> Iterator[Change]:
            for key in {**before, **table}:
                old, new = before.get(key, MISSING), table.get(key, MISSING)
                if key not in ignored and not _same(old, new):
                    yield Change(
                        label(key), holders, old, new, partial(_put, table, key), is_buffer
                    )

        self._checks.append(check)
        for key, value in before.items():
            if key not in ignored:
                self._visit(value, label(key), holders)

    def _add_collection(self, items: Any, label: str, holders: tuple[Any, ...]) -> None:
        is_array = isinstance(items, np.ndarray)
        before = items.copy() if is_array else list(items)

        def put(contents: Any) -> None:
            if is_array:
                items[...] = contents
            else:
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(contents)

        def check() -> Iterator[Change]:
            if (
                np.asarray(before).tobytes() != items.tobytes()
                if is_array
                else len(before) != len(items) or not all(map(_same, before, items))
            ):
                yield Change(label, holders, before, items, put, is_assignment=False)

        self._checks.append(check)
        for position, item in enumerate(() if is_array else before):
            self._visit(item, f"{label}[{position}]", holders)

    def _add_variables(self, module: torch.nn.Module) -> None:
        """The class attributes, globals and enclosing variables that its methods could assign."""
        kind = type(module)
        if id(kind) in self._seen:
            return
        self._seen.add(id(kind))
        for name, value in vars(kind).items():
            if value is None or isinstance(value, (*_PLAIN, torch.Tensor)):
                get, put = partial(getattr, kind, name), partial(setattr, kind, name)
                self._add_variable(f"{kind.__name__}.{name}", (module,), get, put)
        for function in _methods(kind):
            code, scope = function.__code__, function.__globals__
            for name in filter(scope.__contains__, code.co_names):
                self._add_variable(
                    name, (module,), partial(scope.get, name), partial(_put, scope, name)
                )
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                put = partial(setattr, cell, "cell_contents")
                self._add_variable(name, (module,), partial(_contents, cell), put)

    def _add_variable(
        self,
        label: str,
        holders: tuple[Any, ...],
        get: Callable[[], Any],
        put: Callable[[Any], None],
    ) -> None:
        before = get()

        def check() -> Iterator[Change]:
            if not _same(before, get()) and not callable(get()):
                yield Change(label, holders, before, get(), put)

        self._checks.append(check)


def _methods(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = inspect.unwrap(member) if inspect.isfunction(member) else None
            is_method = inspect.isfunction(function) and name != "__init__"
            if function and is_method and not is_library(function.__code__.co_filename):
                yield function


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)


def _put(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        table.pop(key, None)
    else:
        table[key] = value


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
