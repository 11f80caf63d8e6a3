"""The private parts of torch.export through which capture takes part in a trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import utils as higher_order_utils
from torch._subclasses.fake_tensor import FakeTensorConverter, FakeTensorMode
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv


def export_mode() -> FakeTensorMode:
    """A mode that several exports can share, so that their nodes can meet in one graph."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        symbols = ShapeEnv(tracked_fakes=[], trace_asserts=True)
        return FakeTensorMode(shape_env=symbols, allow_non_fake_inputs=True, export=True)


def export_in(
    mode: FakeTensorMode, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExportedProgram:
    symbols: Any = mode.shape_env
    symbols.tracked_fakes, symbols.frozen = [], False
    symbols.pending_fresh_unbacked_symbols.clear()
    mode.fake_tensor_converter = FakeTensorConverter(export=True)
    with tracing(TracingContext(mode)):
        return torch.export.export(module, args, kwargs, strict=False)


def without_effect_tokens(program: ExportedProgram) -> ExportedProgram:
    return _remove_effect_tokens(program) if program.graph_signature.input_tokens else program


def current_tracer() -> Any:
    """The FX tracer of the export that is running."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return mode.tracer


def traced_node(tracer: Any, value: Any) -> Node | None:
    """The node that holds a traced tensor or number."""
    slot = proxy_tensor.get_proxy_slot(value, tracer, None)
    if slot is None:
        return None
    return (slot.proxy if isinstance(value, torch.Tensor) else slot.force()).node  # type: ignore[no-any-return]


@contextmanager
def naming_layers(layers: Mapping[torch.nn.Module, str]) -> Iterator[None]:
    """Export names only the submodules of what it exports, and loses its place after an error."""
    tracer = current_tracer()
    for module, name in layers.items():
        tracer.submodule_paths[module] = f"_export_root.{name}".rstrip(".")
    depth = len(tracer.module_stack)
    try:
        yield
    finally:
        while len(tracer.module_stack) > depth:
            tracer.module_stack.popitem()


@contextmanager
def outside_the_trace() -> Iterator[None]:
    """Within this, operators run on real tensors and are not recorded."""
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def intercepting_operators(tracer: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Calls `handler(record, operator, args, kwargs)` in place of `record(operator, args, kwargs)`.

    The bodies of branches and loops have tracers of their own, and are left alone.
    """
    original = proxy_tensor.proxy_call

    def call(mode: Any, operator: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        def record(operator: Any, args: Any, kwargs: Any) -> Any:
            return original(mode, operator, pre_dispatch, args, kwargs)

        if mode.tracer is not tracer:
            return record(operator, args, kwargs)
        return handler(record, operator, args, kwargs)

    with mock.patch.object(proxy_tensor, "proxy_call", call):
        yield


@contextmanager
def intercepting_conditions(handler: Callable[[torch.SymBool], bool | None]) -> Iterator[None]:
    """Asks `handler` for the truth of each condition that export cannot decide. It may not know."""
    original = SymNode.guard_bool

    def guard(node: SymNode, file: str, line: int) -> bool:
        try:
            return bool(original(node, file, line))
        except GuardOnDataDependentSymNode:
            if (answer := handler(torch.SymBool(node))) is None:
                raise
            return answer

    with mock.patch.object(SymNode, "guard_bool", guard):
        yield


def assume(condition: Any) -> None:
    """Lets export rely on a condition, which the program checks at run time."""
    torch._check(condition)


@contextmanager
def around_region_tracing(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters a context whenever Dynamo reads the body of a branch or loop."""
    original = higher_order_utils._set_compilation_env

    @contextmanager
    def both() -> Iterator[None]:
        with context(), original():
            yield

    with mock.patch.object(higher_order_utils, "_set_compilation_env", both):
        yield
