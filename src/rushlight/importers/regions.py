"""Branches and loops, as PyTorch's higher-order operators. One whose test is constant folds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight.graph.torch_internals import higher_order
from rushlight.importers.interpreter import Subgraph
from rushlight.importers.values import Sizes, Tensor, Value, is_constant, number

Body = Callable[[list[Tensor], list[Tensor]], Sequence[Value]]
"""Takes what a region is given on this trip, and its captures."""


def fresh(value: Value) -> Tensor:
    """A contiguous copy. A region's operands and results must be traced, and must not be views."""
    tensor = value.as_tensor() if isinstance(value, Sizes) else value
    return tensor.clone(memory_format=torch.contiguous_format)


def _call(
    operator: Any, arguments: Callable[..., Any], count: int, captures: Sequence[Tensor]
) -> Any:
    """`arguments` takes a function that makes a region of a `Body`, and the captures as operands.

    A region takes `count` values ahead of its captures.
    """
    distinct = list({id(each): each for each in captures}.values())
    places = [[id(each) for each in distinct].index(id(capture)) for capture in captures]

    def region(body: Body) -> Callable[..., Any]:
        def function(*given: Tensor) -> tuple[Tensor, ...]:
            results = body(list(given[:count]), [given[count + place] for place in places])
            return tuple(map(fresh, results))

        return function

    return list(operator(*arguments(region, tuple(distinct))))


def branch(
    predicate: Tensor, arms: Sequence[Subgraph], inputs: Sequence[Value] = ()
) -> list[Value]:
    """The first arm runs if the predicate is true, and otherwise the second."""
    if is_constant(predicate):
        return arms[0 if number(predicate, "its condition") else 1](*inputs)
    given, (then, otherwise) = list(map(fresh, inputs)), arms
    first, second = len(given), len(given) + len(then.captures)
    bodies: list[Body] = [
        lambda _, held: then(*held[:first], captures=held[first:second]),
        lambda _, held: otherwise(*held[:first], captures=held[second:]),
    ]

    def arguments(region: Callable[[Body], Any], captures: Any) -> tuple[Any, ...]:
        return predicate.reshape(()).bool(), *map(region, bodies), captures

    return list(
        _call(higher_order.cond, arguments, 0, [*given, *then.captures, *otherwise.captures])
    )


def loop(
    test: Body, body: Body, starts: Sequence[Value], captures: Sequence[Tensor]
) -> list[Tensor]:
    """Runs `body` on the carries for as long as the one result of `test` is true."""

    def arguments(region: Callable[[Body], Any], operands: Any) -> tuple[Any, ...]:
        asked = region(test)
        return (
            lambda *given: asked(*given)[0].reshape(()),
            region(body),
            tuple(map(fresh, starts)),
            operands,
        )

    return list(_call(higher_order.while_loop, arguments, len(starts), captures))


def scan(
    body: Body, starts: Sequence[Value], sequences: Sequence[Tensor], captures: Sequence[Tensor]
) -> list[Tensor]:
    """`body` takes the carries and a row of each sequence. It gives carries, and rows to stack."""

    def arguments(region: Callable[[Body], Any], operands: Any) -> tuple[Any, ...]:
        return region(body), list(map(fresh, starts)), list(map(fresh, sequences)), operands

    return list(_call(higher_order.scan, arguments, len(starts) + len(sequences), captures))
