"""Operators that carry a value from each frame to the next: running totals and recurrent layers."""

import operator
from dataclasses import replace
from itertools import pairwise

import torch
from torch.fx import Node

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.ir.state_format import ROUNDING_ERROR
from rushlight.streaming.frames import constant_chunk, whole_shape
from rushlight.streaming.stream_editor import Chunk, StreamEditor, aten
from rushlight.streaming.windows import StreamRule

_RUNNING = {"aten::cumsum": (0, aten.add.Tensor), "aten::cumprod": (1, aten.mul.Tensor)}


def _running(editor: StreamEditor, node: Node, x: Chunk) -> Chunk | None:
    if arguments_of(node)["dim"] % len(x.shape) != x.axis:
        return None
    neutral, combine = _RUNNING[name_of(node)]
    x = editor.padded(editor.delayed(x, 0), neutral)
    own = editor.again(x.node, x.axis, **node.kwargs)
    shape = [1 if axis == x.axis else size for axis, size in enumerate(x.shape)]
    total = editor.state("total", torch.full(shape, neutral, dtype=own.meta["val"].dtype))
    if combine is aten.add.Tensor and own.meta["val"].is_floating_point():
        made = _compensated_sum(editor, total, own, x)
    else:
        made = editor.call(combine, own, total)
    editor.write(total, editor.slice(made, x.axis, x.frames - 1, 1))
    return replace(x, node=made, fill=0.0)


def _compensated_sum(editor: StreamEditor, total: Node, sums: Node, x: Chunk) -> Node:
    """Kahan's method: what rounding takes from the total in one call is added back in the next."""
    like = total.meta["val"]
    error = editor.state(f"total{ROUNDING_ERROR}", torch.zeros(like.shape, dtype=like.dtype))
    owed = editor.call(aten.add.Tensor, sums, error)
    made = editor.call(aten.add.Tensor, owed, total)
    last_owed, last = (editor.slice(each, x.axis, x.frames - 1, 1) for each in (owed, made))
    lost = editor.call(aten.sub.Tensor, last_owed, editor.call(aten.sub.Tensor, last, total))
    editor.write(error, editor.call(aten.nan_to_num.default, lost, 0.0, 0.0, 0.0))
    return made


def _recurrent(editor: StreamEditor, node: Node, x: Chunk) -> Chunk:
    """Streams a recurrent layer's output. Its final state does not exist in a stream."""
    given, x = arguments_of(node), editor.delayed(x, 0)
    starts = nodes_in(given["hx"])
    if any(user.args[1] and user.users for user in node.users):
        raise editor.refuse("its final state is read, and a stream has no end", "Use its output.")

    def run(inputs: Node, hidden: list[Node]) -> list[Node]:
        made = editor.again(inputs, hidden if hidden[1:] else hidden[0], *node.args[2:])
        return [editor.call(operator.getitem, made, n) for n in range(1 + len(hidden))]

    if x.axis == 1 - given["batch_first"]:  # each frame is a sequence of its own
        return replace(
            x, node=run(x.node, [constant_chunk(editor, h, 1, x.frames) for h in starts])[0]
        )
    if x.axis == 2 or given["bidirectional"]:
        reason = "time is its axis of features" if x.axis == 2 else "it is bidirectional"
        raise editor.refuse(f"{reason}, so it needs the whole sequence")

    states = [
        editor.state(role, torch.zeros(whole_shape(h), dtype=h.meta["val"].dtype))
        for role, h in zip(("hidden", "cell"), starts, strict=False)
    ]
    # The sequence begins within one call. Up to that place, the state is put back to its start.
    call, frame = divmod(x.delay, x.frames)
    hidden, outputs = states, []
    for first, stop in pairwise(sorted({0, frame, x.frames})):
        if first == frame and (x.delay or not all("zeros" in name_of(h) for h in starts)):
            early = editor.call(aten.le.Scalar, editor.calls(call + 1), call)
            hidden = [
                editor.call(aten.where.self, early, *p) for p in zip(starts, hidden, strict=True)
            ]
        output, *hidden = run(editor.slice(x.node, x.axis, first, stop - first), hidden)
        outputs.append(output)
    for state, value in zip(states, hidden, strict=True):
        editor.write(state, value)
    return replace(x, node=editor.call(aten.cat.default, outputs, x.axis) if frame else outputs[0])


RECURRENT = {f"aten::{name}" for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")}
RULES: dict[str, StreamRule] = {
    **dict.fromkeys(_RUNNING, _running),
    **dict.fromkeys(RECURRENT, _recurrent),
}
