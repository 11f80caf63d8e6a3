"""Walks an FX graph and builds its IR. Each node is folded, lowered by a rule, or decomposed."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.nn import Parameter

from rushlight.errors import Origin, describe, refusals
from rushlight.frontend import custom_operators, doubles
from rushlight.frontend.context import LoweringContext
from rushlight.frontend.control_flow import CONTROL_FLOW
from rushlight.frontend.decompose import Slot, decompose, decompose_with_symbols, decomposition_of
from rushlight.frontend.prequantized import codes_as_floats, traced_result
from rushlight.frontend.rules import Expected, find_rule
from rushlight.frontend.schemas import bind, is_custom, is_foldable
from rushlight.frontend.sizes import Sizes, needs_fixed_sizes, shape_depends_on_data
from rushlight.frontend.tensors import (
    Unsupported,
    as_learned,
    element_type,
    is_known,
    same_contents,
    to_torch,
    torch_dtype_of,
)
from rushlight.graph.operators import (
    WRAPPERS,
    arguments_of,
    is_pure,
    is_random,
    name_of,
    overload_of,
)
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    higher_order,
    pytree,
    schema_of,
)
from rushlight.ir.builder import Builder
from rushlight.ir.complex_values import Complex
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.program import Value
from rushlight.ir.sizes import Size, Undecided, varies
from rushlight.ir.types import INT64, TensorType

Items = dict[Node, Any]
"""What each node gave: a `Value` or `Complex`, a constant as PyTorch has it, or a list of those."""

_REFUSED = object()
"""Stands for a refused result whose type or shape the IR cannot represent."""
_LEFT_OUT = object()
"""Stands for a result that a rule omits, since it serves only training."""


class AlreadyRefused(Exception):
    """Lowering stops because of a problem that has already been recorded."""


class Interpreter(LoweringContext):
    """Carries on past what it cannot lower, so that `check` can report everything at once."""

    def __init__(self, b: Builder, kernels: Mapping[OpOverload, str]) -> None:
        super().__init__(b, kernels)
        self._problems: list[tuple[Origin, str]] = []
        self._fixes: dict[str, None] = {}

    def refuse(self, origin: Origin, subject: str, problem: Unsupported) -> None:
        self._problems.append((origin, f"{subject} {problem}."))
        self._fixes[problem.fix or _GENERAL_FIX] = None

    def check(self) -> None:
        if self._problems:
            raise refusals(self._problems, "\n".join(self._fixes))

    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        around = self.b.origin

        def step(node: Node, items: Items) -> Any:
            origin = origin_of(node)
            if not (origin.file or origin.layer):
                origin = replace(around, operator=origin.operator)
            self.b.origin = origin
            try:
                if not _any_refused([items[source] for source in node.all_input_nodes]):
                    result = self._call(node, items)
                    if result is _LEFT_OUT and node.users:
                        raise Unsupported("reads a result that serves only training")
                    return result
            except Unsupported as problem:
                self.refuse(origin, f"`{origin.operator}`", problem)
            except Undecided:
                self.refuse(origin, f"`{origin.operator}`", needs_fixed_sizes())
            except AlreadyRefused:
                pass
            except InvalidProgram as fault:
                fault.add_note(describe(origin, f"while lowering `{origin.operator}`"))
                raise
            return pytree.tree_map(self._stand_in, node.meta.get("val"))

        results = _walk(module, arguments, step)
        self.b.origin = around
        if _any_refused(results):
            raise AlreadyRefused
        return results

    def _call(self, node: Node, items: Items) -> Any:
        target: Any = overload_of(node) or node.target
        args: Any = map_arg(node.args, items.__getitem__)
        kwargs = map_arg(node.kwargs, items.__getitem__)
        traced = traced_result(node)
        if target is operator.getitem:
            return args[0][args[1]]
        if any(items[source] is _LEFT_OUT for source in node.all_input_nodes):
            raise Unsupported
        if target in self.kernels or target in WRAPPERS:
            return custom_operators.lower_call(self, node, self.tensors(args), self.tensors(kwargs))
        if target is higher_order.with_effects:
            return self._call_in_order(node, items)
        if isinstance(target, HigherOrderOperator):
            if target.name() not in CONTROL_FLOW:
                raise Unsupported
            return CONTROL_FLOW[target.name()](self, *args, **kwargs)
        if double := doubles.lower_double(self.b, node, args):
            return double
        if is_custom(target) and not node.users and is_pure(node):
            return None  # it has no kernel, and PyTorch knows of no effect that it has
        if codes := codes_as_floats(self.b, node, args):
            return codes
        if is_foldable(target) and all(map(is_known, pytree.tree_leaves((args, kwargs)))):
            try:
                return self._fold(target, node, items)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
                pass  # it may lie in a branch that never runs, so it fails at run time instead
        for example in pytree.tree_leaves(traced):
            element_type(torch_dtype_of(example))
        operands = {each: doubles.narrowed(self.b, items[each]) for each in node.all_input_nodes}
        return self._conform(self._lower(target, node, operands), traced)

    def _call_in_order(self, node: Node, items: Items) -> list[Any]:
        """Unwraps a call with effects. The IR keeps such calls in order without export's tokens."""
        graph = Graph()
        twins = {source: graph.placeholder(source.name) for source in node.all_input_nodes}
        for source, twin in twins.items():
            twin.meta = source.meta
        args: Any = map_arg(node.args, twins.__getitem__)
        call = graph.call_function(args[1], args[2:], map_arg(node.kwargs, twins.__getitem__))
        graph.output(call)
        _, *traced = node.meta["val"]
        call.meta["val"] = traced if len(traced) > 1 else next(iter(traced), None)
        result = self._call(call, {twin: items[source] for source, twin in twins.items()})
        return [None, *result] if len(traced) > 1 else [None, result]

    def _fold(self, target: Callable[..., Any], node: Node, items: Items) -> Any:
        def constant(source: Node) -> Any:
            return to_torch(items[source], source.meta.get("val"))

        args, kwargs = map_arg((node.args, node.kwargs), constant)
        with torch.no_grad():
            result = target(*args, **kwargs)
            if is_custom(target) and not _equal(result, target(*args, **kwargs)):
                raise custom_operators.missing_kernel()  # it keeps state, or is random
        traced = pytree.tree_leaves(node.meta.get("val"))
        for example, actual in zip(traced, pytree.tree_leaves(result), strict=False):
            self.sizes.learn(example, actual)
        sources = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if name_of(node).endswith("_as"):  # the other tensor gives only a type or a shape
            sources = sources[:1]
        _, learned = max(((x.numel(), isinstance(x, Parameter)) for x in sources), default=(0, 0))
        return pytree.tree_map_only(torch.Tensor, as_learned, result) if learned else result

    def _lower(self, target: Any, node: Node, items: Items) -> Any:
        traced = pytree.tree_leaves(node.meta.get("val"))
        if traced and all(self._is_empty(example) for example in traced):
            return []
        sources = [source.meta.get("val") for source in node.all_input_nodes]
        tensors = [t for t in pytree.tree_leaves((sources, traced)) if isinstance(t, torch.Tensor)]
        on_complex = any(tensor.is_complex() for tensor in tensors)
        if is_random(node) and (drawn := self._draw(node, items)):
            return drawn
        has_sizes = any(self.sizes.integer(n) is None for t in tensors for n in t.shape)
        if rule := find_rule(target, on_complex=on_complex):
            args, kwargs = self.tensors(bind(target, node, items, self.sizes))
            # A rule that needs to know a size gives way to the decomposition, which may not.
            # Such a rule fails as it asks, or as the IR finds shapes that it cannot match.
            with suppress(Undecided, InvalidProgram) if has_sizes else suppress(Undecided):
                result = rule(self.b, Expected(node, self.sizes), *args, **kwargs)
                if result is not NotImplemented:
                    return result
        if not isinstance(target, OpOverload):
            raise Unsupported
        if is_custom(target):
            raise custom_operators.missing_kernel()
        try:
            if any(varies(self.sizes.shape(tensor)) for tensor in tensors if has_sizes):
                return self._decompose_with_sizes(target, node, items)
            return self._decompose(target, node, items)
        except Unsupported:
            if not all(map(self.sizes.is_bounded, traced)):
                raise shape_depends_on_data() from None
            if has_sizes and (rule or decomposition_of(target)):
                raise needs_fixed_sizes() from None
            if on_complex and find_rule(target):
                raise Unsupported("is not supported on complex tensors") from None
            raise

    def _draw(self, node: Node, items: Items) -> Value | None:
        """Lowers `rand` and `randint`. Other random operators give None, and decompose to these."""
        if self.generator is None:
            raise Unsupported(
                "is random", "Compile with seed=0 (--seed 0), or pass random numbers as an input."
            )
        named = map_arg(arguments_of(node), items.__getitem__)
        if torch_dtype_of(pytree.tree_leaves(node.meta["val"])[0]).is_complex:
            raise Unsupported("is not supported on complex tensors")
        size = math.prod(Expected(node, self.sizes).shape)
        if name_of(node) == "aten::randint":
            bounds = named.get("low", 0), named["high"]
            if not all(isinstance(bound, int) for bound in bounds):
                raise Unsupported("is not supported when its range depends on data")
            return self.generator.integers(size, *bounds)
        return self.generator.uniform(size) if name_of(node) == "aten::rand" else None

    def _decompose(self, target: OpOverload, node: Node, items: Items) -> Any:
        tensors, named = [], arguments_of(node)
        scalars = [named[a.name] for a in schema_of(target).arguments if str(a.type) == "number"]

        def slot(source: Node) -> Any:
            item, example = items[source], source.meta.get("val")
            if isinstance(example, torch.Tensor):
                tensors.append(item)
                return Slot(example.dtype, tuple(item.shape))
            if not is_known(item) and any(source is each for each in scalars):
                tensors.append(item)  # a decomposition takes a tensor of rank 0 for a scalar
                return Slot(torch_dtype_of(example), ())
            if not is_known(item):
                raise Unsupported("is not supported with a number that depends on data")
            return to_torch(item, example)

        graph = decompose(target, *map_arg((node.args, node.kwargs), slot))
        # The decomposition's symbols may have the same names as the model's.
        outer, self.sizes = self.sizes, Sizes(self.b)
        try:
            return _walk(graph, tensors, self._call)
        finally:
            self.sizes = outer

    def _decompose_with_sizes(self, target: OpOverload, node: Node, items: Items) -> Any:
        graph = decompose_with_symbols(target, node)
        return _walk(graph, [items[source] for source in node.all_input_nodes], self._call)

    def _is_empty(self, traced: Any) -> bool:
        return any(self.sizes.integer(length) == 0 for length in getattr(traced, "shape", ()))

    def _conform(self, result: Any, traced: Any) -> Any:
        """Casts and reshapes results to what export traced, so that no rule has to."""
        if isinstance(traced, list | tuple):
            padded = [*result, *[None] * len(traced)]
            return [self._conform(*pair) for pair in zip(padded, traced, strict=False)]
        if isinstance(result, list):
            result = result[0] if result else None
        if isinstance(result, Size):
            return self.b.constant(result, INT64)
        if traced is None or isinstance(result, torch.Tensor | int | float):
            return result
        dtype = torch_dtype_of(traced)
        if self._is_empty(traced):
            if varies(shape := self.sizes.shape(traced)):
                return self.b.full(shape, 0, element_type(dtype))
            return torch.empty(shape, dtype=dtype)
        if result is None or result is _LEFT_OUT:
            return _LEFT_OUT
        self.sizes.learn(traced, result)
        shape = self.sizes.shape(traced)

        def fit(value: Value) -> Value:
            value = self.b.cast(value, element_type(dtype))
            differs = value.rank == len(shape) and value.size != math.prod(shape)
            if differs and varies(value.shape + shape):
                return self.sizes.resized(value, shape)
            return self.b.reshape(value, shape)

        if isinstance(result, Complex):
            return Complex(fit(result.real), fit(result.imag))
        return fit(result)

    def _stand_in(self, traced: Any) -> Any:
        try:
            dtype = torch_dtype_of(traced)
            value = Value(TensorType(element_type(dtype), self.sizes.shape(traced)))
        except Unsupported:
            return _REFUSED
        return Complex(value, value) if dtype.is_complex else value


_GENERAL_FIX = "docs/operators.md lists what is supported."


def _equal(first: Any, second: Any) -> bool:
    pairs = zip(pytree.tree_leaves(first), pytree.tree_leaves(second), strict=True)
    return all(same_contents(x, y) if isinstance(x, torch.Tensor) else x == y for x, y in pairs)


def _any_refused(items: Any) -> bool:
    return any(leaf is _REFUSED for leaf in pytree.tree_leaves(items))


def _walk(
    module: GraphModule, arguments: Sequence[Any], call: Callable[[Node, Items], Any]
) -> list[Any]:
    items: Items = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            items[node] = operator.attrgetter(node.target)(module)
        elif node.op not in ("placeholder", "output"):
            items[node] = call(node, items)
    results = map_arg(module.graph.output_node().args[0], items.__getitem__)
    return list(results) if isinstance(results, list | tuple) else [results]
