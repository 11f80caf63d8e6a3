"""Value numbering across traces: two nodes get the same number only if they have the same value."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from rushlight.capture.containers import fingerprint
from rushlight.capture.tracing.dependence import is_repeatable, operands_read, run_node
from rushlight.capture.tracing.traces import Trace
from rushlight.graph.operators import arguments_of, attribute_of, is_pure, name_of
from rushlight.graph.signature import inputs_of, stored_tensor

_COPIES = {f"aten::{name}" for name in ("alias", "clone", "detach", "lift_fresh_copy")}
_UNKNOWN: Any = object()


@dataclass(frozen=True)
class ValueNumber:
    number: int
    value: Any = field(default=_UNKNOWN, compare=False)

    @property
    def is_known(self) -> bool:
        return self.value is not _UNKNOWN


def is_copy(node: Node) -> bool:
    return name_of(node) in _COPIES


class Numbering:
    """With `folds`, it runs each node whose operands are known, and numbers it by its value."""

    def __init__(self, folds: bool) -> None:
        self._folds = folds
        self._numbers: dict[Hashable, int] = {}

    def symbol(self, *key: Hashable) -> ValueNumber:
        return ValueNumber(self._numbers.setdefault(key, len(self._numbers)))

    def known(self, value: Any) -> ValueNumber:
        return ValueNumber(self.symbol(_hashable(map_aggregate(value, _contents))).number, value)

    def run(self, trace: Trace, state: Callable[[str], ValueNumber]) -> dict[Node, ValueNumber]:
        """The value number of each node. `state` gives that of each path which the trace reads."""
        terms = {}
        for node, spec in inputs_of(trace.program).items():
            if node in trace.reads:
                terms[node] = state(trace.reads[node])
            elif node in trace.inputs:
                terms[node] = self.symbol("input", trace.inputs.index(node))
            elif type(tensor := stored_tensor(trace.program, spec)) is torch.Tensor:
                terms[node] = self.known(tensor)
            else:
                terms[node] = self.symbol("stored", spec.target)
        return self._run(trace.program.graph_module, terms)

    def of(self, terms: Mapping[Node, ValueNumber], item: Any) -> ValueNumber:
        """The value number of a node, or of a Python value in its place."""
        return terms[item] if isinstance(item, Node) else self.known(item)

    def _run(self, module: GraphModule, terms: dict[Node, ValueNumber]) -> dict[Node, ValueNumber]:
        turn = 0
        for node in module.graph.nodes:
            if node.op == "get_attr":
                terms[node] = self._attribute(attribute_of(node))
            elif node.op == "call_function" and is_copy(node):
                terms[node] = terms[node.all_input_nodes[0]]
            elif node.op == "call_function":
                # Two random draws or custom calls differ even if their operands do not.
                turn += not is_repeatable(node)
                terms[node] = self._fold(node, terms) or self.symbol(
                    node.target,
                    self._operands(node, terms),
                    0 if is_repeatable(node) else turn,
                )
        return terms

    def _attribute(self, found: Any) -> ValueNumber:
        if not isinstance(found, GraphModule):
            return self.known(found)
        inputs = found.graph.find_nodes(op="placeholder")
        terms = self._run(found, {n: self.symbol("operand", at) for at, n in enumerate(inputs)})
        effects = [terms[n] for n in terms if n.op == "call_function" and not is_pure(n)]
        return self.symbol(self._operands(found.graph.output_node(), terms), *effects)

    def _operands(self, node: Node, terms: Mapping[Node, ValueNumber]) -> Hashable:
        named = arguments_of(node)
        if "assert" in name_of(node):  # whose message names a symbol
            named = dict([*named.items()][:1])
        operands = [*named.values()] if named else [node.args, [*node.kwargs.items()]]
        dtype = getattr(node.meta.get("val"), "dtype", None)

        def number(item: Any) -> int:
            """In integer arithmetic, a known tensor of rank 0 is as good as a Python number."""
            term = self.of(terms, item)
            is_single = isinstance(term.value, torch.Tensor) and not term.value.ndim
            if is_single and term.value.dtype == dtype == torch.int64:
                return self.known(term.value.item()).number
            return term.number

        return _hashable(map_aggregate(operands, number))

    def _fold(self, node: Node, terms: Mapping[Node, ValueNumber]) -> ValueNumber | None:
        operands = (terms[each] for each in operands_read(node))
        can_run = self._folds and is_repeatable(node)
        if not can_run or not all(term.is_known for term in operands):
            return None
        try:
            with torch.no_grad():
                return self.known(run_node(node, lambda each: terms[each].value))
        except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError):
            return None  # the compiled call fails there too


def _contents(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
        return fingerprint(value)
    data = (
        value.detach()
        .cpu()
        .resolve_conj()
        .resolve_neg()
        .clone(memory_format=torch.contiguous_format)
    )
    digest = hashlib.sha256(data.view(-1).view(torch.uint8).numpy()).digest()  # type: ignore[arg-type]
    return value.dtype, tuple(value.shape), digest


def _hashable(item: Any) -> Hashable:
    if isinstance(item, slice):
        return _hashable(("slice", item.start, item.stop, item.step))
    if isinstance(item, dict):
        return _hashable([*item.items()])
    return tuple(map(_hashable, item)) if isinstance(item, list | tuple) else item
