"""Matches the small patterns of IR that fold into one TOSA operator."""

from rushlight.ir import kinds
from rushlight.ir.program import Value
from rushlight.ir.simplify import uniform
from rushlight.ir.types import INT8, INT32, Array, compact


def match_scalar(value: Value, function: str, neutral: float) -> tuple[Value, float]:
    """Matches `function(x, n)` for a number `n`. Otherwise gives the value and `neutral`."""
    number = uniform(value.operands[1]) if value.kind == kinds.Elementwise(function) else None
    return (value, neutral) if number is None else (value.operands[0], number)


def per_channel(value: Value) -> Array | None:
    """A constant that varies along its last axis at most, as a vector."""
    if value.data is None:
        return None
    small = compact(value.data)
    rows = small.reshape(-1, small.shape[-1] if small.ndim else 1)
    return rows[0] if (rows == rows[0]).all() else None


def centred(value: Value) -> tuple[Value, int] | None:
    """Matches `subtract (cast int32 q), zero_point`, and gives the int8 `q` and its zero point."""
    wide, zero_point = match_scalar(value, "subtract", 0)
    if wide.kind != kinds.Cast(INT32) or wide.operands[0].dtype != INT8:
        return None
    return (wide.operands[0], int(zero_point)) if -128 <= zero_point <= 127 else None


def is_linear(kind: kinds.MatMul, weights: Value) -> bool:
    """Whether the product is by one constant matrix with no zero point, as a linear layer's is."""
    return weights.is_constant and weights.rank == 2 and not kind.zero_points[1]
