"""Runs a functional program over successive calls, showing the value of each node to a hook."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from rushlight.errors import RushlightError
from rushlight.graph.operators import attribute_of
from rushlight.graph.quiet import first_line
from rushlight.graph.signature import destinations, inputs_of, stored_tensor, user_inputs
from rushlight.graph.torch_internals import higher_order, pytree
from rushlight.graph.values import describe_value

NodeHook = Callable[[Node, Callable[..., Any], Any, Any], Any]
"""Takes a node, and the function and arguments that compute it. Returns its value."""
ReadHook = Callable[[Node, Node, Any], Any]
"""Takes a node, one of its operands, and that operand's value. Returns what the node gets."""

_MOST_TRIPS = 100_000


class EndlessLoop(RushlightError):
    """Rounding can swallow the steps by which a loop nears its end."""

    def __init__(self, loop: Node) -> None:
        super().__init__(f"A loop of the model has not ended after {_MOST_TRIPS:,} trips.")
        self.loop = loop


def as_calls(calls: Any) -> list[tuple[Any, ...]]:
    """Each call as a tuple of arguments."""
    if isinstance(calls, torch.Tensor | np.ndarray | str | dict) or not isinstance(calls, Iterable):
        raise RushlightError(
            f"`calls` must be a list of argument tuples, such as [(x0,), (x1,)], "
            f"and is a {type(calls).__name__}."
        )
    found = [tuple(call) if isinstance(call, tuple | list) else (call,) for call in calls]
    if not found:
        raise RushlightError("`calls` is empty. Give the arguments of some typical calls.")
    return found


def flat_inputs(program: ExportedProgram, calls: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """For each call, the values of the program's inputs, checked against what it was traced on."""
    nodes = user_inputs(program)
    found = []
    for number, call in enumerate(calls):
        leaves = pytree.tree_leaves(call)
        if len(leaves) != len(nodes):
            raise RushlightError(
                f"Call {number} has {len(leaves)} values, and the model takes {len(nodes)}."
            )
        found.append([_fitted(number, *pair) for pair in zip(nodes, leaves, strict=True)])
    return found


def _fitted(number: int, node: Node, given: Any) -> Any:
    traced = node.meta.get("val")
    if not isinstance(traced, torch.Tensor):
        return given
    value = (
        torch.from_numpy(np.array(given)) if isinstance(given, np.ndarray | np.generic) else given
    )
    fits = isinstance(value, torch.Tensor) and value.ndim == traced.ndim
    fits = fits and all(
        n == m for n, m in zip(value.shape, traced.shape, strict=True) if type(m) is int
    )
    if not fits or value.is_floating_point() != traced.is_floating_point():
        raise RushlightError(
            f"In call {number}, `{node.name}` must be {describe_value(traced)}, "
            f"and is {describe_value(value)}."
        )
    if value.layout != torch.strided or value.is_meta:
        raise RushlightError(f"In call {number}, `{node.name}` must be a dense tensor with data.")
    return value.detach().to(traced.dtype).contiguous()


def _computed(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _unchanged(node: Node, operand: Node, value: Any) -> Any:
    return value


def run(
    program: ExportedProgram,
    calls: Iterable[list[Any]],
    step: NodeHook = _computed,
    read: ReadHook = _unchanged,
    state: dict[Node, Any] | None = None,
) -> Iterator[list[Any]]:
    """Yields the flat results of each call.

    `state` has what differs from the initial state, and is the only argument that changes.
    """
    specs, writes = inputs_of(program), destinations(program)
    held = {node: stored_tensor(program, spec) for node, spec in specs.items()}
    inputs, state = user_inputs(program), {} if state is None else state
    kinds = [spec.kind for spec in program.graph_signature.output_specs]
    for number, call in enumerate(calls):
        given = held | state | dict(zip(inputs, call, strict=True))
        try:
            with torch.no_grad():
                outputs = _run_graph(program.graph_module, step, read, *given.values())
        except (AssertionError, IndexError, RuntimeError) as error:
            raise RushlightError(
                f"The model fails on call {number}: {first_line(error)}"
            ) from error
        state.update({node: outputs[at] for at, node in writes.items()})
        pairs = zip(kinds, outputs, strict=True)
        yield [value for kind, value in pairs if kind is OutputKind.USER_OUTPUT]


def _run_graph(module: GraphModule, step: NodeHook, read: ReadHook, *arguments: Any) -> Any:
    values: dict[Node, Any] = {}
    given = iter(arguments)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            values[node] = step(node, lambda value: value, (next(given),), {})
        elif node.op == "get_attr":
            found = attribute_of(node)
            is_region = isinstance(found, GraphModule)
            values[node] = partial(_run_graph, found, step, read) if is_region else found
        elif node.op == "call_function":
            operands = {each: read(node, each, values[each]) for each in node.all_input_nodes}
            own = _CONTROL_FLOW.get(node.target)
            function: Any = partial(own, node) if own else node.target
            values[node] = step(node, function, *map_arg((node.args, node.kwargs), operands.get))
    return map_arg(module.graph.output_node().args[0], values.get)


def _while_loop(
    loop: Node, test: Any, body: Any, carries: Sequence[Any], captured: Sequence[Any]
) -> Any:
    for _ in range(_MOST_TRIPS):
        if not pytree.tree_leaves(test(*carries, *captured))[0]:
            return tuple(carries)
        carries = pytree.tree_leaves(body(*carries, *captured))
    raise EndlessLoop(loop)


def _scan(
    _: Node, body: Any, carries: Sequence[Any], sequences: Any, captured: Sequence[Any]
) -> Any:
    rows, count = list[Any](), len(carries)
    for row in zip(*sequences, strict=True):
        results = pytree.tree_leaves(body(*carries, *row, *captured))
        carries = results[:count]
        rows.append(results[count:])
    return [*carries, *map(torch.stack, zip(*rows, strict=True))]


_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    higher_order.while_loop: _while_loop,
    higher_order.scan: _scan,
}
"""These replace PyTorch's, which call a body once more for its shapes and never time out."""
