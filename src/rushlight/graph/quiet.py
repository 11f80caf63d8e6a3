"""Keeps torch's warnings, logs and partial graphs off the user's terminal."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

TRACING = threading.RLock()
"""Held while torch traces, which patches classes and sets flags for the whole process."""


@contextmanager
def quiet() -> Iterator[None]:
    with TRACING, warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        disabled = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(disabled)


def first_line(error: BaseException) -> str:
    """What went wrong, without the pages that torch appends."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))
