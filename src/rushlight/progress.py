"""Says on standard error what a long compile is doing. A short one stays silent.

`RUSHLIGHT_PROGRESS=1` shows every stage at once, and `RUSHLIGHT_PROGRESS=0` none.
"""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_SILENT_SECONDS_ON_A_TERMINAL = 2
_SILENT_SECONDS_IN_A_LOG = 20


class _StatusLine(tqdm):  # type: ignore[type-arg]
    """By default tqdm leaves a thread running, and its lock fixes how multiprocessing starts."""

    monitor_interval = 0
    _lock = threading.RLock()


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that names the stage which starts now."""
    setting, stream = os.environ.get("RUSHLIGHT_PROGRESS"), sys.stderr
    if setting == "0" or stream is None:
        yield lambda stage: None
        return
    is_terminal, done, logged = stream.isatty(), threading.Event(), {""}
    usual = _SILENT_SECONDS_ON_A_TERMINAL if is_terminal else _SILENT_SECONDS_IN_A_LOG
    line = _StatusLine(
        file=stream if is_terminal else io.StringIO(),
        bar_format="rushlight: {desc} ({elapsed_s:.0f} s)",
        delay=1e-9 if setting == "1" else usual,
        mininterval=0,
        leave=False,
    )

    def show(stage: str = "") -> None:
        with line._lock:
            line.desc = stage or line.desc
            if line.update(0) and not is_terminal and line.desc not in logged:
                logged.add(line.desc)  # a log gets one line for each stage
                print(line, file=stream, flush=True)

    def keep_showing() -> None:
        while not done.wait(0.25):
            show()

    (thread := threading.Thread(target=keep_showing, daemon=True)).start()
    try:
        yield show
    finally:
        done.set()
        thread.join()
        line.close()
