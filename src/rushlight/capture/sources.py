"""Turns whatever the user has into a functional `ExportedProgram`."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rushlight.capture.archive import load_program
from rushlight.capture.suitability import (
    refuse_aliased_inputs,
    refuse_dynamic_shapes,
    refuse_merged_inputs,
    refuse_training,
)
from rushlight.capture.tracing import export_module
from rushlight.errors import RushlightError
from rushlight.graph import eliminate_common_subexpressions, fold_noops, functionalize
from rushlight.graph.quiet import quiet
from rushlight.graph.torch_internals import pytree

Source = torch.nn.Module | ExportedProgram | str | os.PathLike[str]


def capture(
    source: Source, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, trust: bool = False
) -> ExportedProgram:
    """A new functional program in which every piece of state is a mutation output.

    It shares its weights with `source`, and changes neither that nor the arguments. `trust` lets a
    .pt2 file run the code in its pickles.
    """
    with quiet():
        if isinstance(source, torch.nn.Module):
            examples = example_inputs(source, args, kwargs)
            program = export_module(source, *pytree.tree_map_only(torch.Tensor, _copy, examples))
        else:
            program = _exported(source, trust)
            examples = program.example_inputs or ((), {})
            refuse_dynamic_shapes(program)
            refuse_merged_inputs(program)
        refuse_training(program)
        program = functionalize(program)
        refuse_aliased_inputs(program, examples)
        return eliminate_common_subexpressions(fold_noops(program))


def example_inputs(
    module: torch.nn.Module, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of one call as a tuple and a dictionary, with arrays turned into tensors."""
    kwargs = dict(kwargs or {})
    readings = [tuple(args)] if isinstance(args, tuple | list) else []
    readings += [] if isinstance(args, tuple) else [(args,)]
    problems = [_binding_problem(module, reading, kwargs) for reading in readings]
    if all(problems):
        raise RushlightError(
            f"the example arguments do not fit {type(module).__name__}.forward: {problems[0]}. "
            "Pass the arguments of one call, as in compile(module, (x,))."
        )
    tensors = (*module.parameters(), *module.buffers())
    keeps_float64 = any(tensor.dtype is torch.float64 for tensor in tensors)

    def as_tensor(array: Any) -> torch.Tensor:
        narrow = array.dtype.type is np.float64 and not keeps_float64
        try:
            return torch.from_numpy(np.array(array, np.float32 if narrow else array.dtype.type))
        except TypeError:
            raise RushlightError(f"an example argument is an array of {array.dtype}") from None

    examples = readings[problems.index("")], kwargs
    return pytree.tree_map_only((np.ndarray, np.generic), as_tensor, examples)  # type: ignore[no-any-return]


def _binding_problem(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        raise RushlightError("TorchScript cannot be exported. Pass the Python module it came from.")
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Export would trace two arguments that are one tensor as a single input."""
    if tensor.layout is not torch.strided:
        raise RushlightError("an example argument is sparse. Convert it with to_dense().")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _exported(source: object, trust: bool) -> ExportedProgram:
    if isinstance(source, ExportedProgram):
        return source
    if isinstance(source, str | os.PathLike):
        return load_program(source, trust=trust)
    raise RushlightError(
        "a model must be a torch.nn.Module, an ExportedProgram or the path of a .pt2 file, "
        f"not a {type(source).__name__}"
    )
