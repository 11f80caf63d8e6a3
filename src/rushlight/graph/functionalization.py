"""Makes every write of a program one of its outputs."""

import copy
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.errors import Origin, RushlightError, refusal
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.dialects import functional_verifiers
from rushlight.graph.functional_graph import FunctionalGraph, Value
from rushlight.graph.functional_regions import call_regions
from rushlight.graph.operators import modules_in, name_of, outputs_of
from rushlight.graph.origins import origin_of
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
    describe_value,
    fake_mode_of,
    infer_missing_values,
    same_layout,
    same_type,
)

_INPUT_ORDER = (
    InputKind.TOKEN,
    InputKind.PARAMETER,
    InputKind.BUFFER,
    InputKind.CUSTOM_OBJ,
    InputKind.CONSTANT_TENSOR,
    InputKind.USER_INPUT,
)


def functionalize(program: ExportedProgram) -> ExportedProgram:
    """A new program in which nothing is written in place, and large operators are left whole.

        row = select(b_s, 0, 1);  add_(row, x)    ->    new = select_scatter(b_s, add(row, x), 0, 1)
        return y                                        return new, y

    Whatever is written becomes a buffer, and tied buffers become one piece of state. The result
    shares its weights with `program`, and has its own copy of the state.
    """
    check_counts(program)
    for module in modules_in(program.graph_module):
        infer_missing_values(module.graph)
    _refuse_data_assignment(program)
    if _needs_retracing(program):
        program = program.run_decompositions({})

    builder = FunctionalGraph(program, fake_mode_of(program.graph), call_regions)
    inputs = inputs_of(program)
    values = {node: builder.add_input(node) for node in inputs}
    placeholders = {node: value.node for node, value in values.items()}
    owners = _owners(program)
    state, others = _rewrite(program, builder, values, owners)
    _refuse_overlaps(program, state, owners)

    specs, data = _specs_and_data(program, state, owners)
    order = list(specs)
    if any(specs[node].kind is not inputs[node].kind for node in inputs):
        order.sort(key=lambda node: _INPUT_ORDER.index(specs[node].kind))
        builder.order_inputs([placeholders[node] for node in order])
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
    isolate_write_backs(result)
    return rebuild_signature(result)


def _rewrite(
    program: ExportedProgram,
    builder: FunctionalGraph,
    inputs: dict[Node, Value],
    owners: dict[Node, Node],
) -> tuple[dict[Node, Node], list[tuple[OutputSpec, Any]]]:
    """Builds the new body. Returns each written input's next value, and the other outputs."""
    values: dict[Node, Any] = {node: inputs[owners[node]] for node in inputs}
    assignments = _assignments(program)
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
    """For each input, the one that stands for all the names of its tensor: a buffer, if any is."""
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
    """Makes each name of whatever is written a buffer, tied to one new copy of the initial value.

    Tied names go into one dictionary, for saving keeps no tie between the two.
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


def _assignments(program: ExportedProgram) -> dict[Node, tuple[Node, Node]]:
    """The buffer and the value of each `self.buffer = value`.

    Export records these as copies at the end of the graph, which share the value's metadata. Run
    in order, they would change tensors that the assignments left alone.
    """
    found = {}
    node = program.graph.output_node().prev
    while node.target is torch.ops.aten.copy_.default and node.name.startswith("copy__default"):
        buffer, value = node.args[:2]
        if not (isinstance(buffer, Node) and isinstance(value, Node)):
            break
        if any(node.meta.get(key, 0) != value.meta.get(key) for key in ("torch_fn", "stack_trace")):
            break
        name = program.graph_signature.inputs_to_buffers.get(buffer.name)
        if name is None:
            raise lazy_state(origin_of(node), "a buffer")
        if not same_type(buffer.meta["val"], value.meta["val"]):
            raise changing_state(
                origin_of(node), f"`self.{name}`", buffer.meta["val"], value.meta["val"]
            )
        found[node] = buffer, value
        node = node.prev
    return found


def lazy_state(origin: Origin, what: str) -> RushlightError:
    """The error for a buffer that has no value until the first call."""
    return refusal(
        origin,
        f"{what} starts as None and is created by a call, so no memory is set aside for it.",
        "Register it with its full shape, such as torch.zeros(...), and update it with copy_().",
    )


def changing_state(origin: Origin, what: str, old: torch.Tensor, new: Any) -> RushlightError:
    """The error for a buffer that is assigned a value of another shape or type."""
    return refusal(
        origin,
        f"{what} changes from {describe_value(old)} to {describe_value(new)}, "
        "but state keeps one shape and type.",
        "Register it at its largest size, keep the position in a second buffer, "
        "and write with index_copy_().",
    )


def _skip_final_copies(values: list[Node]) -> None:
    """Writing back is itself a copy, so state that was copied into needs no other."""
    for node in dict.fromkeys(values):
        if name_of(node) == "aten::copy":
            source = node.args[1]
            if isinstance(source, Node) and same_layout(source.meta["val"], node.meta["val"]):
                node.replace_all_uses_with(source)


def _refuse_overlaps(
    program: ExportedProgram, state: dict[Node, Node], owners: dict[Node, Node]
) -> None:
    inputs = inputs_of(program)
    for node, others in shared_inputs(program).items():
        for other in others:
            if node in state and owners[other] is not node:
                raise refusal(
                    origin_of(state[node]),
                    f"`self.{inputs[node].target}` is written, and shares part of its memory "
                    f"with `self.{inputs[other].target}`.",
                    "Keep one buffer, and take the slice or view of it inside forward.",
                )


def _refuse_data_assignment(program: ExportedProgram) -> None:
    """`tensor.data = value` leaves only a check behind, and the write is lost."""
    for node in program.graph.nodes:
        if name_of(node) == "aten::_has_compatible_shallow_copy_type":
            spec = inputs_of(program).get(node.all_input_nodes[0])
            name = f"self.{spec.target}" if spec and spec.target else node.all_input_nodes[0].name
            raise refusal(
                origin_of(node),
                f"`{name}.data` is assigned, which export does not record.",
                f"Write in place instead: {name}.copy_(value)",
            )


def _needs_retracing(program: ExportedProgram) -> bool:
    """Whether the graph leans on modes, such as `vmap` or autocast, that only torch can resolve."""
    return any(map(is_wrapper_subclass, program.state_dict.values())) or any(
        (node.target is higher_order.wrap_with_autocast and node.args[2])
        or getattr(node.target, "__module__", "").startswith(("torch._functorch", "torch.export"))
        for module in modules_in(program.graph_module)
        for node in module.graph.nodes
    )
