"""PyTorch's higher-order operators, as branches and loops of the IR."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.fx import GraphModule

from rushlight.frontend.context import LoweringContext
from rushlight.frontend.tensors import Unsupported, element_type, torch_dtype_of
from rushlight.ir.complex_values import Complex
from rushlight.ir.program import Value, types_of
from rushlight.ir.types import BOOL, INDEX, TensorType


def _flatten(context: LoweringContext, items: Sequence[Any]) -> list[Value]:
    """The IR values that carry these items into or out of a region."""
    values = []
    for item in context.tensors(list(items)):
        if isinstance(item, Complex):
            values += [item.real, item.imag]
        elif isinstance(item, Value):
            values.append(item)
        elif item is not None:
            values.append(context.b.constant(item, element_type(torch_dtype_of(item))))
    return values


def _unflatten(context: LoweringContext, values: Sequence[Value], like: Sequence[Any]) -> list[Any]:
    rest = iter(values)

    def take(item: Any) -> Value | Complex | None:
        if isinstance(item, Complex):
            return Complex(next(rest), next(rest))
        return None if item is None else next(rest)

    return [take(item) for item in context.tensors(list(like))]


def _predicate(context: LoweringContext, item: Any) -> Value:
    (value,) = _flatten(context, [item])
    return context.b.reshape(context.b.cast(value, BOOL), ())


def _cond(
    context: LoweringContext,
    predicate: Any,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Sequence[Any],
) -> list[Any]:
    given: list[list[Any]] = []

    def arm(module: GraphModule) -> list[Value]:
        given.append(context.run(module, operands))
        if len({types_of(_flatten(context, results)) for results in given}) > 1:
            raise Unsupported("has branches whose results differ in shape", "Pad them to agree.")
        return _flatten(context, given[-1])

    values = context.b.branch(
        _predicate(context, predicate), lambda: arm(then), lambda: arm(otherwise)
    )
    return _unflatten(context, values, given[0])


def _while_loop(
    context: LoweringContext,
    test: GraphModule,
    body: GraphModule,
    starts: Sequence[Any],
    captured: Sequence[Any] = (),
) -> list[Any]:
    b = context.b
    # Random numbers differ from trip to trip, so a method that draws any counts the trips.
    trips = [b.constant(0, INDEX)] if context.generator else []

    def run(module: GraphModule, carries: Sequence[Value]) -> list[Any]:
        with _in_trip(context, carries[-1]):
            return context.run(module, [*_unflatten(context, carries, starts), *captured])

    def step(*carries: Value) -> list[Value]:
        following = [b.apply("add", carries[-1], 1) for _ in trips]
        return [*_flatten(context, run(body, carries)), *following]

    values = b.loop(
        [*_flatten(context, starts), *trips],
        lambda *carries: _predicate(context, run(test, carries)[0]),
        step,
    )
    return _unflatten(context, values, starts)


def _in_trip(context: LoweringContext, trip: Value) -> AbstractContextManager[None]:
    return context.generator.in_trip(trip) if context.generator else nullcontext()


def _scan(
    context: LoweringContext,
    body: GraphModule,
    starts: Sequence[Any],
    sequences: Sequence[Any],
    captured: Sequence[Any] = (),
) -> list[Any]:
    """Each trip gathers its row of the sequences, and scatters its results into carried stacks."""
    b, rows, first = context.b, _flatten(context, sequences), _flatten(context, starts)
    trips, count = rows[0].shape[0], len(first)
    results: list[Any] = []

    def step(trip: Value, *carries: Value) -> list[Value]:
        row = _unflatten(context, [b.gather(x, 0, trip) for x in rows], sequences)
        with _in_trip(context, trip):
            results[:] = context.run(body, [*_unflatten(context, carries, starts), *row, *captured])
        return _flatten(context, results)

    def stacking_step(trip: Value, *carries: Value) -> list[Value]:
        values = step(trip, *carries[:count])
        pairs = zip(carries[count:], values[count:], strict=True)
        return [*values[:count], *(b.scatter(stack, 0, trip, y) for stack, y in pairs)]

    trial = b.region([TensorType(INDEX, ()), *types_of(first)], step)
    stacks = [b.full((trips, *y.shape), 0, y.dtype) for y in trial.results[count:]]
    return _unflatten(context, b.repeat(trips, [*first, *stacks], stacking_step), results)


def _map(
    context: LoweringContext, body: GraphModule, sequences: Sequence[Any], captured: Sequence[Any]
) -> list[Any]:
    return _scan(context, body, [], sequences, captured)


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
    "invoke_subgraph": lambda context, body, _, *operands: context.run(body, operands),
    "wrap_with_set_grad_enabled": lambda context, _, body, *operands: context.run(body, operands),
}
