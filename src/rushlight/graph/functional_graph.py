"""Rewrites one FX graph so that nothing in it writes in place.

Nodes are copied in order. Each tensor is a root, which owns memory, or a view of another tensor.
A write gives the root a new node, and a view that is read afterwards is taken again from that node.
Only the writes themselves, and operators that may or may not return a view, are traced by torch, so
everything else keeps its operator, name and metadata, and the time is linear.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from rushlight.errors import RushlightError, refusal
from rushlight.graph.dialects import in_dialect, provenance
from rushlight.graph.operators import (
    aliased_operands,
    attribute_of,
    is_random,
    name_of,
    nodes_in,
    overload_of,
    regions_of,
    written_operands,
)
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import (
    FakeTensorMode,
    OpOverload,
    functionalized,
    is_composite,
    schema_of,
    trace,
)
from rushlight.graph.values import same_layout, same_type, set_value

aten = torch.ops.aten


class TrackedValue:
    """A value of the source graph, with the new node that holds it after the writes so far."""

    def __init__(self, node: Node, parent: "TrackedValue | None" = None) -> None:
        self.node = node
        self.parent = parent
        """The value that this is a view of, if it is a view."""
        self.root: TrackedValue = parent.root if parent else self
        self.writes: int = parent.root.writes if parent else 0
        """How many writes to the root had happened when `node` was made."""
        self.possible_aliases: list[TrackedValue] = []
        """Roots that share this one's memory only if a branch returned its operand."""
        self.read_error: RushlightError | None = None
        """Set after a write to a possible alias, and raised if this is then read."""


RegionRule = Callable[["FunctionalGraph", Node, Any], Any]


class FunctionalGraph:
    """The graph under construction. `call_regions` rewrites a call that has regions."""

    def __init__(
        self, program: ExportedProgram, mode: FakeTensorMode, call_regions: RegionRule
    ) -> None:
        self.program, self.mode, self.call_regions = program, mode, call_regions
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.context: dict[str, Any] = {}
        """The provenance of nodes that have none of their own."""

    def add_input(self, placeholder: Node) -> TrackedValue:
        node = self.graph.placeholder(placeholder.name)
        node.name = node.target = placeholder.name  # FX would rename an argument called `input`
        node.meta = dict(placeholder.meta)
        return TrackedValue(node)

    def run(self, module: GraphModule, inputs: list[Any]) -> Any:
        """Appends the body of `module`, and returns its results as values."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                self.step(node, values)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def step(self, node: Node, values: dict[Node, Any]) -> None:
        outer = self.context
        self.context = outer | {key: value for key, value in provenance(node).items() if value}
        values[node] = self._convert(node, values)
        self.context = outer

    def read(self, value: Any) -> Any:
        """Replaces each `TrackedValue` in a structure with the node that now holds its contents."""
        return map_aggregate(value, self._current)

    def emit(self, like: Node, args: Any, kwargs: Any) -> Node:
        """Calls the operator of `like` on other arguments."""
        args, kwargs = self.read((args, kwargs))
        node = self.graph.create_node("call_function", like.target, args, kwargs, like.name)
        node.meta = like.meta | self.context
        return node

    def call(self, target: Any, args: tuple[Any, ...], value: Any) -> Node:
        node = self.graph.call_function(in_dialect(self.program, target), self.read(args))
        node.meta = dict(self.context)
        set_value(node, value)
        return node

    def fetch(self, name: str, attribute: Any) -> Node:
        name = name.replace(".", "_")
        while self.attributes.setdefault(name, attribute) is not attribute:
            name += "_1"
        node = self.graph.get_attr(name)
        node.meta = dict(self.context)
        return node

    def assign(self, destination: TrackedValue, source: TrackedValue) -> None:
        """Does `destination.copy_(source)`."""
        root = destination.root
        if source is destination:
            return
        if destination is root and same_type(root.node.meta["val"], source.node.meta["val"]):
            node = self.read(source)
            root.read_error = None
            self._replace(root, self._copy_into(root, node), spared=source)
        else:
            self._write(aten.copy_.default, (destination, source), {}, [destination])

    def _current(self, value: Any) -> Any:
        if not isinstance(value, TrackedValue):
            return value
        if value.root.read_error:
            raise value.root.read_error
        if value.parent and value.writes != value.root.writes:
            stale = value.node
            value.node = self.emit(stale, (value.parent, *stale.args[1:]), stale.kwargs)
            value.node.meta |= provenance(stale)
            value.node.meta.pop("unbacked_bindings", None)
            value.writes = value.root.writes
        return value.node

    def _convert(self, node: Node, values: dict[Node, Any]) -> Any:
        if node.op == "get_attr":
            attribute = attribute_of(node)
            if isinstance(attribute, GraphModule):
                return attribute
            fetched = self.fetch(str(node.target), attribute)
            fetched.meta |= node.meta
            return TrackedValue(fetched)
        arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = arguments
        if regions_of(node):
            return self.call_regions(self, node, args)
        if node.target is operator.getitem:
            source, index = args
            if not isinstance(source, TrackedValue):
                return source[index]
            return TrackedValue(self.emit(node, args, {}), source if source.parent else None)
        overload = overload_of(node)
        if overload is None:
            return TrackedValue(self.emit(node, args, kwargs))
        if torch.Tag.inplace_view in overload.tags or overload is aten.requires_grad_.default:
            return self._change_shape(node, values, args, kwargs)
        written = [values[each] for each in written_operands(node)]
        aliased = [values[each] for each in aliased_operands(node)]
        if overload is aten.copy_.default and len(args) > 1 and isinstance(args[1], TrackedValue):
            self.assign(args[0], args[1])
            return args[0]
        if written:
            results = self._write(overload, args, kwargs, written)
            return aliased[0] if len(aliased) == 1 else aliased or results
        if aliased and "dropout" in name_of(node) and not is_random(node):
            return aliased[0]  # as in eager PyTorch, though a trace would show a clone
        may_alias = aliased or torch.Tag.maybe_aliasing_or_mutating in overload.tags
        if may_alias and node.target is overload and is_composite(overload):
            return self._inline(lambda args, kwargs: overload(*args, **kwargs), (args, kwargs))
        if aliased and not args:  # a view is taken again by replacing its first argument
            args, kwargs = (kwargs["self"],), {key: kwargs[key] for key in kwargs if key != "self"}
        return TrackedValue(self.emit(node, args, kwargs), aliased[0] if aliased else None)

    def _change_shape(self, node: Node, values: dict[Node, Any], args: Any, kwargs: Any) -> Any:
        """`x.unsqueeze_(0)` and its like write no element: from here on, `x` means a view."""
        overload, name = overload_of(node), name_of(node).removeprefix("aten::")
        if name in ("detach_", "requires_grad_"):
            return args[0]
        operand = node.all_input_nodes[0]
        packet = getattr(aten, name.removesuffix("_"), None)
        view = getattr(packet, schema_of(overload).overload_name or "default", None)
        if view is None or not view.is_view or operand.op == "placeholder":
            raise refusal(
                origin_of(node),
                f"`{name}` changes the shape or the memory of an existing tensor.",
                "Use an operator that returns a new tensor instead.",
            )
        values[operand] = self._inline(lambda args, kwargs: view(*args, **kwargs), (args, kwargs))
        return values[operand]

    def _inline(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Appends the operators that torch traces from `function(*arguments)`."""
        inputs = list(dict.fromkeys(_values_in(arguments)))
        structure: list[Any] = []

        def flat(*fakes: Any) -> list[Any]:
            fake_of = dict(zip(inputs, fakes, strict=True))
            result = function(
                *map_aggregate(
                    arguments, lambda x: fake_of[x] if isinstance(x, TrackedValue) else x
                )
            )
            structure.append(isinstance(result, list | tuple))
            return list(result) if structure[0] else [result]

        module = trace(flat, [self.read(value).meta["val"] for value in inputs], self.mode)
        for node in module.graph.nodes:
            node.target = in_dialect(self.program, node.target)
            node.meta = {key: node.meta[key] for key in ("val", "tensor_meta") if key in node.meta}
        results = self.run(module, inputs)
        return results if structure[0] else results[0]

    def _write(
        self, overload: OpOverload, args: Any, kwargs: Any, written: list[TrackedValue]
    ) -> Any:
        """Appends the functional form of one write, which torch traces through its views."""
        roots = list(dict.fromkeys(value.root for value in written))
        operands = list(dict.fromkeys(_values_in((args, kwargs))))
        chains = {value: self._chain(value) for value in written}
        offsets = nodes_in([view.args[1:] for chain in chains.values() for view in chain])
        count: list[int | None] = []

        def write(root_fakes: list[Any], operand_fakes: list[Any], offset_fakes: list[Any]) -> Any:
            fakes = dict(zip(operands, operand_fakes, strict=True))
            for value, chain in chains.items():
                fake = root_fakes[roots.index(value.root)]
                for view in chain:
                    rest = map_arg(view.args[1:], lambda node: offset_fakes[offsets.index(node)])
                    fake = view.target(fake, *rest, **view.kwargs)
                fakes[value] = fake
            bound = map_aggregate(
                (args, kwargs), lambda x: fakes[x] if isinstance(x, TrackedValue) else x
            )
            result = overload(*bound[0], **bound[1])
            count.append(len(result) if isinstance(result, tuple) else None)
            return [*root_fakes, *(result if isinstance(result, tuple) else [result])]

        # Each operand is traced as a tensor of its own, for a read never changes what it reads.
        arguments = (
            roots,
            [TrackedValue(self.read(each)) for each in operands],
            list(map(TrackedValue, offsets)),
        )
        results = self._inline(functionalized(write), arguments)
        for root, node in zip(roots, self.read(results[: len(roots)]), strict=True):
            if not same_layout(root.node.meta["val"], node.meta["val"]):
                node = self._copy_into(root, node)
            self._replace(root, node)
        returned = [
            TrackedValue(node) if node else None for node in self.read(results[len(roots) :])
        ]
        return returned[0] if count[0] is None else returned

    def _chain(self, value: TrackedValue) -> list[Any]:
        """The views that lead from the root to `value`, without those that change nothing."""
        chain = []
        while value.parent:
            node, parent = self.read(value), self.read(value.parent)
            if name_of(node) not in ("aten::slice", "aten::alias", "aten::detach") or (
                not same_layout(node.meta["val"], parent.meta["val"])
            ):
                chain.append(node)
            value = value.parent
        return chain[::-1]

    def _copy_into(self, root: TrackedValue, node: Node) -> Node:
        """Copies `node` into the root's strides, which the root's views depend on."""
        old = root.node.meta["val"]
        with self.mode:
            value = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=old.device)
        return self.call(aten.copy.default, (root.node, node), value)

    def _replace(self, root: TrackedValue, node: Node, spared: TrackedValue | None = None) -> None:
        if not same_type(root.node.meta["val"], node.meta["val"]):
            raise refusal(
                origin_of(node),
                "an `out=` argument is resized here.",
                "Use the operator's result instead of `out=`.",
            )
        root.node = node
        root.writes += 1
        for alias in root.possible_aliases:
            if alias is not spared:
                alias.read_error = refusal(
                    origin_of(node),
                    "this writes to a tensor that only one arm of a branch returned as it was, "
                    "and the other name of that tensor is used afterwards.",
                    "Return a clone from the branch.",
                )


def _values_in(structure: Any) -> list[TrackedValue]:
    found: list[Any] = []
    map_aggregate(structure, found.append)
    return [each for each in found if isinstance(each, TrackedValue)]
