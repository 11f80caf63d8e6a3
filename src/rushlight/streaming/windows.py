"""Operators that pad, crop or slide along time. Each rule returns None if time is another axis."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from torch.fx import Node

from rushlight.frontend.rules.table import per_axis
from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.graph.torch_internals import schema_of
from rushlight.ir.kinds import Window
from rushlight.streaming.frames import Chunks, is_filled, whole_shape
from rushlight.streaming.stream_editor import Chunk, StreamEditor, aten

StreamRule = Callable[[StreamEditor, Node, Chunk], Chunk | None]
_ONLY_CONSTANT = "Pad with a constant, on the left or on both sides."


def _call_with(editor: StreamEditor, node: Node, x: Node, **changes: Any) -> Node:
    """The same call on another input, with some arguments changed."""
    function: Any = node.target
    arguments = arguments_of(node) | changes
    listed = [each.name for each in schema_of(function).arguments[1:] if not each.kwarg_only]
    return editor.call(function, x, *(arguments[name] for name in listed))


def _shifted(editor: StreamEditor, x: Chunk, before: int, after: int, fill: float = 0.0) -> Chunk:
    """Pads in time, or crops if negative. A crop at the end delays the chunk by as much."""
    x = editor.padded(x, fill) if before > 0 else x
    x = replace(x, delay=x.delay - before, surplus=x.surplus + before + after)
    return editor.delayed(x, -x.surplus)


def _slide(
    editor: StreamEditor, x: Chunk, window: Window, fill: float, apply: Callable[[Node], Node]
) -> Chunk:
    """Slides a window over time. `apply` gets the frames that this call covers, and must not
    pad."""
    frames, stride = editor.strided(x, window.stride), window.stride
    x, reach = (
        _shifted(editor, x, window.before, window.after, fill),
        (window.size - 1) * window.dilation,
    )
    delay = max((x.delay + reach) // stride, 0)
    history = delay * stride - x.delay
    seen = editor.with_history(x, max(history, 0), x.fill)
    covered = editor.slice(seen, x.axis, max(-history, 0), (frames - 1) * stride + reach + 1)
    return Chunk(apply(covered), x.axis, frames, delay, (x.surplus - reach - 1) // stride + 1)


def _spatial(editor: StreamEditor, x: Chunk, count: int, mixes_channels: bool) -> int | None:
    """The position of time among the last `count` axes, or None if it is not one of them."""
    place = x.axis - len(x.shape) + count
    if place == -1 and mixes_channels:
        raise editor.refuse("time is its axis of channels, so it needs the whole sequence")
    return place if place >= 0 else None


def _each_frame(editor: StreamEditor, node: Node, x: Chunk, **changes: Any) -> Chunk:
    x = editor.delayed(x, 0)
    return replace(x, node=_call_with(editor, node, x.node, **changes))


def _convolution(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    given = arguments_of(node)
    sizes = whole_shape(given["weight"])[2:]
    if (at := _spatial(editor, x, len(sizes), mixes_channels=True)) is None:
        return _each_frame(editor, node, x)
    strides, dilations = (per_axis(given[key], len(sizes)) for key in ("stride", "dilation"))
    if isinstance(given["padding"], str):
        totals = [
            (k - 1) * d * (given["padding"] == "same")
            for k, d in zip(sizes, dilations, strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(each, each) for each in per_axis(given["padding"], len(sizes))]
    window, pads[at] = Window(sizes[at], strides[at], dilations[at], *pads[at]), (0, 0)
    padding = [before for before, _ in pads]
    if given.get("transposed") or "transpose" in name_of(node):
        return _transposed(editor, node, x, window, at, padding)

    def apply(covered: Node) -> Node:
        if any(uneven := [n for before, after in pads[::-1] for n in (0, after - before)]):
            covered = editor.call(aten.constant_pad_nd.default, covered, uneven)
        function = getattr(aten, f"conv{len(sizes)}d").default
        rest = given["bias"], strides, padding, dilations, given["groups"]
        return editor.call(function, covered, given["weight"], *rest)

    return _slide(editor, x, window, 0.0, apply)


def _transposed(
    editor: StreamEditor, node: Node, x: Chunk, window: Window, at: int, padding: list[int]
) -> Chunk:
    """A transposed convolution. It keeps past inputs as state, and not partial sums."""
    stride, reach = window.stride, (window.size - 1) * window.dilation
    history, extras = reach // stride, per_axis(arguments_of(node)["output_padding"], len(padding))
    x = editor.delayed(x, 0)
    seen = editor.with_history(editor.padded(x, 0.0) if history else x, history, 0.0)
    tail, extras[at] = extras[at], max(stride - reach - 1, 0)
    full = _call_with(editor, node, seen, padding=padding, output_padding=extras)
    made = editor.slice(full, x.axis, history * stride, x.frames * stride)
    y = Chunk(made, x.axis, x.frames * stride, x.delay * stride, x.surplus * stride)
    return _shifted(editor, y, -window.before, reach + 1 - stride + tail - window.after)


def _pool(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    given, name = arguments_of(node), name_of(node)
    count = int(name[-2])
    if (at := _spatial(editor, x, count, mixes_channels=False)) is None:
        return _each_frame(editor, node, x)
    settings = (
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given.get("dilation", 1),
    )
    (size, stride, dilation), pads = (
        (per_axis(s, count)[at] for s in settings),
        per_axis(given["padding"], count),
    )
    window, pads[at] = Window(size, stride, dilation, pads[at], pads[at]), 0
    fill = -inf if "max" in name else 0.0
    y = _slide(
        editor, x, window, fill, lambda covered: _call_with(editor, node, covered, padding=pads)
    )
    if given.get("count_include_pad", True) or given.get("divisor_override") or not window.before:
        return y
    # The first windows hold padding, which this mean must not count.
    starts = editor.call(aten.mul.Tensor, editor.positions(y, y.delay + size), stride)
    inside = editor.call(aten.add.Tensor, starts, size - window.before - y.delay * stride)
    share = editor.call(aten.div.Tensor, editor.call(aten.clamp.default, inside, 1, size), size)
    return replace(y, node=editor.call(aten.div.Tensor, y.node, share))


def _resize(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    """Adaptive pools and interpolation, if they leave time alone or only repeat its frames."""
    before, shape = whole_shape(node.all_input_nodes[0]), whole_shape(node)
    factor, rest = divmod(shape[x.axis], before[x.axis])
    if rest or (factor > 1 and "nearest" not in name_of(node)):
        raise editor.refuse("where its windows lie depends on the length of the whole sequence")
    shape[x.axis] = x.frames * factor
    count = int(name_of(node)[-2])
    changes = {"output_size": shape[-count:], "scale_factors": None}
    if factor == 1 and arguments_of(node).get("scale_factors"):
        changes = {}
    y = _each_frame(editor, node, x, **changes)
    return Chunk(y.node, y.axis, y.frames * factor, y.delay * factor, y.surplus * factor)


def _pad(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    given = arguments_of(node)
    key = "pad" if "pad" in given else "padding"
    widths, at = list(given[key]), 2 * (len(x.shape) - 1 - x.axis)
    before, after = widths[at : at + 2] or (0, 0)
    widths[at : at + 2] = [0, 0][: len(widths[at:])]
    if max(before, after) > 0 and (key != "pad" or given.get("mode", "constant") != "constant"):
        raise editor.refuse("its padding copies frames of the sequence", _ONLY_CONSTANT)
    fill = given.get("value") or 0.0
    if any(widths):
        x = _each_frame(editor, node, x, **{key: widths})
    return _shifted(editor, x, before, after, fill)


def _slice(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given, length = arguments_of(node), whole_shape(node.all_input_nodes[0])[x.axis]
    if given["dim"] % len(x.shape) != x.axis:
        return None
    if (given["start"] or 0) < 0:
        raise editor.refuse("it counts from the end of the sequence, and a stream has none")
    end = given["start"] + given["length"] if "length" in given else given["end"]
    start, stop, step = slice(given["start"], end, given.get("step")).indices(length)
    x = _shifted(editor, x, -start, stop - length)
    if step == 1:
        return x
    every = (x.axis, None, None, step)
    return _slide(
        editor, x, Window(1, step), 0.0, lambda c: editor.call(aten.slice.Tensor, c, *every)
    )


def _unfold(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    given = arguments_of(node)
    if given["dimension"] % len(x.shape) != x.axis:
        return _each_frame(editor, node, x)
    window = Window(given["size"], given["step"])
    return _slide(editor, x, window, 0.0, lambda covered: _call_with(editor, node, covered))


def _stft(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    given = arguments_of(node)
    if x.axis != len(x.shape) - 1:
        return _each_frame(editor, node, x)
    if given.get("center"):
        raise editor.refuse("it pads by itself", "Pass center=False, and pad with a constant.")
    window = Window(given["n_fft"], given["hop_length"] or given["n_fft"] // 4)
    y = _slide(editor, x, window, 0.0, lambda covered: _call_with(editor, node, covered))
    return replace(y, axis=y.axis + 1)


def concatenated_padding(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk | None:
    """Streams a concatenation that only adds zeros in time. Returns None for any other."""
    parts = nodes_in(node.args[0])
    at, x = next((n, chunks[part]) for n, part in enumerate(parts) if part in chunks)
    others = parts[:at] + parts[at + 1 :]
    if arguments_of(node)["dim"] % len(x.shape) != x.axis or not all(
        is_filled(part) and "zeros" in name_of(part) for part in others
    ):
        return None
    before, after = (
        sum(whole_shape(p)[x.axis] for p in side) for side in (parts[:at], others[at:])
    )
    return _shifted(editor, x, before, after)


def _rules(rule: StreamRule, names: str) -> dict[str, StreamRule]:
    return {f"aten::{name.format(n)}": rule for name in names.split() for n in (1, 2, 3)}


RULES = {
    **_rules(_convolution, "conv{}d conv_transpose{}d convolution"),
    **_rules(_pool, "avg_pool{}d max_pool{}d"),
    **_rules(_resize, "adaptive_avg_pool{}d _adaptive_avg_pool{}d upsample_nearest{}d"),
    **_rules(_resize, "upsample_linear1d upsample_bilinear2d"),
    **_rules(_pad, "pad constant_pad_nd reflection_pad{}d replication_pad{}d"),
    **_rules(_slice, "slice narrow"),
    **_rules(_unfold, "unfold"),
    **_rules(_stft, "stft"),
}
