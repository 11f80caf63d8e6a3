"""Runs a model under QEMU. Each batch of calls starts the emulator once, and passes files."""

import os
import shutil
import signal
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np

from rushlight.bundle.contents import chunks_of
from rushlight.bundle.manifest import Bundle
from rushlight.errors import RushlightError
from rushlight.ir.types import Array, round_up
from rushlight.runtime.build.entry_points import PROFILING
from rushlight.runtime.qemu.linking import Exit, link
from rushlight.runtime.runner import (
    Call,
    CallFailed,
    CannotRun,
    Runner,
    Timing,
    keeping_temporarily,
)
from rushlight.runtime.settings import EMULATOR_TIMEOUT, emulator_seconds
from rushlight.runtime.tosa.reference_model import ReferenceModel
from rushlight.targets.boards import Cross

_SHOWN_LINES = 3
_RESET = -1
_CLOCK_SHIFT = 7
"""Each instruction takes 2 to this power of the board's nanoseconds, so clocks count them."""
_BOARD_OPTIONS = (
    "-display none -serial none -monitor none -nic none -semihosting-config enable=on,target=native"
    f" -icount shift={_CLOCK_SHIFT},align=off,sleep=off -kernel"
)
_OUTCOME = struct.Struct("<iiQ")
_FAULTS: dict[int, str] = {
    Exit.FAULT: "a fault, at an invalid instruction or a trap",
    Exit.ACCESS_FAULT: "a fault, at an invalid address",
    Exit.ALIGNMENT_FAULT: "a fault, at a misaligned address",
    Exit.FILES: "a failure to read or write its temporary files",
}


@dataclass(frozen=True)
class _Response:
    arguments: list[list[bytes]]
    """The inputs and outputs of each call that was made, as they were after it."""
    ticks: list[int]
    state: Array
    profile: Array
    """The ticks and the runs of each step, then of an empty one."""
    failure: CallFailed | None


class QemuRunner(Runner):
    def __init__(self, bundle: Bundle, cross: Cross) -> None:
        super().__init__(bundle)
        self._cross = cross

    @cached_property
    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self.bundle)

    @cached_property
    def _initial_state(self) -> Array:
        blank = np.zeros(self.bundle.manifest.report.state_bytes, np.uint8)
        return self._succeed(_RESET, blank, [[]]).state

    def reset(self, state: Array) -> None:
        state[...] = self._initial_state

    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        if not calls:
            return
        if self.bundle.manifest.tosa_files and len(calls) > 1:
            for call in calls:
                self.run(method, state, [call])
            return
        response = self._exchange(method, state, calls)
        written = self.bundle.manifest.signatures[method].written
        for call, results in zip(calls, response.arguments, strict=False):
            for array, data, is_written in zip(call, results, written, strict=True):
                if is_written:
                    array[...] = np.frombuffer(data, array.dtype, array.size).reshape(array.shape)
        state[...] = response.state
        if response.failure:
            raise response.failure

    def benchmark(self, method: int, state: Array, calls: Sequence[Call]) -> Timing:
        per_tick = self._instructions_per_tick()
        ticks = np.array(self._succeed(method, state, calls).ticks)
        return Timing(instructions=float(np.rint(ticks * per_tick).mean()))

    def profile(self, method: int, state: Array, calls: Sequence[Call]) -> list[Timing]:
        per_tick = self._instructions_per_tick()
        *steps, (overhead, _) = self._succeed(method, state, calls, PROFILING).profile.tolist()
        return [
            Timing(
                instructions=max(ticks - runs * overhead, 0) * per_tick / len(calls),
                runs=runs / len(calls),
            )
            for ticks, runs in steps
        ]

    def _instructions_per_tick(self) -> float:
        if not self._cross.board or self.bundle.manifest.tosa_files:
            raise self._untimed()
        return 1000 / (self._cross.board.megahertz << _CLOCK_SHIFT)

    def _succeed(
        self, method: int, state: Array, calls: Sequence[Call], flags: Sequence[str] = ()
    ) -> _Response:
        response = self._exchange(method, state, calls, flags)
        if response.failure:
            raise response.failure
        return response

    # ---- The files, which harness.c describes ----

    def _exchange(
        self, method: int, state: Array, calls: Sequence[Call], flags: Sequence[str] = ()
    ) -> _Response:
        command = self._command(flags)
        signature = self.bundle.manifest.signatures[method]
        ports = () if method == _RESET else signature.ports
        sizes = [port.type.nbytes for port in ports]
        with keeping_temporarily("the emulator's files"), TemporaryDirectory() as name:
            folder, answers = Path(name), list[bytes]()
            while True:
                with (folder / "request").open("wb") as request:
                    self._write(request, method, state, sizes, calls, answers)
                self._emulate(command, folder, _OUTCOME.size + sum(sizes))
                with (folder / "response").open("rb") as response:
                    if (answer := self._answer(response)) is None:
                        response.seek(0)
                        return self._read(response, state.size, sizes, len(calls))
                answers.append(answer)

    def _answer(self, response: BinaryIO) -> bytes | None:
        """The outputs of the partition at which the call stopped, if it did."""
        if not (files := self.bundle.manifest.tosa_files):
            return None
        status, number, _ = _OUTCOME.unpack(response.read(_OUTCOME.size))
        if status >= 0:
            return None
        given = [
            np.frombuffer(response.read(port.type.nbytes), port.dtype).reshape(port.shape)
            for port in files[number].inputs
        ]
        return b"".join(each.tobytes() for each in self._reference.run(files[number], given))

    def _write(
        self,
        file: BinaryIO,
        method: int,
        state: Array,
        sizes: list[int],
        calls: Sequence[Call],
        answers: Sequence[bytes],
    ) -> None:
        manifest = self.bundle.manifest
        inputs = 0 if method == _RESET else len(manifest.signatures[method].inputs)
        weights = self.bundle.files[manifest.weights_file] if manifest.weights_file else b""
        weight_bytes = manifest.report.weight_bytes if manifest.weights_file else 0
        header = [method, len(calls), inputs, len(sizes), weight_bytes]
        ports: list[int] = []
        for each in manifest.tosa_files:
            ports += (len(each.inputs), len(each.outputs))
            ports += (port.type.nbytes for port in (*each.inputs, *each.outputs))
        header += (len(manifest.report.kernels), len(answers), len(ports))
        file.write(np.array([*header, *sizes, *ports]).astype("<u4").data)
        file.writelines(chunks_of(weights))
        file.write(state.tobytes().ljust(_size_in_c(state.size), b"\0"))
        given = (pair for call in calls for pair in zip(call[:inputs], sizes, strict=False))
        file.writelines(array.tobytes().ljust(size, b"\0") for array, size in given)
        file.writelines(answers)

    def _read(self, file: BinaryIO, state_bytes: int, sizes: list[int], calls: int) -> _Response:
        arguments: list[list[bytes]] = []
        ticks, failure = [], None
        while len(arguments) < calls and not failure:
            status, site, elapsed = _OUTCOME.unpack(file.read(_OUTCOME.size))
            arguments.append([file.read(size) for size in sizes])
            ticks.append(elapsed)
            failure = self.failure(status, site) if status else None
        state = np.frombuffer(file.read(_size_in_c(state_bytes)), np.uint8)[:state_bytes]
        profile = np.frombuffer(file.read(), "<u8").reshape(-1, 2)[1:]
        return _Response(arguments, ticks, state, profile, failure)

    # ---- The emulator ----

    def _command(self, flags: Sequence[str]) -> list[str]:
        cross, report = self._cross, self.bundle.manifest.report
        emulator = shutil.which(cross.emulator)
        if not emulator:
            raise CannotRun(
                f"Running code for {self.bundle.manifest.target} on this machine needs "
                f"{cross.emulator}. Install it with: sudo apt-get install {cross.package}"
            )
        least = report.weight_bytes + report.state_bytes + report.scratch_bytes
        if (
            cross.board
            and least + (report.image.code_bytes if report.image else 0) > cross.board.memory_bytes
        ):
            raise self._too_large()
        image = link(self.bundle, cross, flags)
        board = cross.board
        options = ["-M", board.name, *board.options, *_BOARD_OPTIONS.split()] if board else []
        return [os.path.abspath(emulator), *options, str(image)]

    def _emulate(self, command: list[str], folder: Path, bytes_per_call: int) -> None:
        """Runs QEMU to its end, unless no call finishes within one timeout."""
        timeout, response, answered = emulator_seconds(), folder / "response", 0
        response.touch()
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=folder, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE
        ) as process:
            try:
                while (stderr := _stderr_on_exit(process, timeout)) is None:
                    if answered == (answered := response.stat().st_size):
                        raise RushlightError(
                            f"Call {answered // bytes_per_call} had not ended after {timeout:g} "
                            "seconds in the emulator, so a loop may be endless. The state is as "
                            f"it was before this run. To wait longer, set {EMULATOR_TIMEOUT}."
                        )
            finally:
                process.kill()
        if process.returncode == Exit.MEMORY:
            raise self._too_large()
        if code := process.returncode:
            ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise RushlightError(
                f"Call {response.stat().st_size // bytes_per_call} stopped the emulator with "
                f"{_FAULTS.get(code) or f'a fault ({ending}). {stderr}'.rstrip('. ')}.\n"
                "The state is as it was before this run. Check the C of any custom operator."
            )

    def _too_large(self) -> CannotRun:
        board, report = self._cross.board, self.bundle.manifest.report
        room = f"the {board.memory_bytes:,} bytes of {board.name}" if board else "memory"
        return CannotRun(
            f"The model is too large to emulate: its weights ({report.weight_bytes:,} bytes), "
            f"state ({report.state_bytes:,}), scratch ({report.scratch_bytes:,}), code and "
            f"arguments do not fit in {room}. It can still be saved. Test it on the target c."
        )


def _size_in_c(state_bytes: int) -> int:
    """The size of the state's C type, which is padded to its alignment and never empty."""
    return round_up(max(state_bytes, 1), 16)


def _stderr_on_exit(process: "subprocess.Popen[bytes]", timeout: float) -> str | None:
    """The first lines that the process printed, or None if it is still running by then."""
    try:
        stderr = process.communicate(timeout=timeout)[1]
    except subprocess.TimeoutExpired:
        return None
    return " ".join(stderr.decode(errors="replace").splitlines()[:_SHOWN_LINES])
