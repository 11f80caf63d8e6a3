"""The instruction sets. Nothing outside this folder names one."""

from dataclasses import dataclass, replace

from rushlight.targets import boards, dots


@dataclass(frozen=True)
class Target:
    name: str
    header: str
    """The file in this folder that defines the vector operations."""
    lanes: int
    panel_vectors: int
    """The width of a panel of packed weights."""
    accumulators: int
    """How many vector registers a tile may use for its sums."""
    chains: int
    """How many independent sums it takes to keep the multipliers busy."""
    integers: dots.Integers
    flags: tuple[str, ...] = ()
    machines: tuple[str, ...] = ()
    """The values of `platform.machine()` that can run it. Any can, if there are none."""
    features: tuple[str, ...] = ()
    """What the processor must have, by NumPy's names."""
    unrolled_steps: int = 4
    """A sum of up to so many steps gets no loop, which trades code size for speed."""
    cross: boards.Cross | None = None
    """How other machines build and emulate it."""

    @property
    def panel_width(self) -> int:
        return self.panel_vectors * self.lanes


PORTABLE = Target(
    "c",
    "rushlight_scalar.h",
    lanes=1,
    panel_vectors=4,
    accumulators=12,
    chains=4,
    integers=dots.PORTABLE,
)
AVX2 = Target(
    "avx2",
    "rushlight_avx2.h",
    lanes=8,
    panel_vectors=2,
    accumulators=12,
    chains=8,
    integers=dots.AVX2,
    flags=("-mavx2", "-mfma", "-mf16c"),
    machines=("x86_64", "AMD64"),
    features=("AVX2", "FMA3", "F16C"),
    unrolled_steps=12,
)
NEON = Target(
    "neon",
    "rushlight_neon.h",
    lanes=4,
    panel_vectors=4,
    accumulators=20,
    chains=8,
    integers=dots.NEON,
    machines=("aarch64", "arm64"),
    unrolled_steps=12,
    cross=boards.LINUX_ON_ARM,
)
_BARE = ("a board with no operating system",)
CORTEX_M4 = replace(PORTABLE, name="cortex-m4", integers=dots.DSP, machines=_BARE, cross=boards.M4)
CORTEX_M7 = replace(CORTEX_M4, name="cortex-m7", cross=boards.M7)
CORTEX_M55 = Target(
    "cortex-m55",
    "rushlight_helium.h",
    lanes=4,
    panel_vectors=2,
    accumulators=4,
    chains=2,
    integers=dots.HELIUM,
    machines=_BARE,
    cross=boards.M55,
)

TARGETS = {t.name: t for t in (AVX2, NEON, PORTABLE, CORTEX_M4, CORTEX_M7, CORTEX_M55)}
"""By name, with the fastest first among those that one machine can run."""
