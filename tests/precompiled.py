"""Precompiles <immintrin.h> for GCC, since reading it is half of a small model's build.

Only builds for this machine's own instructions get it. tests/c/test_builds.py compiles without it.
"""

import subprocess

from rushlight.c.emit.build_files import C_FLAGS
from rushlight.runtime.build.toolchain import build, host_compiler
from rushlight.runtime.host import library
from rushlight.runtime.selection import host_target


def use_precompiled_intrinsics(folder, patch):
    compiler, target = host_compiler(), host_target()
    if "-mavx2" not in target.flags or "Free Software Foundation" not in compiler.identity:
        return
    flags, header = [*C_FLAGS, *target.flags], folder / "intrinsics.h"
    header.write_text("#include <immintrin.h>\n")
    subprocess.run([*compiler.command, *flags, "-fPIC", header], check=True)

    def headed(text):
        """GCC takes a precompiled header only ahead of all other code."""
        needs_it = isinstance(text, bytes) and f'#include "{target.header}"'.encode() in text
        return f'#include "{header}"\n'.encode() + text if needs_it else text

    def build_with_it(chosen, arguments, files, suffix):
        if chosen == compiler and arguments[: len(flags)] == flags:
            files = files | {name: headed(files[name]) for name in files if name.endswith(".c")}
        return build(chosen, arguments, files, suffix)

    patch.setattr(library, "build", build_with_it)
