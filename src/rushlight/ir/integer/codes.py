"""Codes are the int8 values that stand for reals. This converts between the two."""

from dataclasses import dataclass

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import saturate
from rushlight.ir.elementwise import FUNCTIONS
from rushlight.ir.integer.roles import Role, role_of_kind
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32, INT8, INT32, Array

ALL_CODES = np.arange(-128, 128).astype(INT8)


@dataclass(frozen=True)
class Lookup:
    """A tensor that is an elementwise function of one int8 tensor, given as a table."""

    codes: Value
    entries: Array
    """What each of `ALL_CODES` stands for."""
    quantization: Quantization | None = None
    """Set if the entries are simply the codes dequantised."""

    def before_clamps(self) -> "Lookup":
        """The same tensor as a function of the codes from which its own were clamped."""
        kind, operands = self.codes.kind, self.codes.operands
        limit = uniform(operands[1]) if kind and role_of_kind(kind) is Role.CLAMP else None
        if limit is None or not isinstance(kind, kinds.Elementwise):
            return self
        clamped = FUNCTIONS[kind.function].evaluate(ALL_CODES.astype(INT32), limit)
        return Lookup(operands[0], self.entries[clamped + 128]).before_clamps()


def moved_operands(operation: Operation) -> list[int]:
    """If the result only rearranges or picks elements, the operands that they come from.

    Such an operation gives the same whether it runs before or after quantising.
    """
    if role_of_kind(operation.kind) not in (Role.MOVE, Role.CLAMP):
        return []
    places = list(range(len(operation.operands)))
    if isinstance(operation.kind, kinds.Gather | kinds.Scatter):
        places.remove(1)  # the indices
    return places[1:] if operation.kind == kinds.Elementwise("select") else places


def move_codes(
    b: Builder, kind: kinds.Kind, operands: list[Value], quantization: Quantization
) -> Value:
    """Applies to codes an operation for which `moved_operands` is not empty."""
    if isinstance(kind, kinds.Pad):
        code = quantization.quantize(np.array(kind.value, FLOAT32))
        return b.pad(operands[0], kind.axis, kind.before, kind.after, int(code))
    return b.emit(kind, *operands)


def quantize(b: Builder, x: Value, quantization: Quantization) -> Value:
    steps = b.apply("rint", b.apply("multiply", x, 1 / quantization.scale))
    return saturate(b, steps, quantization)


def centred(b: Builder, codes: Value, quantization: Quantization) -> Value:
    return b.apply("subtract", b.cast(codes, INT32), quantization.zero_point)


def centred_bound(zero_point: int) -> int:
    """The largest magnitude of a code less this zero point."""
    return max(127 - zero_point, zero_point + 128)


def dequantize(b: Builder, codes: Value, quantization: Quantization) -> Value:
    steps = b.cast(centred(b, codes, quantization), FLOAT32)
    return b.apply("multiply", steps, quantization.scale)


def look_up(b: Builder, codes: Value, entries: Array) -> Value:
    """Maps codes through a table of 256 codes. A table that only clamps becomes a clamp."""
    low, high = int(entries.min()), int(entries.max())
    if not np.array_equal(entries, ALL_CODES.clip(low, high)):
        return b.emit(kinds.Table(entries.astype(INT8).tobytes(), INT8), codes)
    codes = b.apply("maximum", codes, low) if low > -128 else codes
    return b.apply("minimum", codes, high) if high < 127 else codes


def look_up_bool(b: Builder, codes: Value, answers: Array) -> Value:
    """Maps codes through a table of 256 bools. A threshold becomes a comparison."""
    changes = np.flatnonzero(np.diff(answers))
    if len(changes) != 1:
        return b.apply("less", 0, b.cast(look_up(b, codes, answers.astype(INT8)), INT32))
    last, wide = int(ALL_CODES[changes[0]]), b.cast(codes, INT32)
    return b.apply("less_equal", wide, last) if answers[0] else b.apply("less", last, wide)
