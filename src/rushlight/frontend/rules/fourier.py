"""Fourier transforms, one axis at a time."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from rushlight.frontend.rules.complex_numbers import complex_rule
from rushlight.frontend.rules.movement import pad_or_crop
from rushlight.frontend.rules.strides import overlap_add
from rushlight.frontend.rules.table import Expected
from rushlight.frontend.tensors import Unsupported
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex, from_pairs, scale, to_pairs
from rushlight.ir.fourier import whole_spectrum
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32


def _rows(b: Builder, x: Value, axis: int) -> Value:
    """Reshapes `x` to a matrix whose rows run along `axis`. That axis must have a fixed length."""
    moved = b.move_axis(x, axis, -1)
    return b.reshape(moved, (prod(moved.shape[:-1]), int(x.shape[axis])))


def _from_rows(b: Builder, rows: Value, like: Sequence[int], axis: int) -> Value:
    others = [size for number, size in enumerate(like) if number != axis % len(like)]
    return b.move_axis(b.reshape(rows, (*others, rows.shape[-1])), -1, axis)


def _along_axes(b: Builder, z: Complex, axes: Sequence[int], inverse: bool) -> Complex:
    for axis in reversed(axes):
        pairs = to_pairs(b, z.moved(partial(_rows, b, axis=axis)))
        bins = from_pairs(b, b.emit(kinds.Fourier(pairs.shape[1], inverse), pairs))
        z = bins.moved(partial(_from_rows, b, like=z.shape, axis=axis))
    return z


def _from_half(b: Builder, z: Complex, axis: int, length: int) -> Value:
    """The unscaled real signal whose spectrum begins with `z`."""
    kind = kinds.Fourier(int(length), inverse=True, real=True)
    half = z.moved(lambda x: pad_or_crop(b, x, axis, 0, length // 2 + 1 - z.shape[axis]))
    signal = b.emit(kind, to_pairs(b, half.moved(partial(_rows, b, axis=axis))))
    return _from_rows(b, signal, z.shape, axis)


def _factor(shape: Sequence[int], axes: Sequence[int], normalisation: int) -> float:
    """PyTorch's modes 0, 1 and 2 divide by nothing, the root of the size, and the size."""
    return float(prod(shape[axis] for axis in axes) ** (-normalisation / 2))


@complex_rule("_fft_c2c")
def _complex_to_complex(
    b: Builder, out: Expected, z: Complex, axes: Sequence[int], normalisation: int, forward: bool
) -> Complex:
    bins = _along_axes(b, z, axes, not forward)
    return scale(b, "multiply", bins, _factor(z.shape, axes, normalisation))


@complex_rule("_fft_r2c")
def _real_to_complex(
    b: Builder, out: Expected, x: Value, axes: Sequence[int], normalisation: int, onesided: bool
) -> Complex:
    rows = _rows(b, x, axes[-1])
    bins = from_pairs(b, b.emit(kinds.Fourier(rows.shape[1], real=True), rows))
    bins = bins if onesided else whole_spectrum(b, bins, rows.shape[1])
    bins = bins.moved(partial(_from_rows, b, like=x.shape, axis=axes[-1]))
    bins = _along_axes(b, bins, axes[:-1], inverse=False)
    return scale(b, "multiply", bins, _factor(x.shape, axes, normalisation))


@complex_rule("_fft_c2r")
def _complex_to_real(
    b: Builder, out: Expected, z: Complex, axes: Sequence[int], normalisation: int, length: int
) -> Value:
    signal = _from_half(b, _along_axes(b, z, axes[:-1], inverse=True), axes[-1], length)
    return b.apply("multiply", signal, _factor(out.shape, axes, normalisation))


@complex_rule("istft")
def _inverse_short_time(
    b: Builder,
    out: Expected,
    z: Complex,
    size: int,
    hop: int | None,
    window_size: int | None,
    window: Value | Complex | None,
    centred: bool,
    normalised: bool,
    *_: Any,
) -> Value:
    if out.traced.is_complex() or isinstance(window, Complex):
        raise Unsupported("is not supported with a complex result")
    window = window or b.full((window_size or size,), 1, FLOAT32)
    window = b.pad(window, 0, (size - window.size) // 2, (size - window.size + 1) // 2)
    hop, count, start = hop or size // 4, z.shape[-1], size // 2 if centred else 0
    length = size + hop * (count - 1)
    kept = min(out.shape[-1], length - start)

    def overlapped(frames: Value) -> Value:
        return b.slice(overlap_add(b, frames, frames.rank - 2, length, hop), -1, start, kept)

    frames = _from_half(b, z.moved(lambda x: b.move_axis(x, -1, -2)), -1, size)
    gain = b.apply("multiply", window, _factor([size], [0], 1 if normalised else 2))
    envelope = overlapped(b.broadcast(b.apply("multiply", window, window), (count, size)))
    covered = b.apply("less_equal", 1e-11, envelope)
    envelope = b.guard(envelope, covered, "assertion", "the windows of istft leave a gap")
    signal = b.apply("divide", overlapped(b.apply("multiply", frames, gain)), envelope)
    return b.pad(signal, -1, 0, out.shape[-1] - kept)
