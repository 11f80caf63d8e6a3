"""Runs a compiled model beside its source, and judges each tensor after each call."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rushlight import tolerances
from rushlight.capture import Methods, Source
from rushlight.capture.assembly.variables import PHASE
from rushlight.errors import RushlightError
from rushlight.frontend.random_numbers import RANDOM_STATE
from rushlight.graph.import_options import options_from
from rushlight.graph.torch_internals import pytree
from rushlight.importers import import_model, is_model_file
from rushlight.ir.interface import Port, Signature, Structure
from rushlight.ir.types import Array
from rushlight.runtime.arguments import BoundCall, as_array
from rushlight.runtime.model import Model, as_arguments
from rushlight.verification.dithering import dithered
from rushlight.verification.file_reference import FileReference, runtime_of
from rushlight.verification.integer_reference import first_difference, integer_program
from rushlight.verification.reference import ExactReference, Reference, functions_of, programs_of

Oracle = Reference | FileReference
Call = tuple[str, tuple[Any, ...]]
Pairs = dict[str, tuple[Array, Array]]
"""By the name of each tensor, its value in the compiled model and in PyTorch."""

_DITHERED_RUNS = 3


def verify(
    model: Model,
    source: Source | Methods,
    calls: Iterable[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    trust: bool = False,
) -> dict[str, float]:
    """Runs a reset clone of the model beside `source`, and changes neither.

    After each call it compares the outputs, the mutated inputs and the state. It raises at the
    first difference, and otherwise gives the largest absolute error of each tensor. For a dict of
    methods, each call is a pair of the method's name and its arguments.
    `rtol` and `atol` replace the tolerances, which follow the types. `trust` is as for `compile`.
    Against a quantised program, it first checks the integer arithmetic bit for bit.
    An .onnx or .tflite file runs on ONNX Runtime or LiteRT, as the model imported it.
    """
    if not isinstance(model, Model):
        raise RushlightError(
            f"verify takes the compiled model first, and got a {type(model).__name__}. "
            "Call it as verify(model, module, calls)."
        )
    if isinstance(source, Model):
        raise RushlightError("verify compares with what the model was compiled from. Pass that.")
    for tolerance in (rtol, atol):
        if not (tolerance is None or (isinstance(tolerance, Real) and float(tolerance) >= 0)):
            raise RushlightError(f"rtol and atol must be zero or more, and got {tolerance!r}.")
    if any(RANDOM_STATE in state.format.names for state in model.manifest.states):
        raise RushlightError(
            "This model draws random numbers, which follow PyTorch's distributions and not its "
            "values. To verify the rest of it, compile it with those numbers as an input."
        )
    only = None if isinstance(source, Mapping) else model.default_method.signature.name
    methods = source if isinstance(source, Mapping) else {str(only): source}
    oracle, from_file = "PyTorch", None
    if isinstance(source, str | os.PathLike) and is_model_file(source):
        options, fresh = options_from(model.manifest.import_options), model.clone()
        with warnings.catch_warnings(action="ignore"):  # which the user has seen
            methods = {str(only): import_model(source, **options)}
        fresh.reset()
        oracle = runtime_of(source)
        from_file = partial(FileReference, source, options, fresh.state_dict())
    functions = functions_of(methods, trust)
    reference: Callable[[], Oracle] = from_file or partial(Reference, functions)
    named = _named_calls(calls, only, functions.keys() & model.methods.keys())
    programs = programs_of(methods, dict(named), trust) if model.manifest.quantized else {}
    verdict = _check_integers(model, programs, named)
    spreads = cache(partial(_spreads, model, programs, functions, named))
    types = [model.manifest.weight_dtype, *(p.torch_dtype or "float32" for p in _ports(model))]
    coarse, peaks = max(types, key=tolerances.coarseness), dict[str, float]()
    if model.manifest.quantized or not tolerances.INTEGER_TOLERANCES.keys().isdisjoint(types):
        for pairs in _side_by_side(model, reference(), named):
            for label, (_, expected) in pairs.items():
                peaks[label] = max(peaks.get(label, 0.0), tolerances.peak(expected))
    is_float32 = coarse == "float32" and not peaks and rtol is None and atol is None
    exact = _InFloat64(lambda: _side_by_side(model, ExactReference(functions), named))

    errors: dict[str, float] = {}
    for number, pairs in enumerate(_side_by_side(model, reference(), named)):
        for label, (actual, expected) in pairs.items():
            relative, absolute = tolerances.default_tolerances(expected, coarse, peaks.get(label))
            given = relative if rtol is None else rtol, absolute if atol is None else atol
            problem = _difference(actual, expected, oracle, *given)
            if problem and programs.keys() == functions.keys() and rtol is None and atol is None:
                magnified = tolerances.DITHER_FACTOR * spreads().get(label, 0)
                problem = _difference(actual, expected, oracle, relative, absolute + magnified)
            if problem:
                wide = exact.get(number, label) if is_float32 and _alike(actual, expected) else None
                if wide is None or not tolerances.is_rounding(actual, expected, wide):
                    raise RushlightError(f"{_at(number)} {label} {problem}{verdict}")
            error = float(tolerances.distances(actual, expected).max(initial=0))
            errors[label] = max(errors.get(label, 0.0), error)
    return errors


def _check_integers(
    model: Model, programs: Mapping[str, ExportedProgram], calls: list[Call]
) -> str:
    """Raises if the integer arithmetic is wrong. Gives what to add to any later complaint."""
    if not (program := integer_program(model, programs)):
        return ""
    try:
        found, agrees = first_difference(model, program, [(m, _as_tensors(x)) for m, x in calls])
    except RushlightError:  # a call fails, which the comparison with PyTorch explains
        return ""
    if found:
        raise RushlightError(
            f"{_at(found[0])} {found[1]} So the check of the bits failed: either the model was "
            "compiled from another program, or its code or its C compiler is at fault."
        )
    if not agrees:
        return (
            " The bits differ from the integer reference too, which rounding in float may explain."
        )
    return (
        " The code agrees with the integer reference, so only the check against PT2E failed: "
        "the integer arithmetic itself strays from this program."
    )


def _spreads(
    model: Model,
    programs: Mapping[str, ExportedProgram],
    functions: Mapping[str, Callable[..., Any]],
    calls: list[Call],
) -> dict[str, float]:
    """How far each of PyTorch's own tensors moves, in any call, when some roundings flip."""
    plain, found = list(_side_by_side(model, Reference(functions), calls)), dict[str, float]()
    for seed in range(_DITHERED_RUNS):
        noisy = Reference({name: dithered(program, seed) for name, program in programs.items()})
        for first, second in zip(plain, _side_by_side(model, noisy, calls), strict=True):
            for label in first.keys() & second.keys():
                if _alike(*(pair := (first[label][1], second[label][1]))):
                    found[label] = max(
                        found.get(label, 0), tolerances.peak(tolerances.distances(*pair))
                    )
    return found


class _InFloat64:
    """Follows the calls in float64, only as far as some tensor needs it."""

    def __init__(self, start: Callable[[], Iterator[Pairs]]) -> None:
        self._start = start
        self._calls: Iterator[Pairs] | None = None
        self._number, self._pairs = -1, Pairs()

    def get(self, number: int, label: str) -> Array | None:
        """None if the model does not run in float64."""
        self._calls = self._calls or self._start()
        try:
            while self._number < number:
                self._number, self._pairs = self._number + 1, next(self._calls, {})
        except RushlightError:
            return None
        is_float = label in self._pairs and self._pairs[label][1].dtype.kind in "fc"
        return self._pairs[label][1] if is_float else None


def _at(number: int) -> str:
    return f"At call {number} (counting from 0),"


def _ports(model: Model) -> Iterator[Port]:
    for signature in model.manifest.signatures:
        yield from signature.ports


def _named_calls(calls: Iterable[Any], only: str | None, methods: set[str]) -> list[Call]:
    if isinstance(calls, torch.Tensor | np.ndarray) or not isinstance(calls, Iterable):
        raise RushlightError("`calls` must be a list of argument tuples, such as [(x0,), (x1,)].")
    named = []
    for number, call in enumerate(calls):
        if not only and not (isinstance(call, tuple | list) and len(call) == 2):
            raise RushlightError(f"Call {number} must be a pair of a method's name and arguments.")
        name, args = (only, call) if only else call
        if not isinstance(name, str) or name not in methods:
            raise RushlightError(f"Call {number} names the method {name!r}, which is not there.")
        named.append((name, tuple(as_arguments(args))))
    if not named:
        raise RushlightError("There is nothing to verify: give at least one call.")
    return named


def _side_by_side(model: Model, reference: Oracle, calls: list[Call]) -> Iterator[Pairs]:
    model = model.clone()
    model.reset()
    for number, (name, args) in enumerate(calls):
        try:
            pairs = dict(_one_call(model, reference, name, args))
        except RushlightError as error:
            raise RushlightError(f"{_at(number)} {error}") from None
        yield {label: (as_array(ours), as_array(theirs)) for label, (ours, theirs) in pairs.items()}


def _one_call(
    model: Model, reference: Oracle, name: str, args: tuple[Any, ...]
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    method, mine = model.methods[name], _as_tensors(args)
    result, state = method(*mine), model.state_dict()
    expected = reference.call(method.signature, _as_tensors(args), state)
    yield from _outputs(method.signature, result, expected.result)

    left = pytree.tree_map(_in_type_of, expected.arguments, mine)  # they may be in float64
    after = (BoundCall(method.signature, each, {}).given for each in (mine, left))
    for port, ours, theirs in zip(method.signature.tensor_inputs, *after, strict=True):
        differs = tolerances.distances(as_array(ours), as_array(theirs)).any()
        if isinstance(ours, torch.Tensor) and (port.mutated or differs):
            yield f"input {port.name}", (ours, theirs)

    stored = {name: each.format for each in model.manifest.states for name in each.format.names}
    for label, ours in state.items():
        theirs = expected.state.get(label)
        # In some phases a tensor may not exist yet, or may not have reached its full size.
        is_settled = PHASE not in state or (theirs is not None and theirs.shape == ours.shape)
        if theirs is not None and is_settled:
            if (codes := stored[label].quantization) and theirs.isinf().any():  # which saturates
                theirs = torch.from_numpy(codes.dequantize(codes.quantize(as_array(theirs))))
            yield f"state {label}", (ours, theirs)
        elif is_settled and expected.has_all_state and "#" not in label and len(model.methods) == 1:
            raise RushlightError(f"the model has the state {label}, which the source lacks.")


def _outputs(signature: Signature, ours: Any, theirs: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    actual, expected = pytree.tree_leaves(ours), pytree.tree_leaves(theirs)
    if len(actual) != len(expected):
        raise RushlightError(
            f"there are {len(actual)} outputs, and the source gives {len(expected)}."
        )
    names = (port.name for port in signature.outputs)
    for kind, got, wanted in zip(_leaf_kinds(signature.results), actual, expected, strict=True):
        if kind != "constant":
            yield next(names), (got, wanted)
        elif got != wanted:
            raise RushlightError(f"an output is {got!r}, and PyTorch gives {wanted!r}.")


def _leaf_kinds(structure: Structure) -> list[str]:
    if structure.kind in ("tuple", "list", "dict", "record"):
        return [kind for child in structure.children for kind in _leaf_kinds(child)]
    return [structure.kind]


def _in_type_of(leaf: Any, like: Any) -> Any:
    return leaf.to(like.dtype) if isinstance(leaf, torch.Tensor) else leaf


def _as_tensors(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A private copy of one call's arguments."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return torch.from_numpy(np.array(leaf, leaf.dtype.type, order="C"))
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    return tuple(pytree.tree_map(own, args))


def _alike(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and actual.dtype.kind == expected.dtype.kind


def _difference(
    actual: Array, expected: Array, oracle: str, relative: float, absolute: float
) -> str:
    """The end of a sentence about the tensor, or nothing if it is within the tolerances."""
    if not _alike(actual, expected):
        found, due = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return f"is {found}, and {oracle} gives {due}."
    distance = tolerances.distances(actual, expected)
    allowed = absolute + relative * np.abs(np.nan_to_num(expected, posinf=0, neginf=0) * 1.0)
    if not (wrong := distance > allowed).any():
        return ""
    at = np.unravel_index(np.argmax(np.where(wrong, distance, -1)), distance.shape)
    return (
        f"differs from {oracle} in {wrong.sum()} of {wrong.size} elements. The worst, "
        f"at {list(map(int, at))}, is {actual[at]!s} and should be {expected[at]!s} "
        f"(rtol={relative:g}, atol={absolute:.3g})."
    )
