"""Loop nests: as few loops as the indices allow, split where a condition changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from rushlight.c.index.expression import (
    ZERO,
    Division,
    Index,
    Node,
    Variable,
    When,
    substitute,
    walk,
)
from rushlight.c.kernels.kernel_builder import Bounds, KernelBuilder

_MOST_CUTS = 4

Nodes = tuple[Any, ...]
"""Indices and expressions, each of which keeps its kind and its position."""
OpenLoop = Callable[[Variable, int, Bounds], AbstractContextManager[Index]]
"""Opens one loop of a nest, from its variable, its step and its bounds."""


@dataclass(frozen=True)
class Lanes:
    """The first `count` lanes of a vector hold the variable's value and the next ones."""

    variable: Variable
    count: int


def nest(
    b: KernelBuilder,
    variables: Sequence[Variable],
    nodes: Nodes,
    loop: OpenLoop,
    vectorises: Callable[[Nodes, Variable], bool] = lambda nodes, variable: False,
) -> Iterator[tuple[Nodes, Lanes | None]]:
    """Opens loops over the variables, in order, and yields wherever their body belongs.

    It yields the nodes in terms of the new loops, and the lanes if the last loop is vectorised.
    """
    width = b.target.lanes

    def loops(variables: Sequence[Variable], nodes: Nodes) -> Iterator[tuple[Nodes, Lanes | None]]:
        if not variables:
            yield nodes, None
            return
        whole, *inner = variables
        for start, stop in pairwise([whole.start, *_cuts(whole, nodes), whole.stop]):
            variable = whole if stop - start == whole.extent else b.variable(start, stop)
            part = nodes if variable is whole else _substituted(nodes, {whole: variable.index})
            limit = b.stop_of(whole)
            if inner or width == 1 or variable.extent == 1 or not vectorises(part, variable):
                with loop(variable, 1, (ZERO + start, _until(b, limit, stop))):
                    yield from loops(inner, part)
                continue
            tail = stop - variable.extent % width
            for first, last in ((start, tail), (tail, stop)):
                if first < last:
                    with loop(variable, width, (ZERO + first, _until(b, limit, last))):
                        yield part, Lanes(variable, min(last - first, width))

    nodes = _substituted(nodes, {v: v.index for v in variables if v.extent == 1})
    variables, nodes = _merged(b, *_split(b, [v for v in variables if v.extent != 1], nodes))
    if all(variable.extent for variable in variables):
        yield from loops(variables, nodes)


def _until(b: KernelBuilder, limit: Index, stop: int) -> Index:
    return b.at_most(limit, stop) if limit.terms else ZERO + min(limit.offset, stop)


def _substituted(nodes: Sequence[Node], replacements: dict[Variable, Index]) -> Nodes:
    return tuple(substitute(node, replacements) if replacements else node for node in nodes)


def _cuts(variable: Variable, nodes: Nodes) -> list[int]:
    """The values from which a condition on this variable comes out one way only."""
    cuts = set()
    for node in walk(*nodes):
        if isinstance(node, When) and (stride := node.index.stride(variable)):
            for rest in (node.index - variable.index * stride).bounds:
                cuts.add(-(rest // stride) if stride > 0 else rest // -stride + 1)
    inside = sorted(cut for cut in cuts if variable.start < cut < variable.stop)
    return inside if len(inside) <= _MOST_CUTS else []


def _split(
    b: KernelBuilder, variables: list[Variable], nodes: Nodes
) -> tuple[list[Variable], Nodes]:
    """Two loops in place of one whose counter would be divided."""
    for node in walk(*nodes):
        if not isinstance(node, Division) or node.operator == "wrap":
            continue
        for atom, factor in node.dividend.terms:
            if not isinstance(atom, Variable) or atom not in variables or atom.start:
                continue
            size, rest = divmod(node.divisor, factor)
            if not rest and 1 < size < atom.extent and not atom.extent % size:
                outer, inner = b.variable(0, atom.extent // size), b.variable(0, size)
                at = variables.index(atom)
                if atom in b.limits:
                    b.limits[outer] = (b.limits[atom] + size - 1) // size
                nodes = _substituted(nodes, {atom: outer.index * size + inner.index})
                return _split(b, [*variables[:at], outer, inner, *variables[at + 1 :]], nodes)
    return variables, nodes


def _merged(
    b: KernelBuilder, variables: list[Variable], nodes: Nodes
) -> tuple[list[Variable], Nodes]:
    """One loop in place of two that walk through every tensor as one would."""
    factors = [dict(node.terms) for node in walk(*nodes) if isinstance(node, Index)]
    for at, (outer, inner) in enumerate(pairwise(variables)):
        walks_on = (each.get(outer, 0) == each.get(inner, 0) * inner.extent for each in factors)
        if inner not in b.limits and all(walks_on):
            both = b.variable(0, outer.extent * inner.extent)
            if outer in b.limits:
                b.limits[both] = b.limits[outer] * inner.extent
            nodes = _substituted(nodes, {outer: ZERO, inner: both.index})
            return _merged(b, [*variables[:at], both, *variables[at + 2 :]], nodes)
    return variables, nodes
