"""Codes are the int8 values that stand for reals. This converts between the two."""

from dataclasses import dataclass

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import FLOAT32, INT8, INT32, Array

ALL_CODES = np.arange(-128, 128).astype(INT8)


@dataclass(frozen=True)
class Lookup:
    """A tensor each of whose elements depends on one code alone."""

    codes: Value
    entries: Array
    """What each of `ALL_CODES` stands for."""
    quantization: Quantization | None = None
    """Set if the entries are simply the codes dequantised."""


def moved_operands(operation: Operation) -> list[int]:
    """If the result only rearranges or picks elements, the operands that they come from.

    Such an operation gives the same whether it runs before or after quantising.
    """
    match operation.kind:
        case kind if has_trait(kind, Trait.VIEW | Trait.GATHER):
            return [0]
        case kinds.Pad() | kinds.Pool("maximum") | kinds.Reduce("maximum" | "minimum"):
            return [0]
        case kinds.Concat() | kinds.UpdateSlice() | kinds.Elementwise("maximum" | "minimum"):
            return list(range(len(operation.operands)))
        case kinds.Scatter(combine=None):
            return [0, 2]
        case kinds.Elementwise("select"):
            return [1, 2]
    return []


def move_codes(
    b: Builder, kind: kinds.Kind, operands: list[Value], quantization: Quantization
) -> Value:
    """Such an operation on codes."""
    if isinstance(kind, kinds.Pad):
        code = quantization.quantize(np.array(kind.value, FLOAT32))
        return b.pad(operands[0], kind.axis, kind.before, kind.after, int(code))
    return b.emit(kind, *operands)


def quantize(b: Builder, x: Value, quantization: Quantization) -> Value:
    steps = b.apply("rint", b.apply("multiply", x, 1 / quantization.scale))
    return saturate(b, steps, quantization)


def saturate(b: Builder, steps: Value, quantization: Quantization) -> Value:
    """The codes for whole numbers of steps from zero."""
    codes = b.apply("maximum", b.apply("add", steps, quantization.zero_point), quantization.low)
    return b.cast(b.apply("minimum", codes, quantization.high), INT8)


def centred(b: Builder, codes: Value, quantization: Quantization) -> Value:
    return b.apply("subtract", b.cast(codes, INT32), quantization.zero_point)


def reach_of(zero_point: int) -> int:
    """The largest magnitude of a code less this zero point."""
    return max(127 - zero_point, zero_point + 128)


def dequantize(b: Builder, codes: Value, quantization: Quantization) -> Value:
    steps = b.cast(centred(b, codes, quantization), FLOAT32)
    return b.apply("multiply", steps, quantization.scale)


def translate(b: Builder, codes: Value, entries: Array) -> Value:
    """Looks codes up among 256 others, without a table if that only clamps them."""
    low, high = int(entries.min()), int(entries.max())
    if not np.array_equal(entries, ALL_CODES.clip(low, high)):
        return b.emit(kinds.Table(entries.astype(INT8).tobytes(), INT8), codes)
    codes = b.apply("maximum", codes, low) if low > -128 else codes
    return b.apply("minimum", codes, high) if high < 127 else codes


def decide(b: Builder, codes: Value, answers: Array) -> Value:
    """Looks codes up among 256 bools, without a table if they change only once."""
    changes = np.flatnonzero(np.diff(answers))
    if len(changes) != 1:
        return b.apply("less", 0, b.cast(translate(b, codes, answers.astype(INT8)), INT32))
    last, wide = int(ALL_CODES[changes[0]]), b.cast(codes, INT32)
    return b.apply("less_equal", wide, last) if answers[0] else b.apply("less", last, wide)
