"""`rushlight.stream`: one walk over the graph, which gives each tensor its axis, rate and delay.

y = conv1d(pad(x, [2, 0]), w)    ->    seen = cat([b_history, x]);  y = conv1d(seen, w)
return y                               return seen[..., -2:], y
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.capture import Source, capture
from rushlight.errors import RushlightError, refusal
from rushlight.graph import functionalize, rebuild_signature
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.operators import name_of, outputs_of
from rushlight.graph.origins import origin_of
from rushlight.graph.quiet import quiet
from rushlight.graph.signature import destinations, inputs_of, set_outputs, user_inputs
from rushlight.graph.torch_internals import pytree
from rushlight.graph.values import set_value
from rushlight.streaming import recurrence, windows
from rushlight.streaming.frames import Chunks, by_frame, is_filled
from rushlight.streaming.stream_editor import Chunk, IndivisibleChunk, StreamEditor, aten

Axes = int | Sequence[int | None]
_RULES = {**windows.RULES, **recurrence.RULES}


def stream(
    source: Source, args: Any = (), *, axis: Axes = -1, chunk: int = 1
) -> tuple[ExportedProgram, Any]:
    """A stateful program that takes `chunk` frames a call, and the delay of each of its outputs.

    `args` are whole sequences. Feed the program successive chunks and drop the first `delay` frames
    of an output: the rest is the start of what `source` gives for the whole sequence. `axis` is the
    axis of time in each input that is as long there as the first. It may instead give an axis for
    each input, with None for one that has no time.
    """
    if isinstance(chunk, bool) or not isinstance(chunk, int) or chunk < 1:
        raise RushlightError(f"`chunk` must be a positive number of frames, and is {chunk!r}.")
    whole = capture(source, args)
    for written in destinations(whole).values():
        raise RushlightError(
            f"This model writes to `{inputs_of(whole)[written].target or written.name}`, so it "
            "keeps state already. Compile it as it is."
        )
    with quiet():
        try:
            return _stream(functionalize(whole), axis, chunk)
        except IndivisibleChunk as error:
            stride = _total_stride(whole, axis)
            problem = f"a chunk of {chunk} is no multiple of the network's total stride, {stride}."
            raise refusal(origin_of(error.node), problem, f"Use chunk={stride}.") from None


def _total_stride(whole: ExportedProgram, axis: Axes) -> int:
    stride = 1
    while True:
        try:
            _stream(functionalize(whole), axis, stride)
            return stride
        except IndivisibleChunk as error:
            stride *= error.factor


def _stream(program: ExportedProgram, axis: Axes, chunk: int) -> tuple[ExportedProgram, Any]:
    inputs = user_inputs(program)
    axes, editor = _axes_of_time(inputs, axis), StreamEditor(program)
    chunks: dict[Node, Chunk] = {}
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    # Rules read the whole sequence's shapes from the old nodes, so inputs get stand-ins for now.
    for node, along in axes.items():
        editor.node = next(iter(calls), editor.node)
        shape = [chunk if n == along else size for n, size in enumerate(node.meta["val"].shape)]
        chunks[node] = Chunk(editor.call(aten.new_empty.default, node, shape), along, chunk)
    for node in calls:
        editor.node = node
        if name_of(node).startswith("aten::_assert") and node.args[0] in chunks:
            program.graph.erase_node(node)
        elif not is_filled(node) and any(each in chunks for each in node.all_input_nodes):
            chunks[node] = _streamed(editor, node, chunks)

    editor.node = program.graph.output_node()
    given = (node for node in editor.node.all_input_nodes if node in chunks)
    ends = {node: editor.delayed(chunks[node], 0) for node in list(given)}
    outputs, writes = outputs_of(program.graph), destinations(program)
    delays = [ends[n].delay if n in ends else 0 for at, n in enumerate(outputs) if at not in writes]
    set_outputs(program.graph, [ends[each].node if each in ends else each for each in outputs])
    for old, new in chunks.items():  # `new_zeros` and its like still read a type from them
        old.replace_all_uses_with(new.node, is_filled)
    editor.finish()
    for node in axes:
        chunks[node].node.replace_all_uses_with(node)
        set_value(node, chunks[node].node.meta["val"])
    remove_dead_code(program.graph_module)
    _give_examples(program, inputs, axes)
    return rebuild_signature(program), pytree.tree_unflatten(delays, program.call_spec.out_spec)


def _streamed(editor: StreamEditor, node: Node, chunks: Chunks) -> Chunk:
    name, first, made = name_of(node), node.all_input_nodes[0], None
    if node.target is operator.getitem and name_of(first) in recurrence.RECURRENT:
        return chunks[first]
    if name == "aten::cat":
        made = windows.concatenated_padding(editor, node, chunks)
    elif rule := _RULES.get(name.removesuffix("_copy")):
        if [each for each in node.all_input_nodes if each in chunks] != [first]:
            raise editor.refuse("its weights or its first state change with time")
        made = rule(editor, node, chunks[first])
    return made or by_frame(editor, node, chunks)


def _axes_of_time(inputs: list[Node], axis: Axes) -> dict[Node, int]:
    shapes = {n: n.meta["val"].shape for n in inputs if isinstance(n.meta["val"], torch.Tensor)}
    if not shapes:
        raise RushlightError("The model takes no tensor, so there is nothing to stream.")

    def length(node: Node, along: Any) -> int | None:
        fits = isinstance(along, int) and -len(shapes[node]) <= along < len(shapes[node])
        return shapes[node][along] if fits else None

    def like_the_first(along: Any) -> list[int | None]:
        first = length(next(iter(shapes)), along)
        return [along if length(node, along) == first else None for node in shapes]

    given = axis if isinstance(axis, tuple | list) else like_the_first(axis)
    if len(given) != len(shapes) or all(along is None for along in given):
        raise RushlightError(f"`axis` must be one axis, or one for each of {len(shapes)} inputs.")
    chosen = {node: along for node, along in zip(shapes, given, strict=True) if along is not None}
    for node, along in chosen.items():
        if length(node, along) is None:
            raise RushlightError(f"`{node.name}` is {list(shapes[node])}, with no axis {along!r}.")
    if len({length(node, along) for node, along in chosen.items()}) > 1:
        raise RushlightError("The inputs that have an axis of time must be equally long.")
    return {node: along % len(shapes[node]) for node, along in chosen.items()}


def _give_examples(program: ExportedProgram, inputs: list[Node], axes: dict[Node, int]) -> None:
    if program.example_inputs:
        leaves, nesting = pytree.tree_flatten(program.example_inputs)
        for at, node in enumerate(inputs):
            if node in axes:
                frames = torch.arange(node.meta["val"].shape[axes[node]])
                leaves[at] = leaves[at].index_select(
                    axes[node], frames % leaves[at].shape[axes[node]]
                )
        program.example_inputs = pytree.tree_unflatten(leaves, nesting)
