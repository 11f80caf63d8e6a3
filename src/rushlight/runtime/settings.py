"""Reads numeric settings from environment variables."""

import os
from contextlib import suppress

from rushlight.errors import RushlightError

EMULATOR_TIMEOUT = "RUSHLIGHT_EMULATOR_TIMEOUT"
_LARGEST = 1e6


def emulator_seconds() -> float:
    """How long an emulated call may take before it counts as hung."""
    return positive_number(EMULATOR_TIMEOUT, 60.0)


def positive_number(variable: str, default: float) -> float:
    """The value of a variable, capped at a million, which the system's timers can still take."""
    text = os.environ.get(variable) or str(default)
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return min(float(text), _LARGEST)
    raise RushlightError(f"{variable} must be a positive number, and is {text!r}.")
