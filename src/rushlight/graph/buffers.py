"""Adds buffers to a program that has already been exported."""

import re

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument
from torch.fx import Node

from rushlight.errors import RushlightError
from rushlight.graph.aliases import Aliases
from rushlight.graph.dialects import LIFTED_SCALAR
from rushlight.graph.operators import outputs_of
from rushlight.graph.pass_manager import is_being_transformed, public_pass
from rushlight.graph.signature import (
    check_counts,
    check_names,
    destinations,
    inputs_of,
    isolate_write_backs,
    mutation_spec,
    rebuild_signature,
    set_outputs,
    stored_tensor,
)
from rushlight.graph.ties import shared_inputs
from rushlight.graph.torch_internals import FakeTensor, reserve_names, update_program
from rushlight.graph.values import (
    describe_value,
    fake_mode_of,
    infer_missing_values,
    same_type,
    set_value,
)


@public_pass
def create_mutable_buffer(program: ExportedProgram, name: str, data: torch.Tensor) -> Node:
    """Adds a buffer of state to `program`, in place, and returns its placeholder node.

    `name` is its key in the state dict, such as `layer.cache`, and must not be in use. It starts as
    a copy of the tensor `data`, and keeps its value until `write_buffer` gives it a next one.

        def forward(x): return y    ->    def forward(b_name, x): return b_name, y
    """
    buffer = create_buffer(program, name, data)
    _set_next_value(program, buffer, buffer)
    rebuild_signature(program)
    return buffer


@public_pass
def create_buffer(program: ExportedProgram, name: str, data: torch.Tensor) -> Node:
    """Adds a read-only buffer to `program`, in place, and returns its placeholder node.

    `name` is its key in the state dict, such as `layer.table`, and must not be in use. It holds a
    copy of the tensor `data`.
    """
    if is_being_transformed(program):  # an `ExportPass` renames nodes whenever it traces
        rebuild_signature(program)
    check_names(program)
    _check_name(program, name)
    is_real = isinstance(data, torch.Tensor) and not isinstance(data, FakeTensor)
    if not is_real or data.layout != torch.strided or data.is_meta:
        raise RushlightError(
            f"the initial value of buffer `{name}` must be a dense tensor that holds data, "
            f"not this {type(data).__name__}"
        )
    data = data.detach().clone()
    graph = program.graph
    value = fake_mode_of(graph).from_tensor(data, static_shapes=True)
    specs = list(program.graph_signature.input_specs)
    position = _input_position(specs, name)
    placeholders = list(inputs_of(program))

    reserve_names(graph)
    following = placeholders[position - 1].next if position else next(iter(graph.nodes))
    with graph.inserting_before(following):
        buffer: Node = graph.placeholder("b_" + re.sub(r"[^a-z0-9]", "_", name.lower()))
    buffer.target = buffer.name  # FX may have renamed it, and ExecuTorch looks buffers up by target
    set_value(buffer, value)
    specs.insert(position, InputSpec(InputKind.BUFFER, TensorArgument(buffer.name), name, True))
    # Programs share these containers with the programs they were made from, so none is edited.
    update_program(
        program,
        graph_signature=ExportGraphSignature(specs, program.graph_signature.output_specs),
        state_dict={**program.state_dict, name: data},
    )
    rebuild_signature(program)
    return buffer


@public_pass
def is_mutable_buffer(program: ExportedProgram, node: Node) -> bool:
    """Whether `node` is the placeholder of state: a stored tensor that `program` writes.

    The write may be an output or in place, and may go through another name of a tied buffer. For
    any other node the answer is False.
    """
    check_counts(program)
    if not isinstance(node, Node):
        raise RushlightError(f"is_mutable_buffer takes a node of the program, and got {node!r}")
    spec = inputs_of(program).get(node)
    if spec is None or stored_tensor(program, spec) is None:
        return False
    aliases, written = Aliases(program.graph), set(destinations(program).values())
    names = [node, *shared_inputs(program, [node])[node]]
    return any(each in written or aliases.base(each) in aliases.written for each in names)


@public_pass
def write_buffer(program: ExportedProgram, buffer: Node, value: Node) -> None:
    """Edits `program` so that each call leaves `value` in `buffer`.

    `buffer` is the placeholder node of a buffer, and `value` is a node of the top-level graph with
    the same shape and type. It replaces any next value that the buffer had. Writes happen together
    when the call ends, so every node still reads the old value.

        return b_total, y    ->    return value, y
    """
    check_counts(program)
    spec = inputs_of(program).get(buffer) if isinstance(buffer, Node) else None
    if spec is None or spec.kind is not InputKind.BUFFER:
        raise RushlightError(f"`{buffer}` is not the placeholder of a buffer of this program")
    if not isinstance(value, Node) or value not in set(program.graph.nodes):
        raise RushlightError(
            f"the next value of buffer `{spec.target}` must be a node of the top-level graph. "
            "Return a value from its branch or loop first"
        )
    infer_missing_values(program.graph)
    if not same_type(buffer.meta["val"], value.meta.get("val")):
        raise RushlightError(
            f"buffer `{spec.target}` is {describe_value(buffer.meta['val'])}, "
            f"so its next value cannot be `{value.name}`, "
            f"which is {describe_value(value.meta.get('val'))}"
        )
    _set_next_value(program, buffer, value)
    isolate_write_backs(program)
    rebuild_signature(program)


def _set_next_value(program: ExportedProgram, buffer: Node, value: Node) -> None:
    """Adds or replaces a mutation output. Those follow effect tokens, in the order of inputs."""
    inputs = inputs_of(program)
    outputs = outputs_of(program.graph)
    specs = list(program.graph_signature.output_specs)
    positions = {node: position for position, node in destinations(program).items()}
    if buffer in positions:
        outputs[positions[buffer]] = value
    else:
        earlier = list(inputs)[: list(inputs).index(buffer)]
        tokens = sum(spec.kind is OutputKind.TOKEN for spec in specs)
        position = max(
            (positions[node] + 1 for node in earlier if node in positions), default=tokens
        )
        outputs.insert(position, value)
        specs.insert(position, mutation_spec(inputs[buffer], value))
    set_outputs(program.graph, outputs)
    update_program(program, graph_signature=ExportGraphSignature(list(inputs.values()), specs))


def _input_position(specs: list[InputSpec], name: str) -> int:
    """Where export would put this buffer: after its module's others, before any submodule's."""
    owner = name.split(".")[:-1]
    buffers = {
        position: (spec.target or "").split(".")[:-1]
        for position, spec in enumerate(specs)
        if spec.kind is InputKind.BUFFER and not (spec.target or "").startswith(LIFTED_SCALAR)
    }
    if siblings := [position for position, path in buffers.items() if path == owner]:
        return siblings[-1] + 1
    if below := [position for position, path in buffers.items() if path[: len(owner)] == owner]:
        return below[0]
    leading = [
        at for at, spec in enumerate(specs) if spec.kind in (InputKind.TOKEN, InputKind.PARAMETER)
    ]
    return max([*leading, *buffers], default=-1) + 1


def _check_name(program: ExportedProgram, name: str) -> None:
    if not isinstance(name, str) or not all(name.split(".")):
        raise RushlightError(
            f"a buffer needs a name such as `cache` or `layer.cache`, not {name!r}"
        )
    signature = program.graph_signature
    specs = [*signature.input_specs, *signature.output_specs]
    targets = {getattr(spec, "target", None) or "" for spec in specs}
    for taken in targets | {*program.state_dict, *program.constants}:
        if f"{taken}.".startswith(f"{name}.") or name.startswith(f"{taken}."):
            raise RushlightError(f"the name `{name}` is taken: the program already has `{taken}`")
    if hasattr(program.graph_module, name.split(".")[0]):
        raise RushlightError(f"the name `{name}` is taken by an attribute of the graph module")
