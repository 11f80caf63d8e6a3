"""Padding that a model spells out with slices and a concatenation, as in `cat([x[:1], x])`.

Each pattern has a function that finds its calls from the first of them, and one that streams them.
"""

from dataclasses import replace

from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.streaming.chunks import Chunk, Chunks, Mirror, whole_shape
from rushlight.streaming.constants import ancestors
from rushlight.streaming.padding import (
    CONCATENATIONS,
    CUTS,
    bounds,
    cuts_along,
    end_to_end,
    mirrored,
    padded_by_length,
    shifted,
)
from rushlight.streaming.stream_editor import StreamEditor, aten, names


def find_mirror(node: Node, chunks: Chunks) -> list[Node] | None:
    """The calls of `cat([x[:1], x])` or `cat([x[1:3].flip(0), x])`, if this is their slice."""
    if name_of(node) not in CUTS or (source := node.all_input_nodes[0]) not in chunks:
        return None
    steps, axis, rank = [node], chunks[source].axis, len(whole_shape(node))
    if len(node.users) == 1 and name_of(*node.users) in names("expand flip repeat"):
        steps += node.users
    if len(steps[-1].users) != 1 or name_of(*steps[-1].users) not in CONCATENATIONS:
        return None
    copies, (joined,) = steps[-1], steps[-1].users
    first, *rest = nodes_in(joined.args[0])
    if first is not copies or len(rest) != 1 or not _starts_with(rest[0], source, axis):
        return None
    width, is_flipped = whole_shape(copies)[axis], name_of(copies) == "aten::flip"
    axes = [arguments_of(each)["dim"] for each in (node, joined)]
    axes += arguments_of(copies)["dims"] if is_flipped else []
    fits = bounds(node) == ((1, width + 1, 1) if is_flipped else (0, 1, 1))
    is_along = {each % rank for each in axes} == {axis} and chunks[source].outer == 1
    return [*steps, joined] if fits and is_along else None


def _starts_with(node: Node, source: Node, axis: int) -> bool:
    """Whether the node is `source`, perhaps without its last frames."""
    if name_of(node) not in CUTS or node.args[0] is not source:
        return node is source
    return cuts_along(node, axis) and bounds(node)[::2] == (0, 1)


def stream_mirror(editor: StreamEditor, steps: list[Node], chunks: Chunks) -> Chunk:
    """Streams the calls that `find_mirror` found."""
    copies, rest = nodes_in(steps[-1].args[0])
    if editor.longer.growth(copies):
        raise padded_by_length(editor)
    x = chunks[steps[0].all_input_nodes[0]]
    mirror = Mirror(whole_shape(copies)[x.axis], name_of(copies) == "aten::flip")
    return shifted(editor, mirrored(editor, x, mirror), 0, chunks[rest].surplus - x.surplus)


def find_first_frames(node: Node, chunks: Chunks) -> list[Node] | None:
    """The calls of `cat([x[:2], y])` or `cat([x[0][None], y])`, if this is their cut of `x`."""
    if name_of(node) not in {*CUTS, "aten::select"} or len(node.users) != 1:
        return None
    source, given, steps = node.all_input_nodes[0], arguments_of(node), [node, *node.users]
    if source not in chunks or given["dim"] % len(whole_shape(source)) != chunks[source].axis:
        return None
    if name_of(node) in CUTS:
        fits = bounds(node)[::2] == (0, 1) and (given.get("end") or 0) >= 0
    else:
        fits = given["index"] == 0 and name_of(steps[-1]) == "aten::unsqueeze"
        steps += steps[-1].users
        fits = fits and len(steps) == 3
    if not fits or name_of(steps[-1]) not in CONCATENATIONS:
        return None
    first, *rest = nodes_in(steps[-1].args[0])
    axes = {arguments_of(each)["dim"] % len(whole_shape(source)) for each in steps}
    has_time = len(rest) == 1 and any(each in chunks for each in ancestors(rest[0]))
    is_first = first is steps[-2] and first not in rest
    return steps if is_first and len(axes) == 1 and has_time else None


def stream_first_frames(editor: StreamEditor, steps: list[Node], chunks: Chunks) -> Chunk:
    """Streams the calls that `find_first_frames` found, as a shift and a choice by position."""
    first, rest = nodes_in(steps[-1].args[0])
    x, y = chunks[steps[0].all_input_nodes[0]], chunks[rest]
    keeps_pace = (y.axis, y.frames) == (x.axis, x.frames) and x.outer == y.outer == 1
    if editor.longer.growth(first) or not keeps_pace:
        raise end_to_end(editor)
    count = whole_shape(first)[x.axis]
    y = editor.delayed(shifted(editor, y, count, 0), max(x.least_delay, 0))
    is_first = editor.is_early(replace(y, delay=y.delay + count))
    made = editor.call(aten.where.self, is_first, editor.delayed(x, y.delay).node, y.node)
    return replace(y, node=made)
