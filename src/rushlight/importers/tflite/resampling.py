"""Resizing of images."""

import numpy as np

from rushlight.importers.graph import check_size
from rushlight.importers.operators import LONGEST_RESIZED, picked
from rushlight.importers.tflite.table import SAME_SCALE, rule
from rushlight.importers.values import Refused, Tensor, constant, numbers
from rushlight.ir.types import Array


def _centres(x: Tensor, size: Tensor, aligns_corners: bool, has_half_pixels: bool) -> list[Array]:
    """Where in the input each row and column of the result lies, in float32 as LiteRT has it."""
    batch, *olds, channels = x.shape
    news = numbers(size, "its size")
    if not all(type(length) is int and 0 < length <= LONGEST_RESIZED for length in (*olds, *news)):
        raise Refused("resizes an axis whose length varies, is zero or is over a million")
    check_size(tuple(n for n in (batch, *news, channels) if type(n) is int), "a resized image")
    found = []
    for old, new in zip(olds, news, strict=True):
        ends = int(aligns_corners and new > 1)
        ratio = np.float32(old - ends) / np.float32(new - ends)
        found.append((np.arange(new) + has_half_pixels / 2).astype(np.float32) * ratio)
    return found


def _picked(x: Tensor, rows: Array, columns: Array) -> Tensor:
    return picked(picked(x, 1, rows), 2, columns)


@rule("RESIZE_NEAREST_NEIGHBOR", scaling=SAME_SCALE)
def _nearest(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    centres = _centres(x, size, align_corners, half_pixel_centers)
    return _picked(x, *(np.floor(each.astype(np.float64) + align_corners / 2) for each in centres))


@rule("RESIZE_BILINEAR", scaling=SAME_SCALE)
def _bilinear(
    x: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """All four neighbours are picked before any is weighted, so that codes can stay integers."""
    centres = _centres(x, size, align_corners, half_pixel_centers)
    (down, top), (across, left) = (
        np.modf(np.maximum(each - np.float32(half_pixel_centers / 2), 0)) for each in centres
    )

    def mixed(first: Tensor, second: Tensor, share: Array) -> Tensor:
        return first * constant(1 - share) + second * constant(share)

    upper, lower = (
        mixed(_picked(x, rows, left), _picked(x, rows, left + 1), across[:, None])
        for rows in (top, top + 1)
    )
    return mixed(upper, lower, down[:, None, None])
