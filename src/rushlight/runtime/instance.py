"""The state that the methods of one model share, and whether it is fit to use."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rushlight.bundle.contents import bytes_of
from rushlight.bundle.manifest import Bundle, Manifest, Status
from rushlight.errors import RushlightError
from rushlight.ir.types import Array
from rushlight.runtime.runner import CallFailed, CannotRun, Runner, aligned_bytes
from rushlight.runtime.selection import runner_for


class Instance:
    """One copy of a model's state, with its runner. Hold `lock` to use the state."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.state = aligned_bytes(runner.bundle.manifest.report.state_bytes)
        self.lock = threading.Lock()
        self.needs_reset = False
        self._reset_error = ""
        try:
            self.reset()
        except CannotRun as error:  # saving the model and reading its report need no emulator
            self.needs_reset, self._reset_error = True, str(error)

    def reset(self) -> None:
        with self.lock:
            self.runner.reset(self.state)
            self.needs_reset, self._reset_error = False, ""

    @contextmanager
    def valid_state(self) -> Iterator[Array]:
        """Locks the state and gives it, unless a failed call left it partly written."""
        with self.lock:
            if self.needs_reset:
                raise self.invalid_state_error()
            try:
                yield self.state
            except CallFailed as failure:
                raise self.record(failure) from None

    def invalid_state_error(self) -> RushlightError:
        if self._reset_error:
            return CannotRun(self._reset_error)
        return RushlightError(
            "An earlier call failed or was interrupted after it had begun to write the state. "
            "Call reset() or load_state_dict() first."
        )

    def record(self, failure: CallFailed) -> BaseException:
        """Notes whether the state survived a failed call, and returns the exception to raise."""
        self.needs_reset = failure.status is Status.ERROR_NEEDS_RESET and self.state.size > 0
        return failure.interruption or failure

    def clone(self) -> "Instance":
        return _resumed(self.runner, *self._snapshot())

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what a saved folder does, and the state. It needs no torch to load."""
        bundle = self.runner.bundle
        files = {name: bytes_of(contents) for name, contents in bundle.files.items()}
        return _unpickled, (json.dumps(bundle.manifest.to_json()), files, *self._snapshot())

    def _snapshot(self) -> tuple[bytes | None, bool]:
        with self.lock:
            never_set = self.needs_reset and self._reset_error
            return None if never_set else self.state.tobytes(), self.needs_reset


def _resumed(runner: Runner, state: bytes | None, needs_reset: bool) -> Instance:
    instance = Instance(runner)
    if state is not None:
        instance.state.data[:], instance.needs_reset = state, needs_reset
    return instance


def _unpickled(
    manifest: str, files: dict[str, bytes], state: bytes | None, needs_reset: bool
) -> Instance:
    bundle = Bundle(Manifest.from_json(json.loads(manifest)), files)
    return _resumed(runner_for(bundle), state, needs_reset)
