"""Chooses a layout for the whole graph, by moving transposes forwards until they cancel.

    %1 = transpose %conv permutation=(0, 2, 1)
    %2 = tanh %1                                    ->    %1 = tanh %conv
    %3 = transpose %2 permutation=(0, 2, 1)

State on its way to a convolution is stored in the layout that the convolution reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, State, Value
from rushlight.ir.rewrite import Rewriter, Users, users_in
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import Shape, inverse, reorders

_SEARCH_DEPTH = 6


def choose_layouts(program: Program) -> Program:
    users = users_in(program)
    orders = [
        _wanted_order([method.states[number] for method in program.methods], users)
        for number in range(len(program.states))
    ]
    rewriter = Rewriter(_sink)
    return rewriter.program(
        program,
        list(map(_permuted, program.states, orders)),
        pack=lambda buffers: list(map(rewriter.b.transpose, buffers, orders)),
        unpack=lambda stored: list(map(rewriter.b.transpose, stored, map(inverse, orders))),
    )


def _permuted(state: State, order: Shape) -> State:
    permutation = tuple(state.format.permutation[axis] for axis in order)
    return State(replace(state.format, permutation=permutation), state.initial.transpose(order))


def _wanted_order(values: Sequence[Value], users: Users) -> Shape:
    """The permutation that a state undergoes on its way to a convolution or pool, if any."""
    rank = values[0].rank
    for _ in range(_SEARCH_DEPTH):
        readers = dict.fromkeys(user for value in values for user in users.get(value, ()) if user)
        for reader in readers:
            if isinstance(reader.kind, kinds.Transpose) and any(
                user and isinstance(user.kind, kinds.Convolution | kinds.Pool)
                for user in users.get(reader.result, ())
            ):
                return reader.kind.permutation
        values = [
            r.result for r in readers if has_trait(r.kind, Trait.ALONG_AXIS | Trait.POINTWISE)
        ]
    return tuple(range(rank))


def _sink(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    """Moves a transpose of the operands past the operation, to its result."""
    kind: Any = operation.kind
    deciding = operands if has_trait(kind, Trait.JOIN | Trait.POINTWISE) else operands[:1]
    found = [(v, v.kind.permutation) for v in deciding if isinstance(v.kind, kinds.Transpose)]
    if not found:
        return None
    x, order = max(found, key=lambda pair: reorders(pair[1], pair[0].operands[0].shape))
    if isinstance(kind, kinds.Reshape):
        return _reshape(b, x.operands[0], order, kind.shape)

    laid_out = range(len(operands))
    if has_trait(kind, Trait.ALONG_AXIS):
        kind = replace(kind, axis=order[kind.axis])
    elif isinstance(kind, kinds.Gather | kinds.Scatter) and operands[1].rank == 1:
        kind, laid_out = replace(kind, axis=order[kind.axis]), range(0, 3, 2)
    elif isinstance(kind, kinds.Reduce):
        kind = replace(kind, axes=tuple(sorted(order[axis] for axis in kind.axes)))
    elif isinstance(kind, kinds.Broadcast):
        kind = kinds.Broadcast(tuple(kind.shape[axis] for axis in inverse(order)))
    elif not has_trait(kind, Trait.POINTWISE):
        return None
    stored = [
        b.transpose(v, inverse(order)) if n in laid_out else v for n, v in enumerate(operands)
    ]
    return b.transpose(b.emit(kind, *stored), order)


def _reshape(b: Builder, stored: Value, order: Shape, shape: Shape) -> Value | None:
    """Moves a transpose past a reshape, if the axes that merge are adjacent in memory."""
    if not reorders(order, stored.shape):
        return b.reshape(stored, shape)
    long = [axis for axis in range(stored.rank) if stored.shape[axis] != 1]
    old = [axis for axis in order if stored.shape[axis] != 1]
    new = [axis for axis in range(len(shape)) if shape[axis] != 1]
    groups: dict[int, list[int]] = {}
    while old:
        merged, made = [old.pop(0)], [new.pop(0)]
        while more := prod(shape[a] for a in made) - prod(stored.shape[a] for a in merged):
            if more > 0:
                merged.append(old.pop(0))
            else:
                made.append(new.pop(0))
        first = long.index(merged[0])
        if merged != long[first : first + len(merged)]:
            return None
        groups[first] = made
    axes = [axis for axis in range(len(shape)) if shape[axis] == 1]
    axes += [axis for first in sorted(groups) for axis in groups[first]]
    return b.transpose(b.reshape(stored, [shape[axis] for axis in axes]), inverse(tuple(axes)))
