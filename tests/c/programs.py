"""Builds and runs hand-written C against saved folders."""

import json
import subprocess
import sys
from pathlib import Path

from rushlight.bundle.manifest import Manifest
from rushlight.runtime.selection import target_of
from rushlight.targets import TARGETS
from tests.tools import require, require_arm_gcc

FIRMWARE = Path(__file__).parents[2] / "examples" / "firmware"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
COMPILERS = {"gcc": ["gcc"], "clang": [sys.executable, "-m", "ziglang", "cc"]}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, f"{said[:1000]}\n...\n{said[1000:][-3000:]}"
    return done.stdout


def link(source, folders, *extra, compiler="gcc"):
    """Gives the program, which is beside the first folder."""
    require(program="gcc", install="sudo apt-get install gcc")
    require(module="ziglang", install="pip install ziglang")
    main, arguments = folders[0].with_name("main.c"), []
    main.write_text(source)
    for folder in folders:
        manifest = json.loads((folder / "manifest.json").read_text())
        arguments += [f"-I{folder}", *target_of(Manifest.from_json(manifest)).flags]
        arguments += [folder / name for name in manifest["sources"]]
        if manifest.get("threads", 1) > 1:
            arguments += ["-pthread", folder / f"{manifest['name']}_threads.c"]
    program = main.with_suffix("")
    run(
        *COMPILERS[compiler],
        "-std=c99",
        "-O2",
        *STRICT,
        *extra,
        main,
        *arguments,
        "-lm",
        "-o",
        program,
    )
    return program


def run_on_a_board(source, folder, *extra):
    """On a 32-bit core, with the example firmware's start-up code. Gives what it printed."""
    require_arm_gcc()
    require(program="qemu-system-arm", install="sudo apt-get install qemu-system-arm")
    main, image = folder.with_name("main.c"), folder.with_name("main.elf")
    main.write_text(source)
    flags = [*TARGETS["cortex-m4"].cross.gcc_flags, "-O2", *STRICT, f"-I{folder}", "-nostartfiles"]
    flags += ["--specs=rdimon.specs", f"-T{FIRMWARE / 'board.ld'}", FIRMWARE / "startup.c"]
    run("arm-none-eabi-gcc", *flags, main, *folder.glob("*.c"), *extra, "-lm", "-o", image)
    options = "-M mps2-an386 -display none -serial none -monitor none -nic none -semihosting"
    return run("qemu-system-arm", *options.split(), "-kernel", image, timeout=60)
