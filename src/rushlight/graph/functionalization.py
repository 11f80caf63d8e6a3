"""Makes every write of a program one of its outputs."""

import copy
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.errors import refusal
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.dialects import functional_verifiers
from rushlight.graph.export_faults import (
    buffer_assignments,
    refuse_data_assignment,
    refuse_deleted_regions,
)
from rushlight.graph.functional_graph import FunctionalGraph, TrackedValue
from rushlight.graph.functional_regions import call_regions
from rushlight.graph.operators import modules_in, name_of, order_placeholders, outputs_of
from rushlight.graph.origins import origin_of
from rushlight.graph.pass_manager import public_pass
from rushlight.graph.region_layers import name_layers_in_regions
from rushlight.graph.signature import (
    check_counts,
    destinations,
    inputs_of,
    isolate_write_backs,
    mutation_spec,
    rebuild_signature,
    stored_tensor,
)
from rushlight.graph.ties import identity, shared_inputs
from rushlight.graph.torch_internals import higher_order, is_wrapper_subclass, update_program
from rushlight.graph.values import (
    fake_mode_of,
    infer_missing_values,
    same_layout,
)

_INPUT_ORDER = (
    InputKind.TOKEN,
    InputKind.PARAMETER,
    InputKind.BUFFER,
    InputKind.CUSTOM_OBJ,
    InputKind.CONSTANT_TENSOR,
    InputKind.USER_INPUT,
)


@public_pass
def functionalize(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy of `program` in which each write is an output, and none is in place.

        row = select(b_s, 0, 1);  add_(row, x)    ->    new = select_scatter(b_s, add(row, x), 0, 1)
        return y                                        return new, y

    Large operators are left whole. Every stored tensor that is written becomes a buffer, and tied
    buffers become one piece of state. The result shares its weights with `program`, and has its own
    copy of the state.
    """
    return functionalize_with_state(program, ())


def functionalize_with_state(program: ExportedProgram, names: Collection[str]) -> ExportedProgram:
    """`functionalize`, where the tensors with these names are state even if they are only read."""
    check_counts(program)
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
    refuse_data_assignment(program)
    refuse_deleted_regions(program)
    if _needs_retracing(program):
        program = program.run_decompositions({})

    builder = FunctionalGraph(program, fake_mode_of(program.graph), call_regions)
    inputs = inputs_of(program)
    values = {node: builder.add_input(node) for node in inputs}
    placeholders = {node: value.node for node, value in values.items()}
    owners = _owners(program)
    state, others = _rewrite(program, builder, values, owners)
    for owner in (owners[node] for node, spec in inputs.items() if spec.target in names):
        state.setdefault(owner, placeholders[owner])
    _refuse_overlaps(program, state, owners)

    specs, data = _specs_and_data(program, state, owners)
    order = list(specs)
    if any(specs[node].kind is not inputs[node].kind for node in inputs):
        order.sort(key=lambda node: _INPUT_ORDER.index(specs[node].kind))
        order_placeholders([placeholders[node] for node in order])
    outputs = [
        (mutation_spec(specs[each], state[each]), state[each]) for each in order if each in state
    ]
    outputs = sorted(outputs + others, key=lambda output: output[0].kind is not OutputKind.TOKEN)
    output = builder.graph.output(tuple(node for _, node in outputs))
    output.meta = dict(program.graph.output_node().meta)
    _skip_final_copies(list(state.values()))

    module = GraphModule(builder.attributes, builder.graph)
    module.meta.update(program.graph_module.meta)
    remove_dead_code(module)
    result = copy.copy(program)
    update_program(
        result,
        graph_module=module,
        graph_signature=ExportGraphSignature(
            [specs[node] for node in order], [spec for spec, _ in outputs]
        ),
        module_call_graph=[
            replace(entry, signature=None) if entry.fqn else entry
            for entry in program.module_call_graph
        ],
        verifiers=functional_verifiers(program),
        range_constraints=dict(program.range_constraints),
        **data,
    )
    name_layers_in_regions(result)
    isolate_write_backs(result)
    return rebuild_signature(result)


def _rewrite(
    program: ExportedProgram,
    builder: FunctionalGraph,
    inputs: dict[Node, TrackedValue],
    owners: dict[Node, Node],
) -> tuple[dict[Node, Node], list[tuple[OutputSpec, Any]]]:
    """Builds the new body. Returns each written input's next value, and the other outputs."""
    values: dict[Node, Any] = {node: inputs[owners[node]] for node in inputs}
    assignments = buffer_assignments(program)
    for node in program.graph.nodes:
        if node.op not in ("placeholder", "output") and node not in assignments:
            builder.step(node, values)

    # Assignments, and the mutation outputs that the program already has, all happen at once.
    results = builder.read(map_arg(outputs_of(program.graph), values.__getitem__))
    writes = destinations(program)
    current = {node: builder.read(value) for node, value in inputs.items()}
    state = {node: current[node] for node, value in inputs.items() if value.writes}
    state |= {owners[node]: results[position] for position, node in writes.items()}
    state |= {owners[to]: builder.read(values[value]) for to, value in assignments.values()}
    specs = enumerate(program.graph_signature.output_specs)
    return state, [(spec, results[position]) for position, spec in specs if position not in writes]


def _owners(program: ExportedProgram) -> dict[Node, Node]:
    """Maps tied inputs to one of them, a buffer if possible, and each other input to itself."""
    inputs = inputs_of(program)
    first: dict[Any, Node] = {}
    owners = {}
    for node in sorted(inputs, key=lambda node: inputs[node].kind is not InputKind.BUFFER):
        tensor = stored_tensor(program, inputs[node])
        owners[node] = first.setdefault(node if tensor is None else identity(tensor), node)
    return owners


def _specs_and_data(
    program: ExportedProgram, state: dict[Node, Node], owners: dict[Node, Node]
) -> tuple[dict[Node, InputSpec], dict[str, Any]]:
    """Turns every name of a written tensor into a buffer, all tied to one new copy of its data.

    Tied names must all be in the state dict or all in the constants, or saving would untie them.
    """
    specs = inputs_of(program)
    state_dict, constants = dict(program.state_dict), dict(program.constants)
    groups = defaultdict(list)
    for node, owner in owners.items():
        if owner in state and specs[node].target:
            groups[owner].append(node)
    names = defaultdict(list)
    for name, tensor in state_dict.items():
        names[identity(tensor)].append(name)
    for owner, group in groups.items():
        initial = stored_tensor(program, specs[owner])
        assert initial is not None
        persistent = names[identity(initial)]
        data = initial.detach().clone()
        state_dict |= dict.fromkeys(persistent, data)
        for node in group:
            specs[node] = replace(specs[node], kind=InputKind.BUFFER, persistent=bool(persistent))
            constants.pop(str(specs[node].target), None)
            (state_dict if persistent else constants)[str(specs[node].target)] = data
    return specs, {"state_dict": state_dict, "constants": constants}


def _skip_final_copies(values: list[Node]) -> None:
    """Drops a `copy` that makes the next value of state, since the write-back copies anyway."""
    for node in dict.fromkeys(values):
        if name_of(node) == "aten::copy":
            source = node.args[1]
            if isinstance(source, Node) and same_layout(source.meta["val"], node.meta["val"]):
                node.replace_all_uses_with(source)


def _refuse_overlaps(
    program: ExportedProgram, state: dict[Node, Node], owners: dict[Node, Node]
) -> None:
    inputs = inputs_of(program)
    for node, others in shared_inputs(program, state).items():
        for other in others:
            if owners[other] is not node:
                raise refusal(
                    origin_of(state[node]),
                    f"`self.{inputs[node].target}` is written, and shares part of its memory "
                    f"with `self.{inputs[other].target}`.",
                    "Keep one buffer, and take the slice or view of it inside forward.",
                )


def _needs_retracing(program: ExportedProgram) -> bool:
    """Whether the graph uses a mode that only torch can resolve, such as `vmap` or autocast."""
    return any(map(is_wrapper_subclass, program.state_dict.values())) or any(
        (node.target is higher_order.wrap_with_autocast and node.args[2])
        or getattr(node.target, "__module__", "").startswith(("torch._functorch", "torch.export"))
        for module in modules_in(program.graph_module)
        for node in module.graph.nodes
    )
