"""Recognises attention that was written out, so that the fused kernel skips its hidden slots.

Without a mask that is done only for long sequences, whose scores then never exist as a whole.

%1 = multiply (mat_mul %query, (transpose %keys)), 0.125
%2 = softmax (select %seen, %1, -inf)          ->    %3 = attention %query, %keys, %values, %seen
%3 = mat_mul %2, %values
"""

import math
from dataclasses import dataclass, replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite, users_in
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32

_MOST_SCORES = 1 << 16
_WIDEST_HEAD = 128


@dataclass(frozen=True)
class _Scores:
    product: Value
    scale: float = 1.0
    mask: Value | None = None
    inverted: bool = False
    """Whether a bool mask is true where a slot is hidden."""


def fuse_attention(program: Program) -> Program:
    users = users_in(program)

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        if operation.kind != kinds.MatMul() or operands[1].dtype != FLOAT32:
            return None
        old = operation.operands[0]
        if any(len(users.get(value, ())) != 1 for value in (old, _before_batch_reshape(old))):
            return None  # the weights are wanted too
        weights, values = _before_batch_reshape(operands[0]), operands[1]
        if weights.kind != kinds.Softmax(weights.rank - 1):
            return None
        scores = _scores(weights.operands[0])
        if not scores or values.rank != operands[0].rank:
            return None
        if any(each.is_learned or each.encoded for each in (scores.product.operands[1], values)):
            return None  # layers, whose weights may be narrow
        if not scores.mask and not _is_long(scores, values):
            return None
        mask = scores.mask or b.broadcast(b.constant(True), weights.shape)
        return b.reshape(_attention(b, scores, mask, values), operation.result.shape)

    return rewrite(program, rule)


def _is_long(scores: _Scores, values: Value) -> bool:
    """Whether a head has so many scores, and is so narrow, that fusing pays without a mask."""
    (*_, queries, slots), depth = scores.product.shape, scores.product.operands[0].shape[-1]
    is_narrow = max(depth, values.shape[-1]) <= min(queries, _WIDEST_HEAD)
    return is_narrow and queries * slots >= _MOST_SCORES


def _before_batch_reshape(value: Value) -> Value:
    """Looks through a reshape of the leading axes."""
    reshaped = isinstance(value.kind, kinds.Reshape)
    keeps_rows = reshaped and value.operands[0].shape[-2:] == value.shape[-2:]
    return value.operands[0] if keeps_rows else value


def _scores(value: Value) -> _Scores | None:
    """Matches `mask(scale * (query @ keys))`, in which the scale and the mask are optional."""
    value = _before_batch_reshape(value)
    match value.kind, value.operands:
        case kinds.MatMul(), (query, keys) if keys.dtype == FLOAT32 and keys.rank == query.rank:
            return _Scores(value)
        case kinds.Elementwise("multiply" | "divide" as function), (x, factor):
            number = uniform(factor)
            inner = _scores(x) if number and math.isfinite(number) else None
            if inner and number and not inner.mask:
                multiplier = number if function == "multiply" else 1 / number
                return replace(inner, scale=inner.scale * multiplier)
        case kinds.Elementwise("add"), (x, bias):
            if (inner := _scores(x)) and not inner.mask:
                return replace(inner, mask=bias)
        case kinds.Elementwise("select"), (mask, first, second):
            inverted = uniform(first) == -math.inf
            x, fill = (second, first) if inverted else (first, second)
            if uniform(fill) == -math.inf and (inner := _scores(x)) and not inner.mask:
                return replace(inner, mask=mask, inverted=inverted)
    return None


def _attention(b: Builder, scores: _Scores, mask: Value, values: Value) -> Value:
    query, keys = scores.product.operands
    shape, heads = mask.shape, math.prod(mask.shape[:-2])

    def by_head(x: Value) -> Value:
        return b.reshape(x, (1, heads, *x.shape[-2:]))

    if isinstance(mask.kind, kinds.Broadcast) and mask.operands[0].shape[-1] == shape[-1]:
        mask = mask.operands[0]
    mask = b.apply("not", mask) if scores.inverted else mask
    operands = (query, b.move_axis(keys, -1, -2), values, b.broadcast(mask, shape))
    return b.emit(kinds.Attention(scores.scale, plain_softmax=True), *map(by_head, operands))
