"""Rewrites the operations that TOSA lacks into those that have a rule.

%2 = update_slice %0, %1 axis=0 start=0     ->     %2 = concat %1, (slice %0 axis=0 start=1)
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.decompositions import (
    attention,
    matmul_by_reduction,
    saturate,
    softmax,
    without_hidden_values,
)
from rushlight.ir.elementwise import identity_of
from rushlight.ir.fourier import decompose_fourier
from rushlight.ir.integer.codes import as_bytes
from rushlight.ir.kinds import Kind
from rushlight.ir.program import Operation, Region, Value, types_of
from rushlight.ir.quantization import CODE_TYPES, Quantization
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.simplify import uniform
from rushlight.ir.types import (
    BOOL,
    FLOAT32,
    INDEX,
    INT8,
    INT16,
    INT32,
    UINT8,
    Array,
    Shape,
    resized,
)
from rushlight.tosa.composed_functions import COMPOSED, power
from rushlight.tosa.patterns import is_linear, per_channel

_NARROW = (BOOL, UINT8, INT8, INT16)
_ON_ANY_WIDTH = ("select", "not", "and", "or", "xor")
_MOST_INDICES_COMPARED = 1024
_TERMS_IN_A_BLOCK = 16


class ExpandingBuilder(Builder):
    """Expands each operation as it is made, so that one expansion may build on another."""

    def emit_all(
        self, kind: Kind, operands: Sequence[Value], regions: Sequence[Region] = ()
    ) -> tuple[Value, ...]:
        results = super().emit_all(kind, operands, regions)
        if len(results) != 1 or results[0].kind != kind or results[0].operands != tuple(operands):
            return results  # which were folded or simplified
        return (_expanded(self, kind, list(operands)) or results[0],)


def expand(region: Region) -> Region:
    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        return power(b, *operands) if operation.kind == kinds.Elementwise("pow") else None

    b = ExpandingBuilder()
    return b.region(types_of(region.parameters), lambda *p: Rewriter(rule, b).inline(region, p))


def _expanded(b: Builder, kind: Kind, operands: list[Value]) -> Value | None:
    match kind, operands:
        case kinds.Elementwise(function), [*_, last] if last.dtype == FLOAT32:
            return COMPOSED[function](b, *operands) if function in COMPOSED else None
        case kinds.Elementwise(function), _:
            return _integer_function(b, function, operands)
        case kinds.Cast(dtype), [x] if (x.dtype, dtype) == (FLOAT32, BOOL):
            return b.apply("not", b.apply("equal", x, 0))
        case kinds.Cast(dtype), [x] if (x.dtype, dtype) == (BOOL, FLOAT32):
            return b.apply("select", x, b.constant(1, dtype), 0)
        case kinds.Bitcast(dtype), [x] if FLOAT32 not in (x.dtype, dtype):
            return b.cast(x, dtype)
        case kinds.Table(entries, dtype), [x] if dtype == INT16:
            return _wide_table(b, np.frombuffer(entries, dtype), x)
        case kinds.Table(entries, dtype), [x] if dtype != INT8:
            places = b.apply("add", b.cast(x, INDEX), 128)
            return b.gather(b.constant(np.frombuffer(entries, dtype)), 0, places)
        case kinds.Requantize(zero_point, low, high, dtype), [_, *factors]:
            is_offset = zero_point and dtype != INT8  # RESCALE takes a zero point only for int8
            if is_offset or low > high or any(per_channel(factor) is None for factor in factors):
                return saturate(b, b.apply(kind.function, *operands), kind)
        case kinds.MatMul(), [x, weights] if x.dtype == INT16 and not is_linear(kind, weights):
            return _product_by_bytes(b, kind, x, weights)
        case kinds.Gather(axis), [x, indices] if x.dtype == BOOL:
            return b.cast(b.gather(b.cast(x, INT8), axis, indices), BOOL)
        case kinds.Concat(), [x, *_] if x.dtype == INT16:  # which TOSA 1.0's validator rejects
            return b.cast(b.emit(kind, *(b.cast(part, INT32) for part in operands)), INT16)
        case kinds.UpdateSlice(), [x, update]:
            return _update_slice(b, kind, x, update)
        case kinds.Scatter(), [x, indices, updates]:
            return _scatter(b, kind, x, indices, updates)
        case kinds.Reduce(), [x]:
            return _reduce(b, kind, x)
        case kinds.MatMul(), [x, y] if x.dtype == FLOAT32 and x.shape[-2] == y.shape[-1] == 1:
            return matmul_by_reduction(b, x, y)  # a dot product, which is then summed in blocks
        case kinds.ArgReduce(), [x]:
            return _arg_reduce(b, kind, x)
        case kinds.Cumulate(function, axis), [x]:
            return _cumulate(b, function, axis, x)
        case kinds.Softmax(axis), [x]:
            return softmax(b, x, axis)
        case kinds.Fourier(), [x]:
            return decompose_fourier(b, kind, x)
        case kinds.Pool(), [x]:
            return _pool(b, kind, x)
        case kinds.Attention(scale, zero_point, plain_softmax=False), [query, keys, values, mask]:
            keys, values = b.cast(keys, FLOAT32), b.cast(values, FLOAT32)
            values = b.apply("subtract", values, zero_point) if zero_point else values
            values = without_hidden_values(b, values, mask)
            return attention(b, scale, query, keys, values, mask)
    return None


def _product_by_bytes(b: Builder, kind: kinds.MatMul, x: Value, weights: Value) -> Value:
    """Only TOSA's convolutions multiply int16 by int8."""
    upper, lower = (
        b.emit(kinds.MatMul((part.zero_point, kind.zero_points[1])), codes, weights)
        for codes, part in as_bytes(b, x, Quantization(1.0, kind.zero_points[0], bits=16))
    )
    return b.apply("add", b.apply("multiply", upper, 256), lower)


def _wide_table(b: Builder, entries: Array, x: Value) -> Value:
    """TOSA's tables give int16 only from int16. So each code goes onto an entry of such a one."""
    spread = b.apply("multiply", b.cast(x, INT32), 2 * kinds.Interpolate.SPACING)
    table = kinds.Interpolate(np.append(entries.repeat(2), entries[-1]).tobytes())
    return b.cast(b.apply("shift_round", b.emit(table, b.cast(spread, INT16)), 7), INT16)


def _integer_function(b: Builder, function: str, operands: list[Value]) -> Value | None:
    x, last = operands[0], operands[-1]
    clamps = (
        function in ("maximum", "minimum") and x.dtype in CODE_TYPES and uniform(last) is not None
    )
    if function in _ON_ANY_WIDTH or clamps:
        return None
    if x.dtype in _NARROW:
        wide = b.apply(function, *(b.cast(operand, INT32) for operand in operands))
        return wide if wide.dtype == BOOL else b.cast(wide, x.dtype)
    match function:
        case "negate":
            return b.apply("subtract", 0, x)
        case "abs":
            return b.apply("maximum", x, b.apply("negate", x))
        case "wrap":
            return b.apply("select", b.apply("less", x, last), x, b.apply("subtract", x, last))
    return None


def _update_slice(b: Builder, kind: kinds.UpdateSlice, x: Value, update: Value) -> Value:
    axis, start, size = kind.axis, kind.start, update.shape[kind.axis]
    if kind.step == 1:
        after = b.slice(x, axis, start + size, x.shape[axis] - start - size)
        return b.concat([b.slice(x, axis, 0, start), update, after], axis)
    places = np.arange(x.shape[axis])
    places[start + kind.step * np.arange(size)] = x.shape[axis] + np.arange(size)
    return b.gather(b.concat([x, update], axis), axis, b.constant(places, INDEX))


def _scatter(
    b: Builder, kind: kinds.Scatter, x: Value, indices: Value, updates: Value
) -> Value | None:
    """TOSA's SCATTER only replaces, and is undefined if an index occurs twice."""
    axis, length, count = kind.axis, x.shape[kind.axis], indices.size
    if x.dtype == BOOL:
        return b.cast(b.emit(kind, b.cast(x, INT8), indices, b.cast(updates, INT8)), BOOL)
    if kind.unique and kind.combine:
        joined = b.apply(kind.combine, b.gather(x, axis, indices), updates)
        return b.scatter(x, axis, indices, joined, unique=True)
    if kind.unique:
        return None
    indices = b.reshape(indices, [count])
    updates = b.reshape(updates, resized(x.shape, axis, count))
    if kind.combine is None and count <= _MOST_INDICES_COMPARED:
        # Each update that a later one would overwrite goes to a spare place of its own.
        indices = b.clamp(indices, 0, length - 1)
        same = b.apply("equal", b.reshape(indices, (count, 1)), indices)
        last = b.reduce("maximum", b.apply("select", same, b.arange(count), 0), [1])
        stays = b.apply("equal", b.reshape(last, [count]), b.arange(count))
        places = b.apply("select", stays, indices, b.apply("add", b.arange(count), length))
        longer = b.scatter(b.pad(x, axis, 0, count), axis, places, updates, unique=True)
        return b.slice(longer, axis, 0, length)

    def step(trip: Value, x: Value) -> list[Value]:
        index, update = b.gather(indices, 0, trip), b.gather(updates, axis, trip)
        return [b.scatter(x, axis, index, update, kind.combine)]

    return b.repeat(count, [x], step)[0]


def _reduce(b: Builder, kind: kinds.Reduce, x: Value) -> Value | None:
    arithmetic = kind.function in ("add", "multiply")
    if x.dtype == UINT8 or (arithmetic and x.dtype in _NARROW):
        return b.cast(b.emit(kind, b.cast(x, INT32)), x.dtype)
    if kind.function == "add" and x.dtype == FLOAT32:
        return _sum_in_blocks(b, x, kind.axes)
    if kind.function != "multiply" or x.dtype == FLOAT32:
        return None
    for axis in kind.axes:
        x = b.slice(_cumulate(b, "multiply", axis, x), axis, x.shape[axis] - 1, 1)
    return x


def _sum_in_blocks(b: Builder, x: Value, axes: Shape) -> Value | None:
    """REDUCE_SUM may add one term after another, which drifts. So no sum is left long."""
    axis = max(axes, key=x.shape.__getitem__)
    if x.shape[axis] <= 2 * _TERMS_IN_A_BLOCK:
        return None
    padded = b.pad(x, axis, 0, -x.shape[axis] % _TERMS_IN_A_BLOCK)
    blocks = padded.shape[axis] // _TERMS_IN_A_BLOCK
    split = (math.prod(x.shape[:axis]) * blocks, _TERMS_IN_A_BLOCK, math.prod(x.shape[axis + 1 :]))
    sums = b.reduce("add", b.reshape(padded, split), [1])
    return b.reduce("add", b.reshape(sums, resized(x.shape, axis, blocks)), axes)


def _arg_reduce(b: Builder, kind: kinds.ArgReduce, x: Value) -> Value | None:
    axis, length = kind.axis, x.shape[kind.axis]
    if x.dtype in (FLOAT32, INT8):
        if kind.function == "maximum":
            return None
        mirrored = b.apply("negate" if x.dtype == FLOAT32 else "not", x)
        return b.emit(kinds.ArgReduce("maximum", axis), mirrored)
    extreme = b.apply("equal", x, b.reduce(kind.function, x, [axis]))
    places = b.reshape(b.arange(length), resized((1,) * x.rank, axis, length))
    return b.reduce("minimum", b.apply("select", extreme, places, length - 1), [axis])


def _cumulate(b: Builder, function: str, axis: int, x: Value) -> Value:
    """Hillis and Steele's scan: each round doubles how many elements a result covers."""
    length = x.shape[axis]
    for reach in (1 << n for n in range((length - 1).bit_length())):
        earlier, later = (b.slice(x, axis, start, length - reach) for start in (0, reach))
        x = b.concat([b.slice(x, axis, 0, reach), b.apply(function, earlier, later)], axis)
    return x


def _pool(b: Builder, kind: kinds.Pool, x: Value) -> Value | None:
    windows, channels = kind.windows, x.shape[-1]
    lengths = [w.size for w in windows if not (w.before or w.after)]
    if kind.function == "add" and x.dtype == FLOAT32 and lengths == list(x.shape[1:-1]):
        return b.reduce("add", x, range(1, x.rank - 1))
    if len(windows) <= 2 and kind.function == "add" and x.dtype == FLOAT32:
        ones = b.full((*(window.size for window in windows), 1, channels), 1, FLOAT32)
        return b.emit(kinds.Convolution(windows, channels), x, ones)
    plain = all(w.dilation == 1 and max(w.before, w.after) < w.size for w in windows)
    has_operator = kind.function == "maximum" and x.dtype in (FLOAT32, *CODE_TYPES)
    if has_operator and len(windows) <= 2 and plain:
        return None
    neutral = identity_of(kind.function, x.dtype if x.dtype.itemsize < 8 else INT32)
    for axis, window in enumerate(windows, 1):
        positions = window.positions(x.shape[axis])
        padded = b.pad(x, axis, window.before, window.after, neutral)
        starts = range(0, window.size * window.dilation, window.dilation)
        taps = (b.slice(padded, axis, start, positions, window.stride) for start in starts)
        x = reduce(lambda total, tap: b.apply(kind.function, total, tap), taps)
    return x
