"""The rules for elementwise functions and casts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import CODE_TYPES
from rushlight.ir.simplify import uniform
from rushlight.ir.types import BOOL, INT8, INT32, Array, DType
from rushlight.tosa.bounds import limits, within
from rushlight.tosa.graph import Graph, NotInTosa, Tensor
from rushlight.tosa.patterns import centred, match_scalar, per_channel
from rushlight.tosa.window_rules import with_bias

DIRECT = {
    **{name: name.upper() for name in ("abs", "add", "ceil", "cos", "erf", "exp", "floor", "log")},
    **{name: name.upper() for name in ("pow", "select", "sigmoid", "sin", "tanh", "equal")},
    **{name: name.upper() for name in ("maximum", "minimum", "negate")},
    **{name: f"BITWISE_{name.upper()}" for name in ("and", "or", "xor", "not")},
    "subtract": "SUB",
    "multiply": "MUL",
    "quotient": "INTDIV",
    "less": "GREATER",
    "less_equal": "GREATER_EQUAL",
    "shift_left": "LOGICAL_LEFT_SHIFT",
    "shift_right": "ARITHMETIC_RIGHT_SHIFT",
}
"""The functions that are one operator. The comparisons take their operands the other way round."""

_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "MAXIMUM": {"nan_mode": "PROPAGATE"},
    "MINIMUM": {"nan_mode": "PROPAGATE"},
    "ARITHMETIC_RIGHT_SHIFT": {"round": False},
}
_LARGEST_FACTOR = 2**20
_ROUNDING_MODES = {"rescale": "SINGLE_ROUND", "rescale_twice": "DOUBLE_ROUND"}
_LARGEST_SHIFT = 62


def elementwise(g: Graph, kind: kinds.Elementwise, operation: Operation) -> Tensor:
    result, function = operation.result, kind.function
    if fused := with_bias(g, result) or _scaled_int8(g, result):
        return fused
    if function in _ROUNDING_MODES:
        return _rescale(g, result, INT32, 0, function)
    if function in ("maximum", "minimum") and result.dtype in CODE_TYPES:
        inner, high = match_scalar(result, "minimum", limits(result.dtype)[1])
        inner, low = match_scalar(inner, "maximum", limits(result.dtype)[0])
        return _clamp(g, g.tensor(inner), min(int(low), int(high)), int(high))
    operands = [_unrepeated(g, value) for value in operation.operands]
    x, y = operands[0], operands[-1]
    match function:
        case "divide" if uniform(operation.operands[0]) == 1:
            made = _apply(g, "RECIPROCAL", [y])
        case "divide":
            made = _apply(g, "MUL", [x, _reciprocal(g, operation.operands[1])])
        case "sqrt":
            made = _apply(g, "RECIPROCAL", [_apply(g, "RSQRT", [x])])
        case "fmod":
            made = _apply(g, "SUB", [x, _apply(g, "MUL", [_apply(g, "INTDIV", operands), y])])
        case "shift_round":
            shape = np.broadcast_shapes(x.shape, y.shape)
            made = g.emit(DIRECT["shift_right"], operands, INT32, shape, round=True)
        case "less" | "less_equal":
            made = _apply(g, DIRECT[function], [y, x])
        case _ if function in DIRECT:
            name = DIRECT[function]
            made = _apply(
                g, name.replace("BITWISE", "LOGICAL") if y.dtype == BOOL else name, operands
            )
        case _:
            raise NotInTosa(f"TOSA has no {function}")
    return g.tile(made, result.shape)


def _unrepeated(g: Graph, value: Value) -> Tensor:
    """TOSA's elementwise operators repeat axes of length one by themselves."""
    if value.data is not None:
        same = uniform(value) is not None
        return g.unrepeated(value.data[(slice(1),) * value.rank + (...,)] if same else value.data)
    return g.tensor(value.operands[0] if isinstance(value.kind, kinds.Broadcast) else value)


def _apply(g: Graph, name: str, operands: Sequence[Tensor], shift: int = 0) -> Tensor:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    dtype = BOOL if name in ("EQUAL", "GREATER", "GREATER_EQUAL") else operands[-1].dtype
    if name == "MUL":
        operands = [*operands, g.constant(shift, INT8)]
    if name == "NEGATE":
        operands = [*operands, *[g.constant(0, dtype)] * 2]
    return g.emit(name, operands, dtype, shape, **_ATTRIBUTES.get(name, {}))


def _reciprocal(g: Graph, value: Value) -> Tensor:
    x = _unrepeated(g, value)
    if x.data is not None:
        with np.errstate(all="ignore"):
            return g.weight(1 / x.data)
    return _apply(g, "RECIPROCAL", [x])


def _clamp(g: Graph, x: Tensor, low: int, high: int) -> Tensor:
    if (low, high) == limits(x.dtype):
        return x
    ends = {"min_val": x.dtype.type(low), "max_val": x.dtype.type(high)}
    return g.emit("CLAMP", [x], x.dtype, x.shape, **ends, nan_mode="PROPAGATE")


def cast(g: Graph, kind: kinds.Cast, operation: Operation) -> Tensor:
    (x,), dtype = operation.operands, kind.dtype
    if x.dtype == INT32 and dtype in CODE_TYPES and within(g.bounds[x], limits(dtype)):
        return _emit_rescale(g, g.tensor(x), [1], [0], dtype)  # some NPUs cannot cast down
    return g.emit("CAST", [g.tensor(x)], dtype, x.shape)


def _scaled_int8(g: Graph, value: Value) -> Tensor | None:
    """A centred int8 times a whole number. NPU compilers fuse this form into the sum after it."""
    x, factor = match_scalar(value, "multiply", 1)
    if value.dtype != INT32 or not 0 < factor <= _LARGEST_FACTOR or not (found := centred(x)):
        return None
    return _emit_rescale(g, g.tensor(found[0]), [int(factor)], [0], INT32, (found[1], 0))


def requantize(g: Graph, kind: kinds.Requantize, operation: Operation) -> Tensor:
    codes = _rescale(g, operation.result, kind.dtype, kind.zero_point, kind.function)
    return _clamp(g, codes, kind.low, kind.high)


def _rescale(g: Graph, rescaled: Value, dtype: DType, zero_point: int, function: str) -> Tensor:
    x, multiplier, shift = rescaled.operands
    multipliers, shifts = per_channel(multiplier), per_channel(shift)
    if multipliers is not None and shifts is not None:
        source, centre = centred(x) or (x, 0)
        zeros = centre, zero_point
        return _emit_rescale(g, g.tensor(source), multipliers, shifts, dtype, zeros, function)
    if (count := uniform(shift)) is None or function != "rescale":
        raise NotInTosa("TOSA rescales only by constants that vary along the last axis")
    operands = [_unrepeated(g, x), _unrepeated(g, multiplier)]
    return g.tile(_apply(g, "MUL", operands, int(count)), x.shape)


def _emit_rescale(
    g: Graph,
    x: Tensor,
    multipliers: Array | list[int],
    shifts: Array | list[int],
    dtype: DType,
    zero_points: tuple[int, int] = (0, 0),
    function: str = "rescale",
) -> Tensor:
    """RESCALE is defined for inputs below `2 ** (shift - 1)`, so the shift is made large."""
    pairs = []
    for multiplier, shift in np.broadcast(multipliers, shifts):
        room = min(31 - int(multiplier).bit_length(), _LARGEST_SHIFT - int(shift))
        pairs.append((int(multiplier) << room, int(shift) + room))
    scales, counts = zip(*(pairs if len(set(pairs)) > 1 else pairs[:1]), strict=True)
    inputs = [x, g.constant(scales, INT32), g.constant(counts, INT8)]
    inputs += [g.constant(zero_points[0], x.dtype), g.constant(zero_points[1], dtype)]
    return g.emit(
        "RESCALE",
        inputs,
        dtype,
        x.shape,
        scale32=True,
        rounding_mode=_ROUNDING_MODES[function],
        per_channel=len(scales) > 1,
        input_unsigned=False,
        output_unsigned=False,
    )
