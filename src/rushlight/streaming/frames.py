"""Operators that act on each frame alone. They need no rule: an experiment recognises them.

The operator runs on a few random frames together, and then on pieces of them. If the pieces'
results join up to the first, along some axis, then that axis is time in the result.
"""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.graph.operators import arguments_of, is_pure, name_of, overload_of
from rushlight.streaming.chunks import Chunk, Chunks, part_of, results_of, whole_shape
from rushlight.streaming.stream_editor import StreamEditor, aten, names

_ELEMENTWISE = names(
    "alias clone contiguous copy detach dropout empty_like masked_fill to _to_copy where"
)
"""Like those that torch tags as pointwise."""
_BY_POSITION = names("tril triu")
"""These look at an element's place, though perhaps only beyond the frames of the experiment."""
_PIECES = (1, 4, 2, 1, 3)
_MOST_EXPERIMENTS = 32


@dataclass(frozen=True)
class FrameAxes:
    """Where time lies in a call that acts on each frame alone."""

    operands: Mapping[Node, int]
    results: Mapping[Node, tuple[int, int]]
    """The axis of each result, and how many frames it has for each one of the operands."""


def is_elementwise(node: Node) -> bool:
    overload = overload_of(node)
    return bool(
        overload and (torch.Tag.pointwise in overload.tags or name_of(node) in _ELEMENTWISE)
    )


def frame_axes(editor: StreamEditor, node: Node, chunks: Chunks) -> FrameAxes | None:
    """The axes of time, if the call acts on each frame alone.

    Operands that do not come from the stream, such as positions, may have that axis too.
    """
    timed = {each: chunks[each].axis for each in node.all_input_nodes if each in chunks}
    paces = {(whole_shape(n)[at], chunks[n].frames, chunks[n].outer) for n, at in timed.items()}
    if len(paces) > 1:
        return None
    if is_elementwise(node):
        return _broadcast_axes(editor, node, timed)
    if not (overload_of(node) and is_pure(node)) or name_of(node) in _BY_POSITION:
        return None
    length, _, outer = paces.pop()
    for operands in islice(_choices(editor, node, timed, length), _MOST_EXPERIMENTS):
        results = _experiment(editor, node, operands, length)
        if results and (outer == 1 or all(factor == 1 for _, factor in results.values())):
            return FrameAxes(operands, results)
    return None


def call_on_frames(
    editor: StreamEditor, node: Node, axes: FrameAxes, operands: Chunks
) -> dict[Node, Chunk]:
    """Repeats the call on chunks, after delaying the operands to the largest of their delays."""
    x, *others = sorted(operands.values(), key=lambda x: x.surplus)
    keeps_rate = all(factor == 1 for _, factor in axes.results.values())
    if x.mirror and keeps_rate and all(each.mirror == x.mirror for each in others):
        # Copying frames can wait until after the call.
        delay, mirror = max(each.delay for each in operands.values()), x.mirror
        bare = {each: x.without_mirror(mirror.width) for each, x in operands.items()}
        new = {each: editor.window(x, delay + mirror.width) for each, x in bare.items()}
    else:
        delay, mirror = editor.earliest(max(x.least_delay for x in operands.values())), None
        new = {each: editor.delayed(x, delay).node for each, x in operands.items()}
    if name_of(node) == "aten::view_as_complex":  # History may have changed the layout.
        new = {each: editor.call(aten.contiguous.default, x) for each, x in new.items()}
    args, kwargs = map_arg((node.args, node.kwargs), lambda each: new.get(each, each))
    made, results = editor.again(*args, **kwargs), {}
    for result, (axis, factor) in axes.results.items():
        part = made if result is node else editor.call(operator.getitem, made, result.args[1])
        scaled = Chunk(part, axis, x.frames * factor, delay * factor, x.surplus * factor)
        results[result] = replace(scaled, mirror=mirror, outer=x.outer, merged_by=x.merged_by)
    return results


def _broadcast_axes(editor: StreamEditor, node: Node, timed: dict[Node, int]) -> FrameAxes | None:
    places = {axis - len(whole_shape(each)) for each, axis in timed.items()}
    place, first = min(places), next(iter(timed))
    if len(places) > 1 or whole_shape(node)[place] != whole_shape(first)[place]:
        return None
    operands = dict(timed)
    for each in node.all_input_nodes:
        shape = whole_shape(each)
        axis = len(shape) + place
        if axis >= 0 and (shape[axis] > 1 or axis in (editor.longer.growth(each) or ())):
            operands[each] = axis
    axis = len(whole_shape(node)) + place
    if set(editor.longer.growth(node) or ()) - {axis}:
        return None
    return FrameAxes(operands, dict.fromkeys(results_of(node), (axis, 1)))


def _choices(
    editor: StreamEditor, node: Node, timed: dict[Node, int], length: int
) -> Iterator[dict[Node, int]]:
    """Each way to give the other operands an axis of time, or none."""
    options: list[list[dict[Node, int]]] = [
        [{}] * (not editor.longer.growth(each))
        + [{each: axis} for axis in editor.longer.axes_like_time(each, length)]
        for each in reversed(node.all_input_nodes)
        if each not in timed
    ]
    for choice in product(*options):
        yield timed | {each: axis for option in choice for each, axis in option.items()}


def _experiment(
    editor: StreamEditor, node: Node, operands: dict[Node, int], length: int
) -> dict[Node, tuple[int, int]] | None:
    generator = torch.Generator().manual_seed(0)
    values = {
        each: _random(each, operands.get(each), generator)
        for each in node.all_input_nodes
        if each in operands or each not in editor.constants
    }
    split = {each: values[each].split(_PIECES, axis) for each, axis in operands.items()}
    pieces = [
        {each: parts[n].contiguous() for each, parts in split.items()} for n in range(len(_PIECES))
    ]
    try:
        runs = [editor.constants.call(node, values | given) for given in ({}, *pieces)]
    except Exception:  # an operator may reject the new shapes in any way
        return None
    results = {}
    for result in results_of(node):
        together, *apart = (part_of(run, node, result) for run in runs)
        found = _joining_axis(together, apart) if isinstance(together, torch.Tensor) else None
        if found is None:
            return None
        (axis, factor), shape = found, list(together.shape)
        shape[axis] = length * factor
        if shape != whole_shape(result) or (factor == 1 and _is_along(node, operands, shape)):
            return None
        results[result] = found
    return results


def _is_along(node: Node, operands: dict[Node, int], shape: list[int]) -> bool:
    """Whether the call's `dim` is time. On random data, it might act as if it were not."""
    given, first = arguments_of(node).get("dim"), node.all_input_nodes[0]
    listed = [given] if isinstance(given, int) else given or ()
    same_rank = len(shape) == len(whole_shape(first))
    return same_rank and operands.get(first) in [each % len(shape) for each in listed]


def _random(node: Node, axis: int | None, generator: torch.Generator) -> Any:
    """A random operand. Integers are 0 or 1, to serve as indices, and frames differ in scale."""
    like, shape = node.meta.get("val"), whole_shape(node)
    if not isinstance(like, torch.Tensor):
        return 1
    if axis is not None:
        shape[axis] = sum(_PIECES)
    if not (like.is_floating_point() or like.is_complex()):
        return torch.randint(2, shape, generator=generator).to(like.dtype)
    scales = [size if at == axis else 1 for at, size in enumerate(shape)]
    noise = torch.randn(shape, generator=generator, dtype=like.dtype)
    return noise * (0.25 + 2 * torch.rand(scales, generator=generator)).to(like.dtype)


def _joining_axis(together: torch.Tensor, apart: list[torch.Tensor]) -> tuple[int, int] | None:
    """The axis along which the pieces make up the whole, and its length for one frame."""
    for axis, size in enumerate(together.shape):
        factor, shape = size // sum(_PIECES), together.shape
        shapes = [(*shape[:axis], factor * n, *shape[axis + 1 :]) for n in _PIECES]
        if factor and size % sum(_PIECES) == 0 and [each.shape for each in apart] == shapes:
            return (axis, factor) if _agree(torch.cat(apart, axis), together) else None
    return None


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Sums may round differently in batches of different sizes."""
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    sizes = second.abs()[second.isfinite()]
    if not sizes.numel():
        return not first.numel()
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * float(sizes.max())
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)
