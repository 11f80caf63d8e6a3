"""Prepacks a product's weights in the order in which its tiles read them."""

from dataclasses import dataclass

import numpy as np

from rushlight.c.index.expression import Index, Weight
from rushlight.ir.types import Array
from rushlight.targets import Target


@dataclass(frozen=True)
class Panels:
    """Matrices of `depth` rows, each cut into panels of `width` columns that are stored in turn.

    The last panel of a matrix may be narrower, and is padded only to a whole vector.
    """

    weight: Weight
    depth: int
    columns: int
    """Of one matrix, with the padding."""
    width: int

    def width_at(self, column: int) -> int:
        """Of the panel that holds this column."""
        return min(self.width, self.columns - column // self.width * self.width)

    def start(self, matrix: Index, column: Index) -> Index:
        """Where the panel that begins at this column lies."""
        return (matrix * self.columns + column) * self.depth


def pack(matrices: Array, target: Target) -> Panels:
    """`matrices` is `[count, depth, columns]`."""
    count, depth, columns = matrices.shape
    width, padded = target.panel_width, -(-columns // target.lanes) * target.lanes
    whole = columns // width * width
    packed = np.zeros((count, depth * padded), matrices.dtype)
    for matrix, flat in zip(matrices, packed, strict=True):
        panels = matrix[:, :whole].reshape(depth, -1, width).swapaxes(0, 1)
        flat[: depth * whole].reshape(panels.shape)[...] = panels
        flat[depth * whole :].reshape(depth, padded - whole)[:, : columns - whole] = matrix[
            :, whole:
        ]
    return Panels(Weight(packed), depth, padded, width)
