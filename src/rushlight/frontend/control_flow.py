"""PyTorch's higher-order operators, as branches and loops of the IR."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from rushlight.frontend.tensors import Complex, Unsupported, element_type, torch_dtype_of
from rushlight.ir.program import Value, types_of
from rushlight.ir.types import BOOL, INDEX, TensorType

if TYPE_CHECKING:
    from rushlight.frontend.interpreter import Interpreter


def _flatten(walker: "Interpreter", items: Sequence[Any]) -> list[Value]:
    """The values that cross a region's edge for these items."""
    values = []
    for item in walker.tensors(list(items)):
        if isinstance(item, Complex):
            values += [item.real, item.imag]
        elif isinstance(item, Value):
            values.append(item)
        elif item is not None:
            values.append(walker.b.constant(item, element_type(torch_dtype_of(item))))
    return values


def _unflatten(walker: "Interpreter", values: Sequence[Value], like: Sequence[Any]) -> list[Any]:
    rest = iter(values)

    def take(item: Any) -> Value | Complex | None:
        if isinstance(item, Complex):
            return Complex(next(rest), next(rest))
        return None if item is None else next(rest)

    return [take(item) for item in walker.tensors(list(like))]


def _predicate(walker: "Interpreter", item: Any) -> Value:
    (value,) = _flatten(walker, [item])
    return walker.b.reshape(walker.b.cast(value, BOOL), ())


def _cond(
    walker: "Interpreter",
    predicate: Any,
    then: GraphModule,
    otherwise: GraphModule,
    operands: Sequence[Any],
) -> list[Any]:
    given: list[list[Any]] = []

    def arm(module: GraphModule) -> list[Value]:
        given.append(walker.run(module, operands))
        if len({types_of(_flatten(walker, results)) for results in given}) > 1:
            raise Unsupported("has branches whose results differ in shape", "Pad them to agree.")
        return _flatten(walker, given[-1])

    values = walker.b.branch(
        _predicate(walker, predicate), lambda: arm(then), lambda: arm(otherwise)
    )
    return _unflatten(walker, values, given[0])


def _while_loop(
    walker: "Interpreter",
    test: GraphModule,
    body: GraphModule,
    starts: Sequence[Any],
    captured: Sequence[Any] = (),
) -> list[Any]:
    def run(module: GraphModule, carries: Sequence[Value]) -> list[Any]:
        return walker.run(module, [*_unflatten(walker, carries, starts), *captured])

    values = walker.b.loop(
        _flatten(walker, starts),
        lambda *carries: _predicate(walker, run(test, carries)[0]),
        lambda *carries: _flatten(walker, run(body, carries)),
    )
    return _unflatten(walker, values, starts)


def _scan(
    walker: "Interpreter",
    body: GraphModule,
    starts: Sequence[Any],
    sequences: Sequence[Any],
    captured: Sequence[Any] = (),
) -> list[Any]:
    """Each trip gathers its row of the sequences, and scatters its results into carried stacks."""
    b, rows, first = walker.b, _flatten(walker, sequences), _flatten(walker, starts)
    trips, count = rows[0].shape[0], len(first)
    results: list[Any] = []

    def step(trip: Value, *carries: Value) -> list[Value]:
        row = _unflatten(walker, [b.gather(x, 0, trip) for x in rows], sequences)
        results[:] = walker.run(body, [*_unflatten(walker, carries, starts), *row, *captured])
        return _flatten(walker, results)

    def stacking_step(trip: Value, *carries: Value) -> list[Value]:
        values = step(trip, *carries[:count])
        pairs = zip(carries[count:], values[count:], strict=True)
        return [*values[:count], *(b.scatter(stack, 0, trip, y) for stack, y in pairs)]

    rehearsal = b.region([TensorType(INDEX, ()), *types_of(first)], step)
    stacks = [b.full((trips, *y.shape), 0, y.dtype) for y in rehearsal.results[count:]]
    return _unflatten(walker, b.repeat(trips, [*first, *stacks], stacking_step), results)


def _map(
    walker: "Interpreter", body: GraphModule, sequences: Sequence[Any], captured: Sequence[Any]
) -> list[Any]:
    return _scan(walker, body, [], sequences, captured)


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "map_impl": _map,
    "scan": _scan,
    "while_loop": _while_loop,
    "invoke_subgraph": lambda walker, body, _, *operands: walker.run(body, operands),
    "wrap_with_set_grad_enabled": lambda walker, _, body, *operands: walker.run(body, operands),
}
