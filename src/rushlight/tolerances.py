"""How far a compiled tensor may lie from PyTorch's."""

import numpy as np

from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.types import UINT8, Array

TOLERANCES = {"float32": (1e-4, 2e-5), "float16": (1e-2, 1e-2), "bfloat16": (5e-2, 5e-2)}
"""By type: the relative tolerance, and the absolute one as a share of the largest value."""
INTEGER_TOLERANCES = {"int8": 0.05, "int4": 0.4}
"""As a share of the largest value that a tensor takes in any call: about six steps of int8, or
three of int4."""
ROUNDING_FACTOR = 4
"""How many times PyTorch's own error against float64 still counts as rounding."""
DITHER_FACTOR = 2
"""How many times as far as flipped roundings move a PT2E program still counts as rounding."""
_LARGEST_ROUNDING = 1e-2
"""As a share of the largest value. Beyond it float64 took another path, and proves nothing."""
_LEAST_ABSOLUTE_TOLERANCE = 1e-5


def coarseness(dtype: str) -> float:
    return INTEGER_TOLERANCES.get(dtype) or TOLERANCES.get(dtype, (0.0, 0.0))[0]


def peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)] * 1.0).max(initial=0))


def default_tolerances(expected: Array, coarse: str, highest: float | None) -> tuple[float, float]:
    """`highest` is given for integer models, whose steps follow a tensor's range over all calls."""
    if highest is not None and (
        expected.dtype.kind == "f" or expected.dtype in (*CODE_TYPES, UINT8)
    ):
        return 0.0, max(
            INTEGER_TOLERANCES.get(coarse, INTEGER_TOLERANCES["int8"]) * highest,
            _LEAST_ABSOLUTE_TOLERANCE,
        )
    if expected.dtype.kind not in "fc":
        return 0.0, 0.0
    relative, share = TOLERANCES.get(coarse, TOLERANCES["float32"])
    return relative, max(share * _scale(expected), _LEAST_ABSOLUTE_TOLERANCE)


def distances(actual: Array, expected: Array) -> Array:
    """Zero between equal infinities and between NaNs, and infinite where only one is a number."""
    wide = np.clongdouble if "c" in (actual.dtype.kind, expected.dtype.kind) else np.longdouble
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        apart = np.abs(actual.astype(wide) - expected.astype(wide))
    return np.where(same, 0, np.nan_to_num(apart, nan=np.inf, posinf=np.inf))


def is_rounding(actual: Array, eager: Array, exact: Array) -> bool:
    """Whether `actual` is about as near to float64's answer as float32 eager PyTorch is.

    That must hold of the worst element, which shows one bad value, and of the root mean square,
    which shows a small bias in many.
    """
    if exact.shape != eager.shape:
        return False
    ours, theirs = distances(actual, exact), distances(eager, exact)
    if not theirs.max(initial=0) <= _LARGEST_ROUNDING * _scale(eager):
        return False
    return all(
        bool(norm(ours) <= ROUNDING_FACTOR * norm(theirs)) for norm in (np.max, np.linalg.norm)
    )


def _scale(array: Array) -> float:
    """The median keeps one huge value, such as a mask's, from excusing errors in the others."""
    sizes = np.abs(array[np.isfinite(array)])
    return min(float(sizes.max()), 100 * float(np.median(sizes))) if sizes.size else 0.0
