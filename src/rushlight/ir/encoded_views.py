"""Folds a view of an encoded constant without decoding it."""

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate
from rushlight.ir.types import Array, Shape, TensorType, compact


def view_of(
    encoded: kinds.EncodedConstant, view: kinds.Kind, shape: Shape
) -> kinds.EncodedConstant:
    if isinstance(view, kinds.Transpose):
        return encoded.transposed(view.permutation)

    def moved(array: Array) -> Array:
        return evaluate(view, [array], TensorType(array.dtype, shape))

    given = (each for each in (encoded.scales, encoded.zero_points) if each is not None)
    parameters = np.broadcast_arrays(*(compact(moved(encoded.spread(each))) for each in given))
    scales, *zero_points = _regrouped(list(parameters))
    return kinds.EncodedConstant(moved(encoded.codes), scales, encoded.bits, *zero_points)


def _regrouped(arrays: list[Array]) -> list[Array]:
    """Keeps one element of each of the longest equal runs in which none of the arrays changes."""
    for axis, length in enumerate(arrays[0].shape):
        rows = (np.moveaxis(array, axis, 0) for array in arrays)
        changes = np.any([(a[1:] != a[:-1]).any(tuple(range(1, a.ndim))) for a in rows], 0)
        run = np.gcd.reduce([length, *np.flatnonzero(changes) + 1])
        arrays = [array.take(range(0, length, run), axis) for array in arrays]
    return arrays
