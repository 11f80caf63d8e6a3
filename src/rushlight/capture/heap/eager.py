"""Runs a model in eager PyTorch on a private copy of its state, and leaves the original alone."""

import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from rushlight.capture.heap.python_model import PythonModel
from rushlight.capture.heap.snapshots import FoundMore, Snapshot
from rushlight.capture.heap.watching import Watcher, python_tracing
from rushlight.graph.quiet import quiet
from rushlight.graph.ties import identity
from rushlight.graph.torch_internals import pytree


def run_eagerly(
    model: PythonModel, snapshot: Snapshot, tensors: Mapping[str, Any], call: Callable[[], Any]
) -> tuple[Any, Snapshot]:
    """The result of a call from `snapshot` with these tensors in it, and the heap afterwards."""

    def run() -> tuple[Any, Snapshot]:
        with model.running(snapshot, tensors):
            with python_tracing(Watcher(model.heap)):
                result = call()
            return result, model.heap.snapshot()

    with quiet(), torch.no_grad(), torch.compiler.set_stance("force_eager"), _without_fast_path():
        return contextvars.copy_context().run(run)


def private_copies(
    tensors: Mapping[str, torch.Tensor], convert: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """A converted copy for each path. Paths that share a tensor share its copy."""
    copies: dict[Hashable, torch.Tensor] = {}
    for tensor in tensors.values():
        if identity(tensor) not in copies:
            own = convert(tensor.detach().clone())
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            copies[identity(tensor)] = torch.nn.Parameter(own, False) if is_parameter else own
    return {path: copies[identity(tensor)] for path, tensor in tensors.items()}


class EagerModel:
    """Successive calls of some methods. `convert` is applied to each tensor they start with."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        convert: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        with quiet():
            self.model = PythonModel(functions)
        self._convert = convert
        self._history: list[Callable[[], Any]] = []
        self._start()

    def _start(self) -> None:
        self.heap: Snapshot = self.model.heap.original
        """As the last call left it."""
        self._fresh: dict[str, torch.Tensor] = private_copies(self.heap.tensors, self._convert)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The result, and the call's own copy of the arguments as it left them."""
        given = pytree.tree_map_only(torch.Tensor, self._copy, (args, kwargs))

        def attempt() -> tuple[Any, Any]:
            own = pytree.tree_map_only(torch.Tensor, self._copy, given)
            return function(*own[0], **own[1]), own

        self._history.append(attempt)
        waiting = self._history[-1:]
        while waiting:
            try:
                result, self.heap = run_eagerly(self.model, self.heap, self._fresh, waiting[0])
                self._fresh, waiting = {}, waiting[1:]
            except FoundMore:
                self._start()
                waiting = list(self._history)
        return result  # type: ignore[no-any-return]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._convert(tensor.detach().clone())


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """Export records the ordinary path of `nn.TransformerEncoder`, and capture warns of that."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
