"""Describes a program's arguments and results as ports and structures."""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.frontend.tensors import HALVES, Unsupported, dtype_name, element_type, torch_dtype_of
from rushlight.graph.torch_internals import pytree
from rushlight.ir.interface import Port, Structure
from rushlight.ir.types import Shape


def describe_arguments(
    program: ExportedProgram, leaves: Sequence[Any]
) -> tuple[Structure, list[str]]:
    """The structure of the arguments, and a name for each of `leaves`, as export traced them."""
    positional, keywords = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    given = (signature and signature.forward_arg_names) or []
    keys = [given[n] if n < len(given) else f"input_{n}" for n in range(positional.num_children)]
    keys += keywords.context
    names: list[str] = []
    rest = iter(leaves)
    nestings = zip(keys, [*positional.children(), *keywords.children()], strict=True)
    children = tuple(_structure(nesting, key, rest, names) for key, nesting in nestings)
    return Structure("dict", children, tuple(keys)), names


def describe_results(
    program: ExportedProgram, leaves: Sequence[Any]
) -> tuple[Structure, list[str]]:
    names: list[str] = []
    return _structure(program.call_spec.out_spec, "", iter(leaves), names), names


def has_port(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor | torch.SymInt | torch.SymBool | torch.SymFloat)


def make_port(name: str, traced: Any, shape: Shape, taken: set[str]) -> Port:
    """Makes a port whose name is not in `taken`, and adds that name to it."""
    if getattr(traced, "layout", torch.strided) != torch.strided:
        raise Unsupported("is sparse", "Convert it with to_dense().")
    dtype = torch_dtype_of(traced)
    unique = next(n for k in count(1) if (n := name if k == 1 else f"{name}_{k}") not in taken)
    taken.add(unique)
    shape = (*shape, 2) if dtype.is_complex else shape
    return Port(unique, element_type(dtype).name, shape, torch_dtype=own_type(dtype))


def own_type(dtype: torch.dtype) -> str | None:
    return dtype_name(dtype) if dtype in HALVES else None


def _structure(nesting: Any, name: str, leaves: Iterator[Any], names: list[str]) -> Structure:
    if nesting.is_leaf():
        leaf = next(leaves)
        names.append(name or "output")
        if isinstance(leaf, torch.Tensor):
            return Structure("complex" if leaf.is_complex() else "tensor")
        if isinstance(leaf, Enum):
            return Structure("constant", value=str(leaf), rebuild=partial(_member, leaf))
        return Structure("number") if has_port(leaf) else Structure("constant", value=leaf)
    keys = _keys(nesting)
    children = []
    for number, child in enumerate(nesting.children()):
        key = keys[number] if keys else number
        prefix = name or ("" if isinstance(key, str) else "output")
        children.append(_structure(child, f"{prefix}_{key}" if prefix else str(key), leaves, names))
    if nesting.type in (tuple, list, dict):
        return Structure(nesting.type.__name__, tuple(children), keys)
    made = nesting.context if _is_named_tuple(nesting) else nesting.type
    return Structure(
        "record",
        tuple(children),
        keys or tuple(range(len(children))),
        f"{made.__module__}.{made.__qualname__}",
        partial(_rebuild, nesting.type, nesting.context),
    )


def _member(member: Enum, children: Sequence[Any]) -> Enum:
    return member


def _is_named_tuple(nesting: Any) -> bool:
    return isinstance(nesting.context, type) and hasattr(nesting.context, "_fields")


def _keys(nesting: Any) -> tuple[Any, ...]:
    """The names of a container's children, if they have any."""
    context = nesting.context
    if _is_named_tuple(nesting):
        return tuple(context._fields)
    if fields := getattr(nesting.type, "__match_args__", None) if context is None else None:
        return tuple(fields)  # one of `torch.return_types`
    # A mapping's context is its keys. That of a dataclass or a defaultdict holds a list of them.
    for keys in [context, *context] if isinstance(context, list) else []:
        fits = isinstance(keys, list) and len(keys) == nesting.num_children
        if fits and all(isinstance(key, str | int) for key in keys):
            return tuple(keys)
    if nesting.type is dict and nesting.num_children:
        raise Unsupported("has a dict with keys that are neither strings nor integers")
    return ()


def _rebuild(container: Any, context: Any, children: Sequence[Any]) -> Any:
    return pytree.SUPPORTED_NODES[container].unflatten_fn(list(children), context)
