"""Rewrites a call on the whole sequence as simpler calls, which may stream where it does not.

PyTorch's own decomposition serves most operators. Those here would come out as indexing, which
hides that they only pad, slide and add.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from rushlight.frontend.decompose import decomposition_of
from rushlight.frontend.rules.table import per_axis
from rushlight.graph.operators import (
    arguments_of,
    name_of,
    outputs_of,
    overload_of,
    written_operands,
)
from rushlight.graph.torch_internals import trace_on_shapes
from rushlight.streaming.chunks import part_of, results_of, whole_shape
from rushlight.streaming.padding import CONCATENATIONS
from rushlight.streaming.stream_editor import StreamEditor, aten, names

Tensor = torch.Tensor


def _padded(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    widths = [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, after]
    return F.pad(x, widths) if before or after else x


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From `[..., count, size]` to a signal. Each shift by one frame becomes a partial sum."""
    count, size = frames.shape[-2:]
    *earlier, total = _padded(frames, -1, 0, -size % hop).split(hop, -1)
    for part in reversed(earlier):
        total = _padded(total, -2, 1, 0)
        total = total + _padded(part, -2, 0, total.shape[-2] - count)
    return _padded(total.flatten(-2), -1, 0, -(-size % hop))


def _fold(x: Tensor, output_size: Sequence[int], *settings: Sequence[int]) -> Tensor:
    axes = list(zip(output_size, *(per_axis(each, 2) for each in settings), strict=True))
    counts = [(n + 2 * pad - gap * (k - 1) - 1) // hop + 1 for n, k, gap, pad, hop in axes]
    x = x.reshape(*x.shape[:-2], -1, axes[0][1], axes[1][1], *counts)

    def along_last(x: Tensor, length: int, size: int, gap: int, pad: int, hop: int) -> Tensor:
        if gap > 1:
            x = _padded(x[..., None], -1, 0, gap - 1).flatten(-2)[..., : gap * (size - 1) + 1]
        x = _overlap_add(x, hop)
        return _padded(x, -1, -pad, length + pad - x.shape[-1])

    x = x.movedim((-2, -4, -1, -3), (-2, -1, -4, -3))  # [..., columns, taps, rows, taps]
    return along_last(along_last(x, *axes[0]).movedim(-1, -3), *axes[1])


def _unfold(x: Tensor, *settings: Sequence[int]) -> Tensor:
    for size, gap, pad, hop in zip(*(per_axis(each, 2) for each in settings), strict=True):
        x = _padded(x, -2, pad, pad).unfold(-2, gap * (size - 1) + 1, hop)[..., ::gap]
    return x.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2)


def _istft(
    z: Tensor,
    size: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    centred: bool,
    normalised: bool,
    onesided: bool | None,
    length: int | None,
    is_complex: bool,
) -> Tensor:
    hop, width, norm = hop or size // 4, width or size, "ortho" if normalised else "backward"
    window, margin = torch.ones(width) if window is None else window, (size - width) // 2
    frames = (torch.fft.ifft if is_complex else torch.fft.irfft)(z.mT, size, norm=norm)
    frames = frames[..., margin : margin + width]
    weights = torch.ones_like(frames[(0,) * (z.ndim - 2)][:, :1].real) * window.abs().square()
    # The sum of the windows is zero only in samples that are cropped, where 0 / 0 would be NaN.
    signal = _overlap_add(frames * window, hop) / _overlap_add(weights, hop).clamp(min=1e-11)
    start = size // 2 if centred else 0
    signal = _padded(signal, -1, margin - start, size - width - margin)
    if length is None:
        return _padded(signal, -1, 0, -start)
    return _padded(signal, -1, 0, max(length - signal.shape[-1], 0))[..., :length]


def _slice_scatter(
    base: Tensor, x: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    """Writing all but the first frames is a shift, and a choice by position."""
    length = base.shape[axis]
    first, stop, _ = slice(start, end).indices(length)
    if step != 1 or stop != length:
        raise NotImplementedError
    is_written = (torch.arange(length) >= first).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return torch.where(is_written, _padded(x, axis, first, 0), base)


def _linear_upsampling(x: Tensor, sizes: Sequence[int] | None, _: bool, scales: Any) -> Tensor:
    factor = sizes[0] // x.shape[-1] if sizes else int(scales[0])
    pairs = aten.replication_pad1d(x, [1, 1]).unfold(-1, 2, 1)
    shares = (torch.arange(factor, dtype=x.dtype) + (1 + factor % 2) / 2) / factor
    between = pairs[..., :1] * (1 - shares) + pairs[..., 1:] * shares
    return _padded(between.flatten(-2), -1, -(factor // 2), -((factor + 1) // 2))


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return [x.narrow(axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


_OWN: dict[str, Callable[..., Any]] = {
    "aten::col2im": _fold,
    "aten::im2col": _unfold,
    "aten::istft": _istft,
    "aten::slice_scatter": _slice_scatter,
    "aten::split_with_sizes": _split,
    "aten::upsample_linear1d": _linear_upsampling,
}


def _traced(node: Node) -> GraphModule | None:
    """The call's decomposition, as a graph that takes the call's operands."""
    overload, operands = overload_of(node), node.all_input_nodes
    if overload is None or not all(isinstance(each.meta["val"], Tensor) for each in operands):
        return None
    given: Any
    if name_of(node) in _OWN:
        function, given = _OWN[name_of(node)], (tuple(arguments_of(node).values()), {})
    elif found := decomposition_of(overload):
        function, given = found, (node.args, node.kwargs)
    else:
        return None

    def call(*tensors: Tensor) -> Any:
        args, kwargs = map_arg(given, dict(zip(operands, tensors, strict=True)).__getitem__)
        made = function(*args, **kwargs)
        return [part_of(made, node, result) for result in results_of(node)]

    types = [(each.meta["val"].dtype, whole_shape(each)) for each in operands]
    try:
        with torch.no_grad():
            traced = trace_on_shapes(call, types)
            if any(map(written_operands, traced.graph.nodes)):
                traced = trace_on_shapes(torch.func.functionalize(traced), types)
    except Exception:  # a decomposition may reject its arguments in any way
        return None
    traced.graph.eliminate_dead_code()
    is_stuck = any(n.target is node.target or n.op == "get_attr" for n in traced.graph.nodes)
    return None if is_stuck else traced


def decompose(editor: StreamEditor, node: Node) -> tuple[list[Node], dict[Node, Node]] | None:
    """Inserts the simpler calls. Returns them, and the one that stands for each result."""
    if (traced := _traced(node)) is None:
        return None
    placeholders = traced.graph.find_nodes(op="placeholder")
    copies: dict[Node, Node] = dict(zip(placeholders, node.all_input_nodes, strict=True))
    calls = [each for each in traced.graph.nodes if each.op == "call_function"]
    for each in calls:
        args, kwargs = map_arg((each.args, each.kwargs), copies.__getitem__)
        # The trace assumed a layout for each operand, and only a view would mind another.
        is_view = each.target in (aten.view.default, aten._unsafe_view.default)
        copies[each] = editor.call(
            aten.reshape.default if is_view else each.target, *args, **kwargs
        )
    twin = editor.longer.twins.get(node)
    if longer := twin and _traced(twin):
        twins = [each for each in longer.graph.nodes if each.op == "call_function"]
        if [each.target for each in twins] == [each.target for each in calls]:
            editor.longer.twins |= {copies[a]: b for a, b in zip(calls, twins, strict=True)}
    results = zip(results_of(node), outputs_of(traced.graph), strict=True)
    return [copies[each] for each in calls], {old: copies[new] for old, new in results}


_LIKE = {f"aten::{fill}_like": f"aten::new_{fill}" for fill in ("zeros", "ones", "full")}


def _is_padding(node: Node) -> bool:
    """Whether it is written as in `cat([zeros_like(x[:2]), x])`."""
    is_cut = name_of(node.all_input_nodes[0]) in names("slice narrow")
    return is_cut and all(name_of(user) in CONCATENATIONS for user in node.users)


def drop_templates(program: ExportedProgram) -> ExportedProgram:
    """Spells out the types and shapes that calls take from a tensor whose values they ignore.

    x.new_zeros(2)    ->    full([2], 0, dtype=float32)
    """
    fills = {"aten::new_zeros": 0, "aten::new_empty": 0, "aten::new_ones": 1}
    for node in program.graph.nodes:
        name, shape = name_of(node), whole_shape(node)
        if name in _LIKE and _is_padding(node):
            name = _LIKE[name]
        if name in fills or name == "aten::new_full":
            fill = fills.get(name, arguments_of(node).get("fill_value"))
            node.target, node.args = aten.full.default, (shape, fill)
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif name == "aten::type_as":
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif name in ("aten::view_as", "aten::reshape_as", "aten::expand_as"):
            node.target = aten.expand.default if "expand" in name else aten.reshape.default
            node.args = node.args[0], shape
    return program
