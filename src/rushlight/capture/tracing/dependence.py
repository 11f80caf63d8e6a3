"""What a node of a trace depends on, and its value when that is only constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from rushlight.graph.operators import is_random, name_of, nodes_in, written_operands
from rushlight.graph.torch_internals import HigherOrderOperator, outside_the_trace, pytree

_FILLINGS = ("empty", "full", "ones", "zeros")
_FILLED = {name for each in _FILLINGS for name in (f"aten::{each}_like", f"aten::new_{each}")}


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Equal for all views of one tensor, real or traced."""
    return StorageWeakRef(tensor.untyped_storage())


def is_repeatable(node: Node) -> bool:
    """Whether running the node now gives what the compiled model would compute for it."""
    is_custom = name_of(node).partition("::")[0] not in ("", "aten", "prims")
    is_region = isinstance(node.target, HigherOrderOperator)
    return not (is_custom or is_random(node) or is_region)


def operands_read(node: Node) -> list[Node]:
    """The operands whose values matter. `zeros_like` and its kind take only a shape."""
    return nodes_in(node.args[1:]) if _takes_a_shape(node) else node.all_input_nodes


def run_node(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Calls the node's operator on the real value of each operand that it reads."""
    args: Any = node.args
    if _takes_a_shape(node):
        like = args[0].meta["val"]
        args = (torch.empty(like.shape, dtype=like.dtype), *args[1:])
    args, kwargs = map_arg((args, node.kwargs), value_of)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    return result.zero_() if "empty" in name_of(node) else result


def _takes_a_shape(node: Node) -> bool:
    if name_of(node) not in (*_FILLED, "aten::zero") or not node.args:
        return False
    return all(type(size) is int for size in node.all_input_nodes[0].meta["val"].shape)


def ancestry(node: Node) -> list[Node]:
    """In order, every node that decides the present value of `node`, writes in place included."""
    needed, storages, found = {node}, _storages(node), []
    for each in reversed(node.graph.nodes):
        if each in needed or any(storages & _storages(target) for target in _may_write(each)):
            found.append(each)
            needed.update(operands_read(each))
            storages.update(*map(_storages, operands_read(each)))
    return found[::-1]


def constant_value(node: Node, source: Callable[[Node], torch.Tensor | None]) -> Any:
    """The node's real value, or None if it can vary.

    `source` gives the tensor of each placeholder or attribute that is constant, and otherwise None.
    """
    nodes = ancestry(node)
    values: dict[Node, Any] = {each: source(each) for each in nodes if each.op != "call_function"}
    calls = [each for each in nodes if each not in values]
    if any(value is None for value in values.values()) or not all(map(is_repeatable, calls)):
        return None
    with outside_the_trace(), torch.no_grad():
        if any(map(written_operands, calls)):
            values = {each: value.clone() for each, value in values.items()}
        for each in calls:
            values[each] = run_node(each, values.__getitem__)
    return values[node]


def _may_write(node: Node) -> list[Node]:
    if isinstance(node.target, HigherOrderOperator):
        return node.all_input_nodes
    return written_operands(node)


def _storages(node: Node) -> set[StorageWeakRef]:
    values = pytree.tree_leaves(node.meta.get("val"))
    tensors = (each for each in values if isinstance(each, torch.Tensor))
    return {storage_of(each) for each in tensors if each.layout is torch.strided}
