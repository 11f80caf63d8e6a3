"""Traces PyTorch's own decomposition of one call, for an operator that has no rule."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.frontend.distributions import DISTRIBUTIONS
from rushlight.frontend.tensors import Unsupported
from rushlight.graph.operators import written_operands
from rushlight.graph.torch_internals import (
    OpOverload,
    decomposition_table,
    functionalized,
    guard_count,
    is_composite,
    pytree,
    schema_of,
    trace,
    trace_on_shapes,
)
from rushlight.graph.values import fake_mode_of
from rushlight.ir.types import Shape


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among the arguments."""

    dtype: torch.dtype
    shape: Shape


def decomposition_of(operator: OpOverload) -> Callable[..., Any] | None:
    if operator.namespace not in ("aten", "prims"):
        return None
    if schema_of(operator).name in DISTRIBUTIONS:
        return DISTRIBUTIONS[schema_of(operator).name]
    return operator.decompose if is_composite(operator) else decomposition_table.get(operator)


def decompose(operator: OpOverload, args: Any, kwargs: Any) -> GraphModule:
    """A functional graph that takes one tensor for each `Slot` in the arguments."""
    leaves, nesting = pytree.tree_flatten((tuple(args), dict(kwargs)))
    return _trace(operator, tuple(leaves), nesting, repr(leaves))  # by `repr`, 1 and 1.0 differ


@lru_cache(maxsize=1024)
def _trace(operator: OpOverload, leaves: tuple[Any, ...], nesting: Any, _: Hashable) -> GraphModule:
    decomposition = decomposition_of(operator)
    if decomposition is None:
        raise Unsupported

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Slot) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, nesting)
        return pytree.tree_leaves(decomposition(*args, **kwargs))

    types = [(leaf.dtype, leaf.shape) for leaf in leaves if isinstance(leaf, Slot)]
    try:
        with torch.no_grad():
            traced = trace_on_shapes(call, types)
            if _writes(traced):
                traced = trace_on_shapes(torch.func.functionalize(traced), types)
    except Exception as error:  # a decomposition may reject its arguments in any way
        raise Unsupported from error
    if _writes(traced):
        raise Unsupported
    return traced


def decompose_with_symbols(operator: OpOverload, node: Node) -> GraphModule:
    """Decomposes a call whose sizes vary. Refuses if tracing adds an assumption about them."""
    decomposition, sources = decomposition_of(operator), node.all_input_nodes
    if decomposition is None:
        raise Unsupported

    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: values[sources.index(each)])
        return pytree.tree_leaves(decomposition(*args, **kwargs))

    mode, values = fake_mode_of(node.graph), [source.meta["val"] for source in sources]
    before = guard_count(mode)
    try:
        traced = trace(call, values, mode)
        traced = trace(functionalized(traced), values, mode) if _writes(traced) else traced
    except Exception as error:
        raise Unsupported from error
    calls_itself = any(each.target is operator for each in traced.graph.nodes)
    if _writes(traced) or calls_itself or guard_count(mode) > before:
        raise Unsupported
    return traced


def _writes(traced: GraphModule) -> bool:
    return any(written_operands(node) for node in traced.graph.nodes)
