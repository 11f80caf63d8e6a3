"""The way from an `ExportedProgram` to ExecuTorch's own program manager."""

import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any

from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase

from rushlight.capture.archive import load_program
from rushlight.capture.suitability import refuse_merged_inputs, refuse_training
from rushlight.errors import RushlightError, missing_extra
from rushlight.executorch import workarounds
from rushlight.executorch.cache_writes import write_caches_in_place
from rushlight.executorch.limits import refuse_missing_kernels, refuse_while_loops
from rushlight.executorch.rewrites import rewrite_operators
from rushlight.graph import (
    eliminate_common_subexpressions,
    fold_noops,
    functionalize,
    rebuild_signature,
)
from rushlight.graph.dialects import is_edge
from rushlight.graph.quiet import first_line, quiet


def to_executorch(
    program: ExportedProgram | str | os.PathLike[str],
    partitioner: Any = None,
    *,
    passes: Iterable[Callable[..., Any]] = (),
) -> Any:
    """ExecuTorch's `ExecutorchProgramManager` for an ATen or edge program, which stays unchanged.

    `partitioner` is one ExecuTorch partitioner or a list. `passes` run on the edge program before
    it. Each is an ExecuTorch pass, or a function that edits or returns an `ExportedProgram`.
    """
    if importlib.util.find_spec("executorch") is None:
        raise missing_extra("to_executorch", "executorch")
    if isinstance(program, str | os.PathLike):
        program = load_program(program)
    if not isinstance(program, ExportedProgram):
        raise RushlightError(
            f"to_executorch takes an ExportedProgram, not a {type(program).__name__}. "
            "Make one with torch.export.export(module, args)."
        )
    partitioners = list(partitioner) if isinstance(partitioner, list | tuple) else [partitioner]
    refuse_merged_inputs(program)
    refuse_training(program)
    refuse_while_loops(program)
    with quiet():
        program = _simplify(program)
        rewrite_operators(program)
        try:
            edge = _to_edge(program, [each for each in partitioners if each], list(passes))
            return _emit(edge)
        except RushlightError:
            raise
        except Exception as error:
            cause = error.__cause__ or error  # the pass manager wraps what a pass raises
            raise RushlightError(
                f"ExecuTorch cannot lower this program: {first_line(cause)[:400]}"
            ) from error


def _simplify(program: ExportedProgram) -> ExportedProgram:
    return eliminate_common_subexpressions(fold_noops(functionalize(program)))


def _to_edge(program: ExportedProgram, partitioners: list[Any], passes: list[Any]) -> Any:
    from executorch import exir
    from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult

    class ProgramPass(ExportedProgramPassBase):  # type: ignore[misc]
        def __init__(self, function: Callable[[ExportedProgram], Any]) -> None:
            self.function = function

        def call(self, edge: ExportedProgram) -> Any:
            result = self.function(edge)
            result = result if isinstance(result, ExportedProgram) else edge
            return ExportedProgramPassResult(rebuild_signature(result), True)

    steps = [
        each if isinstance(each, PassBase | ExportedProgramPassBase) else ProgramPass(each)
        for each in (_simplify, *passes, *([_simplify] if passes else []))
    ]
    if is_edge(program):
        unchecked = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.EdgeProgramManager(program, compile_config=unchecked).transform(steps)
        for partitioner in partitioners:
            edge = edge.to_backend(partitioner)
        return edge
    workarounds.untie_state(program)
    workarounds.separate_writes(program)
    return exir.to_edge_transform_and_lower(program, steps, partitioners)


def _emit(edge: Any) -> Any:
    from executorch import exir
    from executorch.exir.passes import MemoryPlanningPass

    program = edge.exported_program()
    workarounds.keep_region_results(program)
    workarounds.protect_mutated_arguments(program)
    workarounds.force_write_backs(program)
    write_caches_in_place(program)
    workarounds.order_write_backs(program)
    workarounds.keep_initial_values(program)
    # A planned input is a copy of the caller's tensor, so a write to it would never reach them.
    writes_inputs = bool(program.graph_signature.user_inputs_to_mutate)
    planning = MemoryPlanningPass(alloc_graph_input=not writes_inputs)
    manager = edge.to_executorch(exir.ExecutorchBackendConfig(memory_planning_pass=planning))
    refuse_missing_kernels(manager.exported_program())
    return manager
