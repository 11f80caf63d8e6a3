"""Writes rows of a cache in place, in the one form that ExecuTorch's `index_put_` kernel takes.

That form has a single one-dimensional index with no negative entries, does not accumulate, and has
values of exactly the written shape. The kernel checks this only when the program runs.
"""

import math
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.executorch.workarounds import in_place_source
from rushlight.graph import rebuild_signature
from rushlight.graph.dialects import provenance, spelled
from rushlight.graph.in_place import reinplace_where
from rushlight.graph.operators import arguments_of, name_of, nodes_in

aten = torch.ops.aten


def write_caches_in_place(program: ExportedProgram) -> None:
    reinplace_where(program, lambda node: node.graph is program.graph and _fits_kernel(node))
    for node in [node for node in program.graph.nodes if name_of(node) == "aten::index_put_"]:
        cache = in_place_source(node)
        if cache.op == "placeholder":
            _adapt_arguments(program, node)
            for view in [user for user in node.users if name_of(user) == "aten::view_copy"]:
                view.replace_input_with(node, cache)  # the planner misplaces a view of the result
        else:  # the planner frees a temporary too early once it has been written in place
            node.target = spelled(program, aten.index_put.default)
    rebuild_signature(program)


def _fits_kernel(node: Node) -> bool:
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
    def call(target: Any, *args: Any) -> Node:
        with program.graph.inserting_before(node):
            added: Node = program.graph.call_function(spelled(program, target), args)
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
