"""The methods that are compiled together, the heap that they share, and the names of its state."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from rushlight.capture.heap.snapshots import Heap, Snapshot, dotted
from rushlight.errors import RushlightError
from rushlight.graph.dimensions import Axes
from rushlight.graph.torch_internals import FakeTensorMode


@dataclass(frozen=True, eq=False)
class Entry:
    """One method: what to call, and the arguments of an example call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shares_by_name: bool = False
    """Whether a buffer is the same state as another method's buffer of that name."""
    axes: Axes = field(default_factory=dict)
    """Those of the arguments' axes that vary."""
    symbols: dict[tuple[int, int], Any] = field(default_factory=dict)
    """Of those axes in its first trace. All later ones share them."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.function, GraphModule):  # whose nodes know their lines already
            with preserve_node_meta():
                return Interpreter(self.function).run(*args, *kwargs.values())
        return self.function(*args, **kwargs)


def owner_of(function: Callable[..., Any]) -> Any:
    """What the function's code calls `self`."""
    while isinstance(function, functools.partial):
        function = function.func
    return function.__self__ if inspect.ismethod(function) else function


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    is_module = isinstance(function, torch.nn.Module)
    return inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]


class PythonModel:
    """The heap behind some callables. An owner's path is `self`, or `self2` for a second one."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], mode: FakeTensorMode | None = None
    ) -> None:
        self.layers: dict[torch.nn.Module, str] = {}
        """The name of each module within its owner."""
        self.buffers: dict[str, str] = {}
        """The path of each buffer that is registered, under each of the names that it has."""
        self.owners: dict[str, str] = {}
        """By method, the path of its owner."""
        self._methods: dict[str, str] = {}
        roots: dict[int, tuple[str, Any]] = {}
        owners = {method: owner_of(function) for method, function in functions.items()}
        for method, owner in sorted(owners.items(), key=lambda pair: -len(_modules(pair[1]))):
            if id(owner) not in roots:
                label = f"self{len(self._methods) + 1}" if self._methods else "self"
                self._methods[label] = method
                roots[id(owner)] = label, owner
                self._add_modules(label, owner, roots)
            self.owners[method] = roots[id(owner)][0].partition(".")[0]
        self.heap = Heap([*roots.values(), *functions.items()], mode)

    def _add_modules(self, label: str, owner: Any, roots: dict[int, tuple[str, Any]]) -> None:
        for name, module in _modules(owner):
            if any(map(torch.nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise RushlightError(
                    f"The lazy layer `{name or type(module).__name__}` has no weights yet. "
                    "Call the module once, or load its state dict, before you compile it."
                )
            path = f"{label}.{name}".rstrip(".")
            first, _ = roots.setdefault(id(module), (path, module))
            self.layers.setdefault(module, name)
            for buffer, _ in module.named_buffers(recurse=False, remove_duplicate=False):
                self.buffers[f"{path}.{buffer}"] = f"{first}.{buffer}"

    def owner(self, path: str) -> str:
        """The owner's path that a path starts with. Globals and closures have none."""
        first = dotted(path).partition(".")[0]
        return first if first in self._methods else ""

    def name(self, path: str) -> str:
        """What PyTorch would call the tensor at a path: `cache.rows` for `self.cache.rows`."""
        owner, _, rest = dotted(path).partition(".")
        return rest if owner in self._methods and rest else dotted(path)

    def qualified_name(self, path: str) -> str:
        """For a name that two owners have, the same with the method's name in front."""
        owner, _, rest = dotted(path).partition(".")
        return (
            f"{self._methods[owner]}.{rest}" if owner in self._methods else f"global.{dotted(path)}"
        )

    @contextmanager
    def running(self, snapshot: Snapshot, replacements: Mapping[str, Any]) -> Iterator[None]:
        """Puts the heap as in `snapshot`, with other values at some paths, and then as it was."""
        try:
            self.heap.restore(snapshot)
            snapshot.replace({**snapshot.iterators, **replacements})
            for path, tensor in self.heap.original.tensors.items():
                _copy_private_attributes(tensor, replacements.get(path))
            yield
        finally:
            self.heap.restore()


def _copy_private_attributes(tensor: torch.Tensor, stand_in: Any) -> None:
    """Attributes with a leading underscore count as constants, since torch adds such ones too."""
    if isinstance(stand_in, torch.Tensor):
        for name in (name for name in vars(tensor) if name.startswith("_")):
            vars(stand_in).setdefault(name, vars(tensor)[name])


def _modules(owner: Any) -> Sequence[tuple[str, torch.nn.Module]]:
    is_module = isinstance(owner, torch.nn.Module)
    return list(owner.named_modules(remove_duplicate=False)) if is_module else []
