"""Reads a linked Cortex-M image: the sizes of its sections, and how deep its stack can go."""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile


class Image:
    """An ELF file of Thumb code, all of which is in `.text`."""

    def __init__(self, path: Path) -> None:
        file = ELFFile(io.BytesIO(path.read_bytes()))
        self._sections: dict[str, Any] = {each.name: each for each in file.iter_sections()}
        text = self._sections[".text"]
        self._text, self._text_address = text.data(), text["sh_addr"]
        self._addresses: dict[str, int] = {}
        self._lengths: dict[int, int] = {}
        is_code_from = {}
        for symbol in self._sections[".symtab"].iter_symbols():
            if symbol.name[:2] in ("$t", "$d"):  # mapping symbols start instructions and data
                is_code_from[symbol["st_value"]] = symbol.name[1] == "t"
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
            self._depths[start], frame_bytes, callees = 0, 0, set()
            for address, first, second in self._instructions(start):
                frame_bytes += _stack_taken(first, second)
                if (distance := _jump(first, second)) is not None:
                    target = address + 4 + distance
                    callees.add(self._starts[bisect_right(self._starts, target) - 1])
            self._depths[start] = frame_bytes + max(map(self._depth, callees), default=0)
        return self._depths[start]

    def _instructions(self, start: int) -> Iterator[tuple[int, int, int]]:
        """The address and two halfwords of each instruction. A short one's second is zero."""
        address = start
        while self._text_address <= address < start + self._lengths[start]:
            offset = address - self._text_address
            first, second = struct.unpack("<2H", self._text[offset : offset + 4].ljust(4, b"\0"))
            is_code = self._mapping[bisect_right(self._mapping, (address, True)) - 1][1]
            is_long = is_code and first >= 0xE800
            if is_code:
                yield address, first, second if is_long else 0
            address += 4 if is_long else 2


def _stack_taken(first: int, second: int) -> int:
    """How many bytes an instruction lowers the stack pointer by."""
    immediate = (first >> 10 & 1) << 11 | (second >> 12 & 7) << 8 | second & 0xFF
    if first & 0xFE00 == 0xB400:  # push
        return 4 * (first & 0x1FF).bit_count()
    if first & 0xFF80 == 0xB080:  # sub sp, #n
        return 4 * (first & 0x7F)
    if first == 0xE92D:  # push.w
        return 4 * second.bit_count()
    if first == 0xF84D and second & 0xF00 == 0xD00:  # str r, [sp, #-n]!
        return second & 0xFF
    if first & 0xFFBF == 0xED2D or first == 0xE96D:  # vpush, and strd r, r, [sp, #-n]!
        return 4 * (second & 0xFF)
    if first & 0xFBFF == 0xF2AD and second & 0x8F00 == 0xD00:  # subw sp, sp, #n
        return immediate
    if first & 0xFBEF == 0xF1AD and second & 0x8F00 == 0xD00:  # sub.w sp, sp, #rotated
        return immediate if immediate < 256 else (0x80 | immediate & 0x7F) << 32 - (immediate >> 7)
    return 0


def _jump(first: int, second: int) -> int | None:
    """How far a `bl`, a `b.w` or a `b` goes."""
    if first & 0xF800 == 0xE000:
        return 2 * ((first & 0x3FF) - (first & 0x400))
    if first & 0xF800 != 0xF000 or second & 0x9000 != 0x9000:
        return None
    sign = first >> 10 & 1
    high = (1 ^ sign ^ second >> 13 & 1) << 1 | (1 ^ sign ^ second >> 11 & 1)
    return (high << 22 | (first & 0x3FF) << 12 | (second & 0x7FF) << 1) - (sign << 24)
