"""Between a model's state bytes and the buffers that PyTorch has."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rushlight.bundle.manifest import StoredState
from rushlight.errors import RushlightError
from rushlight.ir.types import Array
from rushlight.runtime.arguments import as_array


def read_state(layout: Sequence[StoredState], state: Array) -> dict[str, Array]:
    stored = [each.view(state) for each in layout]
    return {
        name: each.format.to_buffer(tensor, stored)
        for each, tensor in zip(layout, stored, strict=True)
        for name in each.format.names
    }


def write_state(layout: Sequence[StoredState], state: Array, given: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise RushlightError(
            f"A state dict maps names to arrays, and this is a {type(given).__name__}."
        )
    renamed = {old: each.format.names[0] for each in layout for old in each.format.former_names}
    given = {renamed.get(name, name): value for name, value in given.items()}
    current = read_state(layout, np.zeros_like(state))
    missing = [
        e.format.names[0]
        for e in layout
        if not e.format.is_optional and given.keys().isdisjoint(e.format.names)
    ]
    unknown = [name for name in given if name not in current]
    if missing or unknown:
        problems = [f"lacks {missing}"] * bool(missing) + [f"has unknown {unknown}"] * bool(unknown)
        raise RushlightError(
            f"The state dict {' and '.join(problems)}. The state is {list(current)}."
        )
    buffers = {name: _checked(name, given[name], current[name]) for name in given}
    written = np.zeros_like(state)  # which puts the head of every ring at zero
    for each in layout:
        if names := [name for name in each.format.names if name in buffers]:
            if len({buffers[name].tobytes() for name in names}) > 1:
                raise RushlightError(f"{names} are one tied buffer, and their values differ.")
            each.view(written)[...] = each.format.to_stored(buffers[names[0]])
    state[...] = written


def _checked(name: str, value: Any, like: Array) -> Array:
    array = as_array(value)
    if array.shape != like.shape:
        raise RushlightError(
            f"`{name}` must have shape {list(like.shape)}, and got {list(array.shape)}."
        )
    fits = array.dtype.kind == like.dtype.kind or {array.dtype.kind, like.dtype.kind} == {"i", "u"}
    if not fits or (like.dtype.kind != "f" and not np.array_equal(array.astype(like.dtype), array)):
        raise RushlightError(f"`{name}` must have type {like.dtype}, and got {array.dtype}.")
    return array.astype(like.dtype, copy=False)
