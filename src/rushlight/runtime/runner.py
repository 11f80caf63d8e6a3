"""The interface of the runners, which execute a bundle. State is always one array of bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from rushlight.bundle.manifest import STATUS_MEANINGS, Bundle, Status
from rushlight.errors import RushlightError, describe, reporting_os_errors
from rushlight.ir.state_format import ALIGNMENT
from rushlight.ir.types import Array

Call = Sequence[Array]
"""A method's inputs, then room for its outputs. All are aligned and in row-major order."""


def aligned_bytes(size: int) -> Array:
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + size]


def keeping_temporarily(what: str) -> AbstractContextManager[None]:
    """Makes a full disk an error that says so."""
    return reporting_os_errors(
        f"Cannot keep {what} in a temporary folder", "Set TMPDIR to another folder."
    )


@dataclass(frozen=True)
class Timing:
    """The mean cost of a call."""

    microseconds: float | None = None
    instructions: float | None = None
    runs: float = 1.0
    """In a profile, how often the kernel runs in a call."""

    @property
    def cost(self) -> float:
        return self.instructions or self.microseconds or 0.0

    @property
    def unit(self) -> str:
        return "us" if self.instructions is None else "instructions"

    def __str__(self) -> str:
        if self.instructions is not None:
            return f"{self.instructions:,.0f} instructions a call (emulated, not cycles)"
        return f"{self.microseconds:,.2f} us a call"


class CallFailed(RushlightError):
    """A call returned a status other than success."""

    def __init__(
        self, message: str, status: Status, interruption: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.interruption = interruption
        """What the caller should see instead, such as the `KeyboardInterrupt` of Ctrl-C."""

    def __reduce__(self) -> tuple[type["CallFailed"], tuple[str, Status]]:
        return type(self), (str(self), self.status)


class CannotRun(RushlightError):
    """This machine lacks a tool or the room to run the model, which can still be saved."""


class Runner(ABC):
    """Executes one bundle. The state is always an argument, so clones of a model share a runner."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    @abstractmethod
    def reset(self, state: Array) -> None:
        """Gives the state its initial value."""

    @abstractmethod
    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        """Fills in outputs, mutated inputs and state. Raises `failure` at the first that fails."""

    def stepper(self, method: int, state: Array) -> Callable[[Call], None]:
        """Runs one call at a time on this state, as cheaply as the runner can."""
        return lambda call: self.run(method, state, [call])

    def benchmark(self, method: int, state: Array, calls: Sequence[Call]) -> Timing:
        """The mean cost of these calls. Neither the state nor the inputs change."""
        raise self._untimed()

    def profile(self, method: int, state: Array, calls: Sequence[Call]) -> list[Timing]:
        """As `benchmark`, for each of the report's kernels."""
        raise self._untimed()

    def _untimed(self) -> RushlightError:
        manifest = self.bundle.manifest
        return RushlightError(
            f"{'TOSA' if manifest.tosa_files else manifest.target} is only simulated on this "
            "machine, so its time would mean nothing. Benchmark the saved folder on the device."
        )

    def failure(self, code: int, site: int) -> CallFailed:
        """The error for a status. `site` is the index that the call left in its scratch."""
        status, sites = Status(code), self.bundle.manifest.sites
        if not (status.has_site and 0 <= site < len(sites)):
            return CallFailed(f"The call failed: {STATUS_MEANINGS[status]}.", status)
        advice = "The state is as it was before this call."
        if status is Status.ERROR_NEEDS_RESET:
            advice = (
                "The state was partly written: call reset() or load_state_dict() before going on."
            )
        return CallFailed(describe(sites[site].origin, sites[site].message, advice), status)


class SavingOnly(Runner):
    """For an instruction set that this machine lacks, and that no emulator has."""

    def reset(self, state: Array) -> None:
        raise CannotRun(
            f"This machine cannot run code for {self.bundle.manifest.target}. "
            "Save the model for one that can, or compile for the target host."
        )

    def run(self, method: int, state: Array, calls: Sequence[Call]) -> None:
        self.reset(state)
