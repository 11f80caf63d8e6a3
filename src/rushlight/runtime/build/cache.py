"""The cache of builds, which processes can share. Anything in it may be deleted at any time.

An entry's name is a key for its inputs and a checksum of its own bytes. A damaged entry would crash
the process that loaded it, so it is noticed and built again.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from rushlight.bundle.contents import OpenFile
from rushlight.errors import reporting_os_errors
from rushlight.runtime.settings import positive_number

_DEFAULT_MEGABYTES = 1024
_ENTRY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?\.(so|dll|elf|wasm)")
_WORKSPACE = "building-"
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60


def cached(key: str, suffix: str, make: Callable[[Path], None]) -> Path:
    """The entry for a key. If there is none, `make` must write the path that it is given.

    That path is in an empty folder. The file is renamed into the cache only when it is whole, so
    two processes can build it at once.
    """
    limit = positive_number("RUSHLIGHT_CACHE_MEGABYTES", _DEFAULT_MEGABYTES) * 2**20
    folder, stem = _writable_folder(), key[:32]
    for entry in folder.glob(f"{stem}-*{suffix}"):
        with suppress(OSError):
            if entry.name == _name(stem, entry):
                with suppress(PermissionError):
                    os.utime(entry, ns=(time.time_ns(), entry.stat().st_mtime_ns))
                return entry
            entry.unlink()
    with (
        reporting_os_errors(f"Cannot build in {folder}", "Set RUSHLIGHT_CACHE to another folder."),
        tempfile.TemporaryDirectory(prefix=_WORKSPACE, dir=folder) as workspace,
    ):
        make(output := Path(workspace, f"{stem}{suffix}"))
        entry = output.replace(folder / _name(stem, output))
    _evict(folder, limit, spared=entry)
    return entry


def _name(stem: str, file: Path) -> str:
    return f"{stem}-{OpenFile(file).digest[:16]}{file.suffix}"


def _evict(folder: Path, limit: float, spared: Path) -> None:
    """Removes the entries that were used longest ago, and what killed builds left behind."""
    entries = {}
    for path in folder.iterdir():
        with suppress(OSError):  # another process may be doing the same
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries[path] = status
            elif path.name.startswith(_WORKSPACE) and _is_abandoned(status):
                shutil.rmtree(path)
    total = sum(status.st_size for status in entries.values())
    for path in sorted(entries, key=lambda path: entries[path].st_atime_ns):
        if total > limit and path != spared:
            total -= entries[path].st_size
            with suppress(OSError):
                path.unlink()


def _is_abandoned(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS


def _writable_folder() -> Path:
    """`RUSHLIGHT_CACHE` or the user's cache folder. If that is read-only, a temporary folder."""
    chosen = os.environ.get("RUSHLIGHT_CACHE") or platformdirs.user_cache_dir("rushlight")
    folder = Path(chosen).absolute()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    with reporting_os_errors(f"Cannot build in {folder}, nor in a temporary folder"):
        return Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rushlight-")
