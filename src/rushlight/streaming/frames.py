"""Operators that act on each frame alone. They only move the axis of time, and join delays."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.graph.operators import arguments_of, name_of, nodes_in, overload_of
from rushlight.streaming.stream_editor import Chunk, StreamEditor, aten

Chunks = Mapping[Node, Chunk]


def _names(text: str) -> set[str]:
    return {f"aten::{name}" for name in text.split()}


_ELEMENTWISE = _names(
    "alias celu clone contiguous copy detach dropout elu empty_like feature_dropout fill full_like "
    "hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid masked_fill mish ones_like "
    "relu6 selu softplus softshrink threshold to _to_copy type_as where zeros_like floor_divide "
    "complex polar __and__ __or__ real imag"
)
_ALONG_DIM = _names(
    "all amax amin any argmax argmin cat chunk concat concatenate cumprod cumsum fft_fft fft_ifft "
    "fft_irfft fft_rfft flip glu index_select linalg_vector_norm log_softmax _log_softmax "
    "logsumexp max mean min narrow prod repeat_interleave roll select select_scatter slice "
    "slice_scatter softmax _softmax sort split split_with_sizes stack std sum tensor_split topk "
    "unbind var var_mean"
)
_RESHAPES = _names("flatten reshape squeeze unflatten unsqueeze view _unsafe_view")
_PERMUTATIONS = _names("movedim permute swapaxes swapdims t transpose mT numpy_T")
_BY_CHANNEL = _names("batch_norm _native_batch_norm_legit_no_training prelu")
_ALL_BUT_BATCH = _names("group_norm native_group_norm instance_norm")
_LAST_AXES = {
    **dict.fromkeys(_names("linear view_as_complex"), 1),
    **dict.fromkeys(_names("embedding view_as_real"), 0),
}
_PRODUCTS = _names("addmm bmm matmul mm")
_FILLED = _names("zeros ones full new_zeros new_ones new_full")
_SPANS_TIME = "it works across time, so it needs the whole sequence"


def whole_shape(node: Node) -> list[int]:
    """The shape over the whole sequence, which old nodes keep. Of a tuple, its first result's."""
    value = node.meta["val"]
    return list((value[0] if isinstance(value, tuple | list) else value).shape)


def is_filled(node: Node) -> bool:
    """Whether the node makes a tensor of one number."""
    return name_of(node) in _FILLED


def constant_chunk(editor: StreamEditor, node: Node, axis: int, frames: int) -> Node:
    """One chunk of a tensor that does not depend on the stream. It must be constant in time."""
    if not is_filled(node) and node.meta["val"].stride(axis):
        raise editor.refuse(
            f"`{node.name}` differs from frame to frame, and so fits only one length of sequence",
            "Pass it as an input that has the axis of time.",
        )
    shape = whole_shape(node)
    shape[axis] = frames
    return editor.call(aten.expand.default, editor.slice(node, axis, 0, 1), shape)


def by_frame(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk:
    name = (
        name_of(node).removesuffix("_copy") if name_of(node) != "aten::_to_copy" else name_of(node)
    )
    x = next(chunks[each] for each in node.all_input_nodes if each in chunks)
    if node.target is operator.getitem:
        return replace(x, node=editor.call(operator.getitem, x.node, node.args[1]))
    if name in _RESHAPES:
        return _reshape(editor, node, x)
    if name in _PERMUTATIONS:
        probe = torch.empty([2 + (axis == x.axis) for axis in range(len(x.shape))], device="meta")
        function: Any = node.target
        axis = list(function(probe, *node.args[1:]).shape).index(3)
        return replace(x, node=editor.call(function, x.node, *node.args[1:]), axis=axis)
    if name in ("aten::expand", "aten::repeat"):
        return _repeat(editor, node, x)
    overload = overload_of(node)
    is_elementwise = overload and (torch.Tag.pointwise in overload.tags or name in _ELEMENTWISE)
    if is_elementwise or name.endswith("quantize_per_tensor"):
        return aligned_call(editor, node, chunks, node.all_input_nodes)
    return _along_other_axes(editor, node, name, chunks)


def _along_other_axes(editor: StreamEditor, node: Node, name: str, chunks: Chunks) -> Chunk:
    arguments, operands = arguments_of(node), node.all_input_nodes
    first = next(each for each in operands if each in chunks)
    axis, rank = chunks[first].axis, len(whole_shape(first))
    moved, touched, beside = axis, list[int](), [first]
    if name in _ALONG_DIM:
        given = arguments.get("dim", arguments.get("dims"))
        grown = len(whole_shape(node)) - rank
        listed = [given] if isinstance(given, int) else given or range(rank)
        touched = [each % (rank + max(grown, 0)) for each in listed]
        if grown > 0:
            moved, touched = axis + (touched[0] <= axis), []
        elif grown < 0:
            moved = axis - sum(each < axis for each in touched)
        beside = [each for each in operands if len(whole_shape(each)) == rank]
        beside = [first] if name == "aten::index_select" else beside
    elif name in _BY_CHANNEL:
        touched = [1] * (whole_shape(nodes_in(node.args[1:])[0]) != [1])
    elif name in _ALL_BUT_BATCH:
        touched = [*range(1, rank)]
    elif name in _LAST_AXES or "normalized_shape" in arguments:
        touched = [*range(rank)][
            rank - _LAST_AXES.get(name, len(arguments.get("normalized_shape", ()))) :
        ]
    elif name in _PRODUCTS or name == "aten::scaled_dot_product_attention":
        return _product(editor, node, chunks)
    else:
        raise editor.refuse("there is no rule for this operator on a tensor that has time")
    if axis in touched or any(each in chunks and each not in beside for each in operands):
        raise editor.refuse(_SPANS_TIME)
    if first is not operands[0] and name not in _ALONG_DIM:
        raise editor.refuse("its weights change with time")
    return replace(aligned_call(editor, node, chunks, beside), axis=moved)


def _product(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk:
    """Time may be an axis of the batch, or the rows or the columns of the result."""
    operands, attends = nodes_in((node.args, node.kwargs)), name_of(node) not in _PRODUCTS
    factors = operands if attends else operands[-2:]
    places = {chunks[x].axis - len(whole_shape(x)) for x in factors if x in chunks}
    if places and max(places) < -2:
        return aligned_call(editor, node, chunks, operands)
    timed = [each for each in operands if each in chunks]
    free = -2 if timed[0] is factors[0] else -1
    if (
        attends
        or len(timed) > 1
        or places != {free}
        or min(len(whole_shape(x)) for x in factors) < 2
    ):
        what = "attention over time looks at" if attends else "it multiplies across"
        raise editor.refuse(f"{what} the whole sequence")
    return aligned_call(editor, node, chunks, timed)


def aligned_call(editor: StreamEditor, node: Node, chunks: Chunks, operands: list[Node]) -> Chunk:
    """Repeats the call on chunks, after delaying the operands to the largest of their delays.

    The axes of `operands` line up from the right, as in broadcasting.
    """
    timed = {each: chunks[each] for each in operands if each in chunks}
    places = {(x.axis - len(x.shape), x.frames, whole_shape(n)[x.axis]) for n, x in timed.items()}
    if len(places) > 1:
        raise editor.refuse("its operands have time on different axes, or at different rates")
    (axis, frames, _), delay = places.pop(), max(0, *(x.delay for x in timed.values()))
    new = {each: editor.delayed(x, delay).node for each, x in timed.items()}
    for each in operands:
        shape = whole_shape(each) if isinstance(each.meta.get("val"), torch.Tensor) else []
        if each not in timed and len(shape) >= -axis and shape[axis] > 1:
            new[each] = constant_chunk(editor, each, axis, frames)
    function: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: new.get(each, each))
    made, surplus = editor.call(function, *args, **kwargs), min(x.surplus for x in timed.values())
    return Chunk(made, len(whole_shape(made)) + axis, frames, delay, surplus)


def _reshape(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    before, shape = whole_shape(node.all_input_nodes[0]), whole_shape(node)
    place = prod(before[: x.axis]), before[x.axis]
    axis = next((n for n in range(len(shape)) if (prod(shape[:n]), shape[n]) == place), None)
    if axis is None or (before[x.axis] == 1 and shape[axis : axis + 2] == [1, 1]):
        longer = "Only one frame reaches it, so give a longer example." * (before[x.axis] == 1)
        raise editor.refuse("it merges the axis of time with another, or splits it", longer)
    shape[axis] = x.frames
    return replace(x, node=editor.call(aten.reshape.default, x.node, shape), axis=axis)


def _repeat(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    sizes = list(cast(list[int], node.args[1]))
    axis = x.axis + len(sizes) - len(x.shape)
    if whole_shape(node)[axis] != whole_shape(node.all_input_nodes[0])[x.axis]:
        raise editor.refuse(_SPANS_TIME)
    sizes[axis] = 1 if name_of(node) == "aten::repeat" else x.frames
    return replace(x, node=editor.again(x.node, sizes), axis=axis)
