"""Operators that carry a value from each frame to the next: running totals and recurrent layers."""

import operator
from dataclasses import replace
from itertools import pairwise
from math import inf

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.ir.state_format import ROUNDING_ERROR
from rushlight.streaming.chunks import Chunk, whole_shape
from rushlight.streaming.late_start import run_from_any_frame
from rushlight.streaming.stream_editor import StreamEditor, StreamRule, aten, names

_RUNNING = {
    "aten::cumsum": (0, aten.add.Tensor),
    "aten::cumprod": (1, aten.mul.Tensor),
    "aten::cummax": (-inf, aten.maximum.default),
    "aten::cummin": (inf, aten.minimum.default),
    "aten::logcumsumexp": (-inf, aten.logaddexp.default),
}


def _running(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    if arguments_of(node)["dim"] % len(x.shape) != x.axis:
        return None
    has_indices = isinstance(node.meta["val"], tuple | list)
    if has_indices and any(user.args[1] for user in node.users):
        raise editor.refuse("its indices are read", "Use only its values.")
    (neutral, combine), x = _RUNNING[name_of(node)], editor.plain(x)
    if has_indices and not (dtype := x.node.meta["val"].dtype).is_floating_point:
        least, most = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        neutral = least if neutral < 0 else most
    own = editor.again(editor.masked(x, neutral).node, x.axis, **node.kwargs)
    own = editor.call(operator.getitem, own, 0) if has_indices else own
    start = replace(x, node=own).filled(1, neutral)
    if x.head is not None:
        totals = editor.constants.call(node, {node.all_input_nodes[0]: x.head})
        start = (totals[0] if has_indices else totals).narrow(x.axis, -1, 1)
    total = editor.state("total", start)
    if combine is aten.add.Tensor and own.meta["val"].is_floating_point():
        made = _compensated_sum(editor, total, own, x)
    else:
        made = editor.call(combine, own, total)
    editor.write(total, editor.last(made, x.axis, 1))
    return replace(x, node=made, head=None)


def _compensated_sum(editor: StreamEditor, total: Node, sums: Node, x: Chunk) -> Node:
    """Kahan's method: what rounding takes from the total in one call is added back in the next."""
    like = total.meta["val"]
    error = editor.state(f"total{ROUNDING_ERROR}", torch.zeros(like.shape, dtype=like.dtype))
    owed = editor.call(aten.add.Tensor, sums, error)
    made = editor.call(aten.add.Tensor, owed, total)
    last_owed, last = (editor.last(each, x.axis, 1) for each in (owed, made))
    lost = editor.call(aten.sub.Tensor, last_owed, editor.call(aten.sub.Tensor, last, total))
    editor.write(error, editor.call(aten.nan_to_num.default, lost, 0.0, 0.0, 0.0))
    return made


def _recurrent(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    """Streams a recurrent layer's output. Its final state does not exist in a stream."""
    given = arguments_of(node)
    if x.axis == 1 - given["batch_first"]:  # each frame is a sequence of its own
        return None
    x, starts = editor.plain(x), nodes_in(given["hx"])
    _check_recurrent(editor, node, x)

    is_known = x.delay <= 0 and all(start in editor.constants for start in starts)
    if x.head is not None:
        initial = editor.constants.call(node, {given["input"]: x.head})[1:]
    elif is_known:
        initial = [editor.constants[start] for start in starts]
    else:
        initial = [torch.zeros(whole_shape(h), dtype=h.meta["val"].dtype) for h in starts]
    states = [editor.state(*pair) for pair in zip(("hidden", "cell"), initial, strict=False)]
    if editor.pace.varies and x.delay > 0:
        made, following = run_from_any_frame(editor, node, x, starts, states)
    else:
        made, following = _run(editor, node, x, [] if is_known else starts, states)
    for state, value in zip(states, following, strict=True):
        editor.write(state, value)
    return replace(x, node=made, head=None)


def _run(
    editor: StreamEditor, node: Node, x: Chunk, starts: list[Node], hidden: list[Node]
) -> tuple[Node, list[Node]]:
    """The output and the next states. Until the sequence begins, states go back to `starts`."""
    call, frame = divmod(max(x.delay, 0), x.frames)
    outputs = []
    for first, stop in pairwise(sorted({0, frame, x.frames})):
        if first == frame and starts:
            early = editor.call(aten.le.Scalar, editor.calls(call + 1), call)
            hidden = [
                editor.call(aten.where.self, early, *p) for p in zip(starts, hidden, strict=True)
            ]
        inputs = editor.crop(x.node, x.axis, first, x.frames - stop)
        made = editor.again(inputs, hidden if hidden[1:] else hidden[0], *node.args[2:])
        output, *hidden = (editor.call(operator.getitem, made, n) for n in range(1 + len(hidden)))
        outputs.append(output)
    return editor.call(aten.cat.default, outputs, x.axis) if frame else outputs[0], hidden


def _check_recurrent(editor: StreamEditor, node: Node, x: Chunk) -> None:
    if x.axis == 2:
        raise editor.refuse(
            "time is its axis of features, so it needs the whole sequence",
            "Check that `axis` is the input's axis of time.",
        )
    if arguments_of(node)["bidirectional"]:
        raise editor.refuse(
            "it is bidirectional, so it needs the whole sequence",
            "Train it with bidirectional=False. A convolution before it can look a little ahead.",
        )
    if any(user.args[1] and user.users for user in node.users):
        raise editor.refuse("its final state is read, and a stream has no end", "Use its output.")


RULES: dict[str, StreamRule] = {
    **dict.fromkeys(_RUNNING, _running),
    **dict.fromkeys(names("gru lstm rnn_relu rnn_tanh"), _recurrent),
}
