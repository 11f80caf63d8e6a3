"""Common subexpression elimination (CSE) on FX graphs."""

import struct
from collections.abc import Hashable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.graph.aliases import Aliases
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.dialects import LIFTED_SCALAR
from rushlight.graph.operators import (
    arguments_of,
    attribute_of,
    calls_custom_operator,
    is_pure,
    modules_in,
    name_of,
)
from rushlight.graph.pass_manager import public_pass
from rushlight.graph.signature import (
    check_counts,
    destinations,
    inputs_of,
    rebuild_signature,
    stored_tensor,
)
from rushlight.graph.torch_internals import HigherOrderOperator
from rushlight.graph.values import infer_missing_values

_LITERALS = (LIFTED_SCALAR, "lifted_tensor_")
"""How `to_edge` and export name the tensors that they make from numbers in the model's code."""


@public_pass
def eliminate_common_subexpressions(program: ExportedProgram) -> ExportedProgram:
    """Merges calls of one operator on the same arguments, within each graph.

        a = mul(x, 2);  b = mul(x, 2);  add(a, b)    ->    a = mul(x, 2);  add(a, a)

    `program` is edited in place and returned. Random, effectful and custom operators stay, and so
    does whatever a write in place can reach.
    """
    check_counts(program)
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
        _merge(module, program.graph_module, _equal_literals(program, module))
        remove_dead_code(module)
    return rebuild_signature(program)


def _equal_literals(program: ExportedProgram, module: GraphModule) -> dict[Node, Node]:
    """Maps each literal to the first with its contents. Export gives every use its own tensor."""
    tensors = {node: attribute_of(node) for node in module.graph.find_nodes(op="get_attr")}
    if module is program.graph_module:
        written = set(destinations(program).values())
        for node, spec in inputs_of(program).items():
            name = (spec.target or "").rpartition(".")[2]
            if name.startswith(_LITERALS) and node not in written:
                tensors[node] = stored_tensor(program, spec)
    first: dict[Hashable, Node] = {}
    return {
        node: first.setdefault((tensor.dtype, tensor.shape, _key(tensor.item())), node)
        for node, tensor in tensors.items()
        if type(tensor) is torch.Tensor and tensor.numel() == 1
    }


def _merge(module: GraphModule, top: GraphModule, literals: dict[Node, Node]) -> None:
    aliases = Aliases(module.graph)
    seen: dict[Hashable, Node] = {}
    for node in module.graph.nodes:
        if not _is_mergeable(node) or any(map(aliases.may_change, [node, *node.all_input_nodes])):
            continue
        if any(aliases.may_change(user) for user in node.users if _is_tuple(node)):
            continue
        arguments: Any = arguments_of(node) or (node.args, node.kwargs)
        arguments = map_arg(arguments, lambda each: literals.get(each, each))
        first = seen.setdefault((node.target, _key(arguments)), node)
        if first is node or aliases.enter_same_region(first, node):
            continue
        # A region's results must be distinct, and a returned clone exists to be distinct.
        if aliases.both_escape(first, node) and (module is not top or "clone" in name_of(node)):
            continue
        aliases.replace(node, first)


def _is_mergeable(node: Node) -> bool:
    return (
        node.op == "call_function"
        and not isinstance(node.target, HigherOrderOperator)
        and not calls_custom_operator(node)
        and "unbacked_bindings" not in node.meta
        and is_pure(node)
    )


def _is_tuple(node: Node) -> bool:
    return isinstance(node.meta["val"], tuple | list)


def _key(argument: Any) -> Any:
    """A hashable key that tells 1, 1.0 and True apart, and 0.0 from -0.0, as operators do."""
    if isinstance(argument, dict):
        return tuple((name, _key(value)) for name, value in sorted(argument.items()))
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    if isinstance(argument, float | complex):
        return type(argument), struct.pack("dd", argument.real, argument.imag)
    return type(argument), argument if isinstance(argument, Hashable) else id(argument)
