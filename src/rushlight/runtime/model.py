"""A compiled model and its state. Every target gives this same class."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from rushlight.bundle import folder
from rushlight.bundle.report import Report
from rushlight.c.emit.selftest import RecordedCall, with_selftest
from rushlight.errors import RushlightError, checked_path
from rushlight.ir.types import Array
from rushlight.runtime.arguments import BoundCall, assembler
from rushlight.runtime.instance import Instance
from rushlight.runtime.runner import Call, CallFailed, Timing
from rushlight.runtime.selection import with_libraries
from rushlight.runtime.state import read_state, write_state

Cost = TypeVar("Cost")
Calls = Iterable[Any]
"""Successive calls. Each is a tuple of arguments, or else the one argument itself."""


class ModelMethod:
    """One entry point of a model."""

    def __init__(self, instance: Instance, number: int) -> None:
        self._instance, self._runner, self._number = instance, instance.runner, number
        self.signature = signature = self._runner.bundle.manifest.signatures[number]
        self._step = self._runner.stepper(number, instance.state)
        self._inputs = [(port.shape, np.dtype(port.dtype)) for port in signature.inputs]
        self._shapes = [port.shape for port in signature.outputs]
        self._dtypes = [np.dtype(port.dtype) for port in signature.outputs]
        self._assemble = assembler(signature.results)
        tensors = all(child.kind == "tensor" for child in signature.arguments.children)
        special = any(p.mutated or p.bounds for p in signature.ports)
        self._is_plain = tensors and self._inputs and not special

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Makes one call, on the state that all the model's methods share."""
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
                self._execute([*args, *outputs])
                return self._assemble(outputs)
        return self._call_flat(args, kwargs).results()

    def _call_flat(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundCall:
        call = BoundCall(self.signature, args, kwargs)
        self._execute(call.arrays)
        call.write_back()
        return call

    def _execute(self, arrays: Sequence[Array]) -> None:
        instance = self._instance
        with instance.lock:  # as `valid_state` does, without the microsecond that it costs
            if instance.needs_reset:
                raise instance.invalid_state_error()
            try:
                self._step(arrays)
            except CallFailed as failure:
                raise instance.record(failure) from None

    def run(self, calls: Calls) -> list[Any]:
        """Makes successive calls and gives their results. All are checked before any runs."""
        return [call.results() for call in self.run_flat(calls)]

    def run_flat(self, calls: Calls) -> list[BoundCall]:
        """As `run`, with each call's tensors in the order of the signature's ports."""
        calls = _listed(calls)
        bound = self._bind(calls)
        if any(port.mutated for port in self.signature.inputs):  # one call may feed the next
            return [self._call_flat(as_arguments(call), {}) for call in calls]
        with self._instance.valid_state() as state:
            self._runner.run(self._number, state, [call.arrays for call in bound])
        return bound

    def record(self, calls: Calls) -> list[RecordedCall]:
        """Makes successive calls on copies of their arguments, and keeps what went in and out."""
        bound = self._bind(_listed(calls))
        given = [[array.copy() for array in call.arrays] for call in bound]
        for call in bound:
            call.inputs = [array.copy() for array in call.inputs]
        with self._instance.valid_state() as state:
            self._runner.run(self._number, state, [call.arrays for call in bound])
        inputs = len(self.signature.inputs)
        return [
            RecordedCall(self._number, before[:inputs], [*call.arrays[:inputs], *call.results_in_c])
            for before, call in zip(given, bound, strict=True)
        ]

    def benchmark(self, calls: Calls) -> Timing:
        """The mean cost of these calls, from the present state, which stays as it is."""
        return self._measure(self._runner.benchmark, calls)

    def profile(self, calls: Calls) -> list[Timing]:
        """As `benchmark`, for each of `report.kernels`."""
        return self._measure(self._runner.profile, calls)

    def _measure(self, measure: Callable[[int, Array, Sequence[Call]], Cost], calls: Calls) -> Cost:
        arrays = [call.arrays for call in self._bind(_listed(calls))]
        if not arrays:
            raise RushlightError("A benchmark needs at least one call.")
        with self._instance.valid_state() as state:
            copy = state.copy()
        try:
            return measure(self._number, copy, arrays)
        except CallFailed as failure:
            raise failure.interruption or failure from None

    def _bind(self, calls: Calls) -> list[BoundCall]:
        bound = []
        for number, call in enumerate(calls):
            try:
                bound.append(BoundCall(self.signature, as_arguments(call), {}))
            except RushlightError as error:
                raise RushlightError(f"Call {number}: {error}") from None
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelMethod, (self._instance, self._number)


class UnknownMethod(RushlightError, KeyError):
    """`Model.methods` has no such name. It is a `KeyError` too, as a mapping's errors are."""

    __str__ = RushlightError.__str__  # that of KeyError adds quotes


class _Methods(dict[str, ModelMethod]):
    def __missing__(self, name: str) -> ModelMethod:
        raise UnknownMethod(f"This model has no method {name!r}. It has: {', '.join(self)}.")


def _listed(calls: Calls) -> list[Any]:
    try:
        iterator = iter(calls)
    except TypeError:
        iterator = None
    if iterator is None or isinstance(calls, str | Mapping):
        raise RushlightError(
            "Calls are a list with the arguments of each, as in [(x,), (y,)], "
            f"and this is a {type(calls).__name__}."
        )
    return list(iterator)


def as_arguments(call: Any) -> Sequence[Any]:
    return call if isinstance(call, tuple | list) else (call,)


class Model:
    """A compiled model with its state. Get one from `rushlight.compile` or `rushlight.load`."""

    def __init__(self, instance: Instance) -> None:
        if not isinstance(instance, Instance):
            raise RushlightError("Get a Model from rushlight.compile or rushlight.load.")
        self._instance = instance
        self.manifest = instance.runner.bundle.manifest
        self.methods: Mapping[str, ModelMethod] = _Methods(
            (signature.name, ModelMethod(instance, number))
            for number, signature in enumerate(self.manifest.signatures)
        )
        only = next(iter(self.methods.values())) if len(self.methods) == 1 else None
        self._default = self.methods.get("forward", only)

    @property
    def report(self) -> Report:
        """The memory that the model needs, its steps and its copies. Print it for a summary."""
        return self.manifest.report

    @property
    def default_method(self) -> ModelMethod:
        """`forward`, or the only method."""
        if self._default is None:
            listed = ", ".join(f"model.methods[{name!r}]" for name in self.methods)
            raise RushlightError(f"This model has no forward. Call one of its methods: {listed}.")
        return self._default

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Makes one call. It returns tensors for tensors, and arrays for arrays."""
        return (self._default or self.default_method).call(args, kwargs)

    def run(self, calls: Calls) -> list[Any]:
        """Makes successive calls, one for each tuple of arguments, and returns their results."""
        return self.default_method.run(calls)

    def benchmark(self, calls: Calls) -> Timing:
        """The mean cost of a call, measured inside C. The state stays as it is."""
        return self.default_method.benchmark(calls)

    def reset(self) -> None:
        """Gives the state its initial value."""
        self._instance.reset()

    def state_dict(self) -> dict[str, Array]:
        """Copies of the mutated buffers, with their PyTorch names, shapes and types."""
        with self._instance.valid_state() as state:
            return read_state(self.manifest.states, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets every mutated buffer from arrays or tensors. On an error, nothing changes."""
        with self._instance.lock:
            write_state(self.manifest.states, self._instance.state, state)
            self._instance.needs_reset = False

    def clone(self) -> "Model":
        """A model with the same code and weights, and its own copy of the state."""
        return Model(self._instance.clone())

    def __copy__(self) -> "Model":
        return self.clone()

    def __deepcopy__(self, memo: object) -> "Model":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._instance,)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        selftest: Calls | Mapping[str, Calls] | None = None,
        prebuilt: bool = False,
    ) -> None:
        """Writes a folder that stands alone. A model loaded from it starts at the initial state.

        `selftest` is a list of calls, which the C function `NAME_selftest` then replays and checks
        on the device. For several methods it is a dict by their names, which run in that order.
        `prebuilt` adds this platform's shared library, so that `load` needs no compiler there.
        """
        destination, bundle = checked_path(path, "save"), self._instance.runner.bundle
        if selftest is not None:
            bundle = with_selftest(bundle, self._recorded(selftest))
        if prebuilt:
            bundle = with_libraries(bundle)
        folder.save(bundle, destination)

    def _recorded(self, calls: Calls | Mapping[str, Calls]) -> list[RecordedCall]:
        """Makes the calls from the initial state, on a copy of the model."""
        if not self.manifest.functions:
            raise RushlightError(
                "selftest adds a C function, and this model has no C. Choose a C target, or vela."
            )
        fresh = Model(Instance(self._instance.runner))
        named = calls if isinstance(calls, Mapping) else {self.default_method.signature.name: calls}
        made = [each for name, own in named.items() for each in fresh.methods[name].record(own)]
        if not made:
            raise RushlightError("selftest needs at least one call.")
        return made

    def __repr__(self) -> str:
        methods = ", ".join(self.methods)
        return f"<rushlight.Model {self.manifest.name} for {self.manifest.target}: {methods}>"
