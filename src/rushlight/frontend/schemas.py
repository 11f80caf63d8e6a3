"""Facts about an operator that its schema and tags give."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.frontend.sizes import Sizes
from rushlight.frontend.tensors import Unsupported, is_known, to_torch
from rushlight.graph.operators import arguments_of
from rushlight.graph.torch_internals import OpOverload, has_effects, pytree, schema_of
from rushlight.ir.sizes import Size

_PLACEMENT = {"device", "dim_order", "layout", "memory_format", "non_blocking", "pin_memory"}
_IMPLIED = {"dtype", "implicit", "requires_grad", "sparse_grad"}
_MARKERS = (
    "quantized_decomposed::dequantize",
    "quantized_decomposed::quantize_per_tensor",
    "torchao::dequantize_affine",
)
_RUN_TIME_INTEGERS = {
    "narrow": {"start"},
    "roll": {"shifts"},
    "select": {"index"},
    "select_scatter": {"index"},
    "slice": {"start", "end"},
    "slice_scatter": {"start", "end"},
}
"""The integer arguments whose rules take a number that is known only at run time."""


def is_random(operator: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_custom(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace not in ("aten", "prims")


def is_foldable(target: Any) -> bool:
    """Whether a call on constants can be computed once, at compile time."""
    if not isinstance(target, OpOverload):
        return callable(target)
    if target.name().startswith(_MARKERS):
        return False  # so that weights stay int8, and outputs keep their scales
    if is_custom(target) and (has_effects(target) or not schema_of(target).returns):
        return False
    uninitialised = any(word in target.name() for word in ("empty", "resize"))
    return not (uninitialised or is_random(target) or schema_of(target).is_mutable)


def bind(
    target: Any, node: Node, items: dict[Node, Any], sizes: Sizes
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for a rule: all of the schema's, except keywords such as `dtype` and
    `device`."""
    if not isinstance(target, OpOverload):
        return list(map_arg(node.args, items.__getitem__)), {}

    def number(source: Node) -> Any:
        item, traced = items[source], source.meta.get("val")
        if is_known(item):
            return to_torch(item, traced)
        return item if (size := sizes.size(traced)) is None else size

    def offset(source: Node) -> Any:
        """A size if it follows from the inputs' sizes, and otherwise the number at run time."""
        traced = source.meta.get("val")
        return size if isinstance(size := sizes.known(traced), Size) else items[source]

    args, kwargs = [], {}
    named = arguments_of(node)
    free = _RUN_TIME_INTEGERS.get(target.overloadpacket.__name__.removesuffix("_copy"), set())
    for parameter in schema_of(target).arguments:
        name, kind = parameter.name, str(parameter.type)
        if "Tensor" in kind or "number" in kind or name in free or "assert" in target.name():
            argument = map_arg(named[name], offset if name in free else items.__getitem__)
        else:
            argument = map_arg(named[name], number)
            if not all(map(is_known, pytree.tree_leaves(argument))):
                raise Unsupported(
                    f"is not supported when its `{name}` depends on data", "Use a fixed number."
                )
        if not parameter.kwarg_only:
            args.append(argument)
        elif name not in _PLACEMENT | _IMPLIED:
            kwargs[name] = argument
    return args, kwargs
