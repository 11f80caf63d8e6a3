"""A compiled model and its state. Every target gives this same class."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.bundle import folder
from rushlight.bundle.manifest import Status
from rushlight.bundle.report import Report
from rushlight.errors import RushlightError
from rushlight.ir.types import Array
from rushlight.runtime.arguments import BoundCall, assembler
from rushlight.runtime.in_process import aligned_bytes
from rushlight.runtime.runner import CallFailed, CannotRun, Runner, Timing
from rushlight.runtime.state import read_state, write_state

Calls = Iterable[Any]
"""Successive calls. Each is a tuple of arguments, or else the one argument itself."""


class _Instance:
    """The state that the methods of one model share. One thread at a time may use it."""

    def __init__(self, size: int) -> None:
        self.state = aligned_bytes(size)
        self.lock = threading.Lock()
        self.needs_reset = False
        self.obstacle = ""
        """Why the state could not be given its initial value on this machine."""

    def refuse_if_damaged(self) -> None:
        if self.needs_reset:
            if self.obstacle:
                raise CannotRun(self.obstacle)
            raise RushlightError(
                "An earlier call failed after it had begun to write the state. "
                "Call reset() or load_state_dict() first."
            )

    def note(self, failure: CallFailed) -> None:
        self.needs_reset = failure.status is Status.ERROR_NEEDS_RESET and self.state.size > 0


class Method:
    """One entry point of a model."""

    def __init__(self, runner: Runner, number: int, instance: _Instance) -> None:
        self.signature = signature = runner.bundle.manifest.signatures[number]
        self._runner, self._number, self._instance = runner, number, instance
        self._step = runner.stepper(number, instance.state)
        self._inputs = [(port.shape, np.dtype(port.dtype)) for port in signature.inputs]
        self._shapes = [port.shape for port in signature.outputs]
        self._dtypes = [np.dtype(port.dtype) for port in signature.outputs]
        self._assemble = assembler(signature.results)
        tensors = all(child.kind == "tensor" for child in signature.arguments.children)
        self._is_plain = tensors and self._inputs and not any(p.mutated for p in signature.inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # Arrays that are already as C needs them skip the general path, which takes microseconds.
        if self._is_plain and not kwargs and len(args) == len(self._inputs):
            for array, (shape, dtype) in zip(args, self._inputs):  # noqa: B905
                if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                    break
                if not (flags := array.flags).c_contiguous or not flags.aligned:
                    break
            else:
                outputs = [*map(np.empty, self._shapes, self._dtypes)]
                self._make([*args, *outputs])
                return self._assemble(outputs)
        return self._call_flat(args, kwargs).results()

    def _call_flat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundCall:
        call = BoundCall(self.signature, args, kwargs)
        self._make(call.arrays)
        call.write_back()
        return call

    def _make(self, arrays: Sequence[Array]) -> None:
        instance = self._instance
        with instance.lock:
            if instance.needs_reset:
                instance.refuse_if_damaged()
            try:
                self._step(arrays)
            except CallFailed as failure:
                instance.note(failure)
                raise

    def run(self, calls: Calls) -> list[Any]:
        """Makes successive calls and gives their results. All are checked before any runs."""
        return [call.results() for call in self.run_flat(calls)]

    def run_flat(self, calls: Calls) -> list[BoundCall]:
        """As `run`, with each call's tensors in the order of the signature's ports."""
        calls = list(calls)
        bound = self._bind(calls)
        if any(port.mutated for port in self.signature.inputs):  # one call may feed the next
            return [self._call_flat(as_arguments(call), {}) for call in calls]
        with self._instance.lock:
            self._instance.refuse_if_damaged()
            try:
                self._runner.run(self._number, self._instance.state, [c.arrays for c in bound])
            except CallFailed as failure:
                self._instance.note(failure)
                raise
        return bound

    def benchmark(self, calls: Calls) -> Timing:
        """The mean cost of these calls, from the present state, which stays as it is."""
        return self._runner.benchmark(self._number, *self._trial(calls))

    def profile(self, calls: Calls) -> list[Timing]:
        """As `benchmark`, for each of `report.kernels`."""
        return self._runner.profile(self._number, *self._trial(calls))

    def _trial(self, calls: Calls) -> tuple[Array, list[list[Array]]]:
        arrays = [call.arrays for call in self._bind(calls)]
        if not arrays:
            raise RushlightError("A benchmark needs at least one call.")
        with self._instance.lock:
            self._instance.refuse_if_damaged()
            return self._instance.state.copy(), arrays

    def _bind(self, calls: Calls) -> list[BoundCall]:
        bound = []
        for number, call in enumerate(calls):
            try:
                bound.append(BoundCall(self.signature, as_arguments(call), {}))
            except RushlightError as error:
                raise RushlightError(f"Call {number}: {error}") from None
        return bound


def as_arguments(call: Any) -> Sequence[Any]:
    return call if isinstance(call, tuple | list) else (call,)


class Model:
    """Get one from `rushlight.compile` or `rushlight.load`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.manifest = manifest = runner.bundle.manifest
        self._instance = _Instance(manifest.report.state_bytes)
        self.methods: Mapping[str, Method] = {
            signature.name: Method(runner, number, self._instance)
            for number, signature in enumerate(manifest.signatures)
        }
        only = next(iter(self.methods.values())) if len(self.methods) == 1 else None
        self._default = self.methods.get("forward", only)
        try:
            self.reset()
        except CannotRun as error:  # saving it and its report need no emulator
            self._instance.needs_reset, self._instance.obstacle = True, str(error)

    @property
    def report(self) -> Report:
        return self.manifest.report

    @property
    def default_method(self) -> Method:
        """`forward`, or the only method."""
        if self._default is None:
            listed = ", ".join(f"model.methods[{name!r}]" for name in self.methods)
            raise RushlightError(f"This model has no forward. Call one of its methods: {listed}.")
        return self._default

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One step. Tensors in, tensors out; arrays in, arrays out."""
        return (self._default or self.default_method).call(args, kwargs)

    def run(self, calls: Calls) -> list[Any]:
        """Successive steps: a list of argument tuples in, a list of results out."""
        return self.default_method.run(calls)

    def benchmark(self, calls: Calls) -> Timing:
        """The mean cost of a call, measured inside C. The state stays as it is."""
        return self.default_method.benchmark(calls)

    def reset(self) -> None:
        """Gives the state its initial value."""
        with self._instance.lock:
            self._runner.reset(self._instance.state)
            self._instance.needs_reset, self._instance.obstacle = False, ""

    def state_dict(self) -> dict[str, Array]:
        """Copies of the mutated buffers, with their PyTorch names, shapes and types."""
        with self._instance.lock:
            self._instance.refuse_if_damaged()
            return read_state(self.manifest.states, self._instance.state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets every mutated buffer from arrays or tensors. On an error, nothing changes."""
        with self._instance.lock:
            write_state(self.manifest.states, self._instance.state, state)
            self._instance.needs_reset = False

    def clone(self) -> "Model":
        """A model with the same code and weights, and its own copy of the state."""
        other = Model(self._runner)
        with self._instance.lock:
            other._instance.state[...] = self._instance.state
            other._instance.needs_reset = self._instance.needs_reset
        return other

    def __copy__(self) -> "Model":
        return self.clone()

    def __deepcopy__(self, memo: object) -> "Model":
        return self.clone()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that stands alone. A model loaded from it starts at the initial state."""
        folder.save(self._runner.bundle, Path(path))

    def __repr__(self) -> str:
        methods = ", ".join(self.methods)
        return f"<rushlight.Model {self.manifest.name} for {self.manifest.target}: {methods}>"
