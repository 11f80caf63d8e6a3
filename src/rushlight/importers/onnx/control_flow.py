"""Branches and loops."""

from collections.abc import Sequence
from typing import Any

import torch

from rushlight.importers import regions
from rushlight.importers.interpreter import Subgraph
from rushlight.importers.onnx.table import rule
from rushlight.importers.values import Refused, Sizes, Tensor, Value, constant, is_constant, number

Tensors = list[Tensor]
_MOST_STACKED = 1 << 24


@rule("If", folds=False)
def _if(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    return regions.branch(condition, (then_branch, else_branch))


def _always_goes_on(body: Subgraph) -> bool:
    """Whether the body hands on the condition that it was given, or a constant true."""
    graph, (name, *_) = body.graph, body.graph.outputs
    for node in reversed(graph.nodes):
        name = node.inputs[0] if node.operator == "Identity" and name in node.outputs else name
    if name in graph.constants:
        return bool(graph.constants[name].all())
    if is_constant(outer := body.scope.get(name)) and outer is not None:
        return bool(number(outer, "its condition"))
    return name == graph.inputs[1].name


@rule("Loop", sizes=[0], folds=False)
def _loop(
    limit: Value | None, condition: Tensor | None, *starts: Tensor, body: Subgraph
) -> Sequence[Value]:
    condition = constant(True) if condition is None else condition
    stacks = len(body.graph.outputs) - 1 - len(starts)
    is_known = limit is not None and (isinstance(limit, Sizes) or is_constant(limit))
    most = number(limit, "its count") if limit is not None and is_known else None
    if is_constant(condition):
        is_skipped = not number(condition, "its condition") or (type(most) is int and most <= 0)
        if is_skipped and not stacks:
            return starts
        if not is_skipped and most is not None and _always_goes_on(body) and stacks:
            return _counted(most, starts, body)
    if stacks and (type(most) is not int or most > _MOST_STACKED):
        raise Refused("gives a row for each trip, so it needs a constant limit on its trips")
    limits = [] if limit is None else [regions.fresh(limit).reshape(())]
    first = [constant(0, int), condition.reshape(()), *starts]
    # Tracing one trip for nothing shows the shapes of the rows. No trace of it stays.
    rows = body(*map(regions.fresh, first))[1 + len(starts) :] if stacks else []
    empty = [row.new_zeros(max(most or 0, 1), *row.shape) for row in map(regions.fresh, rows)]

    def test(carries: Tensors, held: Tensors) -> Tensors:
        return [carries[1] & (carries[0] < held[0]) if limits else carries[1]]

    def step(carries: Tensors, held: Tensors) -> Tensors:
        trip, given, stacked = carries[0], carries[: len(first)], carries[len(first) :]
        goes_on, *made = map(regions.fresh, body(*given, captures=held[len(limits) :]))
        pairs = zip(stacked, made[len(starts) :], strict=True)
        written = (stack.index_copy(0, trip[None], row[None]) for stack, row in pairs)
        return [trip + 1, goes_on.reshape(()), *made[: len(starts)], *written]

    trips, _, *last = regions.loop(test, step, [*first, *empty], [*limits, *body.captures])
    if not stacks:
        return last
    count: Any = trips.item()
    torch._check(count >= 0)
    torch._check(count <= empty[0].shape[0])
    return [*last[: len(starts)], *(stack.narrow(0, 0, count) for stack in last[len(starts) :])]


def _counted(trips: int, starts: Sequence[Tensor], body: Subgraph) -> Tensors:
    def step(given: Tensors, held: Tensors) -> Sequence[Value]:
        *carries, trip = given
        return body(trip, constant(True), *carries, captures=held)[1:]

    return regions.scan(step, starts, [torch.arange(trips)], body.captures)


@rule("Scan", folds=False)
def _scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Tensors:
    count = len(inputs) - num_scan_inputs

    def setting(values: Sequence[int], number: int) -> int:
        return values[number] if values else 0

    sequences = [x.movedim(setting(scan_input_axes, n), 0) for n, x in enumerate(inputs[count:])]
    sequences = [
        x.flip(0) if setting(scan_input_directions, n) else x for n, x in enumerate(sequences)
    ]
    made = regions.scan(
        lambda given, held: body(*given, captures=held), inputs[:count], sequences, body.captures
    )
    stacks = [
        y.flip(0) if setting(scan_output_directions, n) else y for n, y in enumerate(made[count:])
    ]
    return [
        *made[:count],
        *(y.movedim(0, setting(scan_output_axes, n)) for n, y in enumerate(stacks)),
    ]
