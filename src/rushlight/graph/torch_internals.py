"""Every private torch API that rushlight uses, so that a new torch release breaks one file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from traceback import FrameSummary, StackSummary
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.verifier import TrainingIRVerifier, Verifier
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import utils as higher_order_utils
from torch._higher_order_ops.effects import has_effects
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram, _trace
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata as tensor_metadata
from torch.fx.proxy import TracerBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper_subclass

from rushlight.graph.quiet import TRACING

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TrainingIRVerifier",
    "Verifier",
    "decomposition_table",
    "has_effects",
    "higher_order",
    "is_wrapper_subclass",
    "pytree",
    "tensor_metadata",
]

higher_order = torch.ops.higher_order
FAKE_TENSOR_ATTRIBUTES = {
    "constant",
    "dispatch_keys",
    "fake_device",
    "fake_mode",
    "persistent",
    "pytype",
    "real_tensor",
}


def update_program(program: ExportedProgram, **fields: Any) -> None:
    """Sets fields, such as `graph_signature`, that `ExportedProgram` exposes as read-only."""
    for name, value in fields.items():
        setattr(program, f"_{name}", value)


def reserve_names(graph: Graph) -> None:
    """Export renames nodes behind FX's back, so FX could give a new node a name that is in use."""
    graph._graph_namespace._used_names.update(node.name for node in graph.nodes)


def schema_of(overload: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = overload._schema
    return schema


def is_composite(overload: OpOverload) -> bool:
    """Whether torch defines the operator through others."""
    return overload._can_decompose()


def trace_on_shapes(
    function: Callable[..., Any], tensors: Sequence[tuple[torch.dtype, Sequence[int]]]
) -> GraphModule:
    """The operators that `function` calls on tensors of these types and shapes."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = [torch.empty(shape, dtype=dtype) for dtype, shape in tensors]
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def expression_of(size: torch.SymInt) -> Any:
    """The SymPy expression behind a symbolic size."""
    return size.node.expr


def known_range(number: torch.SymInt) -> tuple[int | None, int | None]:
    """What export knows or assumes of its least and greatest value."""
    ends = number.node.shape_env.bound_sympy(number.node.expr)
    return _finite(ends.lower), _finite(ends.upper)


def range_of(program: ExportedProgram, symbol: Any) -> tuple[int, int | None]:
    ends = program.range_constraints[symbol]
    return int(ends.lower), _finite(ends.upper)


def _finite(end: Any) -> int | None:
    return int(end) if getattr(end, "is_Integer", False) or isinstance(end, int) else None


def linear_form(length: Any) -> tuple[Any, int, int] | None:
    """The symbol, the factor and the offset of the length of an input, if it varies."""
    symbols = expression_of(length).free_symbols if isinstance(length, torch.SymInt) else ()
    for symbol in symbols:
        offset, whole = (int(expression_of(length).subs(symbol, n)) for n in (0, 1))
        return symbol, whole - offset, offset
    return None


def root_of(dim: Any) -> tuple[str | None, int, int | None, int, int]:
    """The name and the bounds of the size behind a `Dim`, then the `Dim`'s factor and offset."""
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
    bounds = root.min or 0, _finite(root.max)
    return getattr(root, "__name__", None), *bounds, derive(1) - derive(0), derive(0)


def guard_count(mode: FakeTensorMode) -> int:
    """How many assumptions about sizes the traces in this mode have made."""
    return len(mode.shape_env.guards) if mode.shape_env else 0


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with its writes replaced by operators that return new tensors."""
    return dispatch_functionalize(function, FunctionalTensorMode())


def trace(function: Callable[..., Any], values: Sequence[Any], mode: FakeTensorMode) -> GraphModule:
    """The primitive operators that `function` calls on fake values, which it leaves unchanged."""
    symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    with (
        TRACING,
        torch.inference_mode(False),
        torch.no_grad(),
        mode,
        symbols,
        enable_python_dispatcher(),
        _use_lazy_graph_module(True),
    ):
        distinct = [each.detach() if isinstance(each, torch.Tensor) else each for each in values]
        return make_fx(function)(*distinct)


@contextmanager
def tracing_buffers_ourselves() -> Iterator[None]:
    """Inside export, turns off its handling of `self.buffer = value`, and makes `.data` traceable.

    Export sees such assignments in the root module only, and replays them one after another.
    """
    data: Any = torch.Tensor.data
    with (
        mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks, clear=True),
        mock.patch.object(FakeTensor, "data", property(lambda self: self.detach(), data.__set__)),
    ):
        yield


@contextmanager
def keeping_regions() -> Iterator[None]:
    """Stops export from deleting a nested branch or loop that is there only for what it writes.

    Within those, it also keeps each call of a custom operator whose result nothing reads.
    """
    was_impure = Node.is_impure

    def is_impure(node: Node, *args: Any, **kwargs: Any) -> bool:
        is_custom = isinstance(node.target, OpOverload) and node.target.namespace != "aten"
        return is_custom or was_impure(node, *args, **kwargs)

    effectful = torch.fx.node._side_effectful_functions
    added = {higher_order.cond, higher_order.while_loop} - effectful
    effectful |= added
    try:
        with mock.patch.object(Node, "is_impure", is_impure):
            yield
    finally:
        effectful -= added


@contextmanager
def extending_stack_traces(inner_frames: Callable[[], list[FrameSummary]]) -> Iterator[None]:
    """Adds to the stack trace of each traced node, in which export keeps only `forward` frames."""
    original = TracerBase._filter_traceback_frames

    def extended(tracer: TracerBase, frames: StackSummary) -> StackSummary:
        kept = list(original(tracer, frames))
        return StackSummary.from_list(kept + [each for each in inner_frames() if each not in kept])

    with mock.patch.object(TracerBase, "_filter_traceback_frames", extended):
        yield


def write_mark(tensor: torch.Tensor) -> object:
    """Differs after a write in place. Inference tensors keep no count, so theirs always differs."""
    return object() if tensor.is_inference() else tensor._version


def read_tensor_records(archive: Any, name: str) -> list[Any]:
    """The weights and the constants of one program of a .pt2 archive."""
    from torch.export.pt2_archive import _package

    return [_package._load_state_dict(archive, name), _package._load_constants(archive, name)]


def deserialize_program(
    text: bytes, weights: Any, constants: Any, examples: Any
) -> ExportedProgram:
    """A program from its JSON, without the native code that its archive may also hold."""
    from torch._export.serde import schema, serialize

    if not (isinstance(weights, dict) and isinstance(constants, dict)):  # torch unpickles bytes
        raise TypeError("its weights are not a dict")
    description = serialize._bytes_to_dataclass(schema.ExportedProgram, text)
    description.guards_code = []  # Python source, which `program.module()` would run
    deserializer = serialize.ExportedProgramDeserializer()
    return deserializer.deserialize(description, weights, constants, examples)


def archive_versions() -> tuple[int, int]:
    """The versions of the .pt2 container and of its schema that this torch reads."""
    from torch._export.serde.schema import SCHEMA_VERSION
    from torch.export.pt2_archive.constants import ARCHIVE_VERSION_VALUE

    return int(ARCHIVE_VERSION_VALUE), SCHEMA_VERSION[0]


def register_quantized_operators() -> None:
    """Defines `torch.ops.quantized_decomposed`, which quantised programs call."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401


def allow_non_core_operators(config: Any, operators: Iterable[OpOverload]) -> None:
    """Adds to the exceptions of an ExecuTorch `EdgeCompileConfig`, as its own lowering does."""
    config._core_aten_ops_exception_list = [*{*config._core_aten_ops_exception_list, *operators}]


# ---- How capture takes part in an export ----


def export_mode() -> FakeTensorMode:
    """A mode that several exports can share, so that their nodes can meet in one graph."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        symbols = ShapeEnv(tracked_fakes=[], trace_asserts=True)
        return FakeTensorMode(shape_env=symbols, allow_non_fake_inputs=True, export=True)


def export_in(
    mode: FakeTensorMode,
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
) -> ExportedProgram:
    """Exports in a shared mode. With dynamic shapes, the caller must check the guards."""
    symbols: Any = mode.shape_env
    symbols.tracked_fakes, symbols.frozen = [], False
    symbols.pending_fresh_unbacked_symbols.clear()
    mode.fake_tensor_converter = FakeTensorConverter(export=True)
    with ExitStack() as stack:
        stack.enter_context(tracing(TracingContext(mode)))
        stack.enter_context(_shapes_without_guards())
        stack.enter_context(mock.patch.object(_trace, "produce_guards_and_solve_constraints"))
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


@contextmanager
def noting_guards(mode: FakeTensorMode, note: Callable[[Any], None]) -> Iterator[None]:
    """Tells `note` each condition on sizes that a trace comes to rely on, as it does."""

    class Guards(list[Any]):
        def append(self, guard: Any) -> None:
            note(guard.expr)
            super().append(guard)

    with mock.patch.object(mode.shape_env, "guards", Guards()):
        yield


def first_symbol(length: Any) -> Any:
    """The symbol that the length of an input had before a trace learnt anything about it."""
    return length.node._expr


def unify_symbols(mode: FakeTensorMode, program: ExportedProgram, own: Any, first: Any) -> None:
    """Makes a program's symbol for one axis the same as that of the first trace."""
    shapes: Any = mode.shape_env
    if own != first and own not in shapes.replacements:
        shapes._set_replacement(own, first, "one size of two traces")
    if own in program.range_constraints:
        program.range_constraints[first] = program.range_constraints.pop(own)


def _recurrent_shapes(x: Any, state: Any, *rest: Any) -> Any:
    *_, is_bidirectional, batch_first = rest
    parts = state if isinstance(state, list | tuple) else [state]
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    y = x.new_empty(steps, batch, parts[0].shape[2] * (1 + is_bidirectional))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(each.shape) for each in parts)


def _pool_shape(x: Any, *window: Any, **options: Any) -> Any:
    return torch.ops.aten.max_pool1d_with_indices(x, *window, **options)[0]


@contextmanager
def _shapes_without_guards() -> Iterator[None]:
    """Export finds these operators' shapes in a way that would fix the length of a sequence."""
    key, aten = torch._C.DispatchKey.CompositeImplicitAutograd, torch.ops.aten
    layers = (getattr(aten, name).input for name in ("gru", "lstm", "rnn_relu", "rnn_tanh"))
    shapes: dict[Any, Any] = dict.fromkeys(layers, _recurrent_shapes)
    shapes[aten.max_pool1d.default] = _pool_shape

    def choose(operator: Any, own: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        varies = any(isinstance(length, torch.SymInt) for length in x.shape)
        return (shapes[operator] if varies else own)(x, *args, **kwargs)

    with ExitStack() as stack:
        for operator in shapes:
            own = operator.py_kernels.get(key) or partial(operator._op_dk, key)
            stack.callback(operator._dispatch_cache.clear)
            kernel = partial(choose, operator, own)
            stack.enter_context(mock.patch.dict(operator.py_kernels, {key: kernel}))
            operator._dispatch_cache.clear()
        yield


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


def without_validating_distributions() -> AbstractContextManager[Any]:
    """`torch.distributions` checks its arguments with a Python `if`, which cannot be traced."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
