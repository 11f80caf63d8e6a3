"""Writes what a command produces, so that a full disk or a closed pipe is an ordinary error."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rushlight.errors import reporting_os_errors


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which replaces `path` only once it is whole."""
    with reporting_os_errors(f"Cannot write {path}"):
        if path.exists() and not path.is_file():  # a device or a pipe must stay what it is
            with tempfile.TemporaryDirectory(prefix="rushlight-") as staging:
                yield Path(staging, "whole")
                path.write_bytes(Path(staging, "whole").read_bytes())
            return
        path = Path(os.path.realpath(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rushlight-", dir=path.parent) as staging:
            yield Path(staging, "whole")
            os.replace(Path(staging, "whole"), path)


def print_result(text: str) -> None:
    with reporting_os_errors("Cannot write to standard output"):
        try:
            print(text, flush=True)
        except OSError:
            sys.stdout = None  # or else Python would try again, and complain, as it exits
            raise
