"""Recognises writes that `torch.export` has mistranslated or dropped, by what they leave behind."""

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rushlight.errors import refusal
from rushlight.graph.aliases import Aliases
from rushlight.graph.operators import modules_in, name_of
from rushlight.graph.origins import origin_of
from rushlight.graph.signature import inputs_of
from rushlight.graph.values import describe_value, same_type


def buffer_assignments(program: ExportedProgram) -> dict[Node, tuple[Node, Node]]:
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
            raise refusal(
                origin_of(node),
                "a buffer starts as None and is created by a call, so no memory is set aside "
                "for it.",
                "Register it with its full shape, such as torch.zeros(...), and update it with "
                "copy_().",
            )
        if not same_type(buffer.meta["val"], value.meta["val"]):
            old, new = (describe_value(each.meta["val"]) for each in (buffer, value))
            raise refusal(
                origin_of(node),
                f"`self.{name}` changes from {old} to {new}, but state keeps one shape and type.",
                "Register it at its largest size, keep the position in a second buffer, "
                "and write with index_copy_().",
            )
        found[node] = buffer, value
        node = node.prev
    return found


def refuse_data_assignment(program: ExportedProgram) -> None:
    """Refuses `tensor.data = value`, of which export keeps a type check and loses the write."""
    for node in program.graph.nodes:
        if name_of(node) == "aten::_has_compatible_shallow_copy_type":
            spec = inputs_of(program).get(node.all_input_nodes[0])
            name = f"self.{spec.target}" if spec and spec.target else node.all_input_nodes[0].name
            raise refusal(
                origin_of(node),
                f"`{name}.data` is assigned, which export does not record.",
                f"Write in place instead: {name}.copy_(value)",
            )


def refuse_deleted_regions(program: ExportedProgram) -> None:
    """Refuses a writing branch or loop that export deleted because its results are unused."""
    for module in modules_in(program.graph_module):
        used = {node.target for node in module.graph.find_nodes(op="get_attr")}
        for name, region in module.named_children():
            if name in used or not isinstance(region, GraphModule):
                continue
            if not name.startswith(("true_graph", "false_graph", "while_loop")):
                continue
            aliases = Aliases(region.graph)
            if aliases.written & aliases.external:
                raise refusal(
                    origin_of(region.graph.output_node().prev),
                    "a branch or loop here writes to a tensor, but export deleted it "
                    "because its result is unused.",
                    "Use its result, or give rushlight.compile the module itself.",
                )
