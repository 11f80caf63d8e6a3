"""Keeps the Fourier transforms that the FFT kernel takes, and decomposes the others.

    %1 = fourier %x length=22     ->     %1 = mat_mul %x, constant:f32[22,22], and so on

The kernel takes a complex length whose prime factors are small, or a real length of twice that.
"""

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.fourier import decompose_fourier
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite

ODD_RADICES = (3, 5, 7)
"""As in rushlight_fft.h."""
_LONGEST_PRODUCT = 16
"""A transform of up to two vectors, and up to so many numbers, is left to one matrix product."""


def legalize_fourier(program: Program, lanes: int) -> Program:
    def has_kernel(length: int) -> bool:
        rest = length
        for prime in (2, *ODD_RADICES):
            while rest > 1 and not rest % prime:
                rest //= prime
        return rest == 1 and length > min(2 * lanes, _LONGEST_PRODUCT)

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if not isinstance(kind := operation.kind, kinds.Fourier):
            return None
        pairs, odd = divmod(kind.length, 2 if kind.real else 1)
        if has_kernel(pairs) and not odd:
            return None
        return decompose_fourier(b, kind, operands[0], has_kernel)

    transforms = any(isinstance(each.kind, kinds.Fourier) for each in program.walk())
    return rewrite(program, rule) if transforms else program
