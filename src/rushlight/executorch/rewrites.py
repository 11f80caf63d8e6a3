"""Rewrites the operators that ExecuTorch lacks, or computes differently from PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.graph import rebuild_signature
from rushlight.graph.dialects import in_dialect, provenance
from rushlight.graph.operators import arguments_of, modules_in, name_of, overload_of
from rushlight.graph.torch_internals import reserve_names, trace
from rushlight.graph.values import fake_mode_of

aten = torch.ops.aten


def _remainder(dividend: Any, divisor: Any) -> Any:
    """For integers, ExecuTorch's result has the dividend's sign. PyTorch's has the divisor's."""
    if not isinstance(dividend, Tensor):
        dividend = torch.full_like(divisor, dividend, dtype=torch.result_type(divisor, dividend))
    rest = torch.fmod(dividend, divisor)
    if isinstance(divisor, Tensor):
        wraps = torch.logical_and(rest != 0, (rest < 0) != (divisor < 0))
        return torch.where(wraps, rest + divisor, rest)
    return torch.where(rest < 0 if divisor > 0 else rest > 0, aten.add.Scalar(rest, divisor), rest)


def _diagonal_scatter(base: Tensor, source: Tensor, *diagonal: int) -> Tensor:
    places = torch.arange(base.numel()).view(base.shape).diagonal(*diagonal)
    return base.reshape(-1).index_put((places.reshape(-1),), source.reshape(-1)).view(base.shape)


_REWRITES: dict[str, Callable[..., Tensor]] = {
    "aten::remainder": _remainder,
    "aten::diagonal_scatter": _diagonal_scatter,
}


def rewrite_operators(program: ExportedProgram) -> None:
    for module in modules_in(program.graph_module):
        reserve_names(module.graph)
        for node in list(module.graph.nodes):
            if name_of(node) in _REWRITES and not _is_float_remainder(node):
                _replace(program, node, _REWRITES[name_of(node)])
            elif "upsample" in name_of(node) and arguments_of(node).get("scale_factors"):
                _round_scale_factors(node)
    rebuild_signature(program)


def _round_scale_factors(node: Node) -> None:
    """Where a size stays or doubles, some of PyTorch's kernels ignore the scale's fraction.

    ExecuTorch always uses it. Which kernel runs depends on the sizes and layout, so it is tried.
    """
    overload, arguments = overload_of(node), arguments_of(node)
    given, result = arguments["input"].meta["val"], node.meta["val"]
    if overload is None or not all(isinstance(size, int) for size in given.shape):
        return
    strides = torch.empty_like(given).stride()  # dense, with the axes in the same order

    def resize(scales: list[float]) -> Tensor:
        x = torch.empty_strided(given.shape, strides)
        x.normal_(generator=torch.Generator().manual_seed(0))
        y: Tensor = overload(**arguments | {"input": x, "scale_factors": scales})
        return y

    scales = list(arguments["scale_factors"])
    for axis, (old, new) in enumerate(zip(given.shape[2:], result.shape[2:], strict=True)):
        rounded = [*scales[:axis], new / old, *scales[axis + 1 :]]
        if new in (old, 2 * old) and rounded != scales and resize(rounded).equal(resize(scales)):
            scales = rounded
    node.args, node.kwargs = tuple((arguments | {"scale_factors": scales}).values()), {}


def _is_float_remainder(node: Node) -> bool:
    return name_of(node) == "aten::remainder" and bool(node.meta["val"].is_floating_point())


def _replace(program: ExportedProgram, node: Node, function: Callable[..., Tensor]) -> None:
    operands = node.all_input_nodes

    def call(*values: Any) -> Tensor:
        arguments = list(arguments_of(node).values())
        return function(
            *(values[operands.index(x)] if isinstance(x, Node) else x for x in arguments)
        )

    traced = trace(call, [each.meta["val"] for each in operands], fake_mode_of(node.graph)).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    for each in traced.nodes:
        each.target = in_dialect(program, each.target)
        each.meta |= provenance(node)
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(traced, copies)
    assert isinstance(result, Node)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
