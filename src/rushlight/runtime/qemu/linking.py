"""Links a model and the emulator's harness into one image, with a cross compiler."""

import os
import re
import shutil
from collections.abc import Sequence
from enum import IntEnum
from importlib.resources import files
from pathlib import Path

from rushlight.bundle.manifest import Bundle, Manifest
from rushlight.c.emit.build_files import C_FLAGS
from rushlight.errors import RushlightError
from rushlight.runtime.build.entry_points import build_inputs
from rushlight.runtime.build.toolchain import Compiler, build, zig_compiler
from rushlight.runtime.runner import CannotRun
from rushlight.targets.boards import Cross

CHOICE = "RUSHLIGHT_CROSS_COMPILER"
_INSTALL = {
    "clang": "pip install 'rushlight[zig]'",
    "gcc": "sudo apt-get install {packages}",
}
_SECTIONS = ("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")


class Exit(IntEnum):
    """The exit codes of a harness that cannot finish its response."""

    FILES = 70
    MEMORY = 71
    FAULT = 72
    ACCESS_FAULT = 73
    ALIGNMENT_FAULT = 74


def compiler_for(manifest: Manifest, cross: Cross) -> tuple[str, Compiler]:
    """Prefers GCC if there is C of the user's, since only GCC has a C library for bare boards."""
    own = {f"{manifest.name}.c", f"{manifest.name}_weights.c"}
    return cross_compiler(cross, prefer_gcc=not own.issuperset(manifest.sources))


def cross_compiler(cross: Cross, prefer_gcc: bool = False) -> tuple[str, Compiler]:
    """Returns `clang` or `gcc`, and that compiler with the flags for this core."""
    found: dict[str, Compiler | None] = {"clang": None}
    if zig := zig_compiler():
        found["clang"] = Compiler((*zig.command, *cross.clang_flags))
    if cross.gcc:
        path = shutil.which(cross.gcc)
        found["gcc"] = Compiler((path, *cross.gcc_flags, "-nostartfiles")) if path else None
    chosen = os.environ.get(CHOICE, "")
    if chosen not in ("", *_INSTALL):
        raise RushlightError(f"{CHOICE} must be clang or gcc, and is {chosen!r}.")
    names = [chosen] if chosen in found else sorted(found, reverse=prefer_gcc)
    for name in names:
        if compiler := found[name]:
            return name, compiler
    command = _INSTALL[names[0]].format(packages=cross.gcc_packages)
    raise CannotRun(f"This target needs a cross compiler. Install it with: {command}")


def link(bundle: Bundle, cross: Cross, extra_flags: Sequence[str] = ()) -> Path:
    def own(name: str) -> bytes:
        return files(__package__).joinpath(name).read_bytes()

    manifest, board = bundle.manifest, cross.board
    needed, sources = build_inputs(bundle, own("harness.c"))
    needed["rushlight_platform.h"] = own("board_platform.h" if board else "linux_platform.h")
    flags = [*C_FLAGS, *_SECTIONS, *(f"-DEXIT_{code.name}={code}" for code in Exit), *extra_flags]
    if board:
        script = re.sub(
            rb"@(\w+)@", lambda m: b"%#x" % getattr(board, m[1].decode()), own("board.ld")
        )
        needed["rushlight_board.ld"] = script
        needed["rushlight_core.h"] = own(f"{board.architecture}_core.h")
        flags += [f"-DCOUNTERS={board.counters:#x}", f"-DMEGAHERTZ={board.megahertz}"]
        flags += ["-Wl,-T,rushlight_board.ld"]
    name, compiler = compiler_for(manifest, cross)
    return build(compiler, [*flags, *sources, *["-lm"] * (name == "gcc")], needed, ".elf")
