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
        raise padded_by_length(editor)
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


def padded_by_length(editor: StreamEditor) -> Exception:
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


def end_to_end(editor: StreamEditor) -> Exception:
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
    starts = (bounds(user)[0] if cuts_along(user, axis) else 0 for user in node.users)
    return min(starts, default=0)


def cuts_along(node: Node, axis: int) -> bool:
    return name_of(node) in CUTS and arguments_of(node)["dim"] % len(whole_shape(node)) == axis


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
        raise end_to_end(editor)
    if not all(part in editor.constants for part in before):
        raise editor.refuse(
            "it puts an input before the sequence",
            "Put constant frames there, as F.pad does. The stream keeps its own history.",
        )
    if any(editor.longer.growth(part) for part in before):
        raise padded_by_length(editor)
    x, dtype = editor.delayed(x, x.delay), node.meta["val"].dtype
    if x.node.meta["val"].dtype != dtype:
        head = None if x.head is None else x.head.to(dtype)
        x = replace(x, node=editor.call(aten._to_copy.default, x.node, dtype=dtype), head=head)
    if known := [editor.constants[part] for part in before if part.meta["val"].numel()]:
        x = _prefixed(editor, x, torch.cat(known, x.axis).to(dtype))
    added = sum(whole_shape(part)[x.axis] for part in after if part.meta["val"].numel())
    return shifted(editor, x, 0, added)


CUTS = names("slice narrow")
CONCATENATIONS = names("cat concat concatenate")
RULES: dict[str, StreamRule] = dict.fromkeys(
    names("pad constant_pad_nd reflection_pad{}d replication_pad{}d"), _pad
)
