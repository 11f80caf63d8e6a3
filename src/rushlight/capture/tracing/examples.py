"""The example arguments of a method: reading them, checking them, and making some up."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rushlight.capture.heap.python_model import owner_of, signature_of
from rushlight.errors import RushlightError
from rushlight.graph.signature import user_inputs
from rushlight.graph.torch_internals import pytree

Keywords = Mapping[str, Any] | None

_ARGUMENT_TYPES = (type(None), int, float, str, Enum, np.ndarray, np.generic, torch.Tensor)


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


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy of an argument. Export would trace one tensor given twice as a single input."""
    if tensor.layout is not torch.strided:
        raise RushlightError("an example argument is sparse. Convert it with to_dense().")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def zeros_for(program: ExportedProgram) -> Any:
    """Arguments that fit the program, since it need not have kept any."""

    def like(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.zeros([n if isinstance(n, int) else 2 for n in value.shape], dtype=value.dtype)

    leaves = [like(node.meta.get("val")) for node in user_inputs(program)]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def unused_examples_warning(program: ExportedProgram, args: Any, kwargs: Keywords) -> str | None:
    """What to tell a user whose example tensors do not have an exported program's shapes."""
    keywords = kwargs
    if isinstance(kwargs, Mapping):  # in the program's order, and then any that it lacks
        order = program.call_spec.in_spec.child(1).context
        keywords = {name: kwargs.get(name) for name in (*order, *kwargs)}
    given = _shapes(pytree.tree_leaves((args, keywords)))
    taken = _shapes([node.meta.get("val") for node in user_inputs(program)])
    if not given or (len(given) == len(taken) and all(map(_fits, given, taken))):
        return None
    return (
        f"The example arguments have the shapes {given}, and are ignored: the program takes "
        f"{taken}. Leave them out, or export or import the model again with their shapes."
    )


def _shapes(leaves: list[Any]) -> list[list[Any]]:
    arrays = torch.Tensor, np.ndarray, np.generic
    return [list(leaf.shape) for leaf in leaves if isinstance(leaf, arrays)]


def _fits(given: list[Any], taken: list[Any]) -> bool:
    """A length that varies in the program may be any."""
    pairs = zip(given, taken, strict=False)
    return len(given) == len(taken) and all(not isinstance(n, int) or m == n for m, n in pairs)
