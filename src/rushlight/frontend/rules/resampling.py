"""Interpolation in every mode, as a weighted sum of a few neighbours along each axis in turn.

The neighbours and weights are measured by running PyTorch's own kernel on combs of impulses. So
its conventions for corners, scales, rounding and antialiasing are not written a second time.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import ceil
from typing import Any

import numpy as np
import torch

from rushlight.frontend.rules.movement import stretch
from rushlight.frontend.rules.table import Expected, along, rule
from rushlight.frontend.tensors import Unsupported
from rushlight.graph.operators import arguments_of, overload_of
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.sizes import varies
from rushlight.ir.types import FLOAT32, INDEX, Array

_WIDEST_FILTER = 6
_UNROLLED_TAPS = 6


@rule(
    *(f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3))
)
@rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa")
def _interpolate(b: Builder, out: Expected, x: Value, *args: Any) -> Value:
    operator = overload_of(out.node)
    if x.dtype != FLOAT32 and "nearest" not in str(operator):
        raise Unsupported("is not supported on integers", "Convert its argument with float().")
    options = dict(zip(list(arguments_of(out.node))[1:], args, strict=True))
    if "nearest" in str(operator) and varies(x.shape[2:]):
        for axis, factor in enumerate(options.get("scale_factors") or [0.5], start=2):
            if factor != int(factor):
                return NotImplemented  # type: ignore[no-any-return]
            x = stretch(b, x, axis, int(factor))
        return x
    for axis in range(2, x.rank):
        kernel = _along_one_axis(operator, options, axis - 2, out.shape[2:])
        x = _resample(b, x, axis, *_measure(kernel, x.shape[axis], out.shape[axis]))
    return x


def _along_one_axis(
    operator: Any, options: dict[str, Any], axis: int, sizes: Sequence[int]
) -> Callable[[Array], Array]:
    """The operator as a function from rows to rows. The other axes have two equal elements."""

    def only(numbers: Sequence[Any], neutral: Any) -> list[Any]:
        return [number if n == axis else neutral for n, number in enumerate(numbers)]

    arguments = dict(options)
    if options["output_size"] is not None:
        arguments["output_size"] = only(sizes, 2)
    if options.get("scale_factors") is not None:
        arguments["scale_factors"] = only(options["scale_factors"], 1.0)
    scales = [name for name in options if name.startswith("scales")]
    arguments.update(zip(scales, only([options[name] for name in scales], None), strict=True))

    def kernel(rows: Array) -> Array:
        shape = (1, len(rows), *only([rows.shape[1]] * len(sizes), 1))
        x = torch.from_numpy(rows).reshape(shape).expand(1, -1, *only([-1] * len(sizes), 2))
        y = operator(x.contiguous(), *arguments.values())
        return np.asarray(y[(0, slice(None), *only([slice(None)] * len(sizes), 0))])

    return kernel


def _measure(kernel: Callable[[Array], Array], length: int, count: int) -> tuple[Array, Array]:
    """The input index and the weight for each tap and output position.

    The kernel runs on combs of impulses, spaced so that no output sees two. Impulses of height one
    give the weight, and impulses as high as their own number show which one it was.
    """
    spacing = min(length, _WIDEST_FILTER * ceil(2 * length / count) + 2)
    teeth, phases = np.divmod(np.arange(length), spacing)
    combs = (phases == np.arange(spacing)[:, None]).astype(np.float32)
    weights, numbered = kernel(combs), kernel(combs * teeth.astype(np.float32))
    tooth = np.rint(np.divide(numbered, weights, np.zeros_like(weights), where=weights != 0))
    places = tooth.astype(np.int64) * spacing + np.arange(spacing)[:, None]
    order = np.argsort(weights == 0, 0, kind="stable")[: max((weights != 0).sum(0).max(), 1)]
    places, weights = (np.take_along_axis(table, order, 0) for table in (places, weights))
    return np.where(weights != 0, places, places[0]), weights


def _resample(b: Builder, x: Value, axis: int, places: Array, weights: Array) -> Value:
    (taps, count), length = places.shape, x.shape[axis]
    if (weights == 1).all() and taps == 1:
        if np.array_equal(places[0], np.arange(length).repeat(count // length)):
            return stretch(b, x, axis, count // length)
        return b.gather(x, axis, b.constant(places[0], INDEX))
    if taps > _UNROLLED_TAPS:
        seen = b.gather(x, axis, b.constant(places, INDEX))
        factors = b.constant(weights.reshape(taps, count, *[1] * (x.rank - axis - 1)))
        total = b.reduce("add", b.apply("multiply", seen, factors), [axis])
        return b.reshape(total, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    terms = []
    for place, weight in zip(places, weights, strict=True):
        seen = b.gather(x, axis, b.constant(place, INDEX))
        terms.append(b.apply("multiply", seen, along(b, b.constant(weight), axis, x.rank)))
    return reduce(partial(b.apply, "add"), terms)
