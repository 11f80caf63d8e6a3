"""How to read and write each kind of Python object that can hold a model's state.

The table knows Python's own containers, and so it covers every class that is built from them.
"""

import array
import contextvars
import enum
import functools
import logging
import pickle
import queue
import random
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rushlight.capture.model_code import is_model_class, is_model_code
from rushlight.graph.torch_internals import FAKE_TENSOR_ATTRIBUTES

Contents = dict[Any, Any]
PLAIN = (type(None), bool, int, float, complex, str, bytes)
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
"""Sources of random numbers."""

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_NEVER_OPENED = (torch.Tensor, torch.Size, enum.Enum, logging.Logger, types.ModuleType)
_TORCH_MACHINERY = ("torch._", "torch.export", "torch.fx", "torch.jit", "torch.utils._")


@dataclass(frozen=True, eq=False)
class Global:
    """One global variable, as a container with at most one item."""

    namespace: dict[str, Any]
    name: str


def _attribute(key: Any, position: int) -> str:
    return f".{key}"


def _item(key: Any, position: int) -> str:
    return f"[{key!r}]" if isinstance(key, PLAIN) else f"[{position}]"


@dataclass(frozen=True)
class Accessor:
    """One way in which an object holds things. A subclass of `dict`, for one, has two."""

    read: Callable[[Any], Contents]
    write: Callable[[Any, Contents], Any] | None = None
    """Replaces the contents in place."""
    rebuild: Callable[[Any, Contents], Any] | None = None
    """For an immutable object, makes another with these contents."""
    spell: Callable[[Any, int], str] | None = _attribute
    """How a path goes on to an item, given its key and position. None if items have no paths."""
    ordered: bool = False
    is_scope: bool = False
    """Whether the items are variables, whose paths are just their names."""


def fingerprint(value: Any) -> Any:
    """Equal for two values that no model could tell apart."""
    if isinstance(value, float | complex | np.generic | slice):  # NaN equals itself, unlike -0.0
        return type(value), repr(value)
    if isinstance(value, frozenset):
        return frozenset(map(fingerprint, value))
    if isinstance(value, torch.Tensor) or type(value).__hash__ is None:
        return id(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def outline_of(key: Any) -> Any:
    """The fingerprint of a key or a set, in which all tensors count as equal."""
    if isinstance(key, frozenset):
        return len(key), frozenset(map(outline_of, key))
    return torch.Tensor if isinstance(key, torch.Tensor) else fingerprint(key)


def _refill(table: Any, contents: Contents, base: Any = dict) -> None:
    """Goes through `base`, since a subclass may forbid or reinterpret assignment."""
    for key in [key for key in base.keys(table) if key not in contents]:
        base.__delitem__(table, key)
    if not all(a is b for a, b in zip(base.keys(table), contents, strict=False)):
        base.clear(table)
    for key, value in contents.items():
        base.__setitem__(table, key, value)


def _mapping(base: Any) -> Accessor:
    write = functools.partial(_refill, base=base)
    return Accessor(lambda table: dict(base.items(table)), write, spell=_item, ordered=True)


def _sequence(base: Any) -> Accessor:
    def write(items: Any, contents: Contents) -> None:
        base.clear(items)
        base.extend(items, contents.values())

    return Accessor(lambda items: dict(enumerate(base.__iter__(items))), write, spell=_item)


def _objects_among(keys: Callable[[Any], Iterable[Any]]) -> Accessor:
    """For keys and members, which cannot be assigned but may hold state themselves."""

    def read(holder: Any) -> Contents:
        objects = (key for key in keys(holder) if accessors_of(key.__class__))
        return dict(enumerate(sorted(objects, key=id) if isinstance(holder, Set) else objects))

    return Accessor(read, spell=lambda key, position: f".key_{position}")


def _whole(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Accessor:
    """For contents that are one immutable value, such as the bytes of an array."""
    return Accessor(lambda x: {"": get(x)}, lambda x, contents: put(x, contents[""]), spell=None)


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Accessor:
    return _whole(lambda x: pickle.dumps(get(x)), lambda x, data: put(x, pickle.loads(data)))


def _fields(*names: str, **others: Any) -> Accessor:
    return Accessor(lambda holder: {name: getattr(holder, name) for name in names}, **others)


def _rebuild_tuple(old: Any, contents: Contents) -> Any:
    items = tuple(contents.values())
    return type(old)(items) if hasattr(old, "n_fields") else tuple.__new__(type(old), items)


def _write_set(items: set[Any], members: frozenset[Any]) -> None:
    items.clear()
    items.update(members)


def _read_queue(items: queue.SimpleQueue[Any]) -> Contents:
    contents = {position: items.get_nowait() for position in range(items.qsize())}
    _write_queue(items, contents)
    return contents


def _write_queue(items: queue.SimpleQueue[Any], contents: Contents) -> None:
    while not items.empty():
        items.get_nowait()
    for item in contents.values():
        items.put(item)


def _read_objects(values: Any) -> Contents:
    return dict(enumerate(values.flat)) if values.dtype == object else {}


def _write_objects(values: Any, contents: Contents) -> None:
    for position, item in contents.items():
        values[np.unravel_index(position, values.shape)] = item


def _read_array(values: Any) -> bytes:
    return b"" if values.dtype.hasobject else np.ndarray.tobytes(values)


def _write_array(values: Any, data: bytes) -> None:
    values[...] = np.frombuffer(data, values.dtype).reshape(values.shape)


def _write_bytes(values: Any, data: bytes) -> None:
    values[:] = array.array(values.typecode, data) if isinstance(values, array.array) else data


def _attributes_of(holder: Any) -> dict[str, Any]:
    kind: Any = type(holder)  # whose `__getattr__` could make up an answer
    return kind.__getattribute__(holder, "__dict__")  # type: ignore[no-any-return]


def _module_table(name: str) -> Accessor:
    """A module's buffers, parameters and submodules read as its attributes."""

    def table(module: Any) -> Any:
        found = vars(module).get(name)
        return found if isinstance(found, dict) else {}

    def write(module: Any, contents: Contents) -> None:
        _refill(table(module), contents, type(table(module)))

    return Accessor(lambda module: dict(table(module)), write, ordered=True)


def _write_module(module: Any, contents: Contents) -> None:
    tables = {name: vars(module)[name] for name in _MODULE_TABLES if name in vars(module)}
    _refill(vars(module), tables | contents)


def _descriptors(described: Callable[[Any], dict[str, tuple[Any, Any]]], **others: Any) -> Accessor:
    """For slots and closure cells: by name, a descriptor and the object that it applies to."""

    def read(holder: Any) -> Contents:
        found = {}
        for name, (descriptor, owner) in described(holder).items():
            with suppress(AttributeError, ValueError):  # it is not yet assigned
                found[name] = descriptor.__get__(owner)
        return found

    def write(holder: Any, contents: Contents) -> None:
        present = read(holder)
        for name, (descriptor, owner) in described(holder).items():
            if name in contents:
                descriptor.__set__(owner, contents[name])
            elif name in present:
                descriptor.__delete__(owner)

    return Accessor(read, write, **others)


def _slots(holder: Any) -> dict[str, tuple[Any, Any]]:
    return {
        name: (member, holder)
        for base in type(holder).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def _closure(function: Any) -> dict[str, tuple[Any, Any]]:
    if not is_model_code(function.__code__.co_filename):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: (vars(types.CellType)["cell_contents"], cell) for name, cell in cells}


def _defaults(function: Any) -> dict[str, tuple[Any, Any]]:
    if not is_model_code(function.__code__.co_filename):
        return {}
    names = (name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))
    return {name: (vars(types.FunctionType)[name], function) for name in names}


def _read_class(kind: type) -> Contents:
    """Python keeps caches of its own under names with two underscores."""
    if not is_model_class(kind):
        return {}
    members = vars(kind).items()
    return {n: v for n, v in members if not n.endswith("__") or isinstance(v, types.FunctionType)}


def _write_class(kind: type, contents: Contents) -> None:
    present = _read_class(kind)
    for name in present.keys() - contents.keys():
        type.__delattr__(kind, name)
    for name, value in contents.items():
        if name not in present or present[name] is not value:
            type.__setattr__(kind, name, value)


def _read_variable(variable: Global) -> Contents:
    return {
        name: variable.namespace[name] for name in (variable.name,) if name in variable.namespace
    }


def _write_variable(variable: Global, contents: Contents) -> None:
    if contents:
        variable.namespace.update(contents)
    else:
        variable.namespace.pop(variable.name, None)


def _write_partial(function: Any, contents: Contents) -> None:
    function.__setstate__((*contents.values(), vars(function)))


def _read_context(variable: contextvars.ContextVar[Any]) -> Contents:
    try:
        return {"value": variable.get()}
    except LookupError:
        return {}


_BUILT_IN_METHOD = Accessor(
    lambda method: {"__self__": getattr(method, "__self__", None)},
    rebuild=lambda old, contents: getattr(contents["__self__"], old.__name__),
)
_ACCESSORS: dict[Any, tuple[Accessor, ...]] = {
    OrderedDict: (_mapping(OrderedDict), _objects_among(OrderedDict.keys)),
    dict: (_mapping(dict), _objects_among(dict.keys)),
    list: (_sequence(list),),
    deque: (_sequence(deque),),
    tuple: (
        Accessor(lambda items: dict(enumerate(tuple.__iter__(items))), None, _rebuild_tuple, _item),
    ),
    set: (_whole(frozenset, _write_set), _objects_among(set.__iter__)),
    frozenset: (
        Accessor(
            lambda items: {"": items}, rebuild=lambda old, new: type(old)(new[""]), spell=None
        ),
        _objects_among(frozenset.__iter__),
    ),
    queue.SimpleQueue: (Accessor(_read_queue, _write_queue, spell=_item),),
    np.ndarray: (
        _whole(_read_array, _write_array),
        Accessor(_read_objects, _write_objects, spell=_item),
    ),
    bytearray: (_whole(bytes, _write_bytes),),
    array.array: (_whole(bytes, _write_bytes),),
    random.SystemRandom: (),
    random.Random: (_generator(random.Random.getstate, random.Random.setstate),),
    np.random.RandomState: (_generator(lambda x: x.get_state(False), lambda x, s: x.set_state(s)),),
    np.random.BitGenerator: (_generator(lambda x: x.state, lambda x, s: setattr(x, "state", s)),),
    np.random.Generator: (_fields("bit_generator"),),
    torch.nn.Module: (
        *map(_module_table, _MODULE_TABLES),
        Accessor(
            lambda module: {n: v for n, v in vars(module).items() if n not in _MODULE_TABLES},
            _write_module,
        ),
    ),
    type: (Accessor(_read_class, _write_class),),
    types.FunctionType: (_descriptors(_closure, is_scope=True), _descriptors(_defaults)),
    types.MethodType: (
        _fields("__func__", "__self__", rebuild=lambda _, new: types.MethodType(*new.values())),
    ),
    types.BuiltinMethodType: (_BUILT_IN_METHOD,),
    types.MethodWrapperType: (_BUILT_IN_METHOD,),
    functools.partial: (_fields("func", "args", "keywords", write=_write_partial),),
    property: (_fields("fget", "fset"),),
    staticmethod: (_fields("__func__"),),
    classmethod: (_fields("__func__"),),
    weakref.ref: (
        Accessor(lambda ref: {"target": ref()}, rebuild=lambda _, new: weakref.ref(new["target"])),
    ),
    contextvars.ContextVar: (
        Accessor(_read_context, lambda variable, new: [*map(variable.set, new.values())]),
    ),
    Global: (Accessor(_read_variable, _write_variable, is_scope=True),),
}
_ATTRIBUTES = Accessor(
    lambda holder: dict(_attributes_of(holder)),
    lambda holder, contents: _refill(_attributes_of(holder), contents),
)
TENSOR_ATTRIBUTES = Accessor(
    lambda tensor: {
        name: value
        for name, value in vars(tensor).items()
        if not name.startswith("_") and name not in FAKE_TENSOR_ATTRIBUTES
    }
)
"""What a model has hung on a tensor. They are given to its stand-in, and never written back."""
_SLOTS = _descriptors(_slots)
_COMPLETE = (torch.nn.Module, type, Global, types.MethodType)
"""Their entries in the table already cover their attributes."""


@functools.lru_cache(maxsize=1024)
def accessors_of(kind: type) -> tuple[Accessor, ...]:
    """The ways to read a class's instances. Empty if they hold nothing that Python can see."""
    is_machinery = str(kind.__module__).startswith(_TORCH_MACHINERY)
    if issubclass(kind, _NEVER_OPENED) or (is_machinery and not issubclass(kind, torch.nn.Module)):
        return ()
    own = next((_ACCESSORS[base] for base in kind.__mro__ if base in _ACCESSORS), ())
    if issubclass(kind, _COMPLETE):
        return own
    has_attributes = kind.__dictoffset__ != 0 or issubclass(kind, threading.local)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return own + (_ATTRIBUTES,) * has_attributes + (_SLOTS,) * has_slots
