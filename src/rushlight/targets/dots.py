"""The int8 dot-product tiles that each instruction set brings, and how they want their weights."""

from dataclasses import dataclass

import numpy as np

from rushlight.ir.types import Array

BLOCK = 64
"""The most columns whose sums are held at once. The headers know it as `RL_BLOCK`."""


@dataclass(frozen=True)
class DotTile:
    """The C function `q_dots_<pixels>`, which sums so many pixels by so many columns at a time."""

    pixels: int
    columns: int
    step: int
    """The depth is a multiple of this."""
    split: tuple[int, ...]
    order: tuple[int, ...]
    """Weights `[depth, columns]` are reshaped to `[-1, *split, columns]`, then transposed by it."""
    widens: bool = False
    """Whether it reads 16-bit inputs, as `q_widen_<pixels>` lays them out."""

    def arrange(self, panels: Array) -> Array:
        """`panels` is `[count, depth, columns]`."""
        return np.transpose(panels.reshape(-1, *self.split, self.columns), self.order)


@dataclass(frozen=True)
class Integers:
    header: str
    """The file in this folder that defines the tiles, and any vectors of integers."""
    tiles: tuple[DotTile, ...]
    depthwise_channels: int
    """How many channels `q_depthwise` takes at a time."""


_ROWS_OF_16 = DotTile(1, 4, 16, (16,), (0, 2, 1))

PORTABLE = Integers("rushlight_scalar_int8.h", (_ROWS_OF_16,), 16)
NEON = Integers("rushlight_neon_int8.h", (_ROWS_OF_16,), 8)
HELIUM = Integers("rushlight_helium_int8.h", (_ROWS_OF_16,), 16)
AVX2 = Integers(
    "rushlight_avx2_int8.h",
    tuple(DotTile(pixels, 16, 8, (2,), (0, 2, 1), widens=True) for pixels in (4, 1)),
    16,
)
DSP = Integers(
    "rushlight_dsp_int8.h",
    (
        DotTile(4, 2, 8, (2, 2), (0, 2, 1, 3), widens=True),
        DotTile(1, 4, 16, (4,), (0, 2, 1), widens=True),
    ),
    4,
)
