"""Finds the in-place form of an operator, such as `add_` for `add`."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import repeat
from typing import Any

import torch

from rushlight.errors import RushlightError
from rushlight.graph.operators import overloads_of
from rushlight.graph.torch_internals import OpOverload, schema_of

aten = torch.ops.aten

Operators = Iterable[Any] | Mapping[Any, Any]

SCATTERED_VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
"""These have no in-place form. Each becomes a `copy_` into the view that is listed with it."""

_UPDATES = {
    *("index_put", "index_copy", "index_add", "index_fill", "index_reduce", "put"),
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "masked_fill", "copy", "fill"),
    *("addmm", "addmv", "baddbmm", "cumsum", "cumprod"),
}


def default_form(overload: OpOverload) -> OpOverload | None:
    """The in-place form of an ATen operator that is converted when the caller names none."""
    namespace, name = schema_of(overload).name.split("::")
    is_update = name in _UPDATES or torch.Tag.pointwise in overload.tags
    if namespace == "aten" and (is_update or overload in SCATTERED_VIEWS):
        return _namesake(overload)
    return None


def chosen_forms(operators: Operators) -> dict[OpOverload, OpOverload]:
    """The in-place form of each overload that the `operators` argument of `reinplace` names."""
    if isinstance(operators, str) or callable(operators) or not isinstance(operators, Iterable):
        raise RushlightError(
            "operators must be a list of operators, or a dict from each to its in-place form, "
            f"and is {operators!r}."
        )
    forms: dict[OpOverload, OpOverload] = {}
    pairs = operators.items() if isinstance(operators, Mapping) else zip(operators, repeat(None))
    for operator, in_place in pairs:
        found = {
            overload: form
            for overload in overloads_of(operator)
            if (form := _matching(overload, in_place) if in_place else _namesake(overload))
        }
        if not found:
            problem = (
                f"`{in_place}` is not an in-place form of" if in_place else "No in-place form for"
            )
            raise RushlightError(
                f"{problem} `{operator}`. Map it to an operator that takes arguments of the same "
                "types, and writes the result into exactly one of them."
            )
        forms |= found
    return forms


def written_position(form: OpOverload) -> int:
    """Which argument an in-place form overwrites."""
    return [argument.is_write for argument in schema_of(form).arguments].index(True)


@cache
def _namesake(overload: OpOverload) -> OpOverload | None:
    """The in-place form that is named as PyTorch names them, with a final underscore."""
    if overload in SCATTERED_VIEWS:
        return aten.copy_.default
    namespace, name = schema_of(overload).name.split("::")
    packet = getattr(getattr(torch.ops, namespace), f"{name}_", None)
    return _matching(overload, packet) if packet else None


def _matching(overload: OpOverload, in_place: Any) -> OpOverload | None:
    for form in overloads_of(in_place):
        writes = sum(argument.is_write for argument in schema_of(form).arguments)
        changes_shape = torch.Tag.inplace_view in form.tags
        if _parameters(form) == _parameters(overload) and writes == 1 and not changes_shape:
            return form
    return None


def _parameters(overload: OpOverload) -> list[tuple[str, bool]]:
    return [(str(each.type), each.kwarg_only) for each in schema_of(overload).arguments]
