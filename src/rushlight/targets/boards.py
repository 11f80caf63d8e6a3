"""How to build for a core that this machine lacks, and what emulates it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Board:
    """A development board that QEMU models. Its vector table is at address zero."""

    name: str
    memory: int
    """The address of its largest RAM, which takes the code and the data."""
    memory_bytes: int
    counters: int
    """The address of the registers among which are two free-running counters."""
    megahertz: int
    """Of the faster counter."""


@dataclass(frozen=True)
class Cross:
    emulator: str
    package: str
    """Debian's name for what provides the emulator."""
    clang_flags: tuple[str, ...]
    """As `zig cc` spells them."""
    gcc: str = ""
    """The name of a GCC for this core, if one can be used too."""
    gcc_packages: str = ""
    gcc_flags: tuple[str, ...] = ()
    board: Board | None = None
    """Without one, the emulator runs a Linux program."""


def _cortex_m(clang_cpu: str, gcc_flags: str, board: Board) -> Cross:
    # Without -fhosted, Clang would call memcpy even for four bytes.
    clang = f"-target thumb-freestanding-eabihf -mcpu={clang_cpu} -fhosted -fomit-frame-pointer"
    return Cross(
        emulator="qemu-system-arm",
        package="qemu-system-arm",
        clang_flags=tuple(clang.split()),
        gcc="arm-none-eabi-gcc",
        gcc_packages="gcc-arm-none-eabi libnewlib-arm-none-eabi",
        gcc_flags=("-mthumb", "-mfloat-abi=hard", *gcc_flags.split()),
        board=board,
    )


LINUX_ON_ARM = Cross("qemu-aarch64", "qemu-user", ("-target", "aarch64-linux-musl", "-static"))
LINUX_WITH_DOTPROD = replace(
    LINUX_ON_ARM, clang_flags=(*LINUX_ON_ARM.clang_flags, "-DRUSHLIGHT_DOTPROD")
)
M4 = _cortex_m(
    "cortex_m4+vfp4d16sp",
    "-mcpu=cortex-m4 -mfpu=fpv4-sp-d16",
    Board("mps2-an386", 0x21000000, 16 << 20, 0x40028000, 25),
)
M7 = _cortex_m(
    "cortex_m7+fp_armv8d16",
    "-mcpu=cortex-m7 -mfpu=fpv5-d16",
    Board("mps2-an500", 0x60000000, 16 << 20, 0x40028000, 25),
)
M55 = _cortex_m(
    "cortex_m55+mve_fp+fp_armv8d16",
    "-mcpu=cortex-m55",
    Board("mps3-an547", 0x60000000, 256 << 20, 0x49302000, 20),
)
