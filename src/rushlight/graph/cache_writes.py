"""Writes rows of a cache in place, in the one form that ExecuTorch's `index_put_` kernel takes.

That form has a single one-dimensional index with no negative entries, does not accumulate, and has
values of exactly the written shape. The kernel checks this only when the program runs.
"""

import math
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from rushlight.graph.dialects import in_dialect, provenance
from rushlight.graph.operators import arguments_of, name_of, nodes_in, outputs_of, written_operands
from rushlight.graph.signature import destinations, set_outputs
from rushlight.graph.torch_internals import update_program

aten = torch.ops.aten


def adapt_to_kernel(program: ExportedProgram, writes: list[Node]) -> None:
    """Gives new calls of `index_put_` the kernel's form, and undoes those that it cannot run."""
    for node in writes:
        cache = _original_tensor(node)
        if node.graph is program.graph and cache.op == "placeholder":
            _adapt_arguments(program, node)
            for view in [user for user in node.users if name_of(user) == "aten::view_copy"]:
                view.replace_input_with(node, cache)  # the planner misplaces a view of the result
        else:  # the planner frees a temporary too early once it has been written in place
            node.target = in_dialect(program, aten.index_put.default)


def order_write_backs(program: ExportedProgram) -> None:
    """Puts the outputs that need a write-back first, as ExecuTorch would without their specs."""
    signature = program.graph_signature
    writes = destinations(program)
    outputs = outputs_of(program.graph)

    def rank(position: int) -> int:
        if position not in writes:
            return 0 if signature.output_specs[position].kind is OutputKind.TOKEN else 3
        return 2 if _original_tensor(outputs[position]) is writes[position] else 1

    order = sorted(range(len(outputs)), key=rank)
    set_outputs(program.graph, [outputs[position] for position in order])
    specs = [signature.output_specs[position] for position in order]
    update_program(program, graph_signature=ExportGraphSignature(signature.input_specs, specs))


def fits(node: Node) -> bool:
    """Whether `node` is an `index_put` that can be given the kernel's form."""
    if name_of(node) != "aten::index_put":
        return False
    arguments = arguments_of(node)
    cache, values = arguments["self"].meta["val"], arguments["values"].meta["val"]
    indices = [index.meta["val"] for index in nodes_in(arguments["indices"])]
    return (
        not arguments["accumulate"]
        and [index.dim() for index in indices] == [1]
        and indices[0].dtype in (torch.int32, torch.int64)
        and all(isinstance(size, int) for size in (*cache.shape, *values.shape, *indices[0].shape))
        and cache.dtype == values.dtype
        and values.dim() <= cache.dim()
        and cache.is_contiguous()
        and values.is_contiguous()
    )


def _adapt_arguments(program: ExportedProgram, node: Node) -> None:
    """Broadcasts the values, and wraps negative indices, before the kernel sees them."""

    def call(target: Any, *args: Any) -> Node:
        with program.graph.inserting_before(node):
            added: Node = program.graph.call_function(in_dialect(program, target), args)
        added.meta = provenance(node)
        return added

    cache, indices, values, _ = arguments_of(node).values()
    axis, index = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    shape = list(cache.meta["val"].shape)
    length, shape[axis] = shape[axis], index.meta["val"].shape[0]
    if list(values.meta["val"].shape) != shape:
        is_reshape = values.meta["val"].numel() == math.prod(shape)
        values = call(
            aten.view_copy.default if is_reshape else aten.expand_copy.default, values, shape
        )
    is_negative, from_end = call(aten.lt.Scalar, index, 0), call(aten.add.Scalar, index, length)
    index = call(aten.where.self, is_negative, from_end, index)
    node.args, node.kwargs = (cache, [*[None] * axis, index], values), {}


def _original_tensor(node: Node) -> Node:
    """The tensor that a chain of in-place updates began with."""
    while written := written_operands(node):
        node = written[0]
    return node
