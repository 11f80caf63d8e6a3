"""How to build for a core that this machine lacks, and what emulates it."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Board:
    """A development board that QEMU models."""

    name: str
    memory: int
    """The address of its largest RAM, which takes the code and the data."""
    memory_bytes: int
    counters: int
    """The address of the registers among which are two free-running counters, if it has those."""
    megahertz: int
    """The rate of the fastest counter."""
    vectors: int = 0
    """The address at which the core looks after a reset."""
    stack_top: int = 0x20080000
    architecture: Literal["thumb", "riscv"] = "thumb"
    options: tuple[str, ...] = ()
    """Extra arguments for the emulator."""


@dataclass(frozen=True)
class Cross:
    emulator: str
    """The name of its QEMU. WebAssembly has none, and runs in an engine."""
    package: str
    """Debian's name for what provides the emulator."""
    clang_flags: tuple[str, ...]
    """The flags for Clang, as `zig cc` spells them."""
    gcc: str = ""
    """The name of a GCC for this core, if one can be used too."""
    gcc_packages: str = ""
    gcc_flags: tuple[str, ...] = ()
    board: Board | None = None
    """Without one, the emulator runs a Linux program."""


def _bare_clang(triple: str, cpu: str) -> tuple[str, ...]:
    # Without -fhosted, Clang would call memcpy even for four bytes.
    return "-target", triple, f"-mcpu={cpu}", "-fhosted"


def _cortex_m(clang_cpu: str, gcc_flags: str, board: Board, float_abi: str = "hard") -> Cross:
    abi = {"hard": "eabihf", "soft": "eabi"}[float_abi]
    return Cross(
        emulator="qemu-system-arm",
        package="qemu-system-arm",
        clang_flags=_bare_clang(f"thumb-freestanding-{abi}", clang_cpu),
        gcc="arm-none-eabi-gcc",
        gcc_packages="gcc-arm-none-eabi libnewlib-arm-none-eabi",
        gcc_flags=("-mthumb", f"-mfloat-abi={float_abi}", *gcc_flags.split()),
        board=board,
    )


LINUX_ON_ARM = Cross("qemu-aarch64", "qemu-user", ("-target", "aarch64-linux-musl", "-static"))
LINUX_WITH_DOTPROD = replace(
    LINUX_ON_ARM, clang_flags=(*LINUX_ON_ARM.clang_flags, "-DRUSHLIGHT_DOTPROD")
)
WEBASSEMBLY = Cross("", "", ("-target", "wasm32-wasi"))
# QEMU's only ARMv6-M board has 16 KB of RAM. This one's Cortex-M3 runs the same instructions.
M0PLUS = _cortex_m(
    "cortex_m0plus",
    "-mcpu=cortex-m0plus",
    Board("mps2-an385", 0x21000000, 16 << 20, 0x40028000, 25),
    float_abi="soft",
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
M33 = _cortex_m(
    "cortex_m33+dsp+fp_armv8d16sp",
    "-mcpu=cortex-m33 -mfpu=fpv5-sp-d16",
    Board("mps2-an505", 0x80000000, 16 << 20, 0x40302000, 20, 0x10000000, 0x38080000),
)
M55 = _cortex_m(
    "cortex_m55+mve_fp+fp_armv8d16",
    "-mcpu=cortex-m55",
    Board("mps3-an547", 0x60000000, 256 << 20, 0x49302000, 20),
)
RV32IMC = Cross(
    emulator="qemu-system-riscv32",
    package="qemu-system-misc",
    clang_flags=_bare_clang("riscv32-freestanding-none", "generic_rv32+m+c"),
    board=Board(
        "virt",
        memory=0x80100000,
        memory_bytes=64 << 20,
        counters=0,
        megahertz=1000,
        vectors=0x80000000,
        stack_top=0x80100000,
        architecture="riscv",
        options=("-bios", "none", "-cpu", "rv32,a=false,f=false,d=false"),
    ),
)
