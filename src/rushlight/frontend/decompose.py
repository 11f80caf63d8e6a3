"""Traces PyTorch's own decomposition of one call, for an operator that has no rule."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule

from rushlight.frontend.distributions import DISTRIBUTIONS
from rushlight.frontend.tensors import Unsupported
from rushlight.graph.operators import written_operands
from rushlight.graph.torch_internals import (
    OpOverload,
    decomposition_table,
    is_composite,
    pytree,
    schema_of,
    trace_on_shapes,
)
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


def _writes(traced: GraphModule) -> bool:
    return any(written_operands(node) for node in traced.graph.nodes)
