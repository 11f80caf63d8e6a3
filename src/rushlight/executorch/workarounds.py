"""Edits that keep ExecuTorch's own passes and runtime from losing or corrupting state."""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from rushlight.graph import buffer_aliases, rebuild_signature
from rushlight.graph.aliases import Aliases
from rushlight.graph.dialects import insert_copy
from rushlight.graph.operators import modules_in, outputs_of, regions_of
from rushlight.graph.signature import destinations, inputs_of, isolate_write_backs, set_outputs
from rushlight.graph.torch_internals import higher_order


def untie_state(program: ExportedProgram) -> None:
    """Unties state, which `to_edge` rejects. A functional program reads only one of its names."""
    written = set(program.graph_signature.buffers_to_mutate.values())
    aliases = buffer_aliases(program)
    for name in {name for target in written for name in aliases[target]} - written:
        stored: Any = program.state_dict if name in program.state_dict else program.constants
        stored[name] = stored[name].clone()


def separate_writes(program: ExportedProgram) -> None:
    """Gives each write a clone of its own, so that `to_edge` cannot fold two of them into one."""
    outputs = outputs_of(program.graph)
    for position, destination in destinations(program).items():
        if outputs[position] is not destination:
            outputs[position] = insert_copy(program, outputs[position])
    set_outputs(program.graph, outputs)
    rebuild_signature(program)


def keep_region_results(program: ExportedProgram) -> None:
    """Copies results out of a branch or loop at once, since the next one reuses their memory."""
    for module in modules_in(program.graph_module):
        for call in [node for node in module.graph.nodes if regions_of(node)]:
            for result in list(call.users):
                call.append(result)
                if isinstance(result.meta["val"], torch.Tensor):
                    readers = list(result.users)
                    copy = insert_copy(program, result)
                    result.append(copy)
                    for reader in readers:
                        reader.replace_input_with(result, copy)
    rebuild_signature(program)


def protect_mutated_arguments(program: ExportedProgram) -> None:
    """Copies each argument that a custom operator writes, if its old value is still needed."""
    aliases = Aliases(program.graph)
    outputs = outputs_of(program.graph)
    next_values = {node: outputs[position] for position, node in destinations(program).items()}
    last_readers = {
        aliases.base(operand): node
        for node in program.graph.nodes
        for operand in node.all_input_nodes
    }
    for call in program.graph.find_nodes(
        op="call_function", target=higher_order.auto_functionalized_v2
    ):
        bases = list(call.kwargs["_all_bases"])
        first_result = len(call.meta["val"]) - len(bases)
        for position, base in enumerate(bases):
            result = next_values.get(base)
            is_own_state = (
                result is not None
                and result.target is operator.getitem
                and result.args == (call, first_result + position)
            )
            is_read_too = any(base is argument for argument in call.kwargs.values())
            is_lent = aliases.base(base) in aliases.external and not is_own_state
            if is_lent or is_read_too or last_readers[aliases.base(base)] is not call:
                bases[position] = insert_copy(program, base)
                call.prepend(bases[position])
        call.update_kwarg("_all_bases", bases)


def force_write_backs(program: ExportedProgram) -> None:
    """Copies a next value that is another buffer, since ExecuTorch would skip its write-back."""
    isolate_write_backs(program)
    inputs = inputs_of(program)
    outputs = outputs_of(program.graph)
    for position, destination in destinations(program).items():
        value = outputs[position]
        if (
            value is not destination
            and value in inputs
            and inputs[value].kind is inputs[destination].kind
        ):
            outputs[position] = insert_copy(program, value)
    set_outputs(program.graph, outputs)
    rebuild_signature(program)


def keep_initial_values(program: ExportedProgram) -> None:
    """Marks state to be saved with its data. By default ExecuTorch saves only its shape."""
    inputs = inputs_of(program)
    for node in destinations(program).values():
        if inputs[node].kind is InputKind.BUFFER and node.meta["val"].numel():
            node.meta["et_init_buffer"] = True
