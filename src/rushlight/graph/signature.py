"""Reads and updates a program's signature, so that it matches the graph."""

from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import (
    ConstantArgument,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node

from rushlight.errors import RushlightError
from rushlight.graph.aliases import Aliases
from rushlight.graph.dialects import insert_copy
from rushlight.graph.operators import modules_in, outputs_of
from rushlight.graph.pass_manager import public_pass
from rushlight.graph.torch_internals import reserve_names, update_program
from rushlight.graph.values import infer_missing_values, same_layout, set_value

_MUTATED_INPUT = {
    OutputKind.PARAMETER_MUTATION: InputKind.PARAMETER,
    OutputKind.BUFFER_MUTATION: InputKind.BUFFER,
    OutputKind.USER_INPUT_MUTATION: InputKind.USER_INPUT,
}


@public_pass
def rebuild_signature(program: ExportedProgram) -> ExportedProgram:
    """Makes the signature of `program` match its graph again, after the graph has been edited.

    `program` is edited in place and returned. Each input and output spec takes the name of the node
    that is now in its position, so their numbers must not have changed. torch keys its maps of
    mutations by node name, so a node that is written to two places gets a copy for the second:

        a, b = add, add    ->    add_copy = clone(add);  a, b = add, add_copy
    """
    check_counts(program)
    infer_missing_values(program.graph)
    reserve_names(program.graph)
    outputs = outputs_of(program.graph)
    specs = program.graph_signature.output_specs
    writes = destinations(program)
    taken = set()
    for position in sorted(writes, key=lambda position: outputs[position] is not writes[position]):
        key = specs[position].kind, outputs[position]
        if key in taken:
            outputs[position] = insert_copy(program, outputs[position])
        taken.add(key)
    set_outputs(program.graph, outputs)

    names = {node.name for node in program.graph.nodes}
    inputs = inputs_of(program)
    # With autograd on, export marks written buffers as requiring gradients. ExecuTorch then fails.
    for node in writes.values():
        if inputs[node].kind is InputKind.BUFFER and node.meta["val"].requires_grad:
            set_value(node, node.meta["val"].detach())
    renamed = {position: node.name for position, node in writes.items()}
    signature = ExportGraphSignature(
        [replace(spec, arg=_argument(spec, node)) for node, spec in inputs.items()],
        [
            replace(
                spec,
                arg=_argument(spec, output),
                target=renamed[position]
                if spec.kind is OutputKind.USER_INPUT_MUTATION
                else spec.target,
            )
            for position, (spec, output) in enumerate(zip(specs, outputs, strict=True))
        ],
    )
    calls = [
        entry if _names_exist(entry.signature, names) else replace(entry, signature=None)
        for entry in program.module_call_graph
    ]
    update_program(program, graph_signature=signature, module_call_graph=calls)
    for module in modules_in(program.graph_module):
        module.recompile()
    return program


def isolate_write_backs(program: ExportedProgram) -> None:
    """Copies each output that writing state back, one piece at a time, could overwrite.

    For a swap:

        a, b = b, a    ->    b_copy = clone(b);  a_copy = clone(a);  a, b = b_copy, a_copy
    """
    reserve_names(program.graph)
    aliases = Aliases(program.graph)
    outputs = outputs_of(program.graph)
    overwritten = {
        aliases.base(destination)
        for position, destination in destinations(program).items()
        if not _is_written_in_place(destination, outputs[position], aliases)
    }
    copies = {
        output: insert_copy(program, output)
        for output in dict.fromkeys(outputs)
        if isinstance(output, Node) and aliases.base(output) in overwritten
    }
    set_outputs(program.graph, [copies.get(output, output) for output in outputs])


def _is_written_in_place(destination: Node, value: Node, aliases: Aliases) -> bool:
    """Whether `value` already lies in `destination`, element for element."""
    return value is destination or (
        aliases.base(value) is destination
        and destination not in aliases.ambiguous
        and same_layout(value.meta["val"], destination.meta["val"])
    )


def set_outputs(graph: Graph, outputs: list[Any]) -> None:
    output = graph.output_node()
    output.args = (tuple(outputs),)
    if "val" in output.meta:
        output.meta["val"] = [
            each.meta["val"] if isinstance(each, Node) else each for each in outputs
        ]


def inputs_of(program: ExportedProgram) -> dict[Node, InputSpec]:
    """Each placeholder with its spec, in order."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    return dict(zip(placeholders, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for node, spec in inputs_of(program).items() if spec.kind is InputKind.USER_INPUT]


def destinations(program: ExportedProgram) -> dict[int, Node]:
    """The placeholder that each mutation output is written back to, by the output's position."""
    placeholders = {
        (spec.kind, spec.target or spec.arg.name): node for node, spec in inputs_of(program).items()
    }
    found = {}
    for position, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind in _MUTATED_INPUT:
            key = _MUTATED_INPUT[spec.kind], spec.target or ""
            if key not in placeholders:
                raise _disagreement(f"it writes `{spec.target}`, which is not an input")
            found[position] = placeholders[key]
    return found


def mutation_spec(spec: InputSpec, value: Node) -> OutputSpec:
    """The spec of the output that makes `value` the next value of an input."""
    kind = next(output for output, mutated in _MUTATED_INPUT.items() if mutated is spec.kind)
    return OutputSpec(kind, TensorArgument(value.name), spec.target or spec.arg.name)


def stored_tensor(program: ExportedProgram, spec: InputSpec) -> torch.Tensor | None:
    """The data of a parameter, buffer or constant."""
    target = spec.target or ""
    data = program.state_dict.get(target, program.constants.get(target))
    return data if isinstance(data, torch.Tensor) else None


def check_counts(program: ExportedProgram) -> None:
    """Raises unless specs can be matched with nodes by position."""
    signature = program.graph_signature
    for what, nodes, specs in (
        ("inputs", program.graph.find_nodes(op="placeholder"), signature.input_specs),
        ("outputs", outputs_of(program.graph), signature.output_specs),
    ):
        if len(nodes) != len(specs):
            raise _disagreement(f"it lists {len(specs)} {what}, and the graph has {len(nodes)}")
    destinations(program)


def check_names(program: ExportedProgram) -> None:
    """Raises unless every spec names the node in its position."""
    check_counts(program)
    signature = program.graph_signature
    specs: list[InputSpec | OutputSpec] = [*signature.input_specs, *signature.output_specs]
    for spec, node in zip(specs, [*inputs_of(program), *outputs_of(program.graph)], strict=True):
        name = node.name if isinstance(node, Node) else repr(node)
        if not isinstance(spec.arg, ConstantArgument) and spec.arg.name != name:
            raise _disagreement(
                f"it names `{spec.arg.name}` where the graph has `{name}`. "
                "Call rebuild_signature after editing the graph"
            )


def _disagreement(detail: str) -> RushlightError:
    return RushlightError(f"the program's signature disagrees with its graph: {detail}")


def _argument(spec: InputSpec | OutputSpec, node: Any) -> Any:
    if not isinstance(node, Node):
        return ConstantArgument(
            spec.arg.name if isinstance(spec.arg, ConstantArgument) else "", node
        )
    return replace(spec.arg, name=node.name)


def _names_exist(signature: Any, names: set[str]) -> bool:
    arguments = [*signature.inputs, *signature.outputs] if signature else []
    return all(not argument.name or argument.name in names for argument in arguments)
