"""Gets a model's shared library: from its saved folder if that has one, or from a compiler."""

import ctypes
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from rushlight.bundle.contents import bytes_of, sha256_of, write_files
from rushlight.bundle.manifest import Bundle, Library
from rushlight.c.emit.build_files import C_FLAGS
from rushlight.errors import RushlightError
from rushlight.runtime.build.cache import cached
from rushlight.runtime.build.entry_points import build_inputs
from rushlight.runtime.build.toolchain import LIBRARY_SUFFIX, build, host_compiler
from rushlight.runtime.host import signals
from rushlight.targets import Target

HARNESS_VERSION = 1
"""Of what harness.c exports. A saved library of another version is built again from its C."""


def open_built(bundle: Bundle, target: Target, extra_flags: Sequence[str] = ()) -> ctypes.CDLL:
    path = _built(bundle, target, extra_flags)
    try:
        return _opened(path)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise RushlightError(f"The compiled model cannot be loaded: {error}") from None


def open_prebuilt(bundle: Bundle, target: Target) -> ctypes.CDLL | None:
    """The first saved library that needs no more of the processor than `target` does."""
    for library in bundle.manifest.libraries:
        is_ours = (library.platform, library.harness_version) == (_platform(), HARNESS_VERSION)
        if is_ours and set(library.flags) <= set(target.flags):
            with suppress(OSError):  # it may need a newer C library than this system has
                return _opened(_copied(bundle, library))
    return None


def with_prebuilt(bundle: Bundle, targets: Sequence[Target]) -> Bundle:
    """Adds a library for each target, and keeps those that other platforms have added."""
    contents, made = dict(bundle.files), []
    for target in targets:
        path = f"prebuilt/{_platform()}-{target.name}{LIBRARY_SUFFIX}"
        contents[path] = _built(bundle, target, host_compiler().portable_flags).read_bytes()
        made.append(Library(path, _platform(), target.name, target.flags, HARNESS_VERSION))
    kept = [old for old in bundle.manifest.libraries if all(old.path != new.path for new in made)]
    libraries = sorted([*made, *kept], key=lambda each: -len(each.flags))
    return Bundle(replace(bundle.manifest, libraries=tuple(libraries)), contents)


def _platform() -> str:
    return f"{sys.platform}-{platform.machine().lower()}"


def _built(bundle: Bundle, target: Target, extra_flags: Sequence[str] = ()) -> Path:
    needed, sources = build_inputs(bundle, files(__package__).joinpath("harness.c").read_bytes())
    flags = [*C_FLAGS, *extra_flags, *target.flags]
    flags += ["-shared", "-fPIC", "-fvisibility=hidden", signals.CHECK_IN_LOOPS]
    if pool := bundle.manifest.pool_file:
        sources += ["-pthread", f"./{pool}"]
    return build(host_compiler(), [*flags, *sources, "-lm"], needed, LIBRARY_SUFFIX)


def _copied(bundle: Bundle, library: Library) -> Path:
    """A copy in the cache, which stays as it is whatever becomes of the saved folder."""
    data = bytes_of(bundle.files[library.path])
    return cached(
        sha256_of(data), LIBRARY_SUFFIX, lambda to: write_files({to.name: data}, to.parent)
    )


def _opened(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    signals.connect(library)
    return library
