"""Reads a linked Cortex-M image: the sizes of its sections, and how deep its stack can go."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_FUNCTION = 2


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int


@dataclass(frozen=True)
class _Frame:
    bytes: int
    callees: frozenset[int]


class Image:
    """A 32-bit, little-endian ELF file whose code is all in `.text`."""

    def __init__(self, path: Path) -> None:
        self._data = data = path.read_bytes()
        (table,), (step, count, names) = (
            struct.unpack_from("<I", data, 32),
            struct.unpack_from("<3H", data, 46),
        )
        listed = [
            _Section(*struct.unpack_from("<6I", data, table + n * step)) for n in range(count)
        ]
        self._sections = {self._string(listed[names], each.name): each for each in listed}
        self._addresses: dict[str, int] = {}
        self._lengths: dict[int, int] = {}
        marks = {}
        symbols = self._sections[".symtab"]
        for fields in struct.iter_unpack("<3IB3x", data[symbols.offset :][: symbols.size]):
            name, (address, size, kind) = (
                self._string(self._sections[".strtab"], fields[0]),
                fields[1:],
            )
            if name[:2] in ("$t", "$d"):  # where instructions start, and where constants do
                marks[address] = name[1] == "t"
            elif kind & 15 == _FUNCTION:
                self._addresses[name] = start = address & ~1
                self._lengths[start] = max(size, self._lengths.get(start, 0))
        self._marks, self._starts = sorted(marks.items()), sorted(self._lengths)
        self._depths: dict[int, int] = {}

    def size(self, *sections: str) -> int:
        return sum(self._sections[name].size for name in sections if name in self._sections)

    def function_bytes(self) -> dict[str, int]:
        text = self._sections[".text"]
        inside = range(text.address, text.address + text.size)
        return {name: self._lengths[at] for name, at in self._addresses.items() if at in inside}

    def stack_bytes(self, function: str) -> int:
        """The most along any chain of calls. Calls by pointer and recursion are not followed."""
        return self._depth(self._addresses[function])

    def _string(self, table: _Section, offset: int) -> str:
        start = table.offset + offset
        return self._data[start : self._data.index(0, start)].decode(errors="replace")

    def _depth(self, start: int) -> int:
        if start not in self._depths:
            self._depths[start], frame = 0, self._frame(start)
            self._depths[start] = frame.bytes + max(map(self._depth, frame.callees), default=0)
        return self._depths[start]

    def _frame(self, start: int) -> _Frame:
        size, callees = 0, set()
        for address, first, second in self._instructions(start):
            size += _stack_taken(first, second)
            if (distance := _jump(first, second)) is not None:
                callees.add(self._starts[bisect_right(self._starts, address + 4 + distance) - 1])
        return _Frame(size, frozenset(callees - {start}))

    def _instructions(self, start: int) -> Iterator[tuple[int, int, int]]:
        """The address and the two halfwords of each. A short one's second halfword is zero."""
        text, address = self._sections[".text"], start
        while text.address <= address < start + self._lengths[start]:
            first, second = struct.unpack_from(
                "<2H", self._data, text.offset + address - text.address
            )
            is_code = self._marks[bisect_right(self._marks, (address, True)) - 1][1]
            is_long = is_code and first >= 0xE800
            if is_code:
                yield address, first, second if is_long else 0
            address += 4 if is_long else 2


def _stack_taken(first: int, second: int) -> int:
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
