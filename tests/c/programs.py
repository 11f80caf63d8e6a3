"""Builds and runs hand-written C against saved folders."""

import json
import subprocess
import sys

from rushlight.c.targets import TARGETS
from tests.tools import require

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
COMPILERS = {"gcc": ["gcc"], "clang": [sys.executable, "-m", "ziglang", "cc"]}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-4000:]
    return done.stdout


def link(source, folders, *extra, compiler="gcc"):
    """Gives the program, which is beside the first folder."""
    require(program="gcc", install="sudo apt-get install gcc")
    require(module="ziglang", install="pip install ziglang")
    main, arguments = folders[0].with_name("main.c"), []
    main.write_text(source)
    for folder in folders:
        manifest = json.loads((folder / "manifest.json").read_text())
        arguments += [f"-I{folder}", *TARGETS[manifest["target"]].flags]
        arguments += [folder / name for name in manifest["sources"]]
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
