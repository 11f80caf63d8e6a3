"""Takes `ExportedProgram`s to ExecuTorch's own program manager."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase

from rushlight.capture import open_program
from rushlight.capture.sharing import check_sharing
from rushlight.capture.suitability import (
    refuse_dropout,
    refuse_merged_inputs,
    refuse_running_statistics,
)
from rushlight.errors import RushlightError, missing_extra
from rushlight.executorch import workarounds
from rushlight.executorch.configuration import split_config, with_planning
from rushlight.executorch.limits import refuse_missing_kernels, refuse_while_loops
from rushlight.executorch.rewrites import rewrite_operators
from rushlight.executorch.shared_state import shared_state
from rushlight.graph import (
    eliminate_common_subexpressions,
    fold_noops,
    rebuild_signature,
    reinplace,
)
from rushlight.graph.dialects import is_edge
from rushlight.graph.functionalization import functionalize_with_state
from rushlight.graph.quiet import first_line, quiet

Source = ExportedProgram | str | os.PathLike[str]


def to_executorch(
    program: Source | Mapping[str, Source],
    partitioner: Any = None,
    *,
    passes: Iterable[Callable[..., Any]] = (),
    config: Any = None,
) -> Any:
    """Lowers a program with its state, and returns ExecuTorch's `ExecutorchProgramManager`.

    `program` is an ATen or edge `ExportedProgram`, which is not changed, or the path of a `.pt2`,
    `.onnx` or `.tflite` file. For several methods it is a dict from the name of each to one of
    those. Methods share the buffers that have the same name.
    `partitioner` hands parts of the graph to a delegate. It is one ExecuTorch partitioner, a list
    of them to apply in order, or a dict of those by the names of methods.
    `passes` run on each edge program before it is partitioned. Each is an ExecuTorch pass, or a
    function that takes an `ExportedProgram` and edits it or returns another.
    `config` is an `EdgeCompileConfig`, an `ExecutorchBackendConfig`, or a tuple of one of each.
    """
    if importlib.util.find_spec("executorch") is None:
        raise missing_extra("to_executorch", "executorch")
    # With autograd on, ExecuTorch cannot lower a write of a layer's result to a buffer.
    with quiet(), torch.no_grad():
        sources = program if isinstance(program, Mapping) else {"forward": program}
        if not sources or not all(isinstance(name, str) and name for name in sources):
            raise RushlightError("A dict of methods needs at least one, and each needs a name.")
        partitioners = _partitioners(partitioner, sources)
        edge_config, backend_config = split_config(config)
        programs = {name: _prepared(source) for name, source in sources.items()}
        state, notes = shared_state(programs), check_sharing(programs, ())
        steps = _transform_passes(passes, state)
        try:
            edge = _to_edge(programs, steps, partitioners, edge_config)
            lowered = _emit(edge, backend_config)
        except RushlightError:
            raise
        except Exception as error:
            cause = error.__cause__ or error  # the pass manager wraps what a pass raises
            raise RushlightError(
                f"ExecuTorch cannot lower this program: {first_line(cause)[:400]}"
            ) from error
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return lowered


def _partitioners(given: Any, methods: Collection[str]) -> dict[str, list[Any]]:
    """The list of partitioners for each method."""
    from executorch.exir.backend.partitioner import Partitioner

    by_method = given if isinstance(given, Mapping) else dict.fromkeys(methods, given)
    if unknown := [name for name in by_method if name not in methods]:
        raise RushlightError(f"partitioner names {unknown}, and the methods are {list(methods)}.")
    found = {}
    for name in methods:
        chosen = by_method.get(name)
        listed = chosen if isinstance(chosen, list | tuple) else [chosen]
        found[name] = [each for each in listed if each is not None]
        if wrong := [each for each in found[name] if not isinstance(each, Partitioner)]:
            raise RushlightError(
                "The second argument of to_executorch is a partitioner, such as "
                f"XnnpackPartitioner(), and got a {type(wrong[0]).__name__}."
            )
    return found


def _prepared(source: Source) -> ExportedProgram:
    """A new functional program, in operators that ExecuTorch computes as PyTorch does."""
    program = open_program(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(program, ExportedProgram):
        raise RushlightError(
            f"to_executorch takes an ExportedProgram, not a {type(program).__name__}. "
            "Make one with torch.export.export(module, args)."
        )
    refuse_merged_inputs(program)
    refuse_running_statistics(program)
    refuse_dropout(program)
    refuse_while_loops(program)
    program = _simplify(program)
    rewrite_operators(program)
    return program


def _simplify(program: ExportedProgram, state: Collection[str] = ()) -> ExportedProgram:
    return eliminate_common_subexpressions(fold_noops(functionalize_with_state(program, state)))


def _transform_passes(passes: Iterable[Callable[..., Any]], state: Collection[str]) -> list[Any]:
    """The caller's passes between our own, each in a form that ExecuTorch's manager runs."""
    from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult

    class ProgramPass(ExportedProgramPassBase):  # type: ignore[misc]
        def __init__(self, function: Callable[[ExportedProgram], Any]) -> None:
            self.function = function

        def call(self, edge: ExportedProgram) -> Any:
            result = self.function(edge)
            result = result if isinstance(result, ExportedProgram) else edge
            return ExportedProgramPassResult(rebuild_signature(result), True)

    if not isinstance(passes, Iterable) or not all(map(callable, passes := list(passes))):
        raise RushlightError(f"passes must be a list of passes or functions, and is {passes!r}.")
    simplify = partial(_simplify, state=state)
    steps: list[Any] = [simplify, *passes, simplify] if passes else [simplify]
    return [
        each if isinstance(each, PassBase | ExportedProgramPassBase) else ProgramPass(each)
        for each in steps
    ]


def _to_edge(
    programs: dict[str, ExportedProgram],
    steps: list[Any],
    partitioners: dict[str, list[Any]],
    config: Any,
) -> Any:
    from executorch import exir

    if not any(map(is_edge, programs.values())):
        for program in programs.values():
            workarounds.untie_state(program)
            workarounds.separate_writes(program)
        return exir.to_edge_transform_and_lower(programs, steps, partitioners, None, config)
    if not all(map(is_edge, programs.values())):
        raise RushlightError("The methods must all be ATen programs, or all be edge programs.")
    config._check_ir_validity = False  # it may hold the operators of any back end by now
    edge = exir.EdgeProgramManager(programs, compile_config=config).transform(steps)
    for turn in range(max(map(len, partitioners.values()))):
        edge = edge.to_backend({n: each[turn] for n, each in partitioners.items() if each[turn:]})
    return edge


def _emit(edge: Any, config: Any) -> Any:
    import_module("executorch.kernels.quantized")  # which registers their `out` variants
    programs = [edge.exported_program(name) for name in edge.methods]
    for program in programs:
        workarounds.keep_region_results(program)
        workarounds.protect_mutated_arguments(program)
        workarounds.force_write_backs(program)
        reinplace(program)
        workarounds.keep_initial_values(program)
    signatures = [program.graph_signature for program in programs]
    config = with_planning(
        config,
        writes_inputs=any(each.user_inputs_to_mutate for each in signatures),
        shares_state=sum(bool(each.buffers_to_mutate) for each in signatures) > 1,
    )
    manager = edge.to_executorch(config)
    for name in sorted(manager.methods):
        refuse_missing_kernels(manager.exported_program(name))
    return manager
