"""Fast Fourier transforms, whose butterflies are small matrix products."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, log, prod
from typing import Any

import numpy as np

from rushlight.frontend.rules.complex_numbers import complex_rule, conjugate, lift, product, scale
from rushlight.frontend.rules.movement import pad_or_crop, reverse
from rushlight.frontend.rules.strides import overlap_add
from rushlight.frontend.rules.table import Expected
from rushlight.frontend.tensors import Complex, Unsupported
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, Array

_USUAL_RADIX = 32
_LARGEST_RADIX = 64


def _each(z: Complex, move: Callable[[Value], Value]) -> Complex:
    return Complex(move(z.real), move(z.imag))


def _constant(b: Builder, table: Array) -> Complex:
    return Complex(b.constant(table.real, FLOAT32), b.constant(table.imag, FLOAT32))


def _roots(rows: int, columns: int, length: int, sign: int) -> Array:
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp(sign * 2j * np.pi * turns))


def _radix(length: int) -> int | None:
    """The factor that best divides the work into equal stages."""
    ideal = length ** (1 / ceil(log(length, _USUAL_RADIX) - 1e-9))
    factors = [factor for factor in range(2, _LARGEST_RADIX + 1) if length % factor == 0]
    return min(factors, key=lambda factor: abs(log(factor / ideal)), default=None)


def _transform(b: Builder, z: Complex, sign: int, count: int) -> Complex:
    """The first `count` bins of each row of a matrix, by Cooley and Tukey's method."""
    rows, length = z.shape
    radix = length if length <= _USUAL_RADIX else _radix(length)
    if radix is None:
        return _by_convolution(b, z, sign, count)
    if radix == length:
        return product(b, z, _constant(b, _roots(length, count, length, sign)), b.matmul)

    def swapped(z: Complex, first: int, second: int, *shape: int) -> Complex:
        return _each(
            z,
            lambda x: b.reshape(b.transpose(b.reshape(x, (rows, first, second)), (0, 2, 1)), shape),
        )

    rest, wanted = length // radix, ceil(count / radix)
    z = swapped(z, radix, rest, rows, rest, radix)
    z = product(b, z, _constant(b, _roots(radix, radix, radix, sign)), b.matmul)
    z = product(b, z, _constant(b, _roots(rest, radix, length, sign)))
    z = _transform(b, swapped(z, rest, radix, rows * radix, rest), sign, wanted)
    return _each(swapped(z, radix, wanted, rows, wanted * radix), lambda x: b.slice(x, 1, 0, count))


def _by_convolution(b: Builder, z: Complex, sign: int, count: int) -> Complex:
    """Bluestein's method, for a length without small factors: convolve with a chirp."""
    length = z.shape[1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(sign * 1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    wrapped = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    z = _each(product(b, z, _constant(b, chirp)), lambda x: b.pad(x, 1, 0, padded - length))
    z = product(b, _transform(b, z, -1, padded), _constant(b, np.fft.fft(wrapped) / padded))
    return product(b, _transform(b, z, 1, count), _constant(b, chirp[:count]))


def _along_axes(b: Builder, z: Complex, axes: Sequence[int], sign: int, count: int = 0) -> Complex:
    """`count`, if given, is how many bins to keep of the last of the axes."""
    for axis in reversed(axes):
        moved = _each(z, partial(b.move_axis, source=axis, destination=-1))
        *batch, length = moved.shape
        rows = _each(moved, partial(b.reshape, shape=(prod(batch), length)))
        bins = _transform(b, rows, sign, count or length)
        bins = _each(bins, partial(b.reshape, shape=(*batch, count or length)))
        z, count = _each(bins, partial(b.move_axis, source=-1, destination=axis)), 0
    return z


def _factor(shape: Sequence[int], axes: Sequence[int], normalisation: int) -> float:
    """PyTorch's modes 0, 1 and 2 divide by nothing, the root of the size, and the size."""
    return float(prod(shape[axis] for axis in axes) ** (-normalisation / 2))


@complex_rule("_fft_c2c")
def _complex_to_complex(
    b: Builder, out: Expected, z: Complex, axes: Sequence[int], normalisation: int, forward: bool
) -> Complex:
    bins = _along_axes(b, z, axes, -1 if forward else 1)
    return scale(b, "multiply", bins, _factor(z.shape, axes, normalisation))


@complex_rule("_fft_r2c")
def _real_to_complex(
    b: Builder, out: Expected, x: Value, axes: Sequence[int], normalisation: int, onesided: bool
) -> Complex:
    bins = _along_axes(b, lift(b, x), axes, -1, out.shape[axes[-1]])
    return scale(b, "multiply", bins, _factor(x.shape, axes, normalisation))


@complex_rule("_fft_c2r")
def _complex_to_real(
    b: Builder, out: Expected, z: Complex, axes: Sequence[int], normalisation: int, length: int
) -> Value:
    signal = _from_half(b, _along_axes(b, z, axes[:-1], 1), axes[-1], length)
    return b.apply("multiply", signal, _factor(out.shape, axes, normalisation))


def _from_half(b: Builder, z: Complex, axis: int, length: int) -> Value:
    """The unscaled real signal whose spectrum begins with `z`."""
    half = _each(z, lambda x: pad_or_crop(b, x, axis, 0, length // 2 + 1 - z.shape[axis]))
    rest = conjugate(
        b, _each(half, lambda x: reverse(b, b.slice(x, axis, 1, (length - 1) // 2), axis))
    )
    whole = Complex(b.concat([half.real, rest.real], axis), b.concat([half.imag, rest.imag], axis))
    return _along_axes(b, whole, [axis], 1).real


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

    frames = _from_half(b, _each(z, lambda x: b.move_axis(x, -1, -2)), -1, size)
    gain = b.apply("multiply", window, _factor([size], [0], 1 if normalised else 2))
    envelope = overlapped(b.broadcast(b.apply("multiply", window, window), (count, size)))
    covered = b.apply("less_equal", 1e-11, envelope)
    envelope = b.guard(envelope, covered, "assertion", "the windows of istft leave a gap")
    signal = b.apply("divide", overlapped(b.apply("multiply", frames, gain)), envelope)
    return b.pad(signal, -1, 0, out.shape[-1] - kept)
