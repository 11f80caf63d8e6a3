"""All that differs between instruction sets is in `targets/`."""

import re
from pathlib import Path

import rushlight

SOURCE = Path(rushlight.__file__).parent
NAMES = re.compile(r"avx|\bneon|_neon|helium|\bmve|cortex|x86|aarch64|__arm_|arm-none", re.I)


def test_no_instruction_set_is_named_outside_the_targets():
    """The emulator's runner is the exception: it starts a board, and reads that core's images."""
    files = (path for path in SOURCE.rglob("*") if path.suffix in (".py", ".h", ".c", ".cmake"))
    naming = {
        path.relative_to(SOURCE).parts[:2] for path in files if NAMES.search(path.read_text())
    }
    assert {parts for parts in naming if parts[0] != "targets"} <= {("runtime", "qemu")}
