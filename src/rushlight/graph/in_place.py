"""Turns updates into their in-place forms. `storage.Sharing` decides where that is safe."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rushlight.graph.aliases import Aliases
from rushlight.graph.dialects import in_place_verifiers, is_edge, provenance, spelled
from rushlight.graph.operators import (
    arguments_of,
    is_random,
    modules_in,
    name_of,
    nodes_in,
    outputs_of,
    overload_of,
    written_operands,
)
from rushlight.graph.signature import check_counts, destinations, rebuild_signature
from rushlight.graph.ties import shared_inputs
from rushlight.graph.torch_internals import OpOverload, reserve_names, update_program
from rushlight.graph.values import infer_missing_values, same_layout, set_value
from rushlight.storage.liveness import Access
from rushlight.storage.sharing import Sharing

aten = torch.ops.aten

_UPDATES = {
    *("index_put", "index_copy", "index_add", "index_fill", "index_reduce", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "masked_fill", "copy", "fill"),
}
_SCATTERED_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_WHOLE_VIEWS = {
    f"aten::{name}"
    for name in (
        "view",
        "_unsafe_view",
        "alias",
        "permute",
        "transpose",
        "t",
        "squeeze",
        "unsqueeze",
    )
}
"""Views that show each element of their operand exactly once."""


def reinplace(program: ExportedProgram) -> ExportedProgram:
    """Lets an update overwrite its destination wherever nothing needs the old value.

        new = index_put(b_cache, [i], row)    ->    new = index_put_(b_cache, [i], row)

    Only temporaries and state that is written back are overwritten. A mutation output stays in the
    signature, and then names a value that already lies in its buffer.
    """
    return reinplace_where(program, lambda node: True)


def reinplace_where(program: ExportedProgram, accepts: Callable[[Node], bool]) -> ExportedProgram:
    """`reinplace` for a back end that has in-place kernels only for the nodes that it `accepts`."""
    check_counts(program)
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
        reserve_names(module.graph)
        aliases = Aliases(module.graph)
        updates = {
            node: destination
            for node, destination in _updates(program, module, aliases).items()
            if accepts(node)
        }
        sharing = _sharing(program, module, aliases, updates)
        for node, destination in updates.items():
            if sharing.join(aliases.base(destination), node) is None:
                _rewrite(program, node)
    update_program(program, verifiers=in_place_verifiers(program))
    return rebuild_signature(program)


def _updates(program: ExportedProgram, module: GraphModule, aliases: Aliases) -> dict[Node, Node]:
    """Each node that has an in-place form, with the operand that it would overwrite."""
    whole, updates = set(), {}
    for node in module.graph.nodes:
        overload = overload_of(node)
        first = next(iter(arguments_of(node).values()), None)
        first = first if isinstance(first, Node) and first in whole else None
        if aliases.base(node) is node:
            if _is_dense(node.meta.get("val")):
                whole.add(node)
        elif first and (name_of(node) in _WHOLE_VIEWS or written_operands(node) == [first]):
            whole.add(node)
        if not (overload and first and same_layout(first.meta["val"], node.meta.get("val"))):
            continue
        is_scatter = overload in _SCATTERED_VIEWS and not is_edge(program)  # edge has no views
        if (is_scatter or _in_place_form(overload)) and not is_random(node):
            updates[node] = first
    return updates


def _sharing(
    program: ExportedProgram, module: GraphModule, aliases: Aliases, updates: dict[Node, Node]
) -> Sharing:
    records = [_access(node, updates.get(node), aliases) for node in module.graph.nodes]
    state = _state(program, aliases) if module is program.graph_module else {}
    results = [aliases.base(node) for node in nodes_in(outputs_of(module.graph))]
    read_only = (aliases.external - state.keys()) | aliases.unsure

    # State lends its memory only until its next value exists, so that the write-back destroys
    # nothing. State that cannot make room for that value stays untouched.
    trial = Sharing(records, results=results, fixed=state, read_only=read_only)
    refused = {node for node, value in state.items() if trial.join(node, value) is not None}
    if not refused:
        return trial
    sharing = Sharing(records, results=results, fixed=state, read_only=read_only | refused)
    for node, value in state.items():
        sharing.join(node, value)
    return sharing


def _access(node: Node, destination: Node | None, aliases: Aliases) -> Access:
    operands = nodes_in((node.args, node.kwargs))
    overload = overload_of(node)
    if destination and overload and torch.Tag.pointwise in overload.tags:
        operands = [operand for operand in operands if operand is not destination]
    elif destination:
        operands.remove(destination)
    return Access(
        reads=tuple(map(aliases.base, operands)),
        writes=(node,) if aliases.base(node) is node and node.op == "call_function" else (),
        aligned=(aliases.base(destination),) if destination else (),
    )


def _state(program: ExportedProgram, aliases: Aliases) -> dict[Node, Node]:
    """The inputs that may be overwritten, each with the base of its next value."""
    outputs = outputs_of(program.graph)
    writes = destinations(program)
    returned: dict[Node, set[Node]] = {}
    for position, output in enumerate(outputs):
        if position not in writes and isinstance(output, Node):
            returned.setdefault(aliases.base(output), set()).add(output)
    shared = shared_inputs(program, writes.values())
    return {
        node: aliases.base(value)
        for position, node in writes.items()
        if same_layout(node.meta["val"], (value := outputs[position]).meta["val"])
        and returned.get(aliases.base(value), set()) <= {value}
        and not any(other.users for other in shared.get(node, ()))
    }


def _rewrite(program: ExportedProgram, node: Node) -> None:
    overload = overload_of(node)
    assert overload is not None
    if in_place := _in_place_form(overload):
        node.target = spelled(program, in_place)
        return
    destination, source, *position = arguments_of(node).values()
    view = _SCATTERED_VIEWS[overload]
    with node.graph.inserting_before(node):
        part = node.graph.call_function(view, (destination, *position))
        write = node.graph.call_function(aten.copy_.default, (part, source))
    for each in (part, write):
        each.meta = provenance(node)
        set_value(each, source.meta["val"])
    set_value(part, view(*torch.fx.node.map_arg(part.args, lambda each: each.meta["val"])))
    node.target, node.args, node.kwargs = aten.alias.default, (destination,), {}


@cache
def _in_place_form(overload: OpOverload) -> OpOverload | None:
    namespace, name = overload._schema.name.split("::")
    if namespace != "aten" or not (name in _UPDATES or torch.Tag.pointwise in overload.tags):
        return None
    packet: Any = getattr(aten, f"{name}_", None)
    forms = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((form for form in forms if _parameters(form) == _parameters(overload)), None)


def _parameters(overload: OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in overload._schema.arguments]


def _is_dense(value: Any) -> bool:
    """Whether no two elements share an address, as those of an expanded input do."""
    return isinstance(value, torch.Tensor) and all(
        statically_known_true(size == 1) or statically_known_true(stride != 0)
        for size, stride in zip(value.shape, value.stride(), strict=True)
    )
