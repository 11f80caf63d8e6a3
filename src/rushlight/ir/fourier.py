"""Writes a Fourier transform as small matrix products, for a back end that has no kernel for it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, log

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex, conjugate, from_pairs, product, to_pairs
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, Array

_USUAL_RADIX = 32
_LARGEST_RADIX = 64


def decompose_fourier(
    b: Builder, kind: kinds.Fourier, x: Value, has_kernel: Callable[[int], bool] = lambda _: False
) -> Value:
    """Complex transforms remain for the lengths that `has_kernel` accepts."""
    transform, length = _Transforms(b, has_kernel).transform, kind.length
    if not kind.real:
        return to_pairs(b, transform(from_pairs(b, x), 1 if kind.inverse else -1, length))
    if kind.inverse:
        return transform(whole_spectrum(b, from_pairs(b, x), length), 1, length).real
    return to_pairs(b, transform(Complex(x, b.full(x.shape, 0, FLOAT32)), -1, length // 2 + 1))


def whole_spectrum(b: Builder, half: Complex, length: int) -> Complex:
    """All bins of real rows, from the first `length // 2 + 1`. The others mirror those."""
    count = (length - 1) // 2
    rest = conjugate(b, half.moved(lambda x: b.slice(x, 1, count, count, -1)))
    return Complex(b.concat([half.real, rest.real], 1), b.concat([half.imag, rest.imag], 1))


def roots(rows: int, columns: int, length: int, sign: int) -> Array:
    """The `length`-th root of one, to the power of `sign` times the row times the column."""
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    return np.asarray(np.exp(sign * 2j * np.pi * turns))


def _radix(length: int) -> int | None:
    """The factor that best divides the work into equal stages."""
    ideal = length ** (1 / ceil(log(length, _USUAL_RADIX) - 1e-9))
    factors = [factor for factor in range(2, _LARGEST_RADIX + 1) if length % factor == 0]
    return min(factors, key=lambda factor: abs(log(factor / ideal)), default=None)


@dataclass(frozen=True)
class _Transforms:
    b: Builder
    has_kernel: Callable[[int], bool]

    def transform(self, z: Complex, sign: int, count: int) -> Complex:
        """The first `count` bins of each row of a matrix, by Cooley and Tukey's method."""
        b, (rows, length) = self.b, z.shape
        if self.has_kernel(length):
            bins = from_pairs(b, b.emit(kinds.Fourier(length, inverse=sign > 0), to_pairs(b, z)))
            return bins.moved(lambda x: b.slice(x, 1, 0, count))
        radix = length if length <= _USUAL_RADIX else _radix(length)
        if radix is None:
            return self.by_convolution(z, sign, count)
        if radix == length:
            return product(b, z, self.constant(roots(length, count, length, sign)), b.matmul)

        def swapped(z: Complex, first: int, second: int, *shape: int) -> Complex:
            split = z.moved(lambda x: b.reshape(x, (rows, first, second)))
            return split.moved(lambda x: b.reshape(b.transpose(x, (0, 2, 1)), shape))

        rest, wanted = length // radix, ceil(count / radix)
        z = swapped(z, radix, rest, rows, rest, radix)
        z = product(b, z, self.constant(roots(radix, radix, radix, sign)), b.matmul)
        z = product(b, z, self.constant(roots(rest, radix, length, sign)))
        z = self.transform(swapped(z, rest, radix, rows * radix, rest), sign, wanted)
        z = swapped(z, radix, wanted, rows, wanted * radix)
        return z.moved(lambda x: b.slice(x, 1, 0, count))

    def by_convolution(self, z: Complex, sign: int, count: int) -> Complex:
        """Bluestein's method, for a length without small factors: convolve with a chirp."""
        b, length = self.b, z.shape[1]
        padded = 1 << (2 * length - 2).bit_length()
        chirp = np.exp(sign * 1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
        wrapped = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
        z = product(b, z, self.constant(chirp)).moved(lambda x: b.pad(x, 1, 0, padded - length))
        z = product(b, self.transform(z, -1, padded), self.constant(np.fft.fft(wrapped) / padded))
        return product(b, self.transform(z, 1, count), self.constant(chirp[:count]))

    def constant(self, table: Array) -> Complex:
        return Complex(self.b.constant(table.real, FLOAT32), self.b.constant(table.imag, FLOAT32))
