"""A recurrent layer whose first frame may fall anywhere in a call, because calls vary in size.

The layer must not see the invalid frames before that one. So each call moves its valid frames to
the front, and takes the next state from the output at the last of them:

    given  .  .  x0 x1    run on  x0 x1 x1 x1    which gives  h0 h1 .  .    result  .  .  h0 h1
"""

import operator
from collections.abc import Sequence

from torch.fx import Node

from rushlight.graph.operators import arguments_of
from rushlight.streaming.chunks import Chunk
from rushlight.streaming.stream_editor import StreamEditor, aten


def run_from_any_frame(
    editor: StreamEditor, node: Node, x: Chunk, starts: Sequence[Node], states: Sequence[Node]
) -> tuple[Node, list[Node]]:
    """The layer's output for this call, and its next states."""
    call, given, steps = editor.call, arguments_of(node), editor.steps(x.frames)
    passed = call(aten.mul.Tensor, editor.calls(x.delay // x.frames + 1), x.frames)
    early = call(aten.le.Scalar, passed, x.delay)
    states = [call(aten.where.self, early, *pair) for pair in zip(starts, states, strict=True)]
    invalid = call(aten.clamp.default, call(aten.rsub.Scalar, passed, x.delay), 0)
    wanted = call(aten.add.Tensor, steps, invalid)
    forth = call(aten.clamp.default, wanted, 0, editor.size(x.frames, -1))
    back = call(aten.clamp.default, call(aten.sub.Tensor, steps, invalid), 0)
    is_valid = call(aten.reshape.default, call(aten.eq.Tensor, wanted, forth), [-1, 1, 1])

    frames = call(aten.transpose.int, x.node, 0, 1) if x.axis else x.node
    frames, following = call(aten.index_select.default, frames, 0, forth), []
    count = len(given["params"]) // given["num_layers"]
    for layer in range(given["num_layers"]):
        weights = given["params"][layer * count : (layer + 1) * count]
        own = [call(aten.slice.Tensor, state, 0, layer, layer + 1) for state in states]
        settings = given["has_biases"], 1, 0.0, False, False, False
        made = editor.again(frames, own if own[1:] else own[0], weights, *settings)
        output = call(operator.getitem, made, 0)
        ends = [call(aten.index_select.default, output, 0, editor.last(back, 0, 1))]
        if own[1:]:
            before = editor.crop(call(aten.cat.default, [own[0], output]), 0, 0, 1)
            biases = weights[2:4] if given["has_biases"] else (None, None)
            parts = zip((frames, before), weights, biases, strict=False)
            gates = call(aten.add.Tensor, *(call(aten.linear.default, *part) for part in parts))
            ends.append(_last_cell(editor, own[1], gates, is_valid))
        frames = output
        following.append(ends)
    frames = call(aten.index_select.default, frames, 0, back)
    result = call(aten.transpose.int, frames, 0, 1) if x.axis else frames
    return result, [call(aten.cat.default, list(each)) for each in zip(*following, strict=True)]


def _last_cell(editor: StreamEditor, cell: Node, gates: Node, is_valid: Node) -> Node:
    """An LSTM does not output its cells. The last sums what is left of each frame's addition."""
    call, size = editor.call, cell.meta["val"].shape[-1]
    admit, keep, new = (call(aten.narrow.default, gates, 2, n * size, size) for n in range(3))
    added = call(aten.mul.Tensor, call(aten.sigmoid.default, admit), call(aten.tanh.default, new))
    added = call(aten.cat.default, [cell, call(aten.where.ScalarOther, is_valid, added, 0.0)])
    kept = call(aten.where.ScalarOther, is_valid, call(aten.sigmoid.default, keep), 1.0)
    kept = call(aten.cat.default, [kept, call(aten.ones_like.default, cell)])
    shares = call(aten.cumprod.default, call(aten.flip.default, kept, [0]), 0)
    left = call(aten.mul.Tensor, call(aten.flip.default, added, [0]), shares)
    return call(aten.sum.dim_IntList, left, [0], True)
