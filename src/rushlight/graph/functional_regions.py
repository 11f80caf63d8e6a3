"""Makes branches and loops functional: what a region writes becomes one more of its results."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from rushlight.errors import refusal
from rushlight.graph.aliases import Aliases
from rushlight.graph.dead_code import remove_dead_code
from rushlight.graph.dialects import insert_copy
from rushlight.graph.functional_graph import FunctionalGraph, TrackedValue
from rushlight.graph.operators import order_placeholders
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import higher_order, pytree


def call_regions(outer: FunctionalGraph, node: Node, args: Any) -> Any:
    """Appends the functional form of `node`, and returns its results."""
    if node.target is higher_order.cond:
        return _branch(outer, node, *args)
    if node.target is higher_order.while_loop:
        return _while_loop(outer, node, *args)
    if node.target in (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast):
        start = next(at for at, each in enumerate(args) if isinstance(each, GraphModule))
        return outer.run(args[start], list(args[start + 1 :]))

    arguments = list(args)
    for position, module in enumerate(args):
        if isinstance(module, GraphModule):
            region = _Region(outer, node, position, module)
            if region.written:
                raise refusal(
                    origin_of(node),
                    f"the body of this `{origin_of(node).operator}` writes to one of its inputs.",
                    "Return the new value from the body instead.",
                )
            arguments[position] = region.finish(region.results)
    return TrackedValue(outer.emit(node, tuple(arguments), node.kwargs))


class _Region:
    """The functional form of one region, to which inputs and results can still be added."""

    def __init__(
        self, outer: FunctionalGraph, call: Node, position: int, module: GraphModule
    ) -> None:
        self.outer, self.name = outer, str(getattr(call.args[position], "target", "region"))
        self.body = FunctionalGraph(outer.program, outer.mode, call_regions)
        self.body.context = outer.context
        self.inputs = [
            self.body.add_input(node) for node in module.graph.find_nodes(op="placeholder")
        ]
        self.placeholders = [value.node for value in self.inputs]
        self.results = self.body.run(module, self.inputs)
        self.body.read(self.inputs)
        self.written = {position for position, value in enumerate(self.inputs) if value.writes}

    def finish(self, results: Any) -> Node:
        """Ends the region, with each result in memory of its own as torch requires."""
        graph = self.body.graph
        output = graph.output(self.body.read(results))
        module = GraphModule(self.body.attributes, graph)
        aliases = Aliases(graph)
        taken = set(aliases.external)

        def distinct(node: Any) -> Any:
            if not (isinstance(node, Node) and isinstance(node.meta["val"], torch.Tensor)):
                return node
            if aliases.base(node) in taken:
                return insert_copy(self.outer.program, node)
            taken.add(aliases.base(node))
            return node

        output.args = (map_aggregate(output.args[0], distinct),)
        remove_dead_code(module)
        return self.outer.fetch(self.name, module)


def _branch(
    outer: FunctionalGraph,
    node: Node,
    predicate: Any,
    true: Any,
    false: Any,
    operands: Sequence[Any],
) -> list[TrackedValue]:
    arms = [_Region(outer, node, 1, true), _Region(outer, node, 2, false)]
    written = sorted(arms[0].written | arms[1].written)
    _check_distinct(node, operands, written)
    regions = [
        arm.finish((*pytree.tree_leaves(arm.results), *(arm.inputs[at] for at in written)))
        for arm in arms
    ]
    call = outer.emit(node, (predicate, *regions, operands), {})
    results = _write_results(outer, call, [operands[at] for at in written])

    for arm in arms:
        owners = {value: [operand] for value, operand in zip(arm.inputs, operands, strict=True)}
        for inner, result in zip(pytree.tree_leaves(arm.results), results, strict=True):
            if isinstance(inner, TrackedValue) and isinstance(inner.node.meta["val"], torch.Tensor):
                for root in (inner.root, *inner.root.possible_aliases):
                    for other in owners.setdefault(root, []):
                        _link(result, other.root)
                    owners[root].append(result)
    return results


def _link(result: TrackedValue, root: TrackedValue) -> None:
    """Records that the result of a branch may be `root` itself."""
    for other in {root, *root.possible_aliases} - {result, *result.possible_aliases}:
        other.possible_aliases.append(result)
        result.possible_aliases.append(other)


def _while_loop(
    outer: FunctionalGraph,
    node: Node,
    test_module: GraphModule,
    body_module: GraphModule,
    carried: Sequence[Any],
    captured: Sequence[Any],
) -> list[TrackedValue]:
    test, body = _Region(outer, node, 0, test_module), _Region(outer, node, 1, body_module)
    if test.written:
        raise refusal(
            origin_of(node),
            "the condition of this `while_loop` writes to a tensor.",
            "Move the write into the loop's body.",
        )
    operands = [*carried, *captured]
    _check_distinct(node, operands, sorted(body.written))
    promoted = sorted(at for at in body.written if at >= len(carried))
    kept = [at for at in range(len(carried), len(operands)) if at not in promoted]
    for region in (test, body):
        order = [*range(len(carried)), *promoted, *kept]
        order_placeholders([region.placeholders[at] for at in order])
    regions = (
        test.finish(test.results),
        body.finish((*body.results, *(body.inputs[at] for at in promoted))),
    )
    written = [operands[at] for at in promoted]
    call = outer.emit(
        node, (*regions, (*carried, *written), tuple(operands[at] for at in kept)), {}
    )
    for at in body.written.difference(promoted):
        operands[at].root.read_error = refusal(
            origin_of(node),
            "the body of this `while_loop` writes to a carried value, which changes the initial "
            "value on the first trip only, and that initial value is used afterwards.",
            "Start the loop from a clone.",
        )
    return _write_results(outer, call, written)


def _write_results(
    outer: FunctionalGraph, call: Node, written: list[TrackedValue]
) -> list[TrackedValue]:
    """Extends the results of `call` with the new contents of `written`, and returns the others."""
    own = pytree.tree_leaves(call.meta["val"])
    call.meta["val"] = (*own, *(torch.empty_like(value.node.meta["val"]) for value in written))
    results = [
        TrackedValue(outer.call(operator.getitem, (call, position), value))
        for position, value in enumerate(call.meta["val"])
    ]
    for destination, source in zip(written, results[len(own) :], strict=True):
        outer.assign(destination, source)
    return results[: len(own)]


def _check_distinct(node: Node, operands: Sequence[Any], written: list[int]) -> None:
    roots = [operand.root if isinstance(operand, TrackedValue) else None for operand in operands]
    for position in written:
        root = operands[position].root
        if roots.count(root) > 1 or any(alias in roots for alias in root.possible_aliases):
            raise refusal(
                origin_of(node),
                "this branch or loop writes to a tensor that it also gets as another view.",
                "Pass the whole tensor once, and take the views inside.",
            )
