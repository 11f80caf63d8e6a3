"""Looks into the image that is linked for a microcontroller."""

import re

from elftools.elf.elffile import ELFFile

from rushlight.runtime.qemu.linking import link
from rushlight.targets import TARGETS

SOFT_FLOAT = re.compile(r"__aeabi_(c?[fd]|u?[il]2[fd]|h2f)|__[a-z]+[sdh]f([0-9]|[sd]i|$)")
"""The names that Arm's ABI and GCC's library give to float arithmetic in software."""


def soft_float_routines(model):
    """Those in the whole image of a compiled model, with the emulator's harness."""
    bundle = model._instance.runner.bundle
    with link(bundle, TARGETS[bundle.manifest.target].cross).open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
        return sorted({symbol.name for symbol in symbols if SOFT_FLOAT.search(symbol.name)})
