"""Reads from a function's RV32 instructions how much stack it takes, and where it jumps to."""

from collections.abc import Iterable, Iterator

_SP = 2
_LUI, _AUIPC, _ADDI, _JAL, _JALR, _SUB = 0x37, 0x17, 0x13, 0x6F, 0x67, 0x40000033
_JAL_BITS = (20, *range(10, 0, -1), 11, *range(19, 11, -1))
_SHORT_JUMP_BITS = (11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5)
_SHORT_STACK_BITS = (9, 4, 6, 8, 7, 5)
"""Each lists the places of an immediate's bits, in the order in which an instruction holds them."""


def stack_and_jumps(code: bytes, start: int, runs: Iterable[range]) -> tuple[int, set[int]]:
    """`code` lies at the address `start`. It has instructions in `runs`, and data between them."""
    taken, targets = 0, set()
    known = {0: 0}  # the constants in registers, from which large frames and far calls are made
    for address, word in _instructions(code, start, runs):
        to, source, immediate = word >> 7 & 31, word >> 15 & 31, _signed(word >> 20, 12)
        if word & 0x7F in (_LUI, _AUIPC):
            known[to] = _signed(word & ~0xFFF, 32) + address * (word & 0x7F == _AUIPC)
        elif word & 0x707F == _ADDI and to == source == _SP:
            taken -= min(immediate, 0)
        elif word & 0x707F == _ADDI and to and source in known:
            known[to] = known[source] + immediate
        elif word & 0xFE00707F == _SUB and to == source == _SP:
            taken += known.get(word >> 20 & 31, 0)
        elif word & 0x7F == _JAL:
            targets.add(address + _unscrambled(word >> 12, _JAL_BITS))
        elif word & 0x707F == _JALR and _follows_auipc(code, address - start):
            targets.add((known[source] + immediate) % 2**32)
        elif word & 0x6003 == 0x2001:  # c.jal and c.j
            targets.add(address + _unscrambled(word >> 2, _SHORT_JUMP_BITS))
    return taken, targets


def _instructions(code: bytes, start: int, runs: Iterable[range]) -> Iterator[tuple[int, int]]:
    """The address and the bits of each instruction."""
    for run in runs:
        address = run.start
        while address < run.stop:
            word = int.from_bytes(code[address - start : address - start + 4], "little")
            is_long = word & 3 == 3
            yield address, word if is_long else _expanded(word & 0xFFFF)
            address += 4 if is_long else 2


def _expanded(short: int) -> int:
    """The long form of a compressed instruction that makes or adds a constant."""
    to, bits = short >> 7 & 31, short >> 7 & 32 | short >> 2 & 31
    match short & 0xE003:
        case 0x0001:  # c.addi
            return _signed(bits, 6) << 20 | to << 15 | to << 7 | _ADDI
        case 0x4001:  # c.li
            return _signed(bits, 6) << 20 | to << 7 | _ADDI
        case 0x6001 if to == _SP:  # c.addi16sp
            return _unscrambled(bits, _SHORT_STACK_BITS) << 20 | to << 15 | to << 7 | _ADDI
        case 0x6001:  # c.lui
            return _signed(bits, 6) << 12 | to << 7 | _LUI
    return short


def _follows_auipc(code: bytes, offset: int) -> bool:
    """Whether a jump through a register takes it from an `auipc` just before, as a call does."""
    before, jump = (int.from_bytes(code[at : at + 4], "little") for at in (offset - 4, offset))
    return before & 0x7F == _AUIPC and before >> 7 & 31 == jump >> 15 & 31


def _unscrambled(bits: int, places: tuple[int, ...]) -> int:
    value = sum((bits >> n & 1) << place for n, place in enumerate(reversed(places)))
    return _signed(value, places[0] + 1)


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
