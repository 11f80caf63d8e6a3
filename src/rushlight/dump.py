"""Writes what each stage of a compile gives into a folder, for people to read."""

import os
import re
from collections.abc import Callable

from rushlight.errors import checked_path, reporting_os_errors

_STAGE_FILE = re.compile(r"\d{2,}-((fx|ir|(ir|steps|plan)-\w+)\.txt|loops\.c)")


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
            if self._count == 1:  # or else an earlier dump's stages would pass for this one's
                for earlier in list(self._folder.iterdir()):
                    if _STAGE_FILE.fullmatch(earlier.name):
                        earlier.unlink()
            path = self._folder / f"{self._count:02}-{name}"
            path.write_text(text(*arguments).rstrip() + "\n", encoding="utf-8")


NO_DUMP = Dump()
