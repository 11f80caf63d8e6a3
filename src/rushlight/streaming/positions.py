"""Tensors that are as long as the sequence and do not come from it: positions, and constants.

t = arange(40);  y = x * cos(t)    ->    t = b_position + arange(4);  y = x * cos(t)
"""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of
from rushlight.streaming.chunks import Chunk, whole_shape
from rushlight.streaming.padding import bounds, has_fixed_start
from rushlight.streaming.stream_editor import StreamEditor, aten, names

_FILLED = names("empty full ones zeros")
_STRETCHED = names("broadcast_to expand repeat tile")


def source_chunk(editor: StreamEditor, node: Node, like: Chunk, length: int) -> Chunk | None:
    """The chunk of a node that makes an axis of time, for use beside `like`, which is that long."""
    axes = editor.longer.axes_like_time(node, length)
    if len(axes) != 1 or not isinstance(node.meta["val"], torch.Tensor):
        return None
    axis = axes[0]
    growth = editor.longer.growth(node)
    frames, uneven = divmod(growth[axis] if growth else like.frames, 1)
    if uneven:
        return None
    surplus = whole_shape(node)[axis] - length * frames // like.frames
    surplus += like.surplus * frames // like.frames
    x = Chunk(node, axis, frames, like.delay * frames // like.frames, surplus)
    if _is_uniform(node, axis):
        sizes: list[Any] = whole_shape(node)
        sizes[axis] = editor.size(frames)
        first = editor.call(aten.slice.Tensor, node, axis, 0, 1)
        x = replace(x, node=editor.call(aten.expand.default, first, sizes))
        if frames == like.frames:
            x = replace(x, outer=like.outer, merged_by=like.merged_by)
    elif progression := _progression(editor, node, axis):
        start, step = progression
        made = _frame_numbers(editor, x)
        made = made if step == 1 else editor.call(aten.mul.Tensor, made, step)
        made = editor.call(aten.add.Tensor, made, start) if start else made
        made = editor.call(aten._to_copy.default, made, dtype=node.meta["val"].dtype)
        x = replace(x, node=editor.along(made, x))
    elif _reads_a_table(editor, node, axis):
        start, _, step = bounds(node)
        table = editor.call(aten.slice.Tensor, node.args[0], axis, start, None, step)
        rows = _frame_numbers(editor, x)
        x = replace(x, node=editor.call(aten.index_select.default, table, axis, rows))
    else:
        return None
    return replace(x, head=x.head_of(editor.constants[node])) if x.delay < 0 else x


def _frame_numbers(editor: StreamEditor, x: Chunk) -> Node:
    """The number of each frame in the whole sequence. Those before its start are 0."""
    numbers = editor.exact_positions(x.frames)
    numbers = editor.call(aten.sub.Tensor, numbers, x.delay) if x.delay else numbers
    return editor.call(aten.clamp.default, numbers, 0) if x.delay > 0 else numbers


def _is_uniform(node: Node, axis: int) -> bool:
    if name_of(node) in _STRETCHED:
        before = whole_shape(node.all_input_nodes[0])
        at = axis + len(before) - len(whole_shape(node))
        return at < 0 or before[at] == 1
    return name_of(node) in _FILLED or node.meta["val"].stride(axis) == 0


def _progression(editor: StreamEditor, node: Node, axis: int) -> tuple[Any, Any] | None:
    """The start and step of an `arange`. One from NumPy is a constant that grows in whole steps."""
    if name_of(node) == "aten::arange" and not editor.longer.failed:
        given = arguments_of(node)
        pair = given.get("start", 0), given.get("step", 1)
    elif node.op == "placeholder" and node in editor.constants and editor.longer.growth(node):
        short = editor.constants[node].flatten().tolist()
        long = editor.longer.constants[editor.longer.twins[node]].flatten().tolist()
        pair = long[0], long[1] - long[0]
        steps = [pair[0] + n * pair[1] for n in range(len(long))]
        if len(short) != whole_shape(node)[axis] or long != steps or short != steps[: len(short)]:
            return None
    else:
        return None
    start, step = (int(each) if each == int(each) else each for each in pair)
    return start, step


def _reads_a_table(editor: StreamEditor, node: Node, axis: int) -> bool:
    """Whether the node takes a row for each frame from a longer table, as `table[:length]` does."""
    if name_of(node) not in names("slice narrow"):
        return False
    is_along = arguments_of(node)["dim"] % len(whole_shape(node)) == axis
    is_fixed = not editor.longer.growth(node.all_input_nodes[0])
    return is_along and is_fixed and has_fixed_start(editor, node)
