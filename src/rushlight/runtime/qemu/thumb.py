"""Reads from a function's Thumb instructions how much stack it takes, and where it jumps to."""

import struct
from collections.abc import Iterable, Iterator


def stack_and_jumps(code: bytes, start: int, runs: Iterable[range]) -> tuple[int, set[int]]:
    """`code` lies at the address `start`. It has instructions in `runs`, and data between them."""
    taken, targets, literals = 0, set(), {}
    for address, first, second in _instructions(code, start, runs):
        taken += _stack_taken(first, second)
        if (distance := _jump(first, second)) is not None:
            targets.add(address + 4 + distance)
        # Thumb-1 makes a large frame by loading its negative size, and adding that.
        if first & 0xF800 == 0x4800:  # ldr r, [pc, #n]
            at = (address + 4 & ~3) + 4 * (first & 0xFF) - start
            literals[first >> 8 & 7] = int.from_bytes(code[at : at + 4], "little", signed=True)
        elif first & 0xFF87 == 0x4485:  # add sp, r
            taken -= min(literals.pop(first >> 3 & 15, 0), 0)
        elif first & 0xF800 == 0x2000:  # movs r, #n
            literals.pop(first >> 8 & 7, None)
    return taken, targets


def _instructions(code: bytes, start: int, runs: Iterable[range]) -> Iterator[tuple[int, int, int]]:
    """The address and two halfwords of each instruction. A short one's second is zero."""
    for run in runs:
        address = run.start
        while address < run.stop:
            offset = address - start
            first, second = struct.unpack("<2H", code[offset : offset + 4].ljust(4, b"\0"))
            is_long = first >= 0xE800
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
