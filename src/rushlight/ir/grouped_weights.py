"""Products whose encoded weights have 4 bits, zero points, or several scales in one sum."""

from dataclasses import replace
from math import prod

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import INT8, Array, Shape, round_up

PANEL, BLOCK = 16, 32
"""The grouped microkernel takes `PANEL` columns and at most `BLOCK` inputs at once."""
SHORTEST_BLOCK = 8


def batch_axes(kind: kinds.Kind | None, weights: Shape) -> int:
    """How many leading axes of the weights choose a matrix. The rest but the last are summed."""
    return len(weights) - 2 if isinstance(kind, kinds.MatMul) else 0


def has_column_scales(kind: kinds.Kind | None, weights: kinds.EncodedConstant) -> bool:
    """Whether each output column has one scale and no zero point, so it is scaled once."""
    summed = weights.scales.shape[batch_axes(kind, weights.codes.shape) : -1]
    return weights.zero_points is None and prod(summed) == 1


def is_grouped(product: Value) -> bool:
    """Whether the product needs the kernels for weights in groups."""
    _, weights, *companions = product.operands
    if not (encoded := weights.encoded):
        return False
    return bool(companions) or encoded.bits <= 4 or not has_column_scales(product.kind, encoded)


def narrowest_encoding(
    codes: Array, scales: Array, zero_points: Array
) -> kinds.EncodedConstant | None:
    """`(codes - zero_points) * scales` exactly, in 4 bits or else in 8, if either will do."""
    if codes.dtype.kind not in "iu" or not np.array_equal(zero_points, np.rint(zero_points)):
        return None
    low, high = min(int(codes.min()), zero_points.min()), max(int(codes.max()), zero_points.max())
    if float(high) - float(low) >= 256:
        return None
    bits = 4 if float(high) - float(low) < 16 else 8
    middle = 1 << (bits - 1)
    shift = 0 if -middle <= low and high < middle else int(low) + middle
    zeros = (zero_points.astype(np.int64) - shift).astype(INT8)
    scales, zeros = np.broadcast_arrays(scales, zeros)
    codes = (codes.astype(np.int64) - shift if shift else codes).astype(INT8, copy=False)
    return kinds.EncodedConstant(codes, scales, bits, zeros if zeros.any() else None)


def padded_group(size: int) -> int:
    """The length of a group once it is filled up to whole blocks."""
    return round_up(size, SHORTEST_BLOCK if size < BLOCK else BLOCK)


def padding_factor(depth: int, columns: int, group: int) -> float:
    """How many times larger the weights become when groups and panels are filled up."""
    longer = -(-depth // group) * padded_group(group) / depth
    return float(longer * -(-columns // PANEL) * PANEL / columns)


def pad_groups(weights: kinds.EncodedConstant) -> kinds.EncodedConstant:
    """Fills each group of a column up to whole blocks."""
    (*outer, _, columns), group = weights.codes.shape, weights.group[-2]
    if not (missing := padded_group(group) - group):
        return weights
    groups = np.pad(weights.codes.reshape(-1, group, columns), [(0, 0), (0, missing), (0, 0)])
    return replace(weights, codes=groups.reshape(*outer, -1, columns))


def pad_runs(b: Builder, x: Value, length: int, longer: int) -> Value:
    """Adds zeros after each run of `length` elements of the last axis, to make it `longer`."""
    if length == longer:
        return x
    if length == x.shape[-1]:
        return b.pad(x, -1, 0, longer - length)
    runs = b.pad(
        b.reshape(x, (*x.shape[:-1], x.shape[-1] // length, length)), -1, 0, longer - length
    )
    return b.reshape(runs, (*x.shape[:-1], runs.shape[-2] * longer))
