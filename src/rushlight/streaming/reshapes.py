"""Operators that name the shape of their result, and so the number of frames."""

from dataclasses import replace
from math import gcd, prod
from typing import Any

from torch.fx import Node

from rushlight.graph.operators import arguments_of
from rushlight.streaming.chunks import Chunk, whole_shape
from rushlight.streaming.stream_editor import StreamEditor, StreamRule, aten, names


def _reshape(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    """Both sides are `[rows, frames, width]` in memory. Another width stacks or splits frames."""
    before, shape = whole_shape(node.all_input_nodes[0]), whole_shape(node)
    rows, width = prod(before[: x.axis]) * x.outer, prod(before[x.axis + 1 :])
    axis = _axis_of_time(editor, node, rows, before[x.axis] // x.outer)
    outer, new_width = rows // prod(shape[:axis]), prod(shape[axis + 1 :])

    def scaled(frames: int) -> int:
        return frames // x.outer * width // new_width * outer

    editor.strided(x.frames // x.outer * width, new_width)
    if (outer, new_width) != (1, width):
        x, group = editor.plain(x), x.outer * new_width // gcd(width, new_width)
        x = editor.delayed(x, -(-x.delay // group) * group)
    made = x.node
    if x.outer > 1:
        made = _swap(editor, made, [*before[: x.axis], -1, x.outer, width])
    if outer > 1:
        made = _swap(editor, made, [*shape[:axis], outer, -1, new_width])
    made = editor.call(aten.reshape.default, made, [*shape[:axis], -1, *shape[axis + 1 :]])
    y = Chunk(made, axis, scaled(x.frames), scaled(x.delay), scaled(x.surplus), mirror=x.mirror)
    return replace(y, outer=outer, merged_by=x.merged_by or node) if outer > 1 else y


def _swap(editor: StreamEditor, x: Node, shape: list[int]) -> Node:
    return editor.call(aten.transpose.int, editor.call(aten.reshape.default, x, shape), -3, -2)


def _axis_of_time(editor: StreamEditor, node: Node, rows: int, length: int) -> int:
    """The axis of the result in which the rows end and the frames begin."""
    shape, growth = whole_shape(node), editor.longer.growth(node)
    fitting = [
        axis
        for axis in range(len(shape))
        if rows % prod(shape[:axis]) == 0 and prod(shape[: axis + 1]) % rows == 0
    ]
    if growth is not None:
        fitting = [axis for axis in fitting if [axis] == list(growth)]
    elif length > 1:
        fitting = [axis for axis in fitting if prod(shape[: axis + 1]) > rows]
        given = arguments_of(node)
        asked = list(given.get("shape", given.get("size", ())))
        if fitting and shape[fitting[0]] < length and -1 in asked[fitting[0] + 1 :]:
            fitting = []
    else:
        fitting = [axis for axis in fitting if shape[axis] == 1 and prod(shape[:axis]) == rows]
        if len(fitting) != 1:
            raise editor.refuse(
                "only one frame reaches it, so any of its axes could be time",
                "Give a longer example.",
            )
    if not fitting:
        raise editor.refuse(
            "it cuts the sequence into parts whose size depends on the length of the whole",
            "Give a frame a fixed size, and time the -1, as x.reshape(batch, -1, size) does.",
        )
    return fitting[0]


def _expand(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    sizes: list[Any] = whole_shape(node)
    axis = x.axis + len(sizes) - len(x.shape)
    is_stretched = sizes[axis] != whole_shape(node.all_input_nodes[0])[x.axis]
    if is_stretched or len(editor.longer.growth(node) or ()) > 1:
        return None
    x, sizes[axis] = editor.plain(x), -1
    return replace(x, node=editor.call(aten.expand.default, x.node, sizes), axis=axis, head=None)


RESHAPES = names("flatten ravel reshape squeeze unflatten unsqueeze view _unsafe_view")
RULES: dict[str, StreamRule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(names("expand broadcast_to"), _expand),
}
