"""A second trace of the model, on a longer example, which shows what depends on the length.

A trace holds plain numbers. With 40 frames, `x[-38:]` may drop 2 frames or keep 38, and `x / 40`
may be a gain or a mean. Beside a trace with 57 frames, each has only one reading.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.errors import RushlightError
from rushlight.graph.operators import arguments_of, name_of, nodes_in
from rushlight.streaming.chunks import whole_shape
from rushlight.streaming.constants import Constants


@dataclass(frozen=True)
class Longer:
    program: ExportedProgram
    chunks: int
    """By how many chunks its example is longer."""


Retraced = Longer | RushlightError | None
"""The longer trace, or why the model rejected it. None if there is no Python code to trace."""
_LENGTHS = {"end", "length", "size", "shape", "sizes", "repeats", "output_size", "pad", "padding"}
"""Arguments that give the shape of a result, which may follow the length."""
_OWN_CHECKS = {f"aten::{name}" for name in ("eye", "narrow", "slice", "split", "split_with_sizes")}
"""Any argument of these may follow the length. The rule for a slice looks at where it starts."""


class LongerTrace:
    """Pairs nodes with those of the longer trace. A node with no twin is taken at its word."""

    def __init__(self, program: ExportedProgram, longer: Retraced) -> None:
        self.twins: dict[Node, Node] = {}
        self.cuts: dict[Node, Node] = {}
        """Slices of a node that only the longer trace has, since they leave the example whole."""
        self.failed = isinstance(longer, RushlightError)
        """Whether the model rejects another length."""
        if isinstance(longer, Longer):
            self.constants, self.chunks = Constants(longer.program), longer.chunks
            self.pair([(program.graph.output_node(), longer.program.graph.output_node())])

    def pair(self, pairs: Iterable[tuple[Node, Node]]) -> None:
        """Pairs these nodes, and then their operands for as long as both traces agree."""
        waiting = list(pairs)
        while waiting:
            node, twin = waiting.pop()
            operands = [nodes_in((each.args, each.kwargs)) for each in (node, twin)]
            alike = _call_site(node) == _call_site(twin) and len(operands[0]) == len(operands[1])
            if alike and node not in self.twins:
                self.twins[node] = twin
                waiting += zip(*operands, strict=True)
            elif not alike and name_of(twin) == "aten::slice":
                self.cuts[node] = twin
                waiting.append((node, twin.all_input_nodes[0]))

    def growth(self, node: Node) -> dict[int, Fraction] | None:
        """How much each axis that grows gains with each chunk, if that is known."""
        if node not in self.twins:
            return None
        sizes = zip(whole_shape(node), whole_shape(self.twins[node]), strict=True)
        gains = (Fraction(long - short, self.chunks) for short, long in sizes)
        return {axis: gain for axis, gain in enumerate(gains) if gain}

    def axes_like_time(self, node: Node, length: int) -> list[int]:
        """The axes that grow. Failing a twin, those that are this long."""
        if (growth := self.growth(node)) is not None:
            return list(growth)
        return [axis for axis, size in enumerate(whole_shape(node)) if size == length]

    def uses_the_length(self, node: Node, constants: Constants) -> bool:
        """Whether the call computes with a number that follows the length, as a mean does."""
        if node not in self.twins:
            return False
        has_own_check = name_of(node).removesuffix("_copy") in _OWN_CHECKS
        if not has_own_check and _numbers(node) != _numbers(self.twins[node]):
            return True
        # The length may also arrive in a small tensor, as in `torch.tensor(length)`.
        suspects = [each for each in node.all_input_nodes if each.op == "placeholder"]
        suspects += [node] * any(map(self.growth, node.all_input_nodes))
        return any(
            _differ(constants[each], self.constants[self.twins[each]])
            for each in suspects
            if self.growth(each) == {} and each in constants and self.twins[each] in self.constants
        )


def _call_site(node: Node) -> tuple[Any, ...]:
    is_call = node.op == "call_function"
    place = (node.target, node.meta.get("stack_trace")) if is_call else ()
    return node.op, len(whole_shape(node)), *place


def _numbers(node: Node) -> str:
    """The call's plain arguments. As text, since NaN equals nothing."""
    arguments = {key: value for key, value in arguments_of(node).items() if key not in _LENGTHS}
    if name_of(node) == "aten::unfold":
        arguments["window"] = node.args[2]
    return repr(map_arg(arguments, lambda _: None))


def _differ(first: Any, second: Any) -> bool:
    if not isinstance(first, torch.Tensor) or first.data_ptr() == second.data_ptr():
        return False
    return not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
