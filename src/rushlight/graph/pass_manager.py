"""Lets the public passes run inside ExecuTorch's pass manager.

The manager works on a shallow copy of the program, and shows an `ExportPass` only its graph module.
Such a pass can name the program that was given to `transform`, but the signature that must follow
the graph is the copy's. ExecuTorch has no API for that copy, so it is read from the manager's frame
on the call stack. The older `PassManager` makes no copy, so there the program itself is edited.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from traceback import walk_stack
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from torch.export import ExportedProgram
from torch.fx import GraphModule

from rushlight.errors import RushlightError
from rushlight.graph.dialects import is_edge
from rushlight.graph.operators import outputs_of
from rushlight.graph.torch_internals import allow_non_core_operators, update_program

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MANAGER = "executorch.exir.pass_manager", "ExportedProgramPassManager.__call__"
_OLDER_MANAGER = "torch.fx.passes.infra.pass_manager", "PassManager.__call__"
_OWN_CALL = __name__, "_run_on_current"
_TRANSFORM_PROGRAM = "executorch.exir.program._program", "_transform_with_pass_manager"
_LOWER = "executorch.exir.program._program", "to_edge_transform_and_lower"
_TRANSFORM_METHODS = "executorch.exir.program._program", "EdgeProgramManager.transform"


def public_pass(
    function: Callable[Concatenate[ExportedProgram, Parameters], Result],
) -> Callable[Concatenate[ExportedProgram, Parameters], Result]:
    """Checks the first argument of a pass, and during a transform applies it to the right program.

    There the argument may also be the graph module. A pass that returns a program then returns a
    graph module, which makes the pass itself a valid transform pass.
    """

    @wraps(function)
    def run(program: Any, *args: Any, **kwargs: Any) -> Any:
        current = _current_program()
        if current is not None and program is current:
            _follow_older_manager(current)
        if current is not None and _stands_for(program, current):
            return _run_on_current(lambda each: function(each, *args, **kwargs), program, current)
        if not isinstance(program, ExportedProgram):
            raise RushlightError(
                f"{function.__name__} takes an ExportedProgram first, and got a "
                f"{type(program).__name__}. Get one from torch.export.export(module, args), "
                "or from edge.exported_program()."
            )
        return function(program, *args, **kwargs)

    return cast(Any, run)  # type: ignore[no-any-return]


def is_being_transformed(program: ExportedProgram) -> bool:
    return program is _current_program()


def allow_in_transform(operators: Iterable[Any]) -> None:
    """Makes a running `transform` accept these operators, which are outside the core set."""
    if (config := _local(_TRANSFORM_METHODS, "compile_config")) is not None:
        allow_non_core_operators(config, operators)


def _current_program() -> Any:
    """The program whose signature follows the graph during a transform, and otherwise None."""
    return _local(_MANAGER, "exported_program") or _local(_TRANSFORM_PROGRAM, "self")


def _follow_older_manager(current: ExportedProgram) -> None:
    """That manager holds the newest graph module itself, unless a pass has just given us one."""
    if _local(_MANAGER, "exported_program") is None and _local(_OWN_CALL, "given") is None:
        _adopt_graph(current, _local(_OLDER_MANAGER, "module") or current.graph_module)


def _stands_for(given: Any, current: ExportedProgram) -> bool:
    """Whether `given` is another way to name the program that the manager is transforming."""
    if isinstance(given, ExportedProgram):
        aten_programs = _local(_LOWER, "aten_programs") or {}
        sources = [_local(_TRANSFORM_PROGRAM, "self"), *aten_programs.values()]
        is_source = any(given is each for each in sources)
        return given is not current and (is_source or given.graph_module is current.graph_module)
    return isinstance(given, GraphModule)


def _run_on_current(
    function: Callable[[ExportedProgram], Any],
    given: ExportedProgram | GraphModule,
    current: ExportedProgram,
) -> Any:
    if isinstance(given, GraphModule):
        _adopt_graph(current, given)
    result = function(current)
    source = _local(_TRANSFORM_PROGRAM, "self")
    if isinstance(given, ExportedProgram) and is_edge(given) == is_edge(current):
        vars(given).update(vars(current))
    if source is not None and source.graph_module is current.graph_module:
        vars(source).update(vars(current))  # its graph has been edited, so its signature must be
    if not isinstance(result, ExportedProgram):
        return result
    if result is current:
        return current if isinstance(given, ExportedProgram) and not is_edge(given) else given
    vars(current).update(vars(result))
    return result.graph_module if isinstance(given, GraphModule) else result


def _adopt_graph(current: ExportedProgram, module: GraphModule) -> None:
    """An `ExportPass` may have traced a new graph module, which the manager has not yet seen."""
    sizes = [
        (len(graph.find_nodes(op="placeholder")), len(outputs_of(graph)))
        for graph in (module.graph, current.graph)
    ]
    is_region = any(module is each for each in list(current.graph_module.modules())[1:])
    if is_region or sizes[0] != sizes[1]:
        raise RushlightError(
            "This graph module is not the top level of the program that is being transformed. "
            "Pass the one that the pass manager gave, which includes its branches and loops."
        )
    update_program(current, graph_module=module)


def _local(function: tuple[str, str], name: str) -> Any:
    """A local variable of the innermost running call of a function, or None."""
    for frame, _ in walk_stack(inspect.currentframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_qualname) == function:
            return frame.f_locals[name]
    return None
