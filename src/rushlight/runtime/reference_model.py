"""Runs TOSA files on Arm's reference model, and checks what that does not."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import IO

import numpy as np

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle
from rushlight.bundle.tosa import TosaFile
from rushlight.errors import RushlightError, missing_extra, reporting_os_errors
from rushlight.ir.types import Array
from rushlight.runtime.settings import positive_number

TIME_LIMIT = "RUSHLIGHT_TOSA_SECONDS"
_DEFAULT_SECONDS = 300.0
_LONGEST_COMPLAINT = 600


class ReferenceModel:
    """Keeps one child process for the files of a bundle. Threads take turns."""

    def __init__(self, bundle: Bundle) -> None:
        if importlib.util.find_spec("tosa_tools") is None:
            raise missing_extra("Running TOSA", "tosa")
        self._bundle, self._lock = bundle, threading.Lock()
        self._child: _Child | None = None

    def run(self, file: TosaFile, inputs: Sequence[Array]) -> list[Array]:
        """The reference model would take an input of another type, if it had the same size."""
        given = [(array.dtype, array.shape) for array in inputs]
        assert given == [(port.type.dtype, port.shape) for port in file.inputs]
        if not file.outputs:
            return []
        with self._lock:
            # A child that was not heard out, or that belongs to a forked parent, is not used again.
            child, self._child = self._child, None
            if child is None or child.owner != os.getpid() or child.process.poll() is not None:
                with reporting_os_errors("Cannot start the reference model"):
                    child = _Child()
            try:
                verdict, outputs = child.ask(file.path, self._unsent(file, child), inputs)
            except BaseException:
                child.end()
                raise
            complaint, self._child = child.complaint(), child
        if verdict == "TOSA_UNPREDICTABLE":
            raise RushlightError(
                f"{file.path} did something that TOSA leaves undefined, such as an int32 sum that "
                f"overflows. The reference model says: {complaint}"
            )
        if verdict != "TOSA_VALID" or [*map(len, outputs)] != [p.type.nbytes for p in file.outputs]:
            raise RushlightError(f"The reference model rejects {file.path}: {complaint or verdict}")
        pairs = zip(outputs, file.outputs, strict=True)
        return [np.frombuffer(data, port.dtype).reshape(port.shape) for data, port in pairs]

    def _unsent(self, file: TosaFile, child: "_Child") -> bytes:
        return b"" if file.path in child.has else bytes_of(self._bundle.files[file.path])


class _Child:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.has: set[str] = set()
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        worker = Path(__file__).with_name("reference_worker.py")
        # With no PATH, the reference model finds no debugger to start when it fails.
        environment = {**os.environ, "PATH": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(worker), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _end, self.process, self.owner, self._log)

    def ask(self, path: str, contents: bytes, inputs: Sequence[Array]) -> tuple[str, list[bytes]]:
        seconds = positive_number(TIME_LIMIT, _DEFAULT_SECONDS)
        try:
            self._connection.send((path, contents, list(inputs), seconds))
            reply: tuple[str, list[bytes]] = self._connection.recv()
        except (EOFError, ConnectionError):
            if (code := self.process.wait()) == -signal.SIGALRM:
                raise RushlightError(
                    f"The reference model did not finish {path} in {seconds:g} seconds. "
                    f"To allow more, set {TIME_LIMIT}."
                ) from None
            message = f"The reference model crashed on {path} with code {code}: {self.complaint()}"
            raise RushlightError(message) from None
        self.has.add(path)
        return reply

    def complaint(self) -> str:
        """What it has printed since it was last asked."""
        self._log.seek(0)
        printed = self._log.read(_LONGEST_COMPLAINT).decode(errors="replace")
        self._log.truncate(0)
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", printed).split())


def _end(process: subprocess.Popen[bytes], owner: int, log: IO[bytes]) -> None:
    if owner == os.getpid():
        process.kill()
        process.wait()
    log.close()
