"""Rewrites the calls that have no integer form as calls that have one.

Recurrent layers are rewritten unless they stay float. The rest are only where no float may stay.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.frontend.decompose import decompose_with_symbols
from rushlight.frontend.tensors import Unsupported
from rushlight.graph.operators import arguments_of, name_of, outputs_of, overload_of
from rushlight.graph.program_editor import ProgramEditor
from rushlight.graph.values import same_layout
from rushlight.ir.integer.roles import Role, role_of_operator
from rushlight.ir.types import inverse
from rushlight.quantization.call_builder import CallBuilder
from rushlight.quantization.dataflow import Dataflow, reachable
from rushlight.quantization.node_roles import holds_floats, role_of
from rushlight.quantization.recurrence import RECURRENT, Nodes, aten

_HIDDEN = -1e9
"""The score of a masked slot. Minus infinity would give NaN for a fully masked query."""
_PROMOTING = (Role.ADD, Role.SCALE, Role.MULTIPLY, Role.TABLE, Role.STEEP)
_MOST_ROUNDS = 6
"""A decomposition may call operators that need one too."""


def _divide(call: CallBuilder, x: Node, y: Node) -> Nodes | None:
    if not isinstance(y, Node) or not holds_floats(y):  # as a size that varies is not
        return None
    return [call(aten.mul.Tensor, x, call(aten.reciprocal.default, y))]


def _variance_and_mean(
    call: CallBuilder, x: Node, axes: Sequence[int] | None, correction: Any, keeps: bool
) -> Nodes | None:
    shape = x.meta["val"].shape
    axes = list(axes or range(len(shape)))
    if type(count := math.prod(shape[axis] for axis in axes)) is not int:
        return None
    mean = call(aten.mean.dim, x, axes, True)
    squares = call(aten.square.default, call(aten.sub.Tensor, x, mean))
    freedom = count - (1 if correction is None else correction)
    variance = call(aten.div.Tensor, call(aten.sum.dim_IntList, squares, axes, keeps), freedom)
    return [variance, mean if keeps else call(aten.squeeze.dims, mean, axes)]


def _variance(*arguments: Any) -> Nodes | None:
    return (both := _variance_and_mean(*arguments)) and both[:1]


def _deviation(call: CallBuilder, *arguments: Any) -> Nodes | None:
    return (found := _variance(call, *arguments)) and [call(aten.sqrt.default, *found)]


def _norm(call: CallBuilder, x: Node, order: float, *options: Any) -> Nodes | None:
    if order not in (1, 2):
        return None
    sizes = call(aten.abs.default if order == 1 else aten.square.default, x)
    total = call(aten.sum.dim_IntList, sizes, *options[:2])
    return [total if order == 1 else call(aten.sqrt.default, total)]


def _attention(
    call: CallBuilder, query: Node, keys: Node, values: Node, mask: Node | None, *options: Any
) -> Nodes | None:
    dropout, is_causal, scale, grouped = options
    *_, length, depth = query.meta["val"].shape
    slots = keys.meta["val"].shape[-2]
    if dropout or type(length * slots * depth) is not int:
        return None
    if grouped and (share := query.meta["val"].shape[-3] // keys.meta["val"].shape[-3]) > 1:
        keys, values = (call(aten.repeat_interleave.self_int, x, share, -3) for x in (keys, values))
    scores = call(aten.matmul.default, query, call(aten.transpose.int, keys, -1, -2))
    scores = call(aten.mul.Tensor, scores, 1 / math.sqrt(depth) if scale is None else scale)
    if is_causal:
        hidden = call(aten.full.default, [length, slots], -math.inf, dtype=torch.float32)
        scores = call(aten.add.Tensor, scores, call(aten.triu.default, hidden, 1))
    seen = mask if mask and mask.meta["val"].dtype is torch.bool else None
    if mask:
        added = call(aten.where.Scalar, seen, 0.0, _HIDDEN) if seen else mask
        scores = call(aten.add.Tensor, scores, added)
    mixed = call(aten.matmul.default, call(aten.softmax.int, scores, -1), values)
    if seen:  # a query that sees nothing gives zeros
        mixed = call(aten.where.ScalarOther, call(aten.any.dim, seen, -1, True), mixed, 0.0)
    return [mixed]


_OWN: dict[Any, Callable[..., Nodes | None]] = {
    aten.div.Tensor: _divide,
    aten.linalg_vector_norm.default: _norm,
    aten.scaled_dot_product_attention.default: _attention,
    aten.std.correction: _deviation,
    aten.var.correction: _variance,
    aten.var_mean.correction: _variance_and_mean,
}


def _as_pytorch_does(call: CallBuilder) -> Nodes | None:
    node = call.like
    try:
        traced = decompose_with_symbols(node.target, node)  # type: ignore[arg-type]
    except Unsupported:
        return None
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies: dict[Node, Node] = dict(zip(placeholders, node.all_input_nodes, strict=True))
    calls = [each for each in traced.graph.nodes if each.op not in ("placeholder", "output")]
    if any(each.op == "get_attr" or name_of(each).startswith("prims") for each in calls):
        return None
    for each in calls:
        args, kwargs = map_arg((each.args, each.kwargs), copies.__getitem__)
        copies[each] = call(each.target, *args, **kwargs)
    return [copies[each] for each in outputs_of(traced.graph)]


def _with_float_operands(call: CallBuilder, flow: Dataflow) -> Nodes | None:
    """Spells out PyTorch's promotion, as in `samples / 32768`, so that the integers get a scale."""
    node = call.like
    tensors = (x for x in node.all_input_nodes if isinstance(x.meta["val"], torch.Tensor))
    integers = [x for x in tensors if not holds_floats(x) and x not in flow.constants]
    casts = {x: call(aten._to_copy.default, x, dtype=torch.float32) for x in integers}
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: casts.get(each, each))
    return [call(node.target, *args, **kwargs)] if casts else None


def _replacement(call: CallBuilder, flow: Dataflow, integer_only: bool) -> Nodes | None:
    node = call.like
    if node in flow.constants or not overload_of(node) or not holds_floats(node):
        return None
    if node.target in RECURRENT:
        return RECURRENT[node.target](call, *arguments_of(node).values())
    if not integer_only or role_of(node, flow) not in (Role.FLOAT, Role.ATTENTION):
        return None
    if role_of_operator(name_of(node)) in _PROMOTING and (cast := _with_float_operands(call, flow)):
        return cast
    if node.target in _OWN:
        return _OWN[node.target](call, *arguments_of(node).values())
    reads_floats = any(map(holds_floats, set(node.all_input_nodes) - flow.constants))
    return _as_pytorch_does(call) if reads_floats and not name_of(node).endswith("_like") else None


def decompose(
    program: ExportedProgram, names: dict[Node, str], integer_only: bool, whole: Collection[str]
) -> set[Node]:
    """Edits the program, and gives each new node the name of the one that it came from.

    The layers in `whole` stay as they are. Returns the new nodes that need more than eight bits.
    """
    precise: set[Node] = set()
    for _ in range(_MOST_ROUNDS):
        flow, changed = Dataflow(program), False
        for node in (each for each in flow.nodes if names.get(each) not in whole):
            call = CallBuilder(node)
            if results := _replacement(call, flow, integer_only):
                precise |= _inner_steps(node, call.made, results, node in precise)
                _replace(call, results)
                names |= dict.fromkeys(call.made, names[node])
                changed = True
        if not changed:
            break
        ProgramEditor(program).finish()
    return precise


def _inner_steps(node: Node, made: Nodes, results: Nodes, is_precise: bool) -> set[Node]:
    """The new nodes that need more than 8 bits. The operator's own result may still be int8."""

    def role(each: Node) -> Role:
        return Role.MOVE if each.target is operator.getitem else role_of_operator(name_of(each))

    def moved_from(each: Node) -> Iterable[Node]:
        return each.all_input_nodes if role(each) is Role.MOVE else ()

    computing = {each for each in made if overload_of(each) and role(each) is not Role.MOVE}
    if is_precise or node.target in RECURRENT:
        return computing
    softmaxes = {each for each in computing if role(each) is Role.SOFTMAX}
    return computing - reachable(results, moved_from) - softmaxes


def _replace(call: CallBuilder, results: Nodes) -> None:
    node = call.like
    is_single = isinstance(node.meta["val"], torch.Tensor)
    for old in [node] if is_single else list(node.users):
        new, like = results[0 if is_single else list[Any](old.args)[1]], old.meta["val"]
        if not same_layout(new.meta["val"], like):  # on which a later `view` may count
            order = tuple(like.dim_order())
            dense = call(aten.contiguous.default, call(aten.permute.default, new, order))
            new = call(aten.permute.default, dense, inverse(order))
        old.replace_all_uses_with(new)
