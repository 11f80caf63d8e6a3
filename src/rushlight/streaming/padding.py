"""Operators that pad or crop in time. Most only change the delay, and cost nothing."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.streaming.chunks import Chunk, Chunks, Mirror, whole_shape
from rushlight.streaming.constants import ancestors
from rushlight.streaming.stream_editor import StreamEditor, StreamRule, aten, names


def shifted(editor: StreamEditor, x: Chunk, before: int, after: int, fill: float = 0.0) -> Chunk:
    """Pads in time, or crops if negative."""
    x = replace(x, surplus=x.surplus + after)
    if x.mirror and before < 0:
        count = min(-before, x.mirror.width)
        x, before = x.without_mirror(count), before + count
    if not before:
        return x
    x = editor.delayed(x, x.delay)
    if before > 0:
        return _prefixed(editor, x, x.filled(before, fill))
    left = before - x.delay
    head = x.head.narrow(x.axis, -before, left) if x.head is not None and left > 0 else None
    return replace(x, delay=x.delay - before, surplus=x.surplus + before, head=head)


def _prefixed(editor: StreamEditor, x: Chunk, prefix: torch.Tensor) -> Chunk:
    """Puts known frames first. They take the place of invalid frames, and the rest are the head."""
    count, first = prefix.shape[x.axis], prefix.flatten()[0]
    if bool((prefix == first).all()):
        x = editor.masked(x, first.item() if first else 0)
    elif x.delay > 0:
        places = editor.call(aten.add.Tensor, editor.positions(x.frames, x.delay), count - x.delay)
        places = editor.call(aten.clamp.default, places, 0, count - 1)
        known = editor.constant("prefix", prefix)
        known = editor.call(aten.index_select.default, known, x.axis, places)
        x = replace(x, node=editor.call(aten.where.self, editor.is_early(x), known, x.node))
    joined = prefix if x.head is None else torch.cat([prefix, x.head], x.axis)
    head = joined.narrow(x.axis, 0, count - x.delay) if count > x.delay else None
    return replace(x, delay=x.delay - count, surplus=x.surplus + count, head=head)


def _widths(node: Node) -> list[int]:
    given = arguments_of(node)
    return list(given["pad" if "pad" in given else "padding"])


def _pad(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given, widths, at = arguments_of(node), _widths(node), 2 * (len(x.shape) - 1 - x.axis)
    if not any(widths[at : at + 2]):
        return None
    before, after = widths[at : at + 2]
    if _widths(editor.longer.twins.get(node, node))[at] != before:
        raise _padded_by_length(editor)
    mode = given.get("mode", name_of(node).removeprefix("aten::"))
    if mode == "circular" and before > 0:
        raise editor.refuse(
            "its padding copies the end of the sequence, and a stream has none",
            'Pad with a constant, or with mode="reflect" or "replicate".',
        )
    widths[at : at + 2] = 0, 0
    if any(widths):
        function: Any = node.target
        rest = widths, *node.args[2:]
        head = None if x.head is None else function(x.head, *rest, **node.kwargs)
        x = replace(x, node=editor.again(x.node, *rest, **node.kwargs), head=head)
    if before <= 0 or mode.startswith("constant"):
        return shifted(editor, x, before, after, given.get("value") or 0.0)
    return shifted(editor, mirrored(editor, x, Mirror(before, "reflect" in mode)), 0, after)


def mirrored(editor: StreamEditor, x: Chunk, mirror: Mirror) -> Chunk:
    x = editor.delayed(x, 0)
    return replace(x, delay=x.delay - mirror.width, surplus=x.surplus + mirror.width, mirror=mirror)


def _padded_by_length(editor: StreamEditor) -> Exception:
    return editor.refuse(
        "what it puts before the sequence depends on the length of the whole",
        "Pad by a fixed number of frames on the left, and by the rest on the right.",
    )


def counted_from_the_end(editor: StreamEditor, node: Node) -> Exception:
    return editor.refuse(
        "where it starts is counted from the end of the sequence, and a stream has none",
        "Drop a fixed number of frames, as x[..., 2:] does. To see the last few frames at "
        "each step, use unfold.",
        node,
    )


def _end_to_end(editor: StreamEditor) -> Exception:
    return editor.refuse(
        "it joins sequences end to end, and a stream has no end",
        'To repeat or mirror the first frames, use F.pad with mode="replicate" or "reflect".',
    )


def bounds(node: Node) -> tuple[int, int, int]:
    """The start, stop and step of a slice, counted from the start of its operand."""
    given = arguments_of(node)
    length = whole_shape(node.all_input_nodes[0])[given["dim"]]
    if "length" in given:
        return (start := given["start"] % length), start + given["length"], 1
    return slice(given["start"], given["end"], given["step"]).indices(length)


def never_read(node: Node, axis: int) -> int:
    """How many leading frames all the readers of this node crop."""
    starts = (bounds(user)[0] if _cuts_along(user, axis) else 0 for user in node.users)
    return min(starts, default=0)


def _cuts_along(node: Node, axis: int) -> bool:
    return name_of(node) in _CUTS and arguments_of(node)["dim"] % len(whole_shape(node)) == axis


def has_fixed_start(editor: StreamEditor, node: Node) -> bool:
    """Whether a slice drops as many leading frames from a sequence of any length."""
    if twin := editor.longer.twins.get(node):
        return bounds(node)[::2] == bounds(twin)[::2]
    given = arguments_of(node)
    if (given["start"] or 0) >= 0:
        return True
    # With only one trace, `x[-n:]` is taken to match a layer's output that has n frames.
    shape, axis = whole_shape(node), given["dim"]
    return any(
        len(whole_shape(other)) == len(shape)
        and whole_shape(other)[axis] == shape[axis]
        and node not in ancestors(other)
        for other in node.graph.nodes
        if "conv" in name_of(other) or "pool" in name_of(other)
    )


def cropped(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    """A slice in time, apart from its step."""
    if not has_fixed_start(editor, node):
        raise counted_from_the_end(editor, node)
    (start, stop, _), length = bounds(node), whole_shape(node.all_input_nodes[0])[x.axis]
    after, end = stop - length, arguments_of(node).get("end") or 0
    twin = editor.longer.twins.get(node)
    if after and end >= 0 and stop * editor.pace.unit == editor.pace.length * x.frames:
        after = -x.surplus  # It crops to the input's length, whatever padding strides needed.
    elif twin and bounds(twin)[1] != stop + x.frames * editor.longer.chunks:
        raise editor.refuse(
            "where it stops does not keep pace with the end of the sequence",
            "Drop a fixed number of frames, as x[..., :-2] does, or pad with F.pad. If it crops "
            "to a multiple of some number, make `chunk` a multiple of that.",
        )
    return shifted(editor, x, -start, after)


def concatenated(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk | None:
    """A concatenation in time, of one sequence and constant frames."""
    parts = nodes_in(node.args[0])
    at, x = next((n, chunks[part]) for n, part in enumerate(parts) if part in chunks)
    if arguments_of(node)["dim"] % len(x.shape) != x.axis:
        return None
    before, after = parts[:at], parts[at + 1 :]
    if x.outer > 1 or any(part in chunks for part in after):
        raise _end_to_end(editor)
    if not all(part in editor.constants for part in before):
        raise editor.refuse(
            "it puts an input before the sequence",
            "Put constant frames there, as F.pad does. The stream keeps its own history.",
        )
    if any(editor.longer.growth(part) for part in before):
        raise _padded_by_length(editor)
    x, dtype = editor.delayed(x, x.delay), node.meta["val"].dtype
    if x.node.meta["val"].dtype != dtype:
        head = None if x.head is None else x.head.to(dtype)
        x = replace(x, node=editor.call(aten._to_copy.default, x.node, dtype=dtype), head=head)
    if known := [editor.constants[part] for part in before if part.meta["val"].numel()]:
        x = _prefixed(editor, x, torch.cat(known, x.axis).to(dtype))
    added = sum(whole_shape(part)[x.axis] for part in after if part.meta["val"].numel())
    return shifted(editor, x, 0, added)


def written_out(node: Node, chunks: Chunks) -> list[Node] | None:
    """The calls of `cat([x[:1], x])` or `cat([x[1:3].flip(0), x])`, if this is their slice."""
    if name_of(node) not in _CUTS or (source := node.all_input_nodes[0]) not in chunks:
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
    if name_of(node) not in _CUTS or node.args[0] is not source:
        return node is source
    return _cuts_along(node, axis) and bounds(node)[::2] == (0, 1)


def written_padding(editor: StreamEditor, steps: list[Node], chunks: Chunks) -> Chunk:
    """Streams the calls that `written_out` found."""
    copies, rest = nodes_in(steps[-1].args[0])
    if editor.longer.growth(copies):
        raise _padded_by_length(editor)
    x = chunks[steps[0].all_input_nodes[0]]
    mirror = Mirror(whole_shape(copies)[x.axis], name_of(copies) == "aten::flip")
    return shifted(editor, mirrored(editor, x, mirror), 0, chunks[rest].surplus - x.surplus)


def first_frames(node: Node, chunks: Chunks) -> list[Node] | None:
    """The calls of `cat([x[:2], y])` or `cat([x[0][None], y])`, if this is their cut of `x`."""
    if name_of(node) not in {*_CUTS, "aten::select"} or len(node.users) != 1:
        return None
    source, given, steps = node.all_input_nodes[0], arguments_of(node), [node, *node.users]
    if source not in chunks or given["dim"] % len(whole_shape(source)) != chunks[source].axis:
        return None
    if name_of(node) in _CUTS:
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


def with_first_frames(editor: StreamEditor, steps: list[Node], chunks: Chunks) -> Chunk:
    """Streams the calls that `first_frames` found, as a shift and a choice by position."""
    first, rest = nodes_in(steps[-1].args[0])
    x, y = chunks[steps[0].all_input_nodes[0]], chunks[rest]
    keeps_pace = (y.axis, y.frames) == (x.axis, x.frames) and x.outer == y.outer == 1
    if editor.longer.growth(first) or not keeps_pace:
        raise _end_to_end(editor)
    count = whole_shape(first)[x.axis]
    y = editor.delayed(shifted(editor, y, count, 0), max(x.least_delay, 0))
    is_first = editor.is_early(replace(y, delay=y.delay + count))
    made = editor.call(aten.where.self, is_first, editor.delayed(x, y.delay).node, y.node)
    return replace(y, node=made)


_CUTS = names("slice narrow")
CONCATENATIONS = names("cat concat concatenate")
RULES: dict[str, StreamRule] = dict.fromkeys(
    names("pad constant_pad_nd reflection_pad{}d replication_pad{}d"), _pad
)
