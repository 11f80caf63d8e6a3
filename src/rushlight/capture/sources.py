"""Turns whatever the user has into functional `ExportedProgram`s."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rushlight.capture.archive import load_program
from rushlight.capture.heap.python_model import Entry, owner_of, signature_of
from rushlight.capture.modules import capture_entries
from rushlight.capture.suitability import (
    refuse_aliased_inputs,
    refuse_dropout,
    refuse_merged_inputs,
    refuse_running_statistics,
)
from rushlight.errors import RushlightError
from rushlight.graph import eliminate_common_subexpressions, fold_noops, functionalize
from rushlight.graph.dimensions import (
    AXES,
    VARIANT,
    Axes,
    Fixed,
    Ranges,
    axes_exported,
    axes_given,
    example_for,
    general_axes,
    variants_of,
)
from rushlight.graph.quiet import quiet
from rushlight.graph.signature import user_inputs
from rushlight.graph.size_guards import HoldsWithin
from rushlight.graph.torch_internals import pytree
from rushlight.importers import import_model, is_model_file, way_to_convert

Source = Callable[..., Any] | ExportedProgram | str | os.PathLike[str]
"""A module, a bound method or a function; an exported program; or the path of a model file."""
Methods = Mapping[str, Source | tuple[Any, ...]]
"""By name, a source, or a tuple of a source, its example arguments and perhaps their keywords."""
Keywords = Mapping[str, Any] | None
_ARGUMENT_TYPES = (type(None), int, float, str, Enum, np.ndarray, np.generic, torch.Tensor)


def capture(
    source: Source,
    args: Any = (),
    kwargs: Keywords = None,
    *,
    trust: bool = False,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """A new functional program in which every piece of state is a mutation output.

    It shares its weights with `source`, and changes neither that nor the arguments. `trust` lets a
    .pt2 file run the code in its pickles.
    """
    methods, shapes = {"forward": (source, args, kwargs)}, {"forward": dynamic_shapes}
    return capture_methods(methods, trust=trust, dynamic_shapes=shapes, variants=False)["forward"]


def capture_methods(
    methods: Methods,
    args: Any = (),
    kwargs: Keywords = None,
    *,
    trust: bool = False,
    allows_dropout: bool = False,
    dynamic_shapes: Mapping[str, Any] | None = None,
    variants: bool = True,
) -> dict[str, ExportedProgram]:
    """As `capture`, for methods over one state. `args` serve those that have none of their own.

    With `variants`, those of each method whose sizes vary follow the methods.
    """
    # Ahead of the tracing, which silences warnings.
    methods = {name: _imported(name, method) for name, method in methods.items()}
    holds: dict[str, range] = {}
    narrowed: HoldsWithin | None = None
    while True:
        try:
            options = trust, allows_dropout, dynamic_shapes or {}, holds if variants else None
            return _capture_methods(methods, args, kwargs, *options)
        except HoldsWithin as error:
            if not variants or holds | error.ranges == holds:
                raise
            holds, narrowed = holds | error.ranges, error
        except RushlightError as error:
            if narrowed:  # The variants did not help, so the bounds themselves must change.
                raise narrowed from error
            raise


def _imported(name: str, method: Any) -> Any:
    source = split_method(name, method)[0]
    return import_model(source) if is_model_file(source) else method


def _capture_methods(
    methods: Methods,
    args: Any,
    kwargs: Keywords,
    trust: bool,
    allows_dropout: bool,
    dynamic_shapes: Mapping[str, Any],
    holds: Ranges | None,
) -> dict[str, ExportedProgram]:
    """Without `holds`, it makes no variants."""
    programs, entries, examples, notes = {}, {}, {}, list[str]()
    facts: dict[str, dict[str, Any]] = {name: {} for name in methods}
    with quiet():
        for name, method in methods.items():
            source, own_args, own_kwargs = split_method(name, method, args, kwargs)
            shapes = dynamic_shapes.get(name)
            if is_python(source):
                examples[name] = example_inputs(source, own_args, own_kwargs)
                call = pytree.tree_map_only(torch.Tensor, _copy, examples[name])
                axes = _axes(source, call, shapes)
                general = general_axes(axes, holds or {})
                entries[name] = _entry(source, call, method is source, general)
            else:
                exported = _exported(source, trust, shapes)
                examples[name], axes = exported.example_inputs or ((), {}), axes_exported(exported)
                programs[name], general = functionalize(exported), general_axes(axes, {})
            facts[name] = {AXES: general}
            for fixed in variants_of(axes, general) if holds is not None else ():
                own = "_".join([name, "with", *(f"{size}_{n}" for size, n in fixed)])
                if name in entries:
                    entries[own] = _entry(source, call, method is source, general, fixed)
                else:
                    module = programs[name].module()
                    entries[own] = _entry(module, _zeros(exported), True, general, fixed)
                examples[own], facts[own] = examples[name], {AXES: general, VARIANT: (name, fixed)}
        if entries:
            signatures = (program.graph_signature for program in programs.values())
            written = {name for each in signatures for name in each.buffers_to_mutate.values()}
            traced, notes = capture_entries(entries, written)
            programs |= traced
        for name, program in programs.items():
            if not allows_dropout:
                refuse_dropout(program)
            refuse_aliased_inputs(program, examples[name])
            eliminate_common_subexpressions(fold_noops(program))
            program.graph_module.meta |= facts[name] if facts[name][AXES] else {}
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return {name: programs[name] for name in facts}


def _axes(function: Callable[..., Any], call: tuple[Any, Any], dynamic_shapes: Any) -> Axes:
    if dynamic_shapes is None:
        return {}
    named = signature_of(function).bind(*call[0], **call[1]).arguments
    return axes_given(named, pytree.tree_leaves(call), dynamic_shapes)


def _entry(function: Any, call: Any, by_name: bool, axes: Axes, fixed: Fixed = ()) -> Entry:
    args, kwargs = example_for(call, axes, fixed)
    varying = {at: a for at, a in axes.items() if a.name not in dict(fixed) and a.high > 1}
    return Entry(function, args, dict(kwargs or {}), by_name, varying)


def _zeros(program: ExportedProgram) -> Any:
    """Arguments that fit the program, since it need not have kept any."""

    def like(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.zeros([n if isinstance(n, int) else 2 for n in value.shape], dtype=value.dtype)

    leaves = [like(node.meta.get("val")) for node in user_inputs(program)]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def split_method(
    name: str, method: Any, args: Any = (), kwargs: Keywords = None
) -> tuple[Any, Any, Keywords]:
    """One value of a dict of methods, as its source, its arguments and their keywords."""
    if not isinstance(method, tuple | list):
        return method, args, kwargs
    if len(method) not in (2, 3):
        raise RushlightError(
            f"The method {name!r} is a tuple of {len(method)}. Give a module or a method with the "
            f"arguments of one call, as in {{{name!r}: (module, (x,))}}."
        )
    return method[0], method[1], method[2] if len(method) == 3 else None


def is_python(source: object) -> bool:
    """Whether it is Python code to trace, and not a program or a file."""
    is_code = callable(source) and not isinstance(source, ExportedProgram | type)
    return is_code and not inspect.isbuiltin(source)


def example_inputs(
    function: Callable[..., Any], args: Any, kwargs: Keywords
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of one call as a tuple and a dictionary, with arrays turned into tensors."""
    if not isinstance(kwargs, Mapping | None):
        raise RushlightError(
            f"The third argument is for keywords, and is a {type(kwargs).__name__}. "
            "Pass all the arguments of one call as a tuple, as in compile(module, (x, y))."
        )
    owner, kwargs = owner_of(function), dict(kwargs or {})
    readings = [tuple(args)] if isinstance(args, tuple | list) else []
    readings += [] if isinstance(args, tuple) else [(args,)]
    problems = [_binding_problem(function, reading, kwargs) for reading in readings]
    if all(problems):
        label = getattr(function, "__qualname__", f"{type(owner).__name__}.forward")
        raise RushlightError(
            f"the example arguments do not fit {label}: {problems[0]}. "
            "Pass the arguments of one call, as in compile(module, (x,))."
        )
    tensors = (*owner.parameters(), *owner.buffers()) if isinstance(owner, torch.nn.Module) else ()
    keeps_float64 = any(tensor.dtype is torch.float64 for tensor in tensors)

    def as_tensor(array: Any) -> torch.Tensor:
        narrow = array.dtype.type is np.float64 and not keeps_float64
        try:
            return torch.from_numpy(np.array(array, np.float32 if narrow else array.dtype.type))
        except TypeError:
            raise RushlightError(f"an example argument is an array of {array.dtype}") from None

    examples = readings[problems.index("")], kwargs
    for leaf in pytree.tree_leaves(examples):
        if not isinstance(leaf, _ARGUMENT_TYPES):
            raise RushlightError(
                f"An example argument is a {type(leaf).__name__}, and compiled code takes only "
                "tensors, in tuples, lists and dicts, and values that are fixed. To make it part "
                "of the model and its state, keep it in an attribute, or bind it by name with "
                "functools.partial."
            )
    return pytree.tree_map_only((np.ndarray, np.generic), as_tensor, examples)  # type: ignore[no-any-return]


def _binding_problem(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    if isinstance(function, torch.jit.ScriptModule | torch.ScriptMethod | torch.ScriptFunction):
        raise RushlightError("TorchScript cannot be exported. Pass the Python module it came from.")
    try:
        signature_of(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Export would trace two arguments that are one tensor as a single input."""
    if tensor.layout is not torch.strided:
        raise RushlightError("an example argument is sparse. Convert it with to_dense().")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def open_program(path: str | os.PathLike[str], trust: bool = False) -> ExportedProgram:
    """The program in a .pt2, .onnx or .tflite file. Some other formats get a way to convert."""
    if is_model_file(path):
        return import_model(path)
    try:
        return load_program(path, trust=trust)
    except RushlightError:
        if Path(path).is_file() and (advice := way_to_convert(path)):
            raise RushlightError(f"{os.fspath(path)} {advice}") from None
        raise


def _exported(source: object, trust: bool, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(source, str | os.PathLike):
        source = open_program(source, trust)
    if not isinstance(source, ExportedProgram):
        raise RushlightError(
            "a model must be a torch.nn.Module, a method or function written in Python, an "
            f"ExportedProgram or the path of a .pt2, .onnx or .tflite file, "
            f"not a {type(source).__name__}"
        )
    if dynamic_shapes is not None:
        raise RushlightError(
            "An exported program has its own shapes. Give dynamic_shapes to torch.export.export."
        )
    refuse_merged_inputs(source)
    refuse_running_statistics(source)
    return source
