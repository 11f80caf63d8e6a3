"""`rushlight.verify`: a compiled model beside PyTorch, call after call."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from rushlight.capture import Source, capture
from rushlight.errors import RushlightError
from rushlight.graph.quiet import first_line, quiet
from rushlight.graph.torch_internals import pytree
from rushlight.ir.interface import Port
from rushlight.ir.types import Array
from rushlight.runtime.arguments import BoundCall, as_array
from rushlight.runtime.model import Method, Model, as_arguments

TOLERANCES = {"float32": (1e-4, 2e-5), "float16": (1e-2, 1e-2), "bfloat16": (5e-2, 5e-2)}
"""By type: the relative tolerance, and the absolute one as a share of the largest value."""
INT8_TOLERANCE = 0.05
"""As a share of the largest value that a tensor takes in any call: about six of its steps."""
_LEAST_ABSOLUTE_TOLERANCE = 1e-5


def verify(
    model: Model,
    source: Source | Mapping[str, Source],
    calls: Iterable[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    trust: bool = False,
) -> dict[str, float]:
    """Runs a reset clone of the model beside a copy of `source`, and changes neither.

    After each call it compares the outputs, the mutated inputs and the state. It raises at the
    first difference, and otherwise gives the largest absolute error of each tensor. For a dict of
    methods, each call is a pair of the method's name and its arguments.
    """
    calls, peaks = list(calls), dict[str, float]()
    if not calls:
        raise RushlightError("There is nothing to verify: give at least one call.")
    types = [model.manifest.weight_dtype, *(p.torch_dtype or "float32" for p in _ports(model))]
    coarse = max(types, key=_coarseness)
    if model.manifest.quantized or "int8" in types:
        for _, label, _, expected in _tensors_of(model, source, calls, trust):
            peaks[label] = max(peaks.get(label, 0.0), _peak(as_array(expected)))
    errors: dict[str, float] = {}
    for number, label, actual, expected in _tensors_of(model, source, calls, trust):
        wanted = as_array(expected)
        relative, absolute = _default_tolerances(wanted, coarse, peaks.get(label))
        given = relative if rtol is None else rtol, absolute if atol is None else atol
        error = _compare(f"{_at(number)} {label}", as_array(actual), wanted, *given)
        errors[label] = max(errors.get(label, 0.0), error)
    return errors


def _at(number: int) -> str:
    return f"At call {number} (counting from 0),"


def _tensors_of(
    model: Model, source: Source | Mapping[str, Source], calls: list[Any], trust: bool
) -> Iterator[tuple[int, str, Any, Any]]:
    """After each call: its number, and each tensor's name with its value here and in PyTorch."""
    model = model.clone()
    model.reset()
    sources = (
        source if isinstance(source, Mapping) else {model.default_method.signature.name: source}
    )
    references = {name: _reference(each, trust) for name, each in sources.items()}
    for number, call in enumerate(calls):
        name, args = call if isinstance(source, Mapping) else (next(iter(sources)), call)
        if name not in model.methods or name not in references:
            raise RushlightError(f"Call {number} names the method {name!r}, which is not there.")
        try:
            pairs = [*_call(model.methods[name], references[name], args)]
            pairs += _state(model, references[name], references.values())
        except RushlightError as error:
            raise RushlightError(f"{_at(number)} {error}") from None
        yield from ((number, *pair) for pair in pairs)


def _ports(model: Model) -> Iterator[Port]:
    for signature in model.manifest.signatures:
        yield from (*signature.inputs, *signature.outputs)


def _coarseness(dtype: str) -> float:
    return TOLERANCES.get(dtype, (0.0, 0.0))[0]


def _reference(source: Source, trust: bool) -> torch.nn.Module:
    if isinstance(source, torch.nn.Module):
        # `deepcopy` refuses a tensor with gradient history, which state often has.
        held = (v for m in source.modules() for v in (*vars(m).values(), *m.buffers(False)))
        detached = {id(v): v.detach().clone() for v in held if getattr(v, "grad_fn", None)}
        return copy.deepcopy(source, detached)
    with quiet():
        return copy.deepcopy(capture(source, trust=trust).module())


def _tensors(args: Any) -> tuple[Any, ...]:
    """A private copy of one call's arguments."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return torch.from_numpy(np.array(leaf, leaf.dtype.type, order="C"))
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    return tuple(pytree.tree_map(own, as_arguments(args)))


def _call(method: Method, reference: torch.nn.Module, args: Any) -> Iterator[tuple[str, Any, Any]]:
    signature, mine, theirs = method.signature, _tensors(args), _tensors(args)
    actual = pytree.tree_leaves(method(*mine))
    keywords = dict(zip(map(str, signature.arguments.keys), theirs, strict=True))
    positional = _positional_count(reference, list(keywords))
    try:
        with torch.no_grad(), quiet():
            result = reference(*theirs[:positional], **dict(list(keywords.items())[positional:]))
    except Exception as error:
        raise RushlightError(f"PyTorch itself fails: {first_line(error)}") from error
    expected = pytree.tree_leaves(result)
    if len(actual) != len(expected):
        raise RushlightError(f"there are {len(actual)} outputs, and PyTorch gives {len(expected)}.")
    names = (port.name for port in signature.outputs)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(got, torch.Tensor | np.ndarray):
            yield next(names), got, wanted
        elif got != wanted:
            raise RushlightError(f"an output is {got!r}, and PyTorch gives {wanted!r}.")
    after = (BoundCall(signature, each, {}).given for each in (mine, theirs))
    for port, got, wanted in zip(signature.inputs, *after, strict=True):
        if isinstance(got, torch.Tensor):
            changed = port.mutated or not np.array_equal(as_array(got), as_array(wanted), True)
            yield from [(f"input {port.name}", got, wanted)] * changed


def _positional_count(reference: torch.nn.Module, names: list[str]) -> int:
    """How many of the arguments the reference takes by position."""
    if spec := getattr(reference, "_in_spec", None):
        return int(spec.child(0).num_children)
    code = getattr(reference.forward, "__code__", None)
    declared = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
    in_order = declared[: code.co_argcount - 1] if code else ()
    skipped = (
        n for n, name in enumerate(names) if name in declared and in_order[n : n + 1] != (name,)
    )
    return next(skipped, len(names))


def _state(
    model: Model, reference: torch.nn.Module, everyone: Iterable[torch.nn.Module]
) -> list[tuple[str, Any, Any]]:
    """Also hands the state on to the references of the other methods."""

    def held(module: torch.nn.Module, name: str) -> torch.Tensor | None:
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            return None
        return found if isinstance(found, torch.Tensor) else None

    pairs, others = [], [module for module in everyone if module is not reference]
    for name, actual in model.state_dict().items():
        if (expected := held(reference, name)) is not None:
            pairs.append((f"state {name}", actual, expected))
            for theirs in (held(module, name) for module in others):
                if theirs is not None:
                    theirs.detach().copy_(expected)
        elif not others:
            raise RushlightError(f"the model has the state {name}, which the source lacks.")
    return pairs


def _compare(label: str, actual: Array, expected: Array, relative: float, absolute: float) -> float:
    if actual.shape != expected.shape or actual.dtype.kind != expected.dtype.kind:
        found, due = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        raise RushlightError(f"{label} is {found}, and PyTorch gives {due}.")
    with np.errstate(all="ignore"):
        same = (actual == expected) | ((actual != actual) & (expected != expected))
        distance = np.abs(actual.astype(np.longdouble) - expected.astype(np.longdouble))
        distance = np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf))
        allowed = absolute + relative * np.abs(np.nan_to_num(expected, posinf=0, neginf=0) * 1.0)
    if (wrong := distance > allowed).any():
        at = np.unravel_index(np.argmax(np.where(wrong, distance, -1)), distance.shape)
        raise RushlightError(
            f"{label} differs from PyTorch in {wrong.sum()} of {wrong.size} elements. The worst, "
            f"at {list(map(int, at))}, is {actual[at]!s} and should be {expected[at]!s} "
            f"(rtol={relative:g}, atol={absolute:.3g})."
        )
    return float(distance.max(initial=0))


def _peak(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)] * 1.0).max(initial=0))


def _default_tolerances(expected: Array, coarse: str, peak: float | None) -> tuple[float, float]:
    """`peak` is given for int8 models, whose steps follow a tensor's range over all calls."""
    if peak is not None and (expected.dtype.kind == "f" or expected.dtype == np.int8):
        return 0.0, max(INT8_TOLERANCE * peak, _LEAST_ABSOLUTE_TOLERANCE)
    if expected.dtype.kind != "f":
        return 0.0, 0.0
    relative, share = TOLERANCES.get(coarse, TOLERANCES["float32"])
    # The median keeps one huge value, such as a mask's, from excusing errors in the others.
    sizes = np.abs(expected[np.isfinite(expected)])
    scale = min(float(sizes.max()), 100 * float(np.median(sizes))) if sizes.size else 0.0
    return relative, max(share * scale, _LEAST_ABSOLUTE_TOLERANCE)
