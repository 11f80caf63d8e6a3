"""Facts about FX nodes, read from their operators' schemas. Edge operators work too."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rushlight.errors import RushlightError
from rushlight.graph.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    has_effects,
    higher_order,
    pytree,
    schema_of,
)

_UNDECLARED_VIEWS = {
    "aten::_unsafe_view",
    "aten::broadcast_tensors",
    "aten::einsum",
    "aten::meshgrid",
    "aten::sum_to_size",
    "aten::type_as",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
}
"""These can return an operand's memory, though neither schema nor tags say so."""

WRAPPERS = (higher_order.auto_functionalized, higher_order.auto_functionalized_v2)
"""The functional forms of a custom operator that writes to its arguments."""

CAPTURED_AT: dict[Any, int] = {
    higher_order.cond: 3,
    higher_order.while_loop: 3,
    higher_order.scan: 3,
    higher_order.map_impl: 2,
}
"""For each kind of branch or loop, the position of the argument that lists its captures."""

_KNOWN_NAMESPACES = ("", "aten", "prims", "dim_order_ops", "quantized_decomposed")
_STATISTICS_FLAGS = ("training", "use_input_stats")


def overload_of(node: Node) -> OpOverload | None:
    """The operator that `node` calls, with any edge wrapper taken off."""
    target = getattr(node.target, "_op", None)
    target = target if isinstance(target, OpOverload) else node.target
    return target if isinstance(target, OpOverload) else None


def overloads_of(given: Any) -> list[OpOverload]:
    """The overloads named by an ATen or edge overload or packet, or by a `custom_op` object."""
    for found in (given, *map(getattr(given, "__dict__", {}).get, ("_opoverload", "_op"))):
        if isinstance(found, OpOverloadPacket):
            return [getattr(found, name) for name in found.overloads()]
        if isinstance(found, OpOverload):
            return [found]
    raise RushlightError(f"{given!r} is not an operator, such as torch.ops.aten.add.Tensor.")


def name_of(node: Node) -> str:
    """For example `aten::add`, for every overload. Empty if `node` calls no operator."""
    overload = overload_of(node)
    return schema_of(overload).name if overload else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of an operator call by name, defaults included."""
    overload = overload_of(node)
    return {
        argument.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(schema_of(overload).arguments if overload else ())
    }


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(arguments, found.append)
    return found


def needed_nodes(roots: Any) -> set[Node]:
    """In a functional graph, the nodes in `roots` and all that they are computed from."""
    waiting = nodes_in(roots)
    needed = set(waiting)
    while waiting:
        new = [node for node in waiting.pop().all_input_nodes if node not in needed]
        needed.update(new)
        waiting += new
    return needed


def outputs_of(graph: torch.fx.Graph) -> list[Any]:
    return list(pytree.tree_leaves(graph.output_node().args[0]))


def order_placeholders(placeholders: list[Node]) -> None:
    """Moves them to the front of their graph, in this order."""
    for node in reversed(placeholders):
        if (first := next(iter(node.graph.nodes))) is not node:
            first.prepend(node)


def attribute_of(node: Node) -> Any:
    """What a `get_attr` node fetches."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def regions_of(node: Node) -> list[GraphModule]:
    """The bodies of a branch or loop."""
    if not isinstance(node.target, HigherOrderOperator):
        return []
    attributes = (attribute_of(each) for each in node.all_input_nodes if each.op == "get_attr")
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def modules_in(module: GraphModule) -> Iterator[GraphModule]:
    """`module` and all its regions, innermost first."""
    for child in module.children():
        if isinstance(child, GraphModule):
            yield from modules_in(child)
    yield module


def nodes_in_order(module: GraphModule) -> Iterator[Node]:
    """The nodes of a region come just before the call that runs it."""
    for node in module.graph.nodes:
        for region in regions_of(node):
            yield from nodes_in_order(region)
        yield node


def written_operands(node: Node) -> list[Node]:
    """The operands that an operator call changes in place."""
    overload = overload_of(node)
    if overload is None:
        return []
    if schema_of(overload).is_mutable:
        names = [argument.name for argument in schema_of(overload).arguments if argument.is_write]
    elif "_legit" not in name_of(node) and updates_statistics(node):
        names = ["running_mean", "running_var"]
    else:
        return []
    arguments = arguments_of(node)
    return nodes_in([arguments[name] for name in names])


def aliased_operands(node: Node) -> list[Node]:
    """The operands whose memory the result of an operator call may share."""
    overload = overload_of(node)
    if overload is None:
        return []
    schema = schema_of(overload)
    if any(result.alias_info for result in schema.returns):
        arguments = arguments_of(node)
        return nodes_in([arguments[each.name] for each in schema.arguments if each.alias_info])
    if schema.name == "aten::einsum":
        return node.all_input_nodes if len(node.all_input_nodes) == 1 else []
    if schema.name in _UNDECLARED_VIEWS or (
        torch.Tag.maybe_aliasing_or_mutating in overload.tags and "norm" not in schema.name
    ):
        return nodes_in(next(iter(arguments_of(node).values())))
    return []


def updates_statistics(node: Node) -> bool:
    """Whether `node` is a norm in training mode that keeps running statistics."""
    if "norm" not in name_of(node):
        return False
    arguments = arguments_of(node)
    return arguments.get("running_mean") is not None and any(map(arguments.get, _STATISTICS_FLAGS))


def is_random(node: Node) -> bool:
    """Whether `node` draws random numbers. Attention with no dropout, for one, does not."""
    overload = overload_of(node)
    if overload is None or torch.Tag.nondeterministic_seeded not in overload.tags:
        return False
    switches = ["train", "training", "dropout", "dropout_p"]
    switches += ["p"] if "dropout" in name_of(node) else []
    arguments = arguments_of(node)
    return all(arguments.get(switch) != 0 for switch in switches)


def calls_custom_operator(node: Node) -> bool:
    """Whether `node` or its regions call a custom operator, which may have hidden effects."""
    inner = (each for region in regions_of(node) for each in region.graph.nodes)
    custom = node.target in WRAPPERS or name_of(node).partition("::")[0] not in _KNOWN_NAMESPACES
    return custom or any(map(calls_custom_operator, inner))


def is_pure(node: Node) -> bool:
    """Whether `node` does nothing but compute its result from its operands."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if overload := overload_of(node):
        schema = schema_of(overload)
        return bool(schema.returns) and not (
            written_operands(node) or is_random(node) or has_effects(overload)
        )
    if isinstance(node.target, HigherOrderOperator):
        regions = regions_of(node)
        if not regions:
            return node.target in WRAPPERS
        calls = (each for region in regions for each in region.graph.nodes)
        return all(is_pure(each) for each in calls if each.op == "call_function")
    return getattr(node.target, "__module__", "") in ("_operator", "math") or (
        getattr(node.target, "__name__", "").startswith("sym_")
    )
