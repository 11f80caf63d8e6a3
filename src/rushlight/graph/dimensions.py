"""Which axes of a method's arguments vary, and the example calls that trace it.

One trace seldom holds at the very ends of a size's range. Export takes every length to be at least
2, and a slice that reaches its tensor's end to have another layout. So a method is traced once more
for each choice of such sizes, which it then takes as fixed. Those traces are its *variants*.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from rushlight.errors import RushlightError
from rushlight.graph.signature import user_inputs
from rushlight.graph.torch_internals import linear_form, pytree, range_of, root_of

AXES, VARIANT = "varying_axes", "variant"
"""Keys of a captured graph module's `meta`. A variant is its method's name and its `Fixed`."""
_MOST_VARIANTS = 7
_UNBOUNDED = 2**31


@dataclass(frozen=True)
class Axis:
    """An axis whose length is `factor * size + offset`, for a named size within bounds."""

    name: str
    low: int
    high: int
    factor: int = 1
    offset: int = 0

    def length(self, size: Any) -> Any:
        return self.factor * size + self.offset

    @property
    def text(self) -> str:
        is_plain = (self.factor, self.offset) == (1, 0)
        return self.name if is_plain else f"({self.factor}*{self.name}{self.offset:+})"


Axes = Mapping[tuple[int, int], Axis]
"""By the number of a leaf of the arguments, and of its axis."""
Fixed = tuple[tuple[str, int], ...]
"""Sizes by name, with their values."""
Ranges = Mapping[str, range]


def axes_given(named: Mapping[str, Any], leaves: Sequence[Any], dynamic_shapes: Any) -> Axes:
    """Reads `dynamic_shapes` as export does. `named` has the arguments by their parameters."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        raise RushlightError("dynamic_shapes must be a tuple or a dict. Call its dynamic_shapes().")
    specs = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else None
    if specs is None and isinstance(dynamic_shapes, tuple | list):
        specs = dict(zip(named, dynamic_shapes, strict=False))
    if specs is None or len(specs) != len(dynamic_shapes) or not specs.keys() <= named.keys():
        raise RushlightError(
            f"dynamic_shapes must be a tuple with an entry for each of {', '.join(named)}, or a "
            "dict by those names, as in ({0: Dim('n', max=256)},)."
        )
    axes = {}
    for name, spec in specs.items():
        for label, tensor, axis, dim in _dims(name, named[name], spec):
            number = next(n for n, leaf in enumerate(leaves) if leaf is tensor)
            axes[number, axis] = found = _axis(label, axis, *root_of(dim))
            size, rest = divmod(tensor.shape[axis] - found.offset, found.factor)
            if rest or not found.low <= size <= found.high:
                raise RushlightError(
                    f"Axis {axis} of the example for `{label}` is {tensor.shape[axis]} long, which "
                    f"does not fit its Dim, whose `{found.name}` is {found.low} to {found.high}."
                )
    if len({(a.name, a.low, a.high) for a in axes.values()}) > len({a.name for a in axes.values()}):
        raise RushlightError("Two Dims have one name and different bounds. Rename one of them.")
    return dict(sorted(axes.items()))


def _dims(label: str, value: Any, spec: Any) -> Iterator[tuple[str, torch.Tensor, int, Any]]:
    if spec is None:
        return
    is_nested = isinstance(spec, Mapping | tuple | list)
    items = (spec.items() if isinstance(spec, Mapping) else enumerate(spec)) if is_nested else ()
    parts = value.shape if isinstance(value, torch.Tensor) else value
    keys = (
        parts.keys()
        if isinstance(parts, Mapping)
        else range(-len(parts), len(parts))
        if isinstance(parts, tuple | list)
        else ()
    )
    for key, each in items if is_nested else [(None, spec)]:
        if key not in keys:
            raise RushlightError(
                f"dynamic_shapes does not fit `{label}`. For a tensor, give a dict from an axis to "
                "a Dim. To let a number vary, make it a tensor."
            )
        if not isinstance(value, torch.Tensor):
            yield from _dims(f"{label}_{key}", value[key], each)
        elif not isinstance(each, int | None) and each != Dim.STATIC:
            yield label, value, int(key or 0) % value.ndim, each


def _axis(label: str, axis: int, name: str | None, low: int, high: int | None, *form: int) -> Axis:
    if high is None or high >= _UNBOUNDED:
        raise RushlightError(
            f"Axis {axis} of the input `{label}` varies without a bound, and memory is planned "
            f"once.\nGive it one, as in Dim({name or 'n'!r}, max=256)."
        )
    name = name or re.sub(r"\W+", "_", f"{label}_dim{axis}")
    return Axis(name, max(low, 1), high, *form)


def axes_of(program: ExportedProgram) -> Axes:
    """The axes that vary, with the bounds for which the program was traced."""
    return program.graph_module.meta.get(AXES) or axes_exported(program)


def general_axes(axes: Axes, holds: Ranges) -> Axes:
    """The axes with the bounds of the general trace: from 2 at least, and within `holds`."""
    lows = {each.name: 2 for each in axes.values()}
    for each in axes.values():
        lows[each.name] = max(lows[each.name], each.low, -((each.offset - 2) // each.factor))
    general = {}
    for at, each in axes.items():
        allowed = holds.get(each.name, range(_UNBOUNDED))
        high = max(min(each.high, allowed[-1]), each.low)
        general[at] = replace(each, low=min(max(lows[each.name], allowed[0]), high), high=high)
    return general


def axes_exported(program: ExportedProgram) -> Axes:
    """The axes that vary in an export. It keeps no names, so a size is named after an input."""
    axes, names = {}, dict[Any, str]()
    for number, node in enumerate(user_inputs(program)):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and linear_form(value):
            raise RushlightError(f"The integer input `{node.name}` is dynamic. Make it a tensor.")
        for axis, length in enumerate(getattr(value, "shape", ())):
            if form := isinstance(length, torch.SymInt) and linear_form(length):
                symbol, *numbers = form
                low, high = range_of(program, symbol)
                axes[number, axis] = found = _axis(
                    node.name, axis, names.get(symbol), low, high, *numbers
                )
                names[symbol] = found.name
    return axes


def variants_of(axes: Axes, general: Axes) -> list[Fixed]:
    """The choices of sizes outside the general bounds. Those that fix the most come first."""
    ends = {
        own.name: [*range(own.low, inner.low), *range(inner.high + 1, own.high + 1)]
        for own, inner in zip(axes.values(), general.values(), strict=True)
    }
    if prod(len(sizes) + 1 for sizes in ends.values()) - 1 > _MOST_VARIANTS:
        dims = {f"Dim({a.name!r}, min={a.low}, max={a.high})": a for a in general.values()}
        raise RushlightError(
            "Too many choices of the smallest or largest sizes need code of their own.\nWrite "
            f"{' or '.join(dim for dim, each in dims.items() if ends[each.name])}."
        )
    choices = product(*([(name, n) for n in (None, *sizes)] for name, sizes in ends.items()))
    fixed = (tuple((name, n) for name, n in each if n is not None) for each in choices)
    return sorted(filter(None, fixed), key=len, reverse=True)


def example_for(arguments: Any, axes: Axes, fixed: Fixed = ()) -> Any:
    """Arguments with these sizes, and with the others moved within their bounds.

    The largest size is avoided. It may fill a buffer, and a trace would then hold for it alone.
    """
    leaves, nesting = pytree.tree_flatten(arguments)
    for (number, axis), each in axes.items():
        length = leaves[number].shape[axis]
        largest = each.high - 1 if each.high > max(each.low, 2) else each.high
        nearest = min(max((length - each.offset) // each.factor, each.low), largest)
        places = torch.arange(each.length(dict(fixed).get(each.name, nearest))) % length
        leaves[number] = leaves[number].index_select(axis, places)
    return pytree.tree_unflatten(leaves, nesting)


def shapes_for_export(arguments: Any, axes: Axes) -> Any:
    """The `dynamic_shapes` for export, in which each axis has a symbol of its own."""
    leaves, shapes = pytree.tree_leaves(arguments), torch.export.ShapesCollection()
    for (number, axis), each in axes.items():
        low, high = each.length(min(each.low, each.high - 1)), each.length(each.high)
        shapes[leaves[number]][axis] = Dim(f"input{number}_dim{axis}", min=low, max=high)
    return shapes if axes else None
