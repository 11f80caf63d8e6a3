"""Says on standard error what a long compile is doing. A short one stays silent.

`RUSHLIGHT_PROGRESS=1` shows every stage at once, and `RUSHLIGHT_PROGRESS=0` none.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS_ON_A_TERMINAL = 2.0
_QUIET_SECONDS_IN_A_LOG = 20.0
_REFRESH_SECONDS = 0.25


class _Display:
    def __init__(self, quiet_seconds: float | None) -> None:
        self.stream, self.start = sys.stderr, time.monotonic()
        self.live = self.stream.isatty()
        usual = _QUIET_SECONDS_ON_A_TERMINAL if self.live else _QUIET_SECONDS_IN_A_LOG
        self.quiet_seconds = usual if quiet_seconds is None else quiet_seconds
        self.stage = self.shown = ""
        self.lock = threading.Lock()

    def enter(self, stage: str) -> None:
        self.stage = stage
        self.refresh()

    def refresh(self) -> None:
        elapsed = time.monotonic() - self.start
        with self.lock:
            if elapsed >= self.quiet_seconds and (self.live or self.stage != self.shown):
                line, self.shown = f"rushlight: {self.stage} ({elapsed:.0f} s)", self.stage
                self.write(f"\r\x1b[K{line}" if self.live else f"{line}\n")

    def write(self, text: str) -> None:
        self.stream.write(text)
        self.stream.flush()


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that names the stage which starts now."""
    setting = os.environ.get("RUSHLIGHT_PROGRESS")
    if setting == "0" or sys.stderr is None:
        yield lambda stage: None
        return
    display, done = _Display(0.0 if setting == "1" else None), threading.Event()

    def keep_fresh() -> None:
        while not done.wait(_REFRESH_SECONDS):
            display.refresh()

    thread = threading.Thread(target=keep_fresh, daemon=True)
    thread.start()
    try:
        yield display.enter
    finally:
        done.set()
        thread.join()
        if display.live and display.shown:
            display.write("\r\x1b[K")
