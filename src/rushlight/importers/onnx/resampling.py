"""Resizing, one axis at a time, and sampling at coordinates that are known only at run time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

from rushlight.importers.graph import check_size
from rushlight.importers.onnx.table import rule
from rushlight.importers.operators import LONGEST_RESIZED, picked
from rushlight.importers.values import Refused, Tensor, Value, constant, numbers
from rushlight.ir.types import Array

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""The transformations that treat all elements alike if the scale is whole."""
_BY_DIRECTION = "floor_up_ceil_down"
OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": _BY_DIRECTION}
"""The attributes for what Resize did before opset 11. No newer file has this way to round."""


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    region: tuple[float, float]

    def sources(self, mode: str) -> Array:
        """Where in the input each element of the result lies."""
        x, (start, end), last = np.arange(self.new), self.region, self.old - 1
        centred = (x + 0.5) / self.scale - 0.5
        spread = x * last / (self.new - 1) if self.new > 1 else x * 0.0
        unused = self.old / 2 * (1 - self.new / (self.old * self.scale))
        cropped = start * last + (end - start) * (spread if self.new > 1 else x + last / 2)
        by_mode: dict[str, Array] = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + unused,
            "pytorch_half_pixel": centred * (self.new > 1),
            "tf_half_pixel_for_nn": centred + 0.5,
            "align_corners": spread,
            "asymmetric": x / self.scale,
            "tf_crop_and_resize": cropped,
        }
        return by_mode[mode]

    def nearest(self, mode: str, rounding: str) -> Array:
        """Which element of the input each element of the result is."""
        if rounding == _BY_DIRECTION:
            rounding = "ceil" if self.scale < 1 else "floor"
        return _NEAREST[rounding](self.sources(mode).astype(np.float32))

    def repeats(self, mode: str, rounding: str) -> bool:
        """Whether `nearest` repeats each element so many times, whatever the length."""
        if mode not in _PERIODIC or type(self.scale) is not float or self.scale % 1:
            return False
        if not 1 < self.scale <= LONGEST_RESIZED:
            return False
        return not replace(self, old=1, new=int(self.scale)).nearest(mode, rounding).any()


def _filter(mode: str, distance: Array, a: float) -> Array:
    if mode == "linear":
        return np.asarray(np.maximum(1 - distance, 0))
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, far * (distance < 2))


def _scaled(length: int, scale: float) -> int:
    """ONNX multiplies in float32, where 10 times 0.7 is 7. A length that varies gives another."""
    if type(length) is not int:
        return math.floor(length * scale)
    return math.floor(np.float32(length) * np.float32(scale))


def _axes(
    x: Tensor,
    chosen: Sequence[int],
    region: list[float],
    scales: list[float],
    sizes: list[int],
    policy: str,
) -> dict[int, _Axis]:
    olds = [x.shape[axis] for axis in chosen]
    if sizes:
        scales = [
            1.0 if statically_known_true(old == new) else new / old
            for old, new in zip(olds, sizes, strict=True)
        ]
    if sizes and policy != "stretch":
        scales = [(min if policy == "not_larger" else max)(scales)] * len(olds)
        sizes = [int(scales[0] * old + 0.5) for old in olds]
    region = region or [0.0] * len(olds) + [1.0] * len(olds)
    found = {}
    for n, (axis, old, scale) in enumerate(zip(chosen, olds, scales, strict=True)):
        ends = region[n], region[len(olds) + n]
        if not isinstance(scale, float) or scale != 1 or ends != (0, 1):
            new = sizes[n] if sizes else _scaled(old, scale)
            found[axis % x.ndim] = _Axis(old, new, scale, ends)
    return found


@rule("Resize", sizes=[3])
def _resize(
    x: Tensor,
    *targets: Value | None,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    given = (*targets, None, None, None)[:3]
    region, scales, sizes = (
        numbers(each, "its size") if each is not None and (n or crops) else []
        for n, each in enumerate(given)
    )
    dtype, outside = x.dtype, constant(False)
    found = _axes(x, axes or range(x.ndim), region, scales, sizes, keep_aspect_ratio_policy)
    for axis, each in found.items():
        if mode == "nearest" and each.repeats(coordinate_transformation_mode, nearest_mode):
            x = x.repeat_interleave(int(each.scale), axis)
            continue
        if type(each.old) is not int or type(each.new) is not int:
            raise Refused("resizes an axis whose length varies, and not by repeating each element")
        if each.new > LONGEST_RESIZED:
            raise Refused("resizes an axis to over a million elements")
        places, later = each.sources(coordinate_transformation_mode), [1] * (x.ndim - 1 - axis)
        outside = outside | constant(((places < 0) | (places > each.old - 1)).reshape(-1, *later))
        if mode == "nearest":
            x = picked(x, axis, each.nearest(coordinate_transformation_mode, nearest_mode))
            continue
        stretch = 1 / min(each.scale, 1) if antialias else 1
        reach = math.ceil(stretch * (1 if mode == "linear" else 2))
        check_size((2 * reach, each.new), "a filter")
        taps = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
        weights = _filter(mode, np.abs(taps - places) / stretch, cubic_coeff_a)
        weights *= (taps >= 0) & (taps < each.old) if exclude_outside else 1
        shares = (weights / weights.sum(0)).astype(np.float32).reshape(len(taps), -1, *later)
        terms = [
            picked(x, axis, t).float() * constant(s) for t, s in zip(taps, shares, strict=True)
        ]
        x = sum(terms[1:], terms[0])
    x = torch.where(outside, extrapolation_value, x) if crops else x
    return x.to(dtype)


@rule("GridSample")
def _sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
