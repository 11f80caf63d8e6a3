"""`rushlight.stream`: checks its arguments, walks the graph, and makes the result a program.

y = conv1d(pad(x, [2, 0]), w)    ->    seen = cat([b_history, x]);  y = conv1d(seen, w)
return y                               return seen[..., -2:], y
"""

import operator
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ExportGraphSignature
from torch.fx import Node

from rushlight.capture import Source, capture, open_program
from rushlight.capture.sources import is_python
from rushlight.errors import RushlightError, refusal
from rushlight.graph import functionalize, rebuild_signature
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.operators import outputs_of
from rushlight.graph.origins import origin_of
from rushlight.graph.private_state import note_stream
from rushlight.graph.quiet import quiet
from rushlight.graph.signature import destinations, inputs_of, set_outputs, user_inputs
from rushlight.graph.ties import digest_of
from rushlight.graph.torch_internals import pytree, update_program
from rushlight.graph.values import set_value
from rushlight.streaming.attention import join_nan_guards
from rushlight.streaming.chunks import Chunk, whole_shape
from rushlight.streaming.decompositions import drop_templates
from rushlight.streaming.longer_trace import Longer, LongerTrace, Retraced
from rushlight.streaming.stream_editor import (
    IndivisibleChunk,
    Pace,
    StreamEditor,
    Unstreamable,
    aten,
)
from rushlight.streaming.varying_chunks import TRACED_UNITS, ChunkRange, chunk_range, make_symbolic
from rushlight.streaming.walk import Walk

Axes = int | Sequence[int | None]
_MORE_CHUNKS = (17, 5)
"""For the longer trace, since one more may leave `length // 2` as it is. Like one more, these
change whether the length is a multiple of some number."""
_FEW_FRAMES = 64


def stream(
    source: Source, args: Any = (), *, axis: Axes = -1, chunk: int | Dim = 1
) -> tuple[ExportedProgram, Any]:
    """Turns a model of whole sequences into a program that takes a chunk a call and keeps state.

    `source` is a module, a bound method or function, an exported program, or the path of a `.pt2`,
    `.onnx` or `.tflite` file. It is not changed.
    `args` are the arguments of one call on whole sequences. A program or a file needs none.
    `axis` is the axis of time, in the first tensor input and in each other that is as long there.
    It may instead be a tuple with an axis for each tensor input, and None for one that has no time.
    `chunk` is the number of frames in each call. If it is a `torch.export.Dim` with a `max`, or a
    multiple of one, each call may take any number of frames that it allows.

    Returns the program and the delay of each output in frames, nested as the outputs are. Feed the
    program successive chunks and drop the first `delay` frames of an output: the rest is the start
    of what `source` gives for the whole sequence.
    """
    sizes = chunk_range(chunk) if isinstance(chunk, Dim) else None
    unit = sizes.unit if sizes else chunk
    if isinstance(unit, bool) or not isinstance(unit, int) or unit < 1:
        raise RushlightError(
            "`chunk` must be a positive number of frames, or a range such as "
            f'torch.export.Dim("n", max=512), and is {chunk!r}.'
        )
    whole, longer = _traces(source, args, axis, unit)
    with quiet():
        try:
            return _stream(whole, longer, axis, unit, sizes)
        except IndivisibleChunk as error:
            stride = _total_stride(whole, axis)
            given = "a chunk of any size may be" if sizes else f"a chunk of {unit} is"
            problem = f"{given} no multiple of the network's total stride, {stride}."
            fix = f"Use chunk={sizes.with_unit(stride) if sizes else stride}."
            raise refusal(origin_of(error.node), problem, fix) from None


def _traces(source: Source, args: Any, axis: Axes, unit: int) -> tuple[ExportedProgram, Retraced]:
    """A program with dynamic shapes is traced as a module is, as far as its bounds allow."""
    source = open_program(source) if isinstance(source, str | os.PathLike) else source
    kwargs, is_exported = None, isinstance(source, ExportedProgram)
    if isinstance(source, ExportedProgram) and _is_dynamic(source) and source.example_inputs:
        args, kwargs = source.example_inputs
        source = source.module()
    whole = capture(source, args, kwargs)
    _check_whole(whole, axis)
    longer = _longer(source, whole, axis, unit)
    return whole, None if is_exported and isinstance(longer, RushlightError) else longer


def _is_dynamic(program: ExportedProgram) -> bool:
    return any(not isinstance(size, int) for x in user_inputs(program) for size in whole_shape(x))


def _check_whole(whole: ExportedProgram, axis: Axes) -> None:
    if _is_dynamic(whole):
        raise RushlightError(
            "This program has dynamic shapes and no example. Export the model for one whole "
            "sequence, and give `chunk` as a Dim."
        )
    for written in destinations(whole).values():
        if written not in user_inputs(whole) or written not in _axes_of_time(whole, axis):
            raise RushlightError(
                f"This model writes to `{inputs_of(whole)[written].target or written.name}`, so it "
                "keeps state already. Compile it as it is."
            )


def _longer(source: Source, whole: ExportedProgram, axis: Axes, unit: int) -> Retraced:
    """The model on an example with more frames. It may take only a few more, as a table does."""
    axes = _axes_of_time(whole, axis)
    if not is_python(source):
        return None
    length = _length(axes)

    def traced(chunks: int) -> Longer | RushlightError:
        try:
            with warnings.catch_warnings(action="ignore"):
                longer = capture(source, *_examples(whole, axes, length + chunks * unit))
        except RushlightError as error:
            return error
        with quiet():
            return Longer(_editable(longer), chunks)

    chunks = next((n for n in _MORE_CHUNKS if n * unit <= max(length, _FEW_FRAMES)), 1)
    longer = traced(chunks)
    return traced(1) if chunks > 1 and isinstance(longer, RushlightError) else longer


def _editable(whole: ExportedProgram) -> ExportedProgram:
    """A copy that leaves its inputs unchanged, though the model may use them as working memory."""
    program = drop_templates(functionalize(whole))
    signature, outputs = program.graph_signature, outputs_of(program.graph)
    kept = sorted(set(range(len(outputs))) - set(destinations(program)))
    set_outputs(program.graph, [outputs[at] for at in kept])
    specs = signature.input_specs, [signature.output_specs[at] for at in kept]
    update_program(program, graph_signature=ExportGraphSignature(*specs))
    join_nan_guards(program)
    remove_dead_code(program.graph_module)
    return program


def _total_stride(whole: ExportedProgram, axis: Axes) -> int:
    stride = 1
    while True:
        try:
            _stream(whole, None, axis, stride, None)
        except IndivisibleChunk as error:
            stride *= error.factor
            continue
        except Unstreamable:
            pass  # A call with the right chunk will report it.
        return stride


def _stream(
    whole: ExportedProgram,
    longer: Retraced,
    axis: Axes,
    unit: int,
    sizes: ChunkRange | None,
) -> tuple[ExportedProgram, Any]:
    program = _editable(whole)
    axes = _axes_of_time(program, axis)
    pace = Pace(_length(axes), unit, varies=sizes is not None)
    editor = StreamEditor(program, LongerTrace(program, longer), pace)
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    editor.node = editor.anchor = next(iter(calls), editor.anchor)
    walk = Walk(editor, _input_chunks(editor, axes))
    for node in calls:
        editor.anchor = node
        walk.visit([node])

    editor.node = editor.anchor = program.graph.output_node()
    ends = {node: x for node in editor.node.all_input_nodes if (x := walk.output(node))}
    outputs, writes = outputs_of(program.graph), destinations(program)
    delays = [ends[n].delay if n in ends else 0 for at, n in enumerate(outputs) if at not in writes]
    set_outputs(program.graph, [ends[each].node if each in ends else each for each in outputs])
    editor.finish()
    for node in reversed(walk.replaced):
        program.graph.erase_node(node)
    for node in axes:
        walk.chunks[node].node.replace_all_uses_with(node)
        set_value(node, walk.chunks[node].node.meta["val"])
    remove_dead_code(program.graph_module)
    if program.example_inputs:
        program.example_inputs = _examples(program, axes, sizes.example if sizes else unit)
    if sizes:
        make_symbolic(program, axes, sizes)
    # A history holds the same frames for any chunk, but a counter counts chunks.
    note_stream(
        program, {"network": digest_of(whole), "counted_frames": unit * editor.counts_calls}
    )
    return rebuild_signature(program), pytree.tree_unflatten(delays, program.call_spec.out_spec)


def _input_chunks(editor: StreamEditor, axes: Mapping[Node, int]) -> dict[Node, Chunk]:
    """Rules read the whole sequence's shapes from the old nodes, so inputs get stand-ins."""
    chunks, unit = {}, editor.pace.unit
    frames = unit * TRACED_UNITS if editor.pace.varies else unit
    for node, axis in axes.items():
        shape = [frames if n == axis else size for n, size in enumerate(whole_shape(node))]
        chunks[node] = Chunk(editor.call(aten.new_empty.default, node, shape), axis, unit)
    if editor.pace.varies:
        first = next(iter(chunks.values()))
        size = editor.call(aten.sym_size.int, first.node, first.axis)
        editor.units = editor.call(operator.floordiv, size, unit) if unit > 1 else size
    return chunks


def _axes_of_time(program: ExportedProgram, axis: Axes) -> dict[Node, int]:
    inputs = user_inputs(program)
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
    if not all(length(node, along) for node, along in chosen.items()):
        raise RushlightError("The example has no frames. Give a whole sequence.")
    return {node: along % len(shapes[node]) for node, along in chosen.items()}


def _length(axes: Mapping[Node, int]) -> int:
    return next(whole_shape(node)[axis] for node, axis in axes.items())


def _examples(program: ExportedProgram, axes: Mapping[Node, int], frames: int) -> Any:
    """The program's example arguments, cut or repeated to this many frames."""
    leaves, nesting = pytree.tree_flatten(program.example_inputs)
    for at, node in enumerate(user_inputs(program)):
        if node in axes:
            places = torch.arange(frames) % leaves[at].shape[axes[node]]
            leaves[at] = leaves[at].index_select(axes[node], places)
    return pytree.tree_unflatten(leaves, nesting)
