"""Finds a C compiler, and builds with it through a cache that processes can share."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rushlight.bundle.contents import sha256_of, write_files
from rushlight.bundle.manifest import Contents
from rushlight.errors import RushlightError, reporting_os_errors
from rushlight.runtime.build.cache import cached
from rushlight.targets import OLDEST_PROCESSORS

LIBRARY_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_SHOWN_LINES = 20


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """The command and its version, which are part of each key of the cache."""
        return _identity(self.command)

    @property
    def portable_flags(self) -> list[str]:
        """For code that goes to other machines. Zig, or a user's CC, may aim at this very one."""
        if any(Path(word).stem in ("zig", "ziglang") for word in self.command):
            return ["-mcpu=baseline"]
        return [flag] if (flag := OLDEST_PROCESSORS.get(platform.machine())) else []


def zig_compiler() -> Compiler | None:
    """Clang for every target, from PyPI's ziglang."""
    found = importlib.util.find_spec("ziglang")
    return Compiler((sys.executable, "-m", "ziglang", "cc")) if found else None


def host_compiler() -> Compiler:
    try:
        command = os.environ.get("CC", "").replace(os.sep, "/")  # a backslash would escape
        named = shlex.split(command)
    except ValueError as error:
        raise RushlightError(f"CC cannot be read: {error}. Correct or unset CC.") from None
    if named:
        path = shutil.which(named[0])
        if not path:
            raise RushlightError(
                f"CC names {named[0]}, which is not a program. Correct or unset CC."
            )
        return Compiler((os.path.abspath(path), *named[1:]))
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return Compiler((os.path.abspath(path),))
    if zig := zig_compiler():
        return zig
    raise RushlightError(
        "No C compiler was found. Install gcc or clang, set CC, or get one from PyPI with: "
        "pip install 'rushlight[zig]' (the package ziglang)."
    )


def build(
    compiler: Compiler, arguments: Sequence[str], files: Mapping[str, Contents], suffix: str
) -> Path:
    """Compiles in a folder that holds the files, and gives the output's path in the cache."""
    key = hashlib.sha256(repr((compiler.identity, list(arguments), platform.machine())).encode())
    for name, contents in sorted(files.items()):
        digest = sha256_of(contents) if isinstance(contents, bytes) else contents.digest
        key.update(f"{name}\0{digest}".encode())

    def make(output: Path) -> None:
        write_files(files, output.parent)
        _compile([*compiler.command, *arguments, "-o", output.name], output.parent)

    return cached(key.hexdigest(), suffix, make)


def _compile(command: Sequence[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n".join((done.stderr + done.stdout).strip().splitlines()[:_SHOWN_LINES])
        raise RushlightError(f"The C compiler failed: {shlex.join(command)}\n{said}")


@cache
def _identity(command: tuple[str, ...]) -> str:
    with reporting_os_errors(f"Cannot run {command[0]}"):
        done = subprocess.run([*command, "--version"], capture_output=True, errors="replace")
    return f"{command}\n{done.stdout}"
