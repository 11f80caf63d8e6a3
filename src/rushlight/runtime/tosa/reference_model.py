"""Runs one TOSA file at a time on Arm's reference model, in a child process."""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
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
_SHOWN_BYTES = 600


class ReferenceModel:
    """Keeps one child process for the files of a bundle. Threads take turns."""

    def __init__(self, bundle: Bundle) -> None:
        if importlib.util.find_spec("tosa_tools") is None:
            raise missing_extra("Running TOSA", "tosa")
        self._bundle, self._lock = bundle, threading.Lock()
        self._worker: _Worker | None = None

    def run(self, file: TosaFile, inputs: Sequence[Array]) -> list[Array]:
        """The file's outputs. Input types are checked here, since the model checks only sizes."""
        given = [(array.dtype, array.shape) for array in inputs]
        assert given == [(port.type.dtype, port.shape) for port in file.inputs]
        if not file.outputs:
            return []
        with self._lock:
            # A worker is not reused after an interruption, or by a process forked from its owner.
            worker, self._worker = self._worker, None
            if worker is None or worker.owner != os.getpid() or worker.process.poll() is not None:
                with reporting_os_errors("Cannot start the reference model"):
                    worker = _Worker()
            try:
                status, outputs = worker.run(file.path, self._unsent(file, worker), inputs)
            except BaseException:
                worker.end()
                raise
            log, self._worker = worker.read_log(), worker
        if status == "TOSA_UNPREDICTABLE":
            raise RushlightError(
                f"{file.path} did something that TOSA leaves undefined, such as an int32 sum that "
                f"overflows. The reference model says: {log}"
            )
        if status != "TOSA_VALID" or [*map(len, outputs)] != [p.type.nbytes for p in file.outputs]:
            raise RushlightError(f"The reference model rejects {file.path}: {log or status}")
        pairs = zip(outputs, file.outputs, strict=True)
        return [np.frombuffer(data, port.dtype).reshape(port.shape) for data, port in pairs]

    def _unsent(self, file: TosaFile, worker: "_Worker") -> bytes:
        return b"" if file.path in worker.sent_files else bytes_of(self._bundle.files[file.path])


class _Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.sent_files: set[str] = set()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        script = Path(__file__).with_name("worker.py")
        # With no PATH, the reference model finds no debugger to start when it fails.
        environment = {**os.environ, "PATH": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # so that Ctrl-C reaches only us, where there are sessions
        )
        self.end = weakref.finalize(self, _end, self.process, self.owner, self._log)

    def run(self, path: str, contents: bytes, inputs: Sequence[Array]) -> tuple[str, list[bytes]]:
        seconds = positive_number(TIME_LIMIT, _DEFAULT_SECONDS)
        requests, replies, began = self.process.stdin, self.process.stdout, time.monotonic()
        assert requests and replies
        try:
            pickle.dump((path, contents, list(inputs), seconds), requests)
            requests.flush()
            reply: tuple[str, list[bytes]] = pickle.load(replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = self.process.wait()
            if time.monotonic() - began >= seconds:
                raise RushlightError(
                    f"The reference model did not finish {path} in {seconds:g} seconds. "
                    f"To allow more, set {TIME_LIMIT}."
                ) from None
            message = f"The reference model crashed on {path} with code {code}: {self.read_log()}"
            raise RushlightError(message) from None
        self.sent_files.add(path)
        return reply

    def read_log(self) -> str:
        """What the worker has printed since this was last called."""
        self._log.seek(0)
        printed = self._log.read(_SHOWN_BYTES).decode(errors="replace")
        self._log.truncate(0)
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", printed).split())


def _end(process: subprocess.Popen[bytes], owner: int, log: IO[bytes]) -> None:
    if owner == os.getpid():
        process.kill()
        process.communicate()
    log.close()
