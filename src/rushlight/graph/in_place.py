"""Turns updates into their in-place forms. `storage.Sharing` decides where that is safe."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rushlight.graph import cache_writes
from rushlight.graph.aliases import Aliases
from rushlight.graph.dialects import in_dialect, in_place_verifiers, is_edge, provenance
from rushlight.graph.in_place_forms import (
    SCATTERED_VIEWS,
    Operators,
    chosen_forms,
    default_form,
    written_position,
)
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
from rushlight.graph.pass_manager import allow_in_transform, public_pass
from rushlight.graph.signature import check_counts, destinations, rebuild_signature
from rushlight.graph.ties import shared_inputs
from rushlight.graph.torch_internals import OpOverload, reserve_names, schema_of, update_program
from rushlight.graph.values import infer_missing_values, same_layout, set_value
from rushlight.storage.liveness import Access
from rushlight.storage.sharing import Sharing

aten = torch.ops.aten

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


@public_pass
def reinplace(program: ExportedProgram, operators: Operators | None = None) -> ExportedProgram:
    """Lets an update overwrite its destination wherever nothing needs the old value.

        new = index_put(b_cache, [i], row)    ->    new = index_put_(b_cache, [i], row)

    Only temporaries and state that is written back are overwritten. A mutation output stays in the
    signature, and then names a value that already lies in its buffer.

    `program` is edited in place and returned. `operators` is a list of the operators to convert,
    such as `torch.ops.aten.add.Tensor`, or a dict from each to its in-place form. By default an
    ATen program has its pointwise operators and its updates, such as `index_put`, converted, and an
    edge program only the `index_put` calls that ExecuTorch's runtime can do in place.
    """
    check_counts(program)
    if operators is not None:
        _convert(program, chosen_forms(operators).get)
    elif is_edge(program):
        cache_writes.adapt_to_kernel(program, _convert(program, default_form, cache_writes.fits))
    else:
        _convert(program, default_form)
    if is_edge(program):
        cache_writes.order_write_backs(program)
    update_program(program, verifiers=in_place_verifiers(program))
    return rebuild_signature(program)


def _convert(
    program: ExportedProgram,
    form_of: Callable[[OpOverload], OpOverload | None],
    accepts: Callable[[Node], bool] = lambda node: True,
) -> list[Node]:
    """Rewrites each accepted node that has an in-place form, if that is safe, and returns them."""
    converted = {}
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
        reserve_names(module.graph)
        aliases = Aliases(module.graph)
        forms = {
            node: form
            for node in module.graph.nodes
            if (overload := overload_of(node)) and (form := form_of(overload)) and accepts(node)
            if not (overload in SCATTERED_VIEWS and is_edge(program))  # edge has no views
        }
        updates = _destinations(module, aliases, forms)
        sharing = _sharing(program, module, aliases, updates)
        for node, destination in updates.items():
            if sharing.join(aliases.base(destination), node) is None:
                converted[node] = forms[node]
                _rewrite(program, node, forms[node])
    allow_in_transform(converted.values())
    return list(converted)


def _destinations(
    module: GraphModule, aliases: Aliases, forms: dict[Node, OpOverload]
) -> dict[Node, Node]:
    """The operand that each of `forms` would overwrite, if that covers a whole dense tensor."""
    whole, updates = set(), {}
    for node in module.graph.nodes:
        arguments = list(arguments_of(node).values())
        first = arguments[0] if arguments and isinstance(arguments[0], Node) else None
        if aliases.base(node) is node:
            if _is_dense(node.meta.get("val")):
                whole.add(node)
        elif first and first in whole and _covers(node, first):
            whole.add(node)
        if node in forms and not is_random(node):
            operand = arguments[written_position(forms[node])]
            is_whole = isinstance(operand, Node) and operand in whole
            if is_whole and same_layout(operand.meta["val"], node.meta.get("val")):
                updates[node] = operand
    return updates


def _covers(node: Node, operand: Node) -> bool:
    """Whether the result of `node`, which aliases `operand`, has each of its elements once."""
    return name_of(node) in _WHOLE_VIEWS or written_operands(node) == [operand]


def _sharing(
    program: ExportedProgram, module: GraphModule, aliases: Aliases, updates: dict[Node, Node]
) -> Sharing:
    """The interference analysis for one graph, in which state shares with its next value."""
    records = [_access(node, updates.get(node), aliases) for node in module.graph.nodes]
    state = _state(program, aliases) if module is program.graph_module else {}
    results = [aliases.base(node) for node in nodes_in(outputs_of(module.graph))]
    read_only = (aliases.external - state.keys()) | aliases.ambiguous

    # State is first joined with its next value, so that the write-back overwrites nothing live.
    # State for which that fails becomes read-only.
    trial = Sharing(records, results=results, fixed=state, read_only=read_only)
    refused = {node for node, value in state.items() if trial.join(node, value) is not None}
    if not refused:
        return trial
    sharing = Sharing(records, results=results, fixed=state, read_only=read_only | refused)
    for node, value in state.items():
        sharing.join(node, value)
    return sharing


def _access(node: Node, destination: Node | None, aliases: Aliases) -> Access:
    """What `node` reads and writes. A pointwise one may read its destination more than once."""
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


def _rewrite(program: ExportedProgram, node: Node, form: OpOverload) -> None:
    overload, arguments = overload_of(node), list(arguments_of(node).values())
    if overload in SCATTERED_VIEWS:
        _copy_into_view(node, SCATTERED_VIEWS[overload], *arguments)
        return
    parameters = list(zip(schema_of(form).arguments, arguments, strict=True))
    if not node.kwargs.keys() <= {each.name for each, _ in parameters}:  # it has other names
        node.args = tuple(value for each, value in parameters if not each.kwarg_only)
        node.kwargs = {each.name: value for each, value in parameters if each.kwarg_only}
    node.target = in_dialect(program, form)
    if not schema_of(form).returns:  # as is usual for a custom operator
        node.replace_all_uses_with(arguments[written_position(form)])
        node.meta = provenance(node) | {"val": None}


def _copy_into_view(node: Node, view: Any, destination: Node, source: Node, *position: Any) -> None:
    with node.graph.inserting_before(node):
        part = node.graph.call_function(view, (destination, *position))
        write = node.graph.call_function(aten.copy_.default, (part, source))
    for each in (part, write):
        each.meta = provenance(node)
        set_value(each, source.meta["val"])
    set_value(part, view(*torch.fx.node.map_arg(part.args, lambda each: each.meta["val"])))
    node.target, node.args, node.kwargs = aten.alias.default, (destination,), {}


def _is_dense(value: Any) -> bool:
    """Whether no two elements share an address, as those of an expanded input do."""
    return isinstance(value, torch.Tensor) and all(
        statically_known_true(size == 1) or statically_known_true(stride != 0)
        for size, stride in zip(value.shape, value.stride(), strict=True)
    )
