"""Turns whatever the user has into functional `ExportedProgram`s."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.capture.archive import load_program
from rushlight.capture.heap.python_model import Entry, signature_of
from rushlight.capture.modules import capture_entries
from rushlight.capture.sharing import check_sharing
from rushlight.capture.suitability import (
    refuse_aliased_inputs,
    refuse_dropout,
    refuse_merged_inputs,
    refuse_running_statistics,
)
from rushlight.capture.tracing.examples import (
    Keywords,
    example_inputs,
    own_copy,
    unused_examples_warning,
    zeros_for,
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
from rushlight.graph.size_guards import HoldsWithin
from rushlight.graph.torch_internals import pytree
from rushlight.importers import import_model, is_model_file, way_to_convert

Source = Callable[..., Any] | ExportedProgram | str | os.PathLike[str]
"""A module, a bound method or a function; an exported program; or the path of a model file."""
Methods = Mapping[str, Source | tuple[Any, ...]]
"""By name, a source, or a tuple of a source, its example arguments and perhaps their keywords."""
_Captured = tuple[dict[str, ExportedProgram], list[str]]
"""The program of each method, and the warnings for the user."""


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
    methods = {"forward": _imported("forward", (source, args, kwargs))}
    programs, notes = _capture_methods(
        methods, (), None, trust, False, {"forward": dynamic_shapes}, None
    )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return programs["forward"]


def capture_methods(
    methods: Methods,
    args: Any = (),
    kwargs: Keywords = None,
    *,
    trust: bool = False,
    allows_dropout: bool = False,
    dynamic_shapes: Mapping[str, Any] | None = None,
) -> dict[str, ExportedProgram]:
    """As `capture`, for methods over one state. `args` serve those that have none of their own.

    The variants of each method whose sizes vary are in the result too, under names of their own.
    """
    # Ahead of the tracing, which silences warnings.
    imported = {name: _imported(name, method) for name, method in methods.items()}
    options = trust, allows_dropout, dynamic_shapes or {}
    programs, notes = _with_variants(partial(_capture_methods, imported, args, kwargs, *options))
    for name, method in methods.items():
        source, *examples = split_method(name, method)
        if not is_python(source) and (note := unused_examples_warning(programs[name], *examples)):
            notes.append(note)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return programs


def _with_variants(attempt: Callable[[Ranges], _Captured]) -> _Captured:
    """Narrows the sizes of the general traces until those hold. Variants take the other sizes."""
    holds: dict[str, range] = {}
    narrowed: HoldsWithin | None = None
    while True:
        try:
            return attempt(holds)
        except HoldsWithin as error:
            if holds | error.ranges == holds:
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
) -> _Captured:
    """`holds` has the sizes for which a general trace is right. With None, it makes no variants."""
    programs, entries, examples, notes = {}, {}, {}, list[str]()
    facts: dict[str, dict[str, Any]] = {name: {} for name in methods}
    with quiet():
        for name, method in methods.items():
            source, own_args, own_kwargs = split_method(name, method, args, kwargs)
            shapes = dynamic_shapes.get(name)
            if is_python(source):
                examples[name] = example_inputs(source, own_args, own_kwargs)
                call = pytree.tree_map_only(torch.Tensor, own_copy, examples[name])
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
                    entries[own] = _entry(module, zeros_for(exported), True, general, fixed)
                examples[own], facts[own] = examples[name], {AXES: general, VARIANT: (name, fixed)}
        if entries:
            signatures = (program.graph_signature for program in programs.values())
            written = {name for each in signatures for name in each.buffers_to_mutate.values()}
            traced, notes = capture_entries(entries, written)
            programs |= traced
        notes += check_sharing({name: programs[name] for name in methods}, entries)
        for name, program in programs.items():
            if not allows_dropout:
                refuse_dropout(program)
            refuse_aliased_inputs(program, examples[name])
            eliminate_common_subexpressions(fold_noops(program))
            program.graph_module.meta |= facts[name] if facts[name][AXES] else {}
    return {name: programs[name] for name in facts}, notes


def _axes(function: Callable[..., Any], call: tuple[Any, Any], dynamic_shapes: Any) -> Axes:
    if dynamic_shapes is None:
        return {}
    named = signature_of(function).bind(*call[0], **call[1]).arguments
    return axes_given(named, pytree.tree_leaves(call), dynamic_shapes)


def _entry(function: Any, call: Any, by_name: bool, axes: Axes, fixed: Fixed = ()) -> Entry:
    args, kwargs = example_for(call, axes, fixed)
    varying = {at: a for at, a in axes.items() if a.name not in dict(fixed) and a.high > 1}
    return Entry(function, args, dict(kwargs or {}), by_name, varying)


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
