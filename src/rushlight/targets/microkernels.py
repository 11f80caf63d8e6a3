"""Microkernel records: all that differs between the GEMMs of two element types or two targets."""

from dataclasses import dataclass, replace

_INT8_BLOCK = 64
"""The most columns whose int32 sums are held at once. The headers know it as `RL_BLOCK`."""
_LARGEST_TILE_SIDE = 8
"""In pixels, or in vectors."""
_MOST_SQUARES = 14
FLOAT_LOADS = {"float32": "v_load", "float16": "v_load_f16", "int8": "v_load_i8"}


@dataclass(frozen=True)
class Microkernel:
    """Computes one tile of a GEMM or convolution: a few pixels by a few columns."""

    inputs: str
    weights: str
    """Element types, by NumPy's names."""
    depthwise: bool
    intrinsic: str
    """The C function that loads a vector of weights for float inputs, or sums a tile of codes."""
    tiles: tuple[tuple[int, int], ...]
    """The largest tiles that fit the registers, as pixels and columns, from the narrowest on."""
    panel: int
    """The weights are packed in panels of so many columns."""
    column_step: int
    """The last panel may be narrower, and is padded to a multiple of this."""
    depth_step: int = 1
    """The depth is padded to a multiple of this."""
    split: tuple[int, ...] = ()
    order: tuple[int, ...] = (0, 1)
    """A panel `[depth, columns]` is reshaped to `[-1, *split, columns]`, and transposed by this."""
    gathers: bool = False
    """Whether it collects the inputs of each pixel, so that a tile may span rows."""
    widen: str | None = None
    """The C function that lays one pixel's inputs out as 16-bit numbers, if it needs those."""


def float_microkernels(lanes: int, panel_vectors: int, accumulators: int) -> list[Microkernel]:
    """The float microkernels, which are generated from any target's vector operations."""
    widths = range(1, min(accumulators, _LARGEST_TILE_SIDE) + 1)
    tiles = tuple((min(accumulators // n, _LARGEST_TILE_SIDE), n * lanes) for n in widths)
    return [
        Microkernel("float32", weights, depthwise, load, tiles, panel_vectors * lanes, lanes)
        for weights, load in FLOAT_LOADS.items()
        for depthwise in (False, True)
    ]


def winograd_microkernel(direct: Microkernel, accumulators: int, lanes: int) -> Microkernel:
    """The microkernel for Winograd. Its inputs need no pointer each, so its tiles are taller."""
    tiles = ((min(accumulators * lanes // n, _MOST_SQUARES), n) for _, n in direct.tiles[:4])
    return replace(direct, tiles=tuple(tiles))


def grouped_microkernel(inputs: str, panel: int) -> Microkernel:
    """For weights in groups. It is the same on every target, and so is the weights' layout."""
    routine = {"float32": "g_add_floats", "int8": "g_add_codes"}[inputs]
    return Microkernel(inputs, "grouped", False, routine, ((4, panel),), panel, panel, gathers=True)


def int8_dots(
    pixels: int,
    panel: int,
    depth_step: int,
    split: tuple[int, ...],
    order: tuple[int, ...] = (0, 2, 1),
    widens: bool = False,
) -> Microkernel:
    """The routine `q_dots_<pixels>`, which takes inputs from `q_widen_<pixels>` if it `widens`."""
    widen, tiles = f"q_widen_{pixels}" if widens else None, ((pixels, _INT8_BLOCK),)
    packing = (panel, panel, depth_step, split, order)
    return Microkernel("int8", "int8", False, f"q_dots_{pixels}", tiles, *packing, True, widen)


def for_int16(dots: Microkernel) -> Microkernel:
    """The same tile for int16 inputs, in `q_dots16_<pixels>` and `q_widen16_<pixels>`."""
    pixels = dots.tiles[0][0]
    widen = dots.widen and f"q_widen16_{pixels}"
    return replace(dots, inputs="int16", intrinsic=f"q_dots16_{pixels}", widen=widen)


INT16_DEPTHWISE = Microkernel(
    "int16", "int8", True, "q_depthwise16", ((1, _INT8_BLOCK),), _INT8_BLOCK, 1, gathers=True
)
"""Every target has this routine, which is written over its vector operations."""


def int8_depthwise(channels: int) -> Microkernel:
    """The routine `q_depthwise`, which takes so many channels at a time."""
    return Microkernel(
        "int8", "int8", True, "q_depthwise", ((1, _INT8_BLOCK),), channels, 1, gathers=True
    )
