"""The FFT kernel: a call of a routine of rushlight_fft.h for each pass, and the tables for them."""

from collections.abc import Iterator
from math import prod

import numpy as np

from rushlight.c.index.expression import ZERO, Load, weight
from rushlight.c.kernels.kernel_builder import KernelBuilder
from rushlight.c.kernels.loop_ir import Address, Argument, call
from rushlight.c.passes.legalize_fourier import ODD_RADICES
from rushlight.c.schedule.steps import Fft
from rushlight.ir.fourier import roots
from rushlight.ir.types import FLOAT32, INT32, Array


def build_fft(b: KernelBuilder, work: Fft) -> None:
    b.headers.add("rushlight_fft.h")
    kind, sign = work.kind, 1 if work.kind.inverse else -1
    length = kind.length // 2 if kind.real else kind.length
    radices = list(_radices(length, has_registers=b.target.accumulators >= 8))
    turns = roots(2, length, kind.length, sign)[1]
    with b.loop(work.rows, 1, (ZERO, b.stop_of(work.rows)), parallel=True) as row:
        out, x = (
            Address(Load(FLOAT32, each, row * (each.size // work.rows.stop)))
            for each in (work.output, work.source)
        )
        spectrum = _table(1j * turns) if kind.real and kind.inverse else None
        places = _table(_places(radices))
        b.emit(call("fft_first_pass", out, x, spectrum, places, length, radices[0], sign))
        for number, radix in enumerate(radices[1:], start=1):
            span = prod(radices[:number])
            twiddles = _table(roots(radix, span, radix * span, sign)[1:])
            b.emit(call("fft_pass", out, twiddles, length, span, radix, sign))
        if kind.real and not kind.inverse:
            factors = _table((1 - 1j * turns[: length // 2 + 1]) / 2)
            b.emit(call("fft_real_spectrum", out, factors, length))


def _radices(length: int, has_registers: bool) -> Iterator[int]:
    """Powers of two come first, so that the later passes fill their vectors.

    The first pass has no twiddle factors to hold, so any core has the registers for radix 8 there.
    """
    twos = length & -length
    length, largest = length // twos, 8
    while twos > 1:
        radix = 4 if twos == 16 and has_registers else min(twos, largest)
        yield radix
        twos, largest = twos // radix, 8 if has_registers else 4
    for prime in reversed(ODD_RADICES):
        while not length % prime:
            yield prime
            length //= prime


def _places(radices: list[int]) -> Array:
    """Where each butterfly of the first pass puts its results: its number, with digits reversed."""
    later = radices[1:]
    order = np.arange(prod(later)).reshape(later[::-1]).transpose()
    return np.asarray(2 * radices[0] * order.reshape(-1), INT32)


def _table(numbers: Array) -> Argument:
    if numbers.dtype.kind == "c":
        numbers = np.stack([numbers.real, numbers.imag], -1).astype(FLOAT32)
    return Address(Load(numbers.dtype, weight(numbers), ZERO))
