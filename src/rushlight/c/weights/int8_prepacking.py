"""Prepacks the weights of an int8 product in the order in which its tile reads them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from rushlight.c.index.expression import ZERO, Index, Weight, weight
from rushlight.c.index.operands import Geometry
from rushlight.ir.types import Array
from rushlight.targets.dots import DotTile, Integers

_DEEPEST_PATCH = 256
"""This bounds the stack of a kernel, whatever its layer."""
_FEWEST_PIXELS = 3
"""For a tile of several."""


@dataclass(frozen=True)
class Chunks:
    """A window's rows, taps and channels, cut into equal chunks that are summed in turn."""

    weight: Weight
    tile: DotTile
    shape: tuple[int, int, int]
    counts: tuple[int, int, int]
    columns: int
    """With the padding that the tile needs."""
    is_full: bool
    """Whether every chunk fills its `depth`."""
    in_place: bool
    """Whether a chunk can be read where it lies."""

    @property
    def depth(self) -> int:
        return _rounded(prod(self.shape), self.tile.step)

    def start(self, matrix: Index, chunk: Index, column: Index) -> Index:
        matrix = matrix if len(self.weight.data) > 1 else ZERO
        return ((matrix * prod(self.counts) + chunk) * self.columns + column) * self.depth


@dataclass(frozen=True)
class ChannelGroups:
    """Depthwise weights by group, tap and channel. Channels that are left over lie one by one."""

    weight: Weight
    taps: int
    width: int


def pack_codes(matrices: Array, geometry: Geometry, integers: Integers) -> Chunks | ChannelGroups:
    """`matrices` is `[count, depth, columns]`."""
    if geometry.depthwise:
        return _by_channel(matrices[0], integers.depthwise_channels)
    several = prod(geometry.shape[1:3]) >= _FEWEST_PIXELS
    tile = next(tile for tile in integers.tiles if several or tile.pixels == 1)
    rows, taps, (count, depth, columns) = geometry.down.size, geometry.across.size, matrices.shape
    window = (rows, taps, depth // (rows * taps))
    single = rows * taps == 1 and not geometry.is_padded
    unlimited = single and not tile.widens and not depth % tile.step
    shape = window if unlimited else _chunk_shape(*window, tile.step)
    counts = (rows // shape[0], taps // shape[1], -(-window[2] // shape[2]))
    size, wide = prod(shape), _rounded(columns, tile.columns)

    matrices = matrices.reshape(count, *window, columns)
    spare = counts[2] * shape[2] - window[2]
    # A chunk of several taps has all channels, and one of several rows all taps, so they are runs.
    chunks = np.pad(matrices, [(0, 0)] * 3 + [(0, spare), (0, wide - columns)])
    chunks = np.pad(chunks.reshape(-1, size, wide), [(0, 0), (0, -size % tile.step), (0, 0)])
    panels = chunks.reshape(*chunks.shape[:2], -1, tile.columns).swapaxes(1, 2)
    packed = weight(tile.arrange(panels).reshape(count, -1))
    is_full = not spare and not size % tile.step
    return Chunks(packed, tile, shape, counts, wide, is_full, single and is_full)


def _chunk_shape(rows: int, taps: int, channels: int, step: int) -> tuple[int, int, int]:
    def most(length: int, each: int) -> int:
        fitting = (n for n in range(1, length + 1) if n * each <= _DEEPEST_PATCH)
        return max(n for n in fitting if not length % n)

    if taps * channels <= _DEEPEST_PATCH:
        return most(rows, taps * channels), taps, channels
    if channels <= _DEEPEST_PATCH:
        return 1, most(taps, channels), channels
    fewest = -(-channels // _DEEPEST_PATCH)
    sizes = (_rounded(-(-channels // n), step) for n in range(fewest, fewest + 3))
    return 1, 1, min(sizes, key=lambda size: _rounded(channels, size))


def _by_channel(matrix: Array, width: int) -> ChannelGroups:
    taps, channels = matrix.shape
    whole = channels - channels % width
    groups = matrix[:, :whole].reshape(taps, -1, width).swapaxes(0, 1)
    packed = np.concatenate([groups.ravel(), matrix[:, whole:].T.ravel()])
    return ChannelGroups(weight(packed), taps, width)


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step
