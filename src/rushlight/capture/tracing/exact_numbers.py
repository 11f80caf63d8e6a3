"""Gives the arithmetic of counters Python's own precision, which is not that of float32 tensors.

n = item(count);  t = mul(n, 0.1)   ->   t = item(aten.mul(scalar_tensor(n, float64), 0.1))
"""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from rushlight.graph.operators import name_of, overload_of
from rushlight.graph.origins import copy_origin
from rushlight.graph.values import infer_missing_values

aten = torch.ops.aten
_ON_TENSORS: dict[Any, Any] = {
    **{
        getattr(operator, name): getattr(aten, name).Tensor
        for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{getattr(math, name): getattr(aten, name).default for name in ("ceil", "floor", "trunc")},
    operator.abs: aten.abs.default,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.neg: aten.neg.default,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.truediv: aten.div.Tensor,
    round: aten.round.default,
    torch.sym_float: aten.clone.default,
    torch.sym_int: aten.trunc.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_sqrt: aten.sqrt.default,
}
_GROWING = (operator.add, operator.sub, operator.mul, operator.pow, operator.lshift)


def use_pythons_precision(graph: Graph, counters: Collection[Node], kept: Collection[Node]) -> None:
    """Floats that come from `counters` become float64. Integers that are `kept` get a check."""
    counted = set(counters)
    for node in list(graph.nodes):
        if counted.isdisjoint(node.all_input_nodes) or not _is_number(node):
            continue
        counted.add(node)
        values = [each.meta["val"] if isinstance(each, Node) else each for each in node.args]
        has_float = any(
            isinstance(each, float | torch.SymFloat) for each in (*values, node.meta["val"])
        )
        with graph.inserting_before(node):
            if (
                has_float
                and node.target in _ON_TENSORS
                and (node.target is not round or len(values) == 1)
            ):
                _compute_in_float64(node)
            elif node in kept and _may_overflow(node):
                _check_range(node)
    infer_missing_values(graph)


def _is_number(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return value.dtype is torch.float64 and value.ndim == 0
    return value is not None and (overload_of(node) is None or name_of(node) == "aten::item")


def _call(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    made = like.graph.call_function(target, args, kwargs)
    copy_origin(like, made)
    return made


def _operands(node: Node, dtype: torch.dtype) -> list[Node]:
    return [_call(node, aten.scalar_tensor.default, each, dtype=dtype) for each in node.args]


def _compute_in_float64(node: Node) -> None:
    result = _call(node, _ON_TENSORS[node.target], *_operands(node, torch.float64))
    if isinstance(node.meta["val"], int | torch.SymInt) and not isinstance(node.meta["val"], bool):
        result = _call(node, aten._to_copy.default, result, dtype=torch.int64)
    node.target, node.args = aten.item.default, (result,)


def _may_overflow(node: Node) -> bool:
    """Whether the result could pass 64 bits. Adding a constant would take centuries to do so."""
    adds_a_constant = node.target in _GROWING[:2] and not all(
        isinstance(a, Node) for a in node.args
    )
    return node.target in _GROWING and not adds_a_constant


def _check_range(node: Node) -> None:
    first, second = _operands(node, torch.float32)
    if node.target is operator.lshift:
        second = _call(node, aten.exp2.default, second)
    size = _call(node, _ON_TENSORS.get(node.target, aten.mul.Tensor), first, second)
    fits = _call(node, aten.lt.Scalar, _call(node, aten.abs.default, size), 2.0**63 * 0.999)
    _call(node, aten._assert_async.msg, fits, "a Python integer has outgrown its 64 bits")
