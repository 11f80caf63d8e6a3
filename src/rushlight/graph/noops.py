"""Folds operators that return what they were given."""

from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rushlight.graph.aliases import Aliases
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.operators import arguments_of, is_random, modules_in, name_of
from rushlight.graph.pass_manager import public_pass
from rushlight.graph.signature import check_counts, rebuild_signature
from rushlight.graph.values import infer_missing_values, same_layout

_Rule = Callable[[dict[str, Any]], Any]


def _first(arguments: dict[str, Any]) -> Any:
    return next(iter(arguments.values()))


def _pad(arguments: dict[str, Any]) -> Any:
    return None if any(arguments["pad"]) else arguments["self"]


def _squeeze(arguments: dict[str, Any]) -> Any:
    """A length that varies may turn out to be 1."""
    is_fixed = all(isinstance(length, int) for length in arguments["self"].meta["val"].shape)
    return arguments["self"] if is_fixed else None


def _transpose(arguments: dict[str, Any]) -> Any:
    rank = max(arguments["self"].meta["val"].dim(), 1)
    return arguments["self"] if (arguments["dim0"] - arguments["dim1"]) % rank == 0 else None


def _permute(arguments: dict[str, Any]) -> Any:
    axes = arguments["dims"]
    in_order = all(axis % len(axes) == position for position, axis in enumerate(axes))
    return arguments["self"] if in_order else None


_SOURCES: dict[str, _Rule] = {
    **dict.fromkeys(
        (
            *("clone", "contiguous", "alias", "detach", "lift_fresh", "_to", "to", "dropout"),
            *("view", "_unsafe_view", "reshape", "flatten", "expand", "repeat", "slice"),
            *("_clone_dim_order", "_to_dim_order"),
        ),
        _first,
    ),
    "copy": lambda arguments: arguments["src"],
    "slice_scatter": lambda arguments: arguments["src"],
    "cat": lambda arguments: arguments["tensors"][0],
    "squeeze": _squeeze,
    "pad": _pad,
    "constant_pad_nd": _pad,
    "permute": _permute,
    "transpose": _transpose,
}
"""The operand that each operator, or its `_copy` form, returns if their layouts are the same."""


@public_pass
def fold_noops(program: ExportedProgram) -> ExportedProgram:
    """Removes copies, casts, views and slices that change nothing, and then dead code.

        y = clone(x);  z = slice(y, 0, 0, 4);  relu(z)    ->    relu(x)

    `program` is edited in place and returned. A copy stays if it keeps apart two tensors that the
    caller, a branch or a loop sees, or if either side of it is written in place.
    """
    check_counts(program)
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
        _fold(module)
        remove_dead_code(module)
    return rebuild_signature(program)


def _fold(module: GraphModule) -> None:
    aliases = Aliases(module.graph)
    sees_storage = any("as_strided" in name_of(node) for node in module.graph.nodes)
    for node in module.graph.nodes:
        if name_of(node) == "aten::_assert_tensor_metadata":  # export has already checked it
            module.graph.erase_node(node)
            continue
        source = _source(node)
        if source is None or aliases.may_change(node) or aliases.may_change(source):
            continue
        if aliases.both_escape(node, source) or aliases.enter_same_region(node, source):
            continue
        offsets = [each.meta["val"].storage_offset() for each in (node, source)]
        if not sees_storage or statically_known_true(offsets[0] == offsets[1]):
            aliases.replace(node, source)


def _source(node: Node) -> Node | None:
    namespace, _, name = name_of(node).partition("::")
    rule = _SOURCES.get(name.removesuffix("_copy"))
    if rule is None or namespace not in ("aten", "dim_order_ops") or is_random(node):
        return None
    source = rule(arguments_of(node))
    if isinstance(source, Node) and same_layout(source.meta.get("val"), node.meta["val"]):
        return source
    return None
