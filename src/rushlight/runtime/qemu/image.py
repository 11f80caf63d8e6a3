"""Reads a board's linked image: the sizes of its sections, and how deep its stack can go."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from rushlight.runtime.qemu import riscv, thumb

_READERS = {"EM_ARM": thumb.stack_and_jumps, "EM_RISCV": riscv.stack_and_jumps}


class Image:
    """An ELF file with all of the model's code in `.text`."""

    def __init__(self, path: Path) -> None:
        file = ELFFile(io.BytesIO(path.read_bytes()))
        self._sections: dict[str, Any] = {each.name: each for each in file.iter_sections()}
        self._read, text = _READERS[file["e_machine"]], self._sections[".text"]
        self._text, self._text_address = text.data(), text["sh_addr"]
        self._addresses: dict[str, int] = {}
        self._lengths: dict[int, int] = {}
        is_code_from = {}
        for symbol in self._sections[".symtab"].iter_symbols():
            if symbol.name[:2] in ("$t", "$x", "$d"):  # mapping symbols start instructions and data
                is_code_from[symbol["st_value"]] = symbol.name[1] != "d"
            elif symbol["st_info"]["type"] == "STT_FUNC":
                self._addresses[symbol.name] = start = symbol["st_value"] & ~1  # the Thumb bit
                self._lengths[start] = max(symbol["st_size"], self._lengths.get(start, 0))
        self._mapping, self._starts = sorted(is_code_from.items()), sorted(self._lengths)
        self._depths: dict[int, int] = {}

    def size(self, *sections: str) -> int:
        return sum(self._sections[name].data_size for name in sections if name in self._sections)

    def function_bytes(self) -> dict[str, int]:
        text = range(self._text_address, self._text_address + len(self._text))
        return {name: self._lengths[at] for name, at in self._addresses.items() if at in text}

    def stack_bytes(self, function: str) -> int:
        """The most along any chain of calls. Calls by pointer and recursion are not followed."""
        return self._depth(self._addresses[function])

    def _depth(self, start: int) -> int:
        if start not in self._depths:
            self._depths[start], offset = 0, start - self._text_address
            if 0 <= offset < len(self._text):
                code = self._text[offset : offset + self._lengths[start]]
                taken, targets = self._read(code, start, self._runs(start, start + len(code)))
                callees = {self._starts[bisect_right(self._starts, at) - 1] for at in targets}
                self._depths[start] = taken + max(map(self._depth, callees), default=0)
        return self._depths[start]

    def _runs(self, start: int, stop: int) -> Iterator[range]:
        """The stretches of a function that hold instructions, and not data."""
        inside = [(at, is_code) for at, is_code in self._mapping if start < at < stop]
        for (first, is_code), (last, _) in pairwise([(start, True), *inside, (stop, False)]):
            if is_code:
                yield range(first, last)
