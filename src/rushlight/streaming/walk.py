"""The walk over the graph, which gives each tensor that has time its axis, rate and delay."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch.fx import Node

from rushlight.graph.operators import is_pure, name_of
from rushlight.streaming import attention, padding, padding_patterns, recurrence, reshapes, windows
from rushlight.streaming.advice import merged_time, one_length, refusal_of
from rushlight.streaming.chunks import Chunk, Chunks, part_of, results_of, whole_shape
from rushlight.streaming.constants import ancestors
from rushlight.streaming.decompositions import decompose
from rushlight.streaming.frames import FrameAxes, call_on_frames, frame_axes
from rushlight.streaming.positions import source_chunk
from rushlight.streaming.stream_editor import StreamEditor, Unstreamable, aten

_RULES = {**padding.RULES, **windows.RULES, **recurrence.RULES, **reshapes.RULES}
_GroupRule = Callable[[StreamEditor, list[Node], Chunks], Chunk]
_GROUPS: list[tuple[Callable[[Node, Chunks], list[Node] | None], _GroupRule]] = [
    (attention.find_attention, attention.stream_attention),
    (padding_patterns.find_mirror, padding_patterns.stream_mirror),
    (padding_patterns.find_first_frames, padding_patterns.stream_first_frames),
]
"""How to find calls that spell out one operator, from the first of them, and how to stream them."""


class Walk:
    """Streams each call in the first way that applies: a rule, frame by frame, or decomposed."""

    def __init__(self, editor: StreamEditor, chunks: dict[Node, Chunk]) -> None:
        self.editor, self.chunks = editor, chunks
        self.replaced: list[Node] = []
        """The calls on the whole sequence that now have a streamed form."""
        self._groups: dict[Node, tuple[list[Node], _GroupRule]] = {}
        """For each call that streams only together with others, all of them and their rule."""

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            reads_time = any(each in self.chunks for each in node.all_input_nodes)
            if reads_time or node in self.chunks or node in self._groups:
                self.replaced.append(node)
            if node in self.chunks or name_of(node).startswith("aten::_assert"):
                continue
            if reads_time or node in self._groups:
                self._turn_to(node)
                results = self._streamed(node)
                self._turn_to(node)
                self.chunks |= {each: self._settled(node, each, x) for each, x in results.items()}
            self._refuse_use_of_length(node)

    def output(self, node: Node) -> Chunk | None:
        """What a call returns for this output of the model, if it has time."""
        editor, x = self.editor, self.chunks.get(node)
        if x is None and editor.longer.growth(node):
            x = self._beside(node, next(iter(self.chunks.values())), editor.pace.length)
            if x is None:
                raise one_length(editor, node, node)
        if x and x.outer > 1:
            raise merged_time(editor, x)
        editor.node = editor.anchor
        return x and editor.delayed(x, 0)

    def _turn_to(self, node: Node) -> None:
        editor = self.editor
        known = (each in self.chunks or each in editor.constants for each in node.all_input_nodes)
        editor.node, editor.knows_head = node, is_pure(node) and all(known)

    def _refuse_use_of_length(self, node: Node) -> None:
        for each in {node, *node.all_input_nodes} & self.chunks.keys():
            if (cut := self.editor.longer.cuts.get(each)) and padding.bounds(cut)[0]:
                raise padding.counted_from_the_end(self.editor, cut)
        if self.editor.longer.uses_the_length(node, self.editor.constants):
            raise self.editor.refuse(
                "it computes with the length of the sequence, and a stream has none",
                "Use a fixed number, or count the frames so far with torch.arange(1, length + 1).",
                node,
            )

    def _streamed(self, node: Node) -> dict[Node, Chunk]:
        editor, chunks = self.editor, self.chunks
        for find, rule in _GROUPS:
            if node not in self._groups and (steps := find(node, chunks)):
                self._groups |= dict.fromkeys(steps, (steps, rule))
        if node in self._groups:
            steps, rule = self._groups[node]
            return {node: rule(editor, steps, chunks)} if node is steps[-1] else {}
        if made := self._by_rule(node):
            return dict.fromkeys(results_of(node), made)
        if axes := frame_axes(editor, node, chunks):
            return self._by_frame(node, axes)
        return self._decomposed(node)

    def _by_rule(self, node: Node) -> Chunk | None:
        editor, chunks, name = self.editor, self.chunks, name_of(node).removesuffix("_copy")
        if name in padding.CONCATENATIONS:
            return padding.concatenated(editor, node, chunks)
        if name == attention.FUSED:
            return attention.fused_attention(editor, node, chunks)
        timed = [each for each in node.all_input_nodes if each in chunks]
        if name not in _RULES or timed != [node.args[0]] or node.target is aten.view.dtype:
            return None
        x = chunks[timed[0]]
        made = _RULES[name](editor, node, x)
        if made and x.outer > 1 and name not in reshapes.RULES:
            raise merged_time(editor, x)
        return made

    def _by_frame(self, node: Node, axes: FrameAxes) -> dict[Node, Chunk]:
        editor = self.editor
        operands = {n: self.chunks[n] for n in axes.operands if n in self.chunks}
        latest = max(operands, key=lambda each: operands[each].least_delay)
        like = replace(operands[latest], delay=editor.earliest(operands[latest].least_delay))
        length = whole_shape(latest)[like.axis]
        for each, axis in axes.operands.items():
            if each not in operands:
                x = self._beside(each, like, length)
                self._turn_to(node)
                if not x or (x.axis, x.frames, x.outer) != (axis, like.frames, like.outer):
                    raise one_length(editor, node, each)
                operands[each] = replace(x, surplus=like.surplus)
        return call_on_frames(editor, node, axes, operands)

    def _beside(self, node: Node, like: Chunk, length: int) -> Chunk | None:
        """Streams a tensor that does not come from the inputs' frames, in step with `like`."""
        editor, inner, consumer = self.editor, Walk(self.editor, {}), self.editor.node
        for each in ancestors(node):
            if any(operand in inner.chunks for operand in each.all_input_nodes):
                inner.visit([each])
            elif each not in inner.chunks:
                editor.node = consumer
                if x := source_chunk(editor, each, like, length):
                    inner.chunks[each] = x
        return inner.chunks.get(node)

    def _decomposed(self, node: Node) -> dict[Node, Chunk]:
        refusal = refusal_of(self.editor, node, self.chunks)
        if not (found := decompose(self.editor, node)):
            raise refusal
        calls, results = found
        try:
            self.visit(calls)
        except Unstreamable:
            raise refusal from None
        if not all(each in self.chunks for each in results.values()):
            raise refusal
        return {result: self.chunks[each] for result, each in results.items()}

    def _settled(self, node: Node, result: Node, x: Chunk) -> Chunk:
        """Gives the chunk its head, and holds back frames that a crop at the end may yet remove."""
        if x.delay < 0 and x.head is None and not x.mirror:
            if -x.delay > whole_shape(result)[x.axis]:
                raise self.editor.refuse("only padding reaches it", "Give a longer example.")
            operands = {
                each: known.whole_from_head(whole_shape(each)[known.axis])
                for each in node.all_input_nodes
                if (known := self.chunks.get(each))
            }
            whole = self.editor.constants.call(node, operands)
            x = replace(x, head=x.head_of(part_of(whole, node, result)))
        return self.editor.delayed(x, -x.surplus) if x.delay < -x.surplus else x
