"""The tables of rules, and the few helpers that every family of rules needs.

A rule takes the builder, what is expected of the result, and then the operator's arguments in the
schema's order with defaults filled in. Keywords such as `dtype` and `device` are left out. What it
returns is cast and reshaped to what is expected, so it can ignore `keepdim`. It returns
`NotImplemented` to have PyTorch's decomposition used, and raises `Unsupported` to refuse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from torch.fx import Node

from rushlight.frontend.sizes import Sizes
from rushlight.frontend.tensors import element_type, torch_dtype_of
from rushlight.graph.torch_internals import pytree
from rushlight.ir.builder import Builder
from rushlight.ir.kinds import Combiner
from rushlight.ir.program import Value
from rushlight.ir.sizes import Size
from rushlight.ir.types import BOOL, DType, Scalar, Shape

Operand = Value | Scalar
Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

RULES: dict[str, Rule] = {}
"""Keyed as `max.dim` for one overload of an ATen operator, `max` for the rest, or `prims.rev`."""
COMPLEX_RULES: dict[str, Rule] = {}
"""For calls that take or give a complex tensor."""


@dataclass(frozen=True)
class Expected:
    """What export traced for a node. `shape` and `dtype` are those of its first result."""

    node: Node
    sizes: Sizes

    @property
    def traced(self) -> Any:
        return pytree.tree_leaves(self.node.meta["val"])[0]

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self.traced)

    @property
    def dtype(self) -> DType:
        return element_type(torch_dtype_of(self.traced))

    @property
    def source(self) -> Any:
        """The first argument as traced, with the type and strides that PyTorch gave it."""
        return self.node.all_input_nodes[0].meta["val"]


def rule(*names: str, table: dict[str, Rule] = RULES) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        assert table.keys().isdisjoint(names), f"two rules for one of {names}"
        table.update(dict.fromkeys(names, function))
        return function

    return register


def pointwise(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Registers `function(b, *arguments)`, whose tensors and numbers all take the result's type."""

    def register(function: AnyRule) -> AnyRule:
        @wraps(function)
        def promoted(b: Builder, out: Expected, *args: Any, **kwargs: Any) -> Any:
            values = (None if x is None else as_value(b, x, out.dtype) for x in args)
            return function(b, *values, **kwargs)

        rule(*names)(promoted)
        return function

    return register


def as_value(b: Builder, x: Operand, dtype: DType) -> Value:
    """A tensor or a Python number in the given type. Integers wrap around, as in PyTorch."""
    if isinstance(x, Value):
        return b.cast(x, dtype)
    if isinstance(x, Size):
        return b.constant(x, dtype)
    with np.errstate(all="ignore"):
        return b.constant(np.asarray(x).astype(dtype))


def combiner_for(dtype: DType, function: Combiner) -> Combiner:
    """On bool, PyTorch's sum is *or* and its product is *and*."""
    logical: dict[Combiner, Combiner] = {"add": "maximum", "multiply": "minimum"}
    return logical.get(function, function) if dtype == BOOL else function


def ranked(b: Builder, x: Value) -> Value:
    """Reshapes a scalar to a vector, since PyTorch lets an axis of a scalar be named."""
    return x if x.rank else b.reshape(x, (1,))


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.size,))


def as_assigned(b: Builder, x: Operand, dtype: DType, shape: Shape) -> Value:
    """Casts and broadcasts `x` as assignment does, which also drops leading axes of length one."""
    value = as_value(b, x, dtype)
    excess = max(value.rank - len(shape), 0)
    return b.broadcast(b.reshape(value, value.shape[excess:]), shape)


def along(b: Builder, vector: Value, axis: int, rank: int) -> Value:
    """The vector, shaped to broadcast along one axis of a tensor of this rank."""
    return b.reshape(vector, [vector.size if n == axis % rank else 1 for n in range(rank)])


def per_axis(numbers: int | Sequence[int], count: int) -> list[int]:
    """One number for each axis, from an argument such as `stride` that may give only one."""
    given = [numbers] if isinstance(numbers, int) else list(numbers)
    return given * count if len(given) == 1 else given
