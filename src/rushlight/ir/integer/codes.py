"""Codes are the int8 or int16 values that stand for reals. This converts between the two."""

from dataclasses import dataclass

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import saturate
from rushlight.ir.elementwise import FUNCTIONS
from rushlight.ir.integer.roles import Role, role_of_kind
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import Quantization, all_codes
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32, INT8, INT32, Array


@dataclass(frozen=True)
class Lookup:
    """A tensor that is an elementwise function of one tensor of codes, given as a table."""

    codes: Value
    entries: Array
    """What each of `all_codes` stands for."""
    quantization: Quantization | None = None
    """Set if the entries are simply the codes dequantised."""

    def before_clamps(self) -> "Lookup":
        """The same tensor as a function of the codes from which its own were clamped."""
        kind, operands = self.codes.kind, self.codes.operands
        limit = uniform(operands[1]) if kind and role_of_kind(kind) is Role.CLAMP else None
        if limit is None or not isinstance(kind, kinds.Elementwise):
            return self
        every = all_codes(self.codes.dtype).astype(INT32)
        clamped = FUNCTIONS[kind.function].evaluate(every, limit)
        return Lookup(operands[0], self.entries[clamped - every[0]]).before_clamps()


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


def dequantize(b: Builder, codes: Value, quantization: Quantization) -> Value:
    steps = b.cast(centred(b, codes, quantization), FLOAT32)
    return b.apply("multiply", steps, quantization.scale)


def as_bytes(
    b: Builder, codes: Value, quantization: Quantization
) -> list[tuple[Value, Quantization]]:
    """Tensors of int8 codes whose reals add up to those of these codes."""
    if codes.dtype == INT8:
        return [(codes, quantization)]
    wide, (upper_zero, lower_zero) = b.cast(codes, INT32), divmod(quantization.zero_point, 256)
    upper = b.apply("shift_round", b.apply("subtract", wide, 128), 8)
    lower = b.apply("subtract", wide, b.apply("add", b.apply("multiply", upper, 256), 128))
    upper_scale = Quantization(256 * quantization.scale, upper_zero)
    lower_scale = Quantization(quantization.scale, lower_zero - 128)
    # Nothing saturates, and the clamps show a back end that.
    return [
        (saturate(b, part, kinds.Requantize(0)), scale)
        for part, scale in ((upper, upper_scale), (lower, lower_scale))
    ]


def clamp_to(b: Builder, codes: Value, entries: Array) -> Value | None:
    """Maps codes through a table that has an entry for each, if all that it does is clamp them."""
    every, low, high = all_codes(codes.dtype), int(entries.min()), int(entries.max())
    if entries.dtype != codes.dtype or not np.array_equal(entries, every.clip(low, high)):
        return None
    codes = b.apply("maximum", codes, low) if low > every[0] else codes
    return b.apply("minimum", codes, high) if high < every[-1] else codes


def look_up(b: Builder, codes: Value, entries: Array) -> Value:
    """Maps int8 codes through a table of 256 codes."""
    table = kinds.Table(entries.tobytes(), entries.dtype)
    return clamp_to(b, codes, entries) or b.emit(table, codes)


def look_up_bool(b: Builder, codes: Value, answers: Array) -> Value | None:
    """Maps codes through a table of bools. A threshold becomes a comparison."""
    changes = np.flatnonzero(np.diff(answers))
    if len(changes) == 1:
        last, wide = int(all_codes(codes.dtype)[changes[0]]), b.cast(codes, INT32)
        return b.apply("less_equal", wide, last) if answers[0] else b.apply("less", last, wide)
    if codes.dtype != INT8:
        return None
    return b.apply("less", 0, b.cast(look_up(b, codes, answers.astype(INT8)), INT32))
