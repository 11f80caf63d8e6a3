"""Runs a model's WebAssembly under wasmtime. Each batch of calls copies the state in and out."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, compress

import numpy as np

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle
from rushlight.c.emit.javascript import padded
from rushlight.errors import RushlightError, missing_extra
from rushlight.ir.types import Array
from rushlight.runtime.runner import Call, CannotRun, Runner
from rushlight.runtime.settings import EMULATOR_TIMEOUT, emulator_seconds
from rushlight.runtime.wasm.linking import module_file

_PAGE_BYTES = 1 << 16


class WasmRunner(Runner):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._lock = threading.Lock()

    @cached_property
    def _instance(self) -> "_Instance":
        return _Instance(self.bundle)

    def reset(self, state: Array) -> None:
        with self._lock:
            instance = self._instance
            name = f"{self.bundle.manifest.name}_reset"
            if status := self._call(name, [instance.context, instance.state]):
                raise self.failure(status, -1)
            state[...] = instance.view(instance.state, state)

    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        with self._lock:
            instance = self._instance
            instance.view(instance.state, state)[...] = state
            for call in calls:
                if status := self._step(method, call):
                    state[...] = instance.view(instance.state, state)
                    site = instance.view(instance.scratch, np.zeros((), np.int32))
                    raise self.failure(status, int(site))
            state[...] = instance.view(instance.state, state)

    def _step(self, method: int, call: Call) -> int:
        instance, manifest = self._instance, self.bundle.manifest
        signature, places = manifest.signatures[method], instance.places[method]
        sizes, inputs = len(signature.sizes), len(signature.inputs)
        for array, place in zip(call[:inputs], places, strict=False):
            instance.view(place, array)[...] = array
        fixed = instance.context, instance.state, instance.scratch
        passed = [*fixed, *map(int, call[:sizes]), *places[sizes:]]
        status = self._call(manifest.functions[method], passed)
        for array, place in compress(zip(call, places, strict=True), signature.written):
            array[...] = instance.view(place, array)
        return status

    def _call(self, function: str, arguments: Sequence[int]) -> int:
        try:
            return self._instance.call(function, arguments)
        except RushlightError:
            del self._instance  # a trap leaves the C's stack pointer wherever it was
            raise

    def _untimed(self) -> RushlightError:
        return RushlightError(
            "The speed of WebAssembly depends on its engine, so time the saved module in Node or "
            "a browser."
        )


class _Instance:
    """The module with its memory, and the address of each thing in that."""

    def __init__(self, bundle: Bundle) -> None:
        try:
            import wasmtime
        except ImportError:
            raise CannotRun(missing_extra("Running WebAssembly", "wasm")) from None
        manifest, report, config = bundle.manifest, bundle.manifest.report, wasmtime.Config()
        config.epoch_interruption = True
        config.parallel_compilation = False  # whose threads a forked process would wait for
        self._engine, self._trap = wasmtime.Engine(config), wasmtime.Trap
        self._store = store = wasmtime.Store(self._engine)
        module = wasmtime.Module(self._engine, bytes_of(bundle.files[module_file(manifest)]))
        if needed := ", ".join(str(each.name) for each in module.imports):
            raise RushlightError(
                f"A custom kernel needs the operating system, for {needed}, and the WebAssembly "
                "has none. Remove its use of files, clocks and standard output."
            )
        self._exports = wasmtime.Instance(store, module, []).exports(store)
        memory = self._exports["memory"]
        assert isinstance(memory, wasmtime.Memory)
        self._memory = memory
        self.call("_initialize", ())

        blob = bytes_of(bundle.files[manifest.weights_file]) if manifest.weights_file else b""
        context = struct.Struct("<I4xQ48x")  # the weights and their size, then hooks that stay null
        self.context, self.state, self.scratch, weights = self._allocate(
            [context.size, report.state_bytes, report.scratch_bytes, len(blob)]
        )
        self.places = [
            self._allocate([port.type.nbytes for port in each.ports])
            for each in manifest.signatures
        ]
        for address, data in ((weights, blob), (self.context, context.pack(weights, len(blob)))):
            array = np.frombuffer(data, np.uint8)
            self.view(address, array)[...] = array

    def _allocate(self, sizes: Sequence[int]) -> list[int]:
        *offsets, total = accumulate(map(padded, sizes), initial=0)
        if self._memory.data_len(self._store) + total >= 1 << 32:
            raise RushlightError("The model needs more than the 4 GiB that WebAssembly has.")
        start = self._memory.grow(self._store, -(-total // _PAGE_BYTES)) * _PAGE_BYTES
        return [start + offset for offset in offsets]

    def view(self, address: int, like: Array) -> Array:
        start = ctypes.addressof(self._memory.data_ptr(self._store).contents) + address
        data = (ctypes.c_char * like.nbytes).from_address(start)
        return np.ndarray(like.shape, like.dtype, memoryview(data))

    def call(self, name: str, arguments: Sequence[int]) -> int:
        function, seconds = self._exports[name], emulator_seconds()
        assert callable(function)
        self._store.set_epoch_deadline(1)
        alarm = threading.Timer(seconds, self._engine.increment_epoch)
        alarm.start()
        try:
            return int(function(self._store, *arguments) or 0)
        except self._trap as trap:
            problem, fix = (
                f"trapped: {trap.message.splitlines()[-1].strip()}",
                "Check the C of any custom operator",
            )
            if trap.trap_code and trap.trap_code.name == "INTERRUPT":
                problem = f"had not ended after {seconds:g} seconds, so a loop may be endless"
                fix = f"To wait longer, set {EMULATOR_TIMEOUT} in seconds"
            raise RushlightError(
                f"A call {problem}. The state is as it was before this run. {fix}."
            ) from None
        finally:
            alarm.cancel()
