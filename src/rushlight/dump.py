"""Writes what each stage of a compile gives into a folder, for people to read."""

import os
from collections.abc import Callable

from rushlight.errors import checked_path, reporting_os_errors


class Dump:
    """Files are numbered in the order of the stages. Without a folder, nothing is written."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._folder = None if folder is None else checked_path(folder, "dump")
        self._count = 0

    def write(self, name: str, text: Callable[..., str], *arguments: object) -> None:
        """Writes `text(*arguments)` at once, so that it is there even if a later stage fails."""
        if self._folder is None:
            return
        self._count += 1
        with reporting_os_errors(f"Cannot write the dump into {self._folder}"):
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{self._count:02}-{name}"
            path.write_text(text(*arguments).rstrip() + "\n", encoding="utf-8")


NO_DUMP = Dump()
