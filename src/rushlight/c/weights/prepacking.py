"""Prepacks the weights of a GEMM in the order in which its microkernel reads them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from rushlight.c.index.expression import Index, Weight
from rushlight.c.index.operands import Geometry
from rushlight.ir.types import Array, round_up
from rushlight.targets.microkernels import Microkernel

_DEEPEST_PATCH = 256
"""This bounds the stack of a kernel, whatever its layer."""


@dataclass(frozen=True)
class Chunks:
    """A window's rows, taps and channels, cut into equal chunks that are gathered in turn."""

    shape: tuple[int, int, int]
    counts: tuple[int, int, int]
    is_full: bool
    """Whether no chunk needs padding."""
    in_place: bool
    """Whether a chunk can be read where it lies."""


@dataclass(frozen=True)
class Panels:
    """Matrices of `depth` by `columns`, each stored as a row of panels of `width` columns.

    The last panel may be narrower. With `chunks`, each chunk is stored like a matrix.
    """

    weight: Weight
    matrices: int
    depth: int
    columns: int
    width: int
    chunks: Chunks | None

    @property
    def chunk_count(self) -> int:
        return prod(self.chunks.counts) if self.chunks else 1

    def width_at(self, column: int) -> int:
        """The width of the panel that holds this column."""
        return min(self.width, self.columns - column // self.width * self.width)

    def start(self, matrix: Index, column: Index) -> Index:
        """The position of the panel that begins at this column."""
        return (matrix * self.columns + column) * self.depth


def chunks_for(microkernel: Microkernel, geometry: Geometry, channels: int) -> Chunks | None:
    """Only a microkernel that copies its inputs into a patch needs them cut."""
    if not microkernel.gathers or microkernel.depthwise:
        return None
    rows, taps, step = geometry.y_window.size, geometry.x_window.size, microkernel.depth_step
    single = geometry.taps == 1 and not geometry.is_padded
    unlimited = single and not microkernel.widen and not channels % step
    shape = (1, 1, channels) if unlimited else _chunk_shape(rows, taps, channels, step)
    counts = (rows // shape[0], taps // shape[1], -(-channels // shape[2]))
    is_full = not channels % shape[2] and not prod(shape) % step
    return Chunks(shape, counts, is_full, single and is_full)


def _chunk_shape(rows: int, taps: int, channels: int, step: int) -> tuple[int, int, int]:
    def largest_divisor(length: int, each: int) -> int:
        return max(n for n in range(1, _DEEPEST_PATCH // each + 1) if not length % n)

    if taps * channels <= _DEEPEST_PATCH:
        return largest_divisor(rows, taps * channels), taps, channels
    if channels <= _DEEPEST_PATCH:
        return 1, largest_divisor(taps, channels), channels
    fewest = -(-channels // _DEEPEST_PATCH)
    sizes = (round_up(-(-channels // n), step) for n in range(fewest, fewest + 3))
    return 1, 1, min(sizes, key=lambda size: round_up(channels, size))


def prepack(matrices: Array, microkernel: Microkernel, chunks: Chunks | None) -> Panels:
    """`matrices` is `[count, depth, columns]`."""
    number, _, columns = matrices.shape
    if chunks:
        # A chunk of several taps has all channels, and one of several rows has all taps.
        taps = prod(chunks.shape[:2] + chunks.counts[:2])
        by_tap = matrices.reshape(number * taps, -1, columns)
        matrices = padded(by_tap, 1, chunks.shape[2]).reshape(-1, prod(chunks.shape), columns)
    matrices = padded(matrices, 1, microkernel.depth_step)
    (count, depth, _), width = matrices.shape, microkernel.panel
    whole, total = columns - columns % width, round_up(columns, microkernel.column_step)
    packed = np.empty((count, depth * total), matrices.dtype)
    for first, last, size in ((0, whole, width), (whole, total, total - whole)):
        if first < last:
            part = padded(matrices[..., first:last], 2, size)
            panels = part.reshape(count, depth, -1, size).swapaxes(1, 2)
            panels = panels.reshape(*panels.shape[:2], -1, *microkernel.split, size)
            panels = panels.transpose(0, 1, *(2 + axis for axis in microkernel.order))
            packed[:, depth * first : depth * last].reshape(panels.shape)[...] = panels
    return Panels(Weight(packed), number, depth, total, width, chunks)


def winograd_weights(windows: Array) -> Array:
    """From `[3, 3, channels, columns]` to `[4, 4, channels, columns]`, rounded once."""
    transform = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    with np.errstate(invalid="ignore", over="ignore"):
        squares = np.kron(transform, transform) @ windows.reshape(9, -1)
        return np.asarray(squares.reshape(4, 4, *windows.shape[2:]), windows.dtype)


def padded(array: Array, axis: int, step: int) -> Array:
    """Pads an axis with zeros to a multiple of `step`. It copies only if it must."""
    missing = [(0, -size % step if n == axis else 0) for n, size in enumerate(array.shape)]
    return np.pad(array, missing) if missing[axis][1] else array
