"""The table from each kind of operation that survives expansion to its TOSA operators."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.program import Operation
from rushlight.ir.types import BOOL, INDEX, INT8, INT16, INT32, resized
from rushlight.tosa import elementwise_rules, window_rules
from rushlight.tosa.graph import Graph, NotInTosa, Tensor

TosaRule = Callable[[Graph, Any, Operation], Tensor]

_REDUCTIONS = {"add": "SUM", "multiply": "PRODUCT", "maximum": "MAX", "minimum": "MIN"}
_BOOL_REDUCTIONS = {"maximum": "ANY", "minimum": "ALL"}


def _first(g: Graph, operation: Operation) -> Tensor:
    return g.tensor(operation.operands[0])


def _table(g: Graph, kind: kinds.Table, operation: Operation) -> Tensor:
    entries = g.constant(np.frombuffer(kind.entries, INT8))
    return g.emit("TABLE", [_first(g, operation), entries], INT8, operation.result.shape)


def _interpolate(g: Graph, kind: kinds.Interpolate, operation: Operation) -> Tensor:
    entries = g.constant(np.frombuffer(kind.entries, INT16))
    return g.emit("TABLE", [_first(g, operation), entries], INT32, operation.result.shape)


def _slice(g: Graph, kind: kinds.Slice, operation: Operation) -> Tensor:
    x, axis, size, step = _first(g, operation), kind.axis, kind.size, abs(kind.step)
    span = (size - 1) * step + 1
    x = g.slice(x, axis, kind.start if kind.step > 0 else kind.start - span + 1, span)
    if step > 1:
        rows = (prod(x.shape[:axis]), size, step, prod(x.shape[axis + 1 :]))
        firsts = g.slice(g.reshape(g.pad(x, axis, 0, step - 1), rows), 2, 0, 1)
        x = g.reshape(firsts, operation.result.shape)
    return x if kind.step > 0 else g.emit("REVERSE", [x], x.dtype, x.shape, axis=axis)


def _indexed(g: Graph, axis: int, operation: Operation) -> tuple[list[Tensor], tuple[int, ...]]:
    """The first two operands as GATHER and SCATTER take them, and the shape of the chosen rows."""
    x, indices = operation.operands[:2]
    outer, inner = prod(x.shape[:axis]), prod(x.shape[axis + 1 :])
    places = g.tile(g.reshape(g.tensor(indices), (1, indices.size)), (outer, indices.size))
    rows = g.reshape(g.tensor(x), (outer, x.shape[axis], inner))
    return [rows, places], (outer, indices.size, inner)


def _gather(g: Graph, kind: kinds.Gather, operation: Operation) -> Tensor:
    inputs, chosen = _indexed(g, kind.axis, operation)
    return g.reshape(g.emit("GATHER", inputs, inputs[0].dtype, chosen), operation.result.shape)


def _scatter(g: Graph, kind: kinds.Scatter, operation: Operation) -> Tensor:
    (rows, places), chosen = _indexed(g, kind.axis, operation)
    inputs = [rows, places, g.reshape(g.tensor(operation.operands[2]), chosen)]
    return g.reshape(g.emit("SCATTER", inputs, rows.dtype, rows.shape), operation.result.shape)


def _reduce(g: Graph, kind: kinds.Reduce, operation: Operation) -> Tensor:
    x = _first(g, operation)
    name = (_BOOL_REDUCTIONS if x.dtype == BOOL else _REDUCTIONS)[kind.function]
    keeps_nan = {"nan_mode": "PROPAGATE"} if name in ("MAX", "MIN") else {}
    for axis in reversed(kind.axes):
        if (shape := resized(x.shape, axis, 1)) != x.shape:
            x = g.emit(f"REDUCE_{name}", [x], x.dtype, shape, axis=axis, **keeps_nan)
    return x


def _arg_max(g: Graph, kind: kinds.ArgReduce, operation: Operation) -> Tensor:
    x, axis = _first(g, operation), kind.axis
    if len(x.shape) == 1:
        x, axis = g.reshape(x, (1, *x.shape)), 1
    found = g.emit("ARGMAX", [x], INDEX, resized(x.shape, axis), axis=axis, nan_mode="PROPAGATE")
    return g.reshape(found, operation.result.shape)


def _refuse(reason: str) -> TosaRule:
    def rule(g: Graph, kind: Any, operation: Operation) -> Tensor:
        raise NotInTosa(reason)

    return rule


RULES: dict[type, TosaRule] = {
    kinds.Elementwise: elementwise_rules.elementwise,
    kinds.Cast: elementwise_rules.cast,
    kinds.Requantize: elementwise_rules.requantize,
    kinds.Table: _table,
    kinds.Interpolate: _interpolate,
    kinds.Reshape: lambda g, kind, o: g.reshape(_first(g, o), kind.shape),
    kinds.Transpose: lambda g, kind, o: g.transpose(_first(g, o), kind.permutation),
    kinds.Broadcast: lambda g, kind, o: g.tile(_first(g, o), kind.shape),
    kinds.Slice: _slice,
    kinds.Concat: lambda g, kind, o: g.concat([*map(g.tensor, o.operands)], kind.axis),
    kinds.Pad: lambda g, kind, o: g.pad(
        _first(g, o), kind.axis, kind.before, kind.after, kind.value
    ),
    kinds.Gather: _gather,
    kinds.Scatter: _scatter,
    kinds.Reduce: _reduce,
    kinds.ArgReduce: _arg_max,
    kinds.MatMul: window_rules.contraction,
    kinds.Convolution: window_rules.contraction,
    kinds.Pool: window_rules.maximum_pool,
    kinds.Bitcast: _refuse("TOSA cannot read the bits of a float"),
    kinds.ArgSort: _refuse("TOSA cannot sort"),
    kinds.Call: _refuse("a custom operator's kernel is C"),
}
