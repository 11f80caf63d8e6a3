"""Prepacks weights of 4 or 8 bits whose scale changes within a sum. All targets share the layout.

A panel has 16 columns, and is a run of 64-byte lines with a 32-bit word for each column. Its bytes
hold the codes of four neighbouring inputs, as dot-product instructions want them. With 4 bits, the
upper halves of those bytes hold the next four. Codes are unsigned, and an offset centres them.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from rushlight.c.index.expression import (
    Apply,
    Expression,
    Index,
    Iota,
    Load,
    Weight,
    literal,
    weight,
)
from rushlight.c.weights.prepacking import Panels, padded
from rushlight.ir.grouped_weights import PANEL
from rushlight.ir.kinds import EncodedConstant
from rushlight.ir.types import FLOAT16, FLOAT32, INT32, UINT8, Array


@dataclass(frozen=True)
class GroupedPanels(Panels):
    """`depth` counts the bytes of a column. Each panel has a row of `scales` for each group."""

    bits: int
    group: int
    scales: Weight
    offsets: Weight | None
    """Laid out as the scales are. Without them, the offset is `middle`."""

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def group_start(self, matrix: Index, column: Index, group: Index) -> Index:
        """Where one group's scales are, for the panel that begins at this column."""
        groups = self.depth * 8 // self.bits // self.group
        return (matrix * self.columns + column) * groups + group * self.width

    def element(self, matrix: Index, row: Index, column: Index) -> Expression:
        """One weight, decoded."""
        first, within = column // self.width * self.width, column % self.width
        codes_per_word = 32 // self.bits
        word = row // codes_per_word * self.width + within
        byte = Load(UINT8, self.weight, self.start(matrix, first) + word * 4 + row % 4)
        code = Apply(INT32, "cast", (byte,))
        if self.bits == 4:
            code = Apply(INT32, "shift_right", (code, Iota(INT32, row % 8 // 4 * 4)))
            code = Apply(INT32, "and", (code, literal(15, INT32)))
        place = self.group_start(matrix, first, row // self.group) + within
        offset = _as_float(self.offsets, place) if self.offsets else literal(self.middle, FLOAT32)
        steps = Apply(FLOAT32, "subtract", (Apply(FLOAT32, "cast", (code,)), offset))
        return Apply(FLOAT32, "multiply", (steps, _as_float(self.scales, place)))


def prepack_grouped(weights: EncodedConstant, batch_axes: int, groups: int) -> GroupedPanels:
    """Packs a matrix for each batch, and for each of a convolution's `groups` of columns."""
    shape, bits = weights.codes.shape, 4 if weights.bits <= 4 else 8
    number, middle = prod(shape[:batch_axes]) * groups, 1 << (bits - 1)

    def by_panel(array: Array) -> Array:
        """Gives `[matrix, panel, depth, column]`."""
        whole = array
        for axis in (*range(len(shape) - 2), -1):  # along which codes may share a scale too
            if array.shape[axis] < shape[axis]:
                whole = whole.repeat(shape[axis] // array.shape[axis], axis)
        split = whole.reshape(number // groups, -1, groups, shape[-1] // groups).swapaxes(1, 2)
        matrices = padded(split.reshape(number, *split.shape[2:]), 2, PANEL)
        return matrices.reshape(*matrices.shape[:2], -1, PANEL).swapaxes(1, 2)

    def unsigned(codes: Array) -> Array:
        return np.asarray(by_panel(codes).view(UINT8) + middle, UINT8)  # which wraps around

    codes = unsigned(weights.codes)
    quads = codes.reshape(*codes.shape[:2], -1, 4, PANEL).swapaxes(3, 4)
    packed = quads[:, :, 0::2] | quads[:, :, 1::2] << 4 if bits == 4 else quads
    scales = by_panel(weights.scales)
    with np.errstate(over="ignore"):
        halves = scales.astype(FLOAT16)
    zero_points = weights.zero_points
    return GroupedPanels(
        weight(packed),
        number,
        depth=4 * packed.shape[2],
        columns=packed.shape[1] * PANEL,
        width=PANEL,
        chunks=None,
        bits=bits,
        group=weights.group[-2],
        scales=weight(halves if np.array_equal(halves, scales) else scales),
        offsets=None if zero_points is None else weight(unsigned(zero_points)),
    )


def _as_float(array: Weight, position: Index) -> Expression:
    stored = Load(array.data.dtype, array, position)
    return stored if stored.dtype == FLOAT32 else Apply(FLOAT32, "cast", (stored,))
