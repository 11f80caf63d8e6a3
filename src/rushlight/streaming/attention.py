"""Attention whose mask shows each query a window of frames. The keys and values become history.

The mask is computed for the example, and must depend only on the distance from query to key. A
call then scores its own queries against the keys that any of them can see:

    keys      k2  k3  k4  k5        two frames of history, and two new
    q4         x   x   x   .
    q5         .   x   x   x
"""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.graph.signature import inputs_of, stored_tensor
from rushlight.streaming.chunks import Chunk, Chunks, whole_shape
from rushlight.streaming.frames import is_elementwise
from rushlight.streaming.padding import shifted
from rushlight.streaming.reshapes import RESHAPES
from rushlight.streaming.stream_editor import StreamEditor, aten, names

FUSED = "aten::scaled_dot_product_attention"
_PRODUCTS = names("baddbmm bmm einsum matmul mm")
_SOFTMAXES = names("softmax _softmax _safe_softmax")
_HIDDEN = -1e3
"""A score below this has no weight after a softmax. Masks use -1e4, -1e9 and others for -inf."""
_USE_A_WINDOW = (
    "Mask it to a window: with gap = t[:, None] - t and t = torch.arange(length), allow "
    "(gap >= 0) & (gap < size). Give an example that is longer than the window."
)


@dataclass(frozen=True)
class _Band:
    """The streamed operands of one attention, and the part of a matrix of scores that it uses."""

    queries: Chunk
    keys: Node
    values: Node
    past: int
    ahead: int
    distances: Node
    """For each query and key of a call, the key's place in that query's window."""
    hidden: Node
    """Whether the key is outside the window, or before the start of the sequence."""


def fused_attention(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk | None:
    """Streams `scaled_dot_product_attention`, if its keys are the frames of the sequence."""
    given = arguments_of(node)
    operands, mask = [given[key] for key in ("query", "key", "value")], given["attn_mask"]
    if not all(x in chunks and chunks[x].axis == len(whole_shape(x)) - 2 for x in operands):
        return None
    if mask is None:
        raise _unbounded(editor)
    _require_constant(editor, mask)
    table = editor.constants[mask]
    is_boolean = table.dtype is torch.bool
    band = _band(editor, operands, chunks, table if is_boolean else table > _HIDDEN)
    shown = _by_distance(editor, band, table, whole_shape(node)[-2])
    shown = editor.call(aten.masked_fill.Scalar, shown, band.hidden, False if is_boolean else -inf)
    rest = {key: value for key, value in node.kwargs.items() if key != "attn_mask"}
    made = editor.again(band.queries.node, band.keys, band.values, shown, *node.args[4:], **rest)
    return replace(band.queries, node=made, axis=len(whole_shape(node)) - 2)


def join_nan_guards(program: ExportedProgram) -> None:
    """Makes one call of the two with which exporters guard a softmax, so that it has one reader.

    where(isnan(weights), 0, weights)    ->    nan_to_num(weights)
    """
    specs = inputs_of(program)
    for node in program.graph.find_nodes(op="call_function", target=aten.where.self):
        test, fill, weights = node.args
        guards = name_of(weights) in _SOFTMAXES and name_of(test) == "aten::isnan"
        data = stored_tensor(program, specs[fill]) if guards and fill in specs else None
        if data is not None and test.args[0] is weights and data.numel() == 1 and data == 0:
            node.target, node.args = aten.nan_to_num.default, (weights,)


def find_attention(node: Node, chunks: Chunks) -> list[Node] | None:
    """The calls of `softmax(q @ k.T + mask) @ v` and its like, if this is their first product."""
    if name_of(node) not in _PRODUCTS or not _scores(node, chunks):
        return None
    steps = [node]
    while len(steps[-1].users) == 1:
        (step,) = steps[-1].users
        softmaxes = sum(name_of(each) in _SOFTMAXES for each in steps)
        if name_of(step) in _PRODUCTS:
            return [*steps, step] if softmaxes == 1 else None
        if _transposes(step):
            fits = all(name_of(user) in _PRODUCTS for user in step.users)
        elif name_of(step) in _SOFTMAXES:
            fits = arguments_of(step)["dim"] in (-1, len(whole_shape(step)) - 1)
        else:
            fits = is_elementwise(step) or name_of(step) in RESHAPES
        if not fits or whole_shape(step)[-2:] != whole_shape(node)[-2:]:
            return None
        steps.append(step)
    return None


def stream_attention(editor: StreamEditor, steps: list[Node], chunks: Chunks) -> Chunk:
    """Repeats the calls that `find_attention` found, on this call's band of scores."""
    first, *middle, last = steps
    order, weighing = _scores(first, chunks), _weighing(last, middle[-1], chunks)
    assert order
    if weighing is None:
        raise editor.refuse(
            "it does not weigh the frames of a sequence by the scores of attention",
            "Write it as weights @ values, or call F.scaled_dot_product_attention.",
        )
    (values, axis), factors, length = weighing, _factors(first), whole_shape(first)[-1]
    others = [n for n in first.all_input_nodes if n not in factors]
    others += [n for step in middle for n in step.all_input_nodes if n not in steps]
    for each in others:
        _require_constant(editor, each)
    zeros = {n: torch.zeros(whole_shape(n), dtype=n.meta["val"].dtype) for n in factors}
    for step in steps[:-1]:
        zeros[step] = editor.constants.call(step, zeros)
        if name_of(step) in _SOFTMAXES:
            scores, zeros[step] = zeros[step.all_input_nodes[0]], torch.zeros_like(zeros[step])
    if zeros[middle[-1]].any():
        raise editor.refuse(
            "after its softmax, it gives weight to the frames that its mask hides",
            "Leave weights of zero as they are, or change the scores before the mask.",
        )
    band = _band(editor, [*(factors[n] for n in order), values], chunks, scores > _HIDDEN)
    new = {
        each: _by_distance(editor, band, editor.constants[each], length)
        for each in others
        if max(whole_shape(each)[-2:], default=1) > 1
    }
    pair = band.queries.node, band.keys
    made = _product(editor, first, [pair[n] for n in order], new)
    for before, step in zip(steps, middle, strict=False):
        if name_of(step) in _SOFTMAXES:
            made = editor.call(aten.masked_fill.Scalar, made, band.hidden, -inf)
        if name_of(step) in RESHAPES:
            rows = editor.size(band.queries.frames)
            made = editor.call(aten.reshape.default, made, [*whole_shape(step)[:-2], rows, -1])
        else:
            made = _repeated(editor, step, step.args, new | {before: made})
    made = _repeated(editor, last, last.args, {middle[-1]: made, values: band.values})
    return replace(band.queries, node=made, axis=axis)


def _band(
    editor: StreamEditor, operands: list[Node], chunks: Chunks, visible: torch.Tensor
) -> _Band:
    queries, keys, values = (editor.delayed(chunks[x], chunks[x].delay) for x in operands)
    paces = {(whole_shape(x)[chunks[x].axis], chunks[x].frames, chunks[x].outer) for x in operands}
    length, frames, outer = paces.pop()
    if paces or outer > 1:
        raise editor.refuse(
            "its queries and keys are different sequences of frames",
            "Give them the same frames, and choose among those with the mask.",
        )
    visible = visible.expand(*visible.shape[:-2], length, length).reshape(-1, length, length)
    rows, columns = visible.any(0).nonzero().unbind(1)
    gaps = (rows - columns).unique()
    if not visible.any(-1).all():
        raise editor.refuse("its mask hides every frame from some query", _USE_A_WINDOW)
    past, ahead = int(gaps[-1]), -int(gaps[0])
    # A mask that shows every fifth frame may go on beyond the example, unless five more are hidden.
    if max(past, ahead) + max(gaps.diff().tolist(), default=1) >= length:
        raise _unbounded(editor)
    delay = editor.earliest(max(queries.delay, keys.delay + ahead, values.delay + ahead))
    span = past + ahead
    seen = {
        node: editor.window(shifted(editor, x, past, 0), delay, span)
        for node, x in {operands[1]: keys, operands[2]: values}.items()
    }

    def across(of_keys: Node, function: Any, of_queries: Node) -> Node:
        return editor.call(function, of_keys, editor.call(aten.unsqueeze.default, of_queries, 1))

    places = across(editor.steps(frames, span), aten.sub.Tensor, editor.steps(frames))
    distances = editor.call(aten.clamp.default, places, 0, span)
    # An invalid query keeps its whole window, so that its softmax stays finite.
    start = delay + past
    early = editor.call(aten.lt.Scalar, editor.positions(frames, start, span), start)
    is_valid = editor.call(aten.ge.Scalar, editor.positions(frames, delay), delay)
    early = across(early, aten.logical_and.default, is_valid)
    outside = editor.call(aten.ne.Tensor, places, distances)
    hidden = editor.call(aten.logical_or.default, early, outside)
    queries = replace(editor.delayed(queries, delay), head=None)
    return _Band(queries, seen[operands[1]], seen[operands[2]], past, ahead, distances, hidden)


def _by_distance(editor: StreamEditor, band: _Band, matrix: torch.Tensor, length: int) -> Node:
    """This call's part of a mask or a bias, from its one value for each distance."""
    matrix = matrix.expand(*matrix.shape[:-2], length, length)
    diagonals = [matrix.diagonal(n, -2, -1) for n in range(-band.past, band.ahead + 1)]
    if not all(bool((each == each[..., :1]).all()) for each in diagonals):
        raise editor.refuse(
            "its mask depends on where a frame is, and not only on how far it is from the query",
            _USE_A_WINDOW,
        )
    table = editor.constant("window", torch.stack([each[..., 0] for each in diagonals], -1))
    places = editor.call(aten._to_copy.default, band.distances, dtype=torch.int64)
    return editor.call(aten.index.Tensor, table, [*[None] * (matrix.ndim - 2), places])


def _unbounded(editor: StreamEditor) -> Exception:
    return editor.refuse("attention over time looks at the whole sequence", _USE_A_WINDOW)


def _require_constant(editor: StreamEditor, node: Node) -> None:
    if node not in editor.constants:
        raise editor.refuse("its mask or its bias depends on an input", _USE_A_WINDOW)


# ---- Products, whether written with `@` or with `einsum` ----


def _factors(node: Node) -> list[Node]:
    return nodes_in(node.args)[-2:]


def _labels(node: Node) -> list[str]:
    """The letters of the last axes of both factors and of the result. Empty if it is unusual."""
    equation = str(node.args[0]) if name_of(node) == "aten::einsum" else "ij,jk->ik"
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    terms = [term.removeprefix("...") for term in terms]
    return terms if len(terms) == 3 and "->" in equation and "." not in "".join(terms) else []


def _label_of_time(term: str, x: Chunk) -> str:
    place = x.axis - len(x.shape)
    return term[place] if -place <= len(term) else ""


def _scores(node: Node, chunks: Chunks) -> tuple[int, int] | None:
    """Which factors are the queries and the keys, if their frames are the result's last axes."""
    terms, factors = _labels(node), _factors(node)
    if not terms or not all(each in chunks for each in factors):
        return None
    rows, columns = (_label_of_time(t, chunks[n]) for t, n in zip(terms, factors, strict=False))
    if not rows or not columns or rows in terms[1] or columns in terms[0]:
        return None
    return {rows + columns: (0, 1), columns + rows: (1, 0)}.get(terms[2][-2:])


def _weighing(node: Node, weights: Node, chunks: Chunks) -> tuple[Node, int] | None:
    """The values and the result's axis of time, if the product sums their frames by the weights."""
    terms, factors = _labels(node), _factors(node)
    if not terms or len(nodes_in(node.args)) > 2:
        return None
    at = factors.index(weights)
    own, other, values = terms[at], terms[1 - at], factors[1 - at]
    if values not in chunks or len(own) < 2:
        return None
    rows, columns = (own[-1], own[-2]) if _transposes(weights) else (own[-2], own[-1])
    sums = _label_of_time(other, chunks[values]) == columns and columns not in terms[2]
    if not sums or rows not in terms[2] or rows in other:
        return None
    return values, len(whole_shape(node)) - len(terms[2]) + terms[2].index(rows)


def _transposes(node: Node) -> bool:
    """Whether the call swaps the last two axes, and no others."""
    if name_of(node) not in names("mT permute t transpose swapaxes"):
        return False
    function: Any = node.target
    sizes = list(range(2, 2 + len(whole_shape(node))))
    moved = function(torch.empty(sizes, device="meta"), *node.args[1:])
    return list(moved.shape) == [*sizes[:-2], sizes[-1], sizes[-2]]


def _product(editor: StreamEditor, node: Node, factors: list[Node], new: dict[Node, Node]) -> Node:
    is_einsum = name_of(node) == "aten::einsum"
    args = (node.args[0], factors) if is_einsum else (*node.args[:-2], *factors)
    return _repeated(editor, node, args, new)


def _repeated(editor: StreamEditor, node: Node, args: Any, new: dict[Node, Node]) -> Node:
    args, kwargs = map_arg((args, node.kwargs), lambda each: new.get(each, each))
    assert callable(node.target)
    return editor.call(node.target, *args, **kwargs)
