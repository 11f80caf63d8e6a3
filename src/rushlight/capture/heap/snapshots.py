"""Every Python object that a model can reach, each under a path such as `self.cache.rows[0]`.

A snapshot records what those objects hold, and can put it back. Tensors are never copied.
"""

import functools
import re
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from rushlight.capture.containers import (
    PLAIN,
    TENSOR_ATTRIBUTES,
    Accessor,
    Contents,
    Global,
    accessors_of,
    fingerprint,
    outline_of,
)
from rushlight.capture.model_code import globals_used, is_model_class, running_line
from rushlight.capture.refusals import advancing_iterator
from rushlight.graph.torch_internals import FakeTensor, FakeTensorMode

NUMBER_TYPES: dict[type, type] = {
    bool: bool,
    int: int,
    float: float,
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
}
"""What may become state like a tensor, with the type that the model sees."""
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_MEMOISED = type(functools.cache(abs))
_LONGEST_PATH = 400


class FoundMore(BaseException):
    """The model reached tensors or iterators that the call was not prepared for: start again.

    Like `KeyboardInterrupt`, it passes through the model's own `except Exception`.
    """


class GuardedIterator(str):
    """Stands in for the iterator at this path, which could be neither rewound nor emptied."""

    __slots__ = ()

    def __iter__(self) -> "GuardedIterator":
        return self

    def __next__(self, *sent: Any) -> NoReturn:
        raise advancing_iterator(running_line(), self)

    send = __next__


@dataclass(frozen=True, eq=False)
class Record:
    """What one container held, through one of its accessors."""

    path: str
    holder: Any
    accessor: Accessor
    contents: Contents

    @property
    def keeper(self) -> str:
        """The holder's name if it is a global, or that of its class if the model defines it."""
        if isinstance(self.holder, Global):
            return self.holder.name
        kind = type(self.holder)
        kind = self.holder if issubclass(kind, type) else kind
        return kind.__qualname__ if is_model_class(kind) else ""

    def differs(self, keys: Iterable[Any] | None = None) -> bool:
        """Whether it now holds something else, under `keys` if they are given."""
        old, new = self.contents, self.accessor.read(self.holder)
        if keys is not None:
            return any(not _same(old.get(key, self), new.get(key, self)) for key in keys)
        if len(old) != len(new):
            return True
        return not all(map(_same, old, new)) or not all(map(_same, old.values(), new.values()))

    def again(self) -> "Record":
        """What it holds now."""
        return Record(self.path, self.holder, self.accessor, self.accessor.read(self.holder))


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    is_value = type(old) is type(new) and isinstance(old, (*PLAIN, frozenset))
    return is_value and fingerprint(old) == fingerprint(new)


def _with_keys_replaced(contents: Contents, stand_ins: Mapping[int, Any]) -> Contents:
    """For a dict whose keys are tensors, and a set whose members are."""
    members = contents.get("")
    if isinstance(members, frozenset) and not stand_ins.keys().isdisjoint(map(id, members)):
        return {"": frozenset(stand_ins.get(id(each), each) for each in members)}
    if stand_ins.keys().isdisjoint(map(id, contents)):
        return contents
    return {stand_ins.get(id(key), key): value for key, value in contents.items()}


class Snapshot:
    """The heap at one moment. Every table is keyed by path."""

    def __init__(self, mode: FakeTensorMode | None) -> None:
        self.values: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.numbers: dict[str, Any] = {}
        self.iterators: dict[str, GuardedIterator] = {}
        """What to put in the place of each."""
        self.outline: dict[str, Hashable] = {}
        """Everything that a model can see, but for the values of tensors and numbers."""
        self.parents: dict[str, tuple[Record, Any]] = {}
        """The container that holds each value, and its key there."""
        self.records: list[Record] = []
        self.memoised: list[Any] = []
        """Each function under `functools.cache` or `lru_cache`."""
        self.python_modules: list[ModuleType] = []
        """Those that objects hold, whose globals any code could reach."""
        self._mode = mode
        self._repeats: Counter[str] = Counter()
        self._opened: dict[int, str] = {}
        self._waiting: deque[tuple[str, Any]] = deque()

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Walks breadth first, so that an object goes by the shortest of its paths."""
        for path, root in roots:
            self._add_root(path, root)
        while self._waiting:
            self._open(*self._waiting.popleft())

    def restore(self, spared: Iterable[int] = ()) -> None:
        """Puts everything back, but for the objects with these ids."""
        for record in self.records:
            if record.accessor.write and id(record.holder) not in spared and record.differs():
                record.accessor.write(record.holder, record.contents)

    def replace(self, replacements: Mapping[str, Any]) -> None:
        """Puts other values at some paths of a heap that is as this snapshot found it."""
        edits: dict[Record, Contents] = {}

        def put(path: str, value: Any) -> None:
            if path in self.parents:
                record, key = self.parents[path]
                edits.setdefault(record, dict(record.contents))[key] = value

        stand_ins = {
            id(old): replacements[p] for p, old in self.tensors.items() if p in replacements
        }
        for path, value in replacements.items():
            put(path, value)
        for record in reversed(self.records):  # so a tuple is rebuilt before what holds it
            contents = _with_keys_replaced(edits.get(record, record.contents), stand_ins)
            if record.accessor is TENSOR_ATTRIBUTES and id(record.holder) in stand_ins:
                vars(stand_ins[id(record.holder)]).update(contents)
            elif contents is not record.contents and record.accessor.rebuild:
                put(record.path, record.accessor.rebuild(record.holder, contents))
            elif contents is not record.contents and record.accessor.write:
                record.accessor.write(record.holder, contents)

    def ancestors(self, path: str) -> Iterator[tuple[Record, Any]]:
        """The containers that lead to a value, innermost first, each with the next one's key."""
        while path in self.parents:
            record, key = self.parents[path]
            yield record, key
            if isinstance(record.holder, Global):
                return
            path = record.path

    def keeper(self, path: str) -> str:
        """The name of the nearest class of the model's, or else the global, that holds a value."""
        return next(filter(None, (record.keeper for record, _ in self.ancestors(path))), "")

    def _add_root(self, path: str, root: Any) -> None:
        if isinstance(root, Global):
            self._waiting.append((path, root))
        elif id(root) not in self._opened:
            self._opened[id(root)] = path = self._unused(path)
            self.values[path] = root
            self._waiting.append((path, root))

    def _unused(self, path: str) -> str:
        path = path if len(path) <= _LONGEST_PATH else f"object_{len(self.values)}"
        stem = path
        while path in self.values:
            self._repeats[stem] += 1
            path = f"{stem}_{self._repeats[stem] + 1}"
        return path

    def _open(self, path: str, holder: Any) -> None:
        kind: Any = type(holder)
        outline: list[Hashable] = [holder.__code__ if kind is FunctionType else kind]
        if kind is _MEMOISED:
            self.memoised.append(holder)
        if isinstance(holder, np.ndarray):
            outline += [holder.shape, holder.dtype]
        is_tensor = issubclass(kind, torch.Tensor)
        for accessor in (TENSOR_ATTRIBUTES,) if is_tensor else accessors_of(kind):
            record = Record(path, holder, accessor, accessor.read(holder))
            self.records.append(record)
            if accessor.spell is None:
                outline += map(outline_of, record.contents.values())
                continue
            keys = map(outline_of, record.contents)
            outline.append(tuple(keys) if accessor.ordered else frozenset(keys))
            for position, (key, value) in enumerate(record.contents.items()):
                inner = self._unused(
                    key if accessor.is_scope else path + accessor.spell(key, position)
                )
                self.values[inner], self.parents[inner] = value, (record, key)
                self._classify(inner, value)
        if is_tensor:
            self.outline[f"{path}.__dict__"] = outline[-1]
            return
        self.outline[f"global {id(holder)}" if kind is Global else path] = tuple(outline)
        for base in holder.__mro__ if issubclass(kind, type) else (kind,):
            if id(base) not in self._opened and is_model_class(base):
                self._add_root(base.__name__, base)

    def _classify(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        if kind in NUMBER_TYPES:
            self.numbers[path] = value
            self.outline[path] = value if kind is bool else NUMBER_TYPES[kind]
        elif issubclass(kind, torch.Tensor) and self._is_traceable(value):
            self.tensors[path], self.outline[path] = value, (value.dtype, str(value.shape))
            is_new = kind in _PLAIN_TENSORS and id(value) not in self._opened
            if is_new and TENSOR_ATTRIBUTES.read(value):
                self._opened[id(value)] = path
                self._waiting.append((path, value))
        elif issubclass(kind, type) or not (accessors := accessors_of(kind)):
            self.outline[path] = fingerprint(value)
            if issubclass(kind, type):
                self._add_root(value.__name__, value)
            elif issubclass(kind, ModuleType) and type(self.parents[path][0].holder) is not Global:
                self.python_modules.append(value)
            elif hasattr(kind, "__next__"):
                self.iterators[path], self.outline[path] = GuardedIterator(path), GuardedIterator
        elif accessors[0].rebuild:  # nothing can tell two equal tuples from one
            self._waiting.append((path, value))
        elif id(value) in self._opened:
            self.outline[path] = "the same as", self._opened[id(value)]
        else:
            self._opened[id(value)] = path
            self._waiting.append((path, value))

    def _is_traceable(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor):
            return tensor.fake_mode is self._mode
        is_unusual = torch.nn.parameter.is_lazy(tensor) or tensor.is_quantized or tensor.is_nested
        return not is_unusual and tensor.layout is torch.strided


class Heap:
    """What can be reached from some objects, and from the globals that their code uses."""

    def __init__(self, roots: Iterable[tuple[str, Any]], mode: FakeTensorMode | None = None):
        self._mode = mode
        self._roots = [list(roots)]
        self._variables: set[tuple[int, str]] = set()
        self._codes: set[tuple[CodeType, int]] = set()
        self._spared: set[int] = set()
        self.original = self.snapshot()
        """As the user left it."""

    def snapshot(self) -> Snapshot:
        made = Snapshot(self._mode)
        for roots in self._roots:
            made.add(roots)
        return made

    def restore(self, snapshot: Snapshot | None = None) -> None:
        """Back to a snapshot, or to the original. Globals found since then are as they began."""
        self.original.restore(self._spared)
        if snapshot:
            snapshot.restore(self._spared)

    def keep_changes_since(self, snapshot: Snapshot) -> None:
        """Exempts what has changed from `restore`. An import may fill a registry, and runs once."""
        self._spared.update(id(record.holder) for record in snapshot.records if record.differs())

    def include_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Adds the globals of a function that is about to run."""
        if (code, id(namespace)) in self._codes:
            return
        self._codes.add((code, id(namespace)))
        original, roots = self.original, []
        for table, name in globals_used(code, namespace, original.python_modules):
            if (id(table), name) not in self._variables:
                self._variables.add((id(table), name))
                roots.append((name, Global(table, name)))
        count = len(original.tensors) + len(original.iterators)
        self._roots.append(roots)
        original.add(roots)
        if len(original.tensors) + len(original.iterators) > count:
            raise FoundMore


def dotted(path: str) -> str:
    """A path as PyTorch names state: `self.states[0]['h']` gives `self.states.0.h`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path.replace(".__self__", ""))
