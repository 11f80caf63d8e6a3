"""Runs a model as a shared library in this process. Calls release the GIL."""

import ctypes
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_void_p
from functools import cached_property
from itertools import product

import numpy as np

from rushlight.bundle.contents import OpenFile
from rushlight.bundle.manifest import Bundle, Status
from rushlight.ir.state_format import ALIGNMENT
from rushlight.ir.types import Array
from rushlight.runtime.build.entry_points import PROFILING
from rushlight.runtime.host import signals
from rushlight.runtime.host.delegate import Delegate
from rushlight.runtime.host.library import open_built, open_prebuilt
from rushlight.runtime.runner import Call, CallFailed, Runner, Timing, aligned_bytes
from rushlight.targets import Target

_CONTEXT_BYTES = 256
_BENCHMARK_SECONDS = 0.25
_FEWEST_REPEATS = 3


def _addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]


class HostRunner(Runner):
    def __init__(self, bundle: Bundle, target: Target) -> None:
        super().__init__(bundle)
        self._target = target
        self._library = open_prebuilt(bundle, target) or open_built(bundle, target)
        self._context = aligned_bytes(_CONTEXT_BYTES)
        if bundle.manifest.weights_file:
            file = bundle.files[bundle.manifest.weights_file]
            assert isinstance(file, OpenFile)
            self._weights = np.frombuffer(file.mapped(), np.uint8)
            addresses = map(c_void_p, _addresses(self._context, self._weights))
            self._library.rl_describe_weights(*addresses, ctypes.c_uint64(file.size))
        self._delegate = Delegate(bundle) if bundle.manifest.tosa_files else None
        if self._delegate:
            context = c_void_p(self._context.ctypes.data)
            self._library.rl_describe_delegate(context, self._delegate.hook)
        if bundle.manifest.pool_file:
            self._open_pool()

    def _open_pool(self) -> None:
        """Its threads start with the first call that needs them, and end with the runner."""
        context = self._context.ctypes.data_as(c_void_p)  # which keeps the array alive
        if self._library.rl_open_pool(context, self.bundle.manifest.threads):
            raise MemoryError
        # At exit, a daemon thread may still be inside a call.
        weakref.finalize(self, self._library.rl_close_pool, context).atexit = False

    @cached_property
    def _profiled(self) -> ctypes.CDLL:
        return open_built(self.bundle, self._target, PROFILING)

    def _scratch(self) -> Array:
        """New scratch, with room for the site of a failure, and below it for a count of trips."""
        size = max(self.bundle.manifest.report.scratch_bytes, ALIGNMENT)
        return aligned_bytes(ALIGNMENT + size)[ALIGNMENT:]

    def _fail(self, library: ctypes.CDLL, status: int, scratch: Array) -> CallFailed:
        if status >= signals.INTERRUPTED:
            kind = Status.OK if status == signals.INTERRUPTED else Status.ERROR_NEEDS_RESET
            return CallFailed("The call was interrupted.", kind, signals.take_exception(library))
        failure = self.failure(status, int(scratch[:4].view(np.int32)[0]))
        cause = self._delegate.take_error() if self._delegate else None
        if isinstance(cause, Exception):
            return CallFailed(f"{cause}\n{failure}", failure.status)
        return CallFailed(str(failure), failure.status, cause)

    def reset(self, state: Array) -> None:
        if status := self._library.rl_reset((c_void_p * 2)(*_addresses(self._context, state))):
            raise self.failure(status, -1)

    def stepper(self, method: int, state: Array) -> Callable[[Call], None]:
        signature, scratch = self.bundle.manifest.signatures[method], self._scratch()
        length = 3 + len(signature.inputs) + len(signature.outputs)
        words = (c_void_p * (3 + length))(
            method, object.__basicsize__, length, *_addresses(self._context, state, scratch)
        )
        function = self._library.rl_call

        def step(call: Call) -> None:
            words[6:] = [*map(id, call)]
            if status := function(words):
                raise self._fail(self._library, status, scratch)

        return step

    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        self._batch(self._library, method, state, calls)()

    def _batch(
        self, library: ctypes.CDLL, method: int, state: Array, calls: Sequence[Call]
    ) -> Callable[[], float]:
        """A function that makes all the calls without leaving C, and gives the time they took."""
        scratch, elapsed = self._scratch(), ctypes.c_double()
        fixed = _addresses(self._context, state, scratch)
        frames = np.array([[*fixed, *_addresses(*call)] for call in calls], np.uintp)
        sizes = [ctypes.c_size_t(size) for size in (len(frames), frames.shape[-1])]

        def run() -> float:
            pointer = c_void_p(frames.ctypes.data)
            if status := library.rl_run(method, pointer, *sizes, ctypes.byref(elapsed)):
                raise self._fail(library, status, scratch)
            return elapsed.value

        return run

    def _repeats(
        self, library: ctypes.CDLL, method: int, state: Array, calls: Sequence[Call]
    ) -> Iterator[Callable[[], float]]:
        """Yields the batch again and again, each time from the same state and inputs."""
        if self._delegate:
            raise self._untimed()
        inputs, trial = self.bundle.manifest.signatures[method].inputs, aligned_bytes(state.size)
        mutated = [slot for slot, port in enumerate(inputs) if port.mutated]
        own = [[*call[: len(inputs)], *calls[0][len(inputs) :]] for call in calls]
        for call, slot in product(own, mutated):
            call[slot] = call[slot].copy()
        run = self._batch(library, method, trial, own)
        deadline, repeats = time.perf_counter() + _BENCHMARK_SECONDS, 0
        while repeats < _FEWEST_REPEATS or time.perf_counter() < deadline:
            trial[...] = state
            for number, slot in product(range(len(calls)), mutated):
                own[number][slot][...] = calls[number][slot]
            yield run
            repeats += 1

    def benchmark(self, method: int, state: Array, calls: Sequence[Call]) -> Timing:
        fastest = min(run() for run in self._repeats(self._library, method, state, calls))
        return Timing(microseconds=fastest / len(calls))

    def profile(self, method: int, state: Array, calls: Sequence[Call]) -> list[Timing]:
        best = np.full(len(self.bundle.manifest.report.kernels), np.inf)
        self._profiled.rl_clock_cost.restype = ctypes.c_double
        clock = min(self._profiled.rl_clock_cost() for _ in range(10))
        for run in self._repeats(self._profiled, method, state, calls):
            slots = np.zeros((len(best) + 1, 2))  # the time and the count of each step
            self._profiled.rl_profile_into(c_void_p(slots.ctypes.data))
            run()
            best = np.minimum(best, slots[1:, 0])
        net = np.maximum(best - clock * slots[1:, 1], 0) / len(calls)
        runs = slots[1:, 1] / len(calls)
        return [Timing(float(time), runs=float(n)) for time, n in zip(net, runs, strict=True)]
