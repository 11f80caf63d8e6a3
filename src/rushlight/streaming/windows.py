"""Operators that slide a window along time."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch.fx import Node

from rushlight.frontend.rules.table import per_axis
from rushlight.graph.operators import arguments_of, name_of
from rushlight.graph.torch_internals import schema_of
from rushlight.ir.kinds import Window
from rushlight.streaming.chunks import Chunk, Mirror, whole_shape
from rushlight.streaming.padding import bounds, cropped, mirrored, never_read, shifted
from rushlight.streaming.stream_editor import StreamEditor, StreamRule, aten, names


def _call_with(editor: StreamEditor, node: Node, x: Node, **changes: Any) -> Node:
    """The same call on another input, with some arguments changed."""
    function: Any = node.target
    arguments = arguments_of(node) | changes
    listed = [each.name for each in schema_of(function).arguments[1:] if not each.kwarg_only]
    return editor.call(function, x, *(arguments[name] for name in listed))


def _slide(
    editor: StreamEditor,
    x: Chunk,
    window: Window,
    apply: Callable[[Node], Node],
    fill: float = 0.0,
    unread: int = 0,
) -> Chunk:
    """Slides a window over time. `apply` gets the frames that this call covers, and must not pad.

    The window's first `unread` frames have no effect, so it need not wait for a mirror there.
    """
    frames, stride = editor.strided(x.frames, window.stride), window.stride
    x = shifted(editor, x, window.before, window.after, fill)
    reach = (window.size - 1) * window.dilation
    # Windows that see only copies of the first frame all give the same, so one is computed.
    copies = max(x.mirror.width - reach, 0) // stride if x.mirror and not x.mirror.reflects else 0
    x = shifted(editor, x, -copies * stride, 0)
    needed = max(x.delay + reach, x.arrival(unread)) if x.mirror else x.delay + reach
    delay = editor.earliest(needed // stride)
    covered = editor.window(x, delay * stride, reach + 1 - stride)
    y = Chunk(apply(covered), x.axis, frames, delay, (x.surplus - reach - 1) // stride + 1)
    return mirrored(editor, y, Mirror(copies, reflects=False)) if copies else y


def _spatial(x: Chunk, count: int) -> int:
    """The position of time among the last `count` axes. It is negative for an earlier axis."""
    return x.axis - len(x.shape) + count


def _convolution(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given = arguments_of(node)
    sizes = whole_shape(given["weight"])[2:]
    if (at := _spatial(x, len(sizes))) == -1:
        raise editor.refuse(
            "time is its axis of channels, so it needs the whole sequence",
            "Check that `axis` is the input's axis of time.",
        )
    if at < 0:
        return None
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

    return _slide(editor, x, window, apply)


def _transposed(
    editor: StreamEditor, node: Node, x: Chunk, window: Window, at: int, padding: list[int]
) -> Chunk:
    """A transposed convolution. It keeps past inputs as state, and not partial sums."""
    stride, reach = window.stride, (window.size - 1) * window.dilation
    history, extras = reach // stride, per_axis(arguments_of(node)["output_padding"], len(padding))
    first = (window.before + never_read(node, x.axis)) // stride
    if x.mirror and first >= history and editor.knows_head:
        # What is cropped from the result need not wait for the mirror.
        delay = max(x.delay, x.arrival(first - history) - first)
        seen = editor.window(x, delay + history, history)
    else:
        x = editor.plain(x)
        delay, seen = x.delay, editor.window(shifted(editor, x, history, 0), x.delay, history)
    tail, extras[at] = extras[at], max(stride - reach - 1, 0)
    full = _call_with(editor, node, seen, padding=padding, output_padding=extras)
    overhang = reach + 1 - stride
    made = editor.crop(full, x.axis, history * stride, max(overhang, 0))
    surplus = x.surplus * stride + overhang + tail - window.before - window.after
    return Chunk(made, x.axis, x.frames * stride, delay * stride + window.before, surplus)


def _pool(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given, name = arguments_of(node), name_of(node)
    count = int(name[-2])
    if (at := _spatial(x, count)) < 0:
        return None
    settings = (
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given.get("dilation", 1),
    )
    size, stride, dilation = (per_axis(each, count)[at] for each in settings)
    pads = per_axis(given["padding"], count)
    window, pads[at] = Window(size, stride, dilation, pads[at], pads[at]), 0
    dtype = x.node.meta["val"].dtype
    lowest = -inf if dtype.is_floating_point else torch.iinfo(dtype).min
    fill = lowest if "max" in name else 0.0
    y = _slide(editor, x, window, lambda seen: _call_with(editor, node, seen, padding=pads), fill)
    if given.get("count_include_pad", True) or given.get("divisor_override") or not window.before:
        return y
    # The first windows hold padding, which this mean must not count.
    starts = editor.call(aten.mul.Tensor, editor.positions(y.frames, y.delay + size), stride)
    inside = editor.call(aten.add.Tensor, starts, size - window.before - y.delay * stride)
    share = editor.call(aten.div.Tensor, editor.call(aten.clamp.default, inside, 1, size), size)
    return replace(y, node=editor.call(aten.div.Tensor, y.node, editor.along(share, y)))


def _resize(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    """Adaptive pools and interpolation, if they leave time alone or scale it by a whole number."""
    given, name = arguments_of(node), name_of(node)
    count = int(name[-2])
    if (at := _spatial(x, count)) < 0:
        return None
    before, shape = whole_shape(node.all_input_nodes[0])[x.axis], whole_shape(node)
    factor, rest = divmod(shape[x.axis], before)
    scales = given.get("scale_factors") or [
        value for key, value in given.items() if key.startswith("scales")
    ]
    growth = editor.longer.growth(node)
    is_uneven = rest or (scales and scales[at] not in (None, factor))
    if is_uneven or growth not in (None, {x.axis: factor * x.frames}):
        raise editor.refuse(
            "where its windows lie depends on the length of the whole sequence",
            "Upsample by a whole `scale_factor`, and pool with a fixed window, as nn.AvgPool1d "
            "does.",
        )
    if factor > 1 and "nearest" not in name:
        if count == 1 and given.get("align_corners") is False:
            return None  # It has a decomposition.
        raise editor.refuse(
            "it interpolates in a way that is not supported along time",
            'Use mode="nearest", or mode="linear" on [batch, channels, time] without '
            "align_corners.",
        )
    x = editor.plain(x)
    sizes: list[Any] = shape[-count:]
    sizes[at] = editor.size(x.frames * factor)
    made = _call_with(editor, node, x.node, output_size=given["output_size"] and sizes)
    return Chunk(made, x.axis, x.frames * factor, x.delay * factor, x.surplus * factor)


def _slice(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    if arguments_of(node)["dim"] % len(x.shape) != x.axis:
        return None
    x, step = cropped(editor, node, x), bounds(node)[2]
    if step == 1:
        return x
    every = (x.axis, None, None, step)
    return _slide(editor, x, Window(1, step), lambda c: editor.call(aten.slice.Tensor, c, *every))


def _unfold(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given = arguments_of(node)
    if given["dimension"] % len(x.shape) != x.axis:
        return None
    window = Window(given["size"], given["step"])
    return _slide(editor, x, window, lambda covered: _call_with(editor, node, covered))


def _stft(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    given = arguments_of(node)
    if x.axis != len(x.shape) - 1:
        return None
    if given.get("center"):
        raise editor.refuse("it pads by itself", "Call torch.stft, which pads in a separate step.")
    size, taper = given["n_fft"], given["window"]
    width, hop = given["win_length"] or size, given["hop_length"] or size // 4
    # A short taper lies between zeros, and a Hann window begins with one.
    margin = (size - width) // 2
    ignored = size - width - margin
    is_known = taper is not None and taper in editor.constants
    unread = margin + (is_known and not editor.constants[taper][0])

    def apply(covered: Node) -> Node:
        if ignored:
            covered = editor.call(aten.constant_pad_nd.default, covered, [0, ignored])
        return _call_with(editor, node, covered)

    y = _slide(editor, x, Window(size - ignored, hop, 1, 0, -ignored), apply, unread=unread)
    return replace(y, axis=y.axis + 1)


_RESIZES = names(
    "adaptive_avg_pool{}d _adaptive_avg_pool{}d upsample_nearest{}d _upsample_nearest_exact{}d "
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d"
)
RULES: dict[str, StreamRule] = {
    **dict.fromkeys(names("conv{}d conv_transpose{}d convolution"), _convolution),
    **dict.fromkeys(names("avg_pool{}d max_pool{}d"), _pool),
    **dict.fromkeys(_RESIZES, _resize),
    **dict.fromkeys(names("slice narrow"), _slice),
    "aten::unfold": _unfold,
    "aten::stft": _stft,
}
