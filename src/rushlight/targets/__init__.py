"""One record for each instruction set or board. It imports nothing heavy, for `--help`."""

from dataclasses import dataclass, replace
from functools import cached_property

from rushlight.targets import boards
from rushlight.targets.microkernels import (
    INT16_DEPTHWISE,
    Microkernel,
    float_microkernels,
    for_int16,
    int8_depthwise,
    int8_dots,
)

INTRINSICS_HEADERS = r"\w*intrin|arm_(acle|[a-z]{2}16|mve\w*|neon)"
"""Matches the headers of compilers, which a model's header must not hide."""
OLDEST_PROCESSORS = {
    **dict.fromkeys(("x86_64", "AMD64"), "-march=x86-64"),
    **dict.fromkeys(("aarch64", "arm64", "ARM64"), "-march=armv8-a"),
}
"""By `platform.machine()`, the flag that keeps a compiler to what every such machine has."""


@dataclass(frozen=True)
class Target:
    name: str
    header: str
    """The file in this folder that defines the vector operations."""
    lanes: int
    panel_vectors: int
    """The width of a panel of packed float weights, in vectors."""
    accumulators: int
    """How many vector registers a tile may use for its sums."""
    chains: int
    """How many independent sums it takes to keep the multipliers busy."""
    int8_header: str
    """The file in this folder that defines the int8 routines, and any vectors of integers."""
    int8_microkernels: tuple[Microkernel, ...]
    """Its int8 microkernels, from the tile with the most pixels down."""
    groups_header: str = "rushlight_scalar_groups.h"
    """The file in this folder that defines the routines for weights in groups."""
    flags: tuple[str, ...] = ()
    machines: tuple[str, ...] = ()
    """The values of `platform.machine()` that can run it. Any can, if there are none."""
    features: tuple[str, ...] = ()
    """What the processor must have, by NumPy's names."""
    optional: tuple[tuple[str, str], ...] = ()
    """Features that its headers can do without, each with its flag among `flags`."""
    cache_bytes: int = 0
    """How much of a core's own cache a layer may count on."""
    unrolled_steps: int = 4
    """A sum of up to so many steps gets no loop, which trades code size for speed."""
    cross: boards.Cross | None = None
    """How other machines build and emulate it."""
    baseline: "Target | None" = None
    """The target that this one extends, adjusted so that both read the same packed weights."""
    condition: str = ""
    """With a baseline: the C preprocessor's test for whether a build may use this one."""
    column_step: int = 1
    """Packed float weights are padded to a multiple of so many columns, or of the lanes."""

    @property
    def is_large_core(self) -> bool:
        """Whether it has a cache, and so the memory to trade code and scratch for speed."""
        return self.cache_bytes > 0

    @property
    def is_webassembly(self) -> bool:
        return self.cross is boards.WEBASSEMBLY

    @cached_property
    def microkernels(self) -> list[Microkernel]:
        floats = float_microkernels(self.lanes, self.panel_vectors, self.accumulators)
        floats = [replace(each, column_step=max(self.lanes, self.column_step)) for each in floats]
        wide = [for_int16(each) for each in self.int8_microkernels if not each.depthwise]
        return [*floats, *self.int8_microkernels, *wide, INT16_DEPTHWISE]

    def microkernel(self, inputs: str, weights: str, depthwise: bool, pixels: int) -> Microkernel:
        """The first microkernel for these types. If it gathers, it must fill over half its tile."""
        return next(
            each
            for each in self.microkernels
            if (each.inputs, each.weights, each.depthwise) == (inputs, weights, depthwise)
            and (2 * pixels > each.tiles[0][0] or not each.gathers)
        )


_CACHE_BYTES = 512 * 1024
_ROWS_OF_16 = int8_dots(pixels=1, panel=4, depth_step=16, split=(16,))

PORTABLE = Target(
    "c",
    "rushlight_scalar.h",
    lanes=1,
    panel_vectors=4,
    accumulators=12,
    chains=4,
    int8_header="rushlight_scalar_int8.h",
    int8_microkernels=(_ROWS_OF_16, int8_depthwise(16)),
)
AVX2 = Target(
    "avx2",
    "rushlight_avx2.h",
    lanes=8,
    panel_vectors=2,
    accumulators=12,
    chains=8,
    int8_header="rushlight_avx2_int8.h",
    int8_microkernels=(
        *(int8_dots(pixels, panel=16, depth_step=8, split=(2,), widens=True) for pixels in (4, 1)),
        int8_depthwise(16),
    ),
    groups_header="rushlight_avx2_groups.h",
    flags=("-mavx2", "-mfma", "-mf16c"),
    machines=("x86_64", "AMD64"),
    features=("AVX2", "FMA3", "F16C"),
    cache_bytes=_CACHE_BYTES,
    unrolled_steps=12,
)
NEON = Target(
    "neon",
    "rushlight_neon.h",
    lanes=4,
    panel_vectors=4,
    accumulators=20,
    chains=8,
    int8_header="rushlight_neon_int8.h",
    int8_microkernels=(_ROWS_OF_16, int8_depthwise(8)),
    machines=("aarch64", "arm64", "ARM64"),
    cache_bytes=_CACHE_BYTES,
    unrolled_steps=12,
    cross=boards.LINUX_ON_ARM,
)
_AVX512_PARTS = ("F", "BW", "DQ", "VL")
AVX512 = replace(
    AVX2,
    name="avx512",
    header="rushlight_avx512.h",
    lanes=16,
    panel_vectors=1,
    accumulators=28,
    int8_header="rushlight_avx512_int8.h",
    int8_microkernels=(
        int8_dots(pixels=8, panel=16, depth_step=8, split=(2,), widens=True),
        *AVX2.int8_microkernels,
    ),
    flags=(*AVX2.flags, *(f"-mavx512{part.lower()}" for part in (*_AVX512_PARTS, "VNNI"))),
    features=(*AVX2.features, *(f"AVX512{part}" for part in _AVX512_PARTS)),
    optional=(("AVX512VNNI", "-mavx512vnni"),),
    baseline=replace(AVX2, column_step=16),
    condition=" && ".join(f"defined(__AVX512{part}__)" for part in _AVX512_PARTS),
)
_NEON_TILES = (
    int8_dots(pixels=4, panel=4, depth_step=16, split=(16,), widens=True),
    *NEON.int8_microkernels,
)
NEON_DOTPROD = replace(
    NEON,
    name="neon-dotprod",
    int8_header="rushlight_neon_dotprod_int8.h",
    int8_microkernels=_NEON_TILES,
    flags=("-DRUSHLIGHT_DOTPROD",),
    features=("ASIMDDP",),
    cross=boards.LINUX_WITH_DOTPROD,
    baseline=replace(NEON, int8_microkernels=_NEON_TILES),
    condition="defined(__ARM_FEATURE_DOTPROD) || defined(RUSHLIGHT_DOTPROD)",
)
WASM = Target(
    "wasm",
    "rushlight_wasm.h",
    lanes=4,
    panel_vectors=2,
    accumulators=8,  # on x86 an engine has about 14 registers, and each product takes one
    chains=8,
    int8_header="rushlight_wasm_int8.h",
    int8_microkernels=(
        *(int8_dots(pixels, panel=8, depth_step=8, split=(2,), widens=True) for pixels in (4, 1)),
        int8_depthwise(8),
    ),
    flags=("-msimd128",),
    machines=("a WebAssembly engine",),
    cache_bytes=_CACHE_BYTES,
    cross=boards.WEBASSEMBLY,
)
_BARE = ("a board with no operating system",)
CORTEX_M4 = replace(
    PORTABLE,
    name="cortex-m4",
    int8_header="rushlight_dsp_int8.h",
    int8_microkernels=(
        int8_dots(pixels=4, panel=2, depth_step=8, split=(2, 2), order=(0, 2, 1, 3), widens=True),
        int8_dots(pixels=1, panel=4, depth_step=16, split=(4,), widens=True),
        int8_depthwise(4),
    ),
    machines=_BARE,
    cross=boards.M4,
)
CORTEX_M7 = replace(CORTEX_M4, name="cortex-m7", cross=boards.M7)
CORTEX_M33 = replace(CORTEX_M4, name="cortex-m33", cross=boards.M33)
# Without an FPU each float operation is a call, so large tiles would only add code.
_SOFT_FLOAT = replace(PORTABLE, accumulators=4, chains=1, machines=_BARE)
CORTEX_M0PLUS = replace(
    _SOFT_FLOAT,
    name="cortex-m0plus",
    int8_header="rushlight_thumb1_int8.h",
    int8_microkernels=(
        int8_dots(pixels=1, panel=4, depth_step=4, split=(), order=(1, 0)),
        int8_depthwise(4),
    ),
    cross=boards.M0PLUS,
)
RV32IMC = replace(
    _SOFT_FLOAT,
    name="rv32imc",
    int8_header="rushlight_rv32_int8.h",
    int8_microkernels=(
        int8_dots(pixels=4, panel=4, depth_step=4, split=(), order=(0, 1), widens=True),
        int8_dots(pixels=1, panel=4, depth_step=8, split=(), order=(0, 1)),
        int8_depthwise(8),
    ),
    cross=boards.RV32IMC,
)
CORTEX_M55 = Target(
    "cortex-m55",
    "rushlight_helium.h",
    lanes=4,
    panel_vectors=2,
    accumulators=4,
    chains=2,
    int8_header="rushlight_helium_int8.h",
    int8_microkernels=(_ROWS_OF_16, int8_depthwise(16)),
    machines=_BARE,
    cross=boards.M55,
)

_MICROCONTROLLERS = (CORTEX_M0PLUS, CORTEX_M4, CORTEX_M7, CORTEX_M33, CORTEX_M55, RV32IMC)
_NATIVE = (AVX512, AVX2, NEON_DOTPROD, NEON, PORTABLE)
TARGETS = {target.name: target for target in (*_NATIVE, WASM, *_MICROCONTROLLERS)}
"""By name, with the fastest first among those that one machine can run."""
