"""Rounds weights to four bits, in groups that each have a scale."""

import numpy as np

from rushlight.ir.types import FLOAT16, FLOAT32, Array

_GROUPS = (32, 16)
"""How many neighbouring terms of a sum may share a scale."""
_EXTREME_CODES = (-8.0, -7.0, -7.4, -7.7, -8.3, -8.6, -9.0)
"""What a group's largest weight may be mapped to. Beyond -8 it is clipped, for finer steps."""
_SCALE_ROUNDING = 1 / 64
_EVEN_ENOUGH = 0.7
"""Inputs are balanced only if the least factor is below this share of the largest."""


def choose_group(depth: int) -> int:
    """The length of group that takes the least space for a sum of so many terms."""
    return min(_GROUPS, key=lambda group: -(-depth // group) * group * bits_per_weight(group))


def bits_per_weight(group: int) -> float:
    return 4 + 16 / group


def balancing_factors(weights: Array) -> Array | None:
    """For each input, a factor to move from its weights `[..., input, column]` into itself.

    Trained layers meet their largest inputs with their smallest weights, which a scale that is
    shared with other inputs would round away. Evening them out wholly would harm output layers,
    so the factors go half way.
    """
    matrices = weights.reshape(-1, *weights.shape[-2:])
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("mic,mic->i", matrices, matrices, dtype=np.float64))
        factors = np.where(norms > 0, np.sqrt(norms / norms.max()), 1).astype(FLOAT32)
    return factors if np.finfo(FLOAT32).tiny < factors.min() < _EVEN_ENOUGH else None


def choose_scales(groups: Array) -> Array:
    """For each row, the scale with the least squared error of those that are tried.

    A scale may be negative, so that the largest weight gets the code -8 whatever its sign.
    """
    columns = np.ascontiguousarray(groups.T)  # NumPy reduces across long rows much faster
    least, most = columns.min(0), columns.max(0)
    extreme = np.where(most > -least, most, least)
    extreme[np.abs(extreme) < 16 * np.finfo(FLOAT32).tiny] = -8
    columns = columns / extreme
    best, best_gain = np.full_like(extreme, -1 / 8), np.zeros_like(extreme)
    for code in _EXTREME_CODES:
        codes = nearest_codes(columns * np.float32(code))
        overlap = np.einsum("ij,ij->j", codes, columns)
        fitted = overlap / np.einsum("ij,ij->j", codes, codes)  # by least squares
        better = fitted * overlap > best_gain
        best, best_gain = np.where(better, [fitted, fitted * overlap], [best, best_gain])
    scales = best * extreme
    halves = scales.astype(FLOAT16).astype(FLOAT32)  # which take half the space, if all fit
    return np.where(np.abs(halves - scales) <= _SCALE_ROUNDING * np.abs(scales), halves, scales)


def nearest_codes(steps: Array) -> Array:
    codes: Array = np.rint(steps).clip(-8, 7)
    return codes
