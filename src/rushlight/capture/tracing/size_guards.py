"""Checks what a trace assumed about sizes that vary, by trying every size within the bounds.

Export's own check has to prove each assumption, and so rejects many that always hold.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from rushlight.errors import Origin, RushlightError, refusal
from rushlight.graph.dimensions import Axes, Axis

_MOST_TRIED = 1 << 25
_UFUNCS = {
    "add": "Add",
    "multiply": "Mul",
    "maximum": "Max",
    "minimum": "Min",
    "logical_and": "And",
    "logical_or": "Or",
    "floor_divide": "FloorDiv CleanDiv",
    "remainder": "Mod PythonMod",
    "true_divide": "IntTrueDiv FloatTrueDiv",
    "float_power": "Pow PowByNatural FloatPow",
    "equal": "Equality",
    "not_equal": "Unequality",
    "less": "StrictLessThan",
    "less_equal": "LessThan",
    "greater": "StrictGreaterThan",
    "greater_equal": "GreaterThan",
    "logical_not": "Not",
    "absolute": "Abs",
    "ceil": "CeilToInt ceiling",
    "floor": "FloorToInt floor",
    "trunc": "TruncToInt TruncToFloat",
    "positive": "ToFloat Identity",
}
_BY_CLASS = {name: getattr(np, ufunc) for ufunc, names in _UFUNCS.items() for name in names.split()}
"""By the name of their class in SymPy or in torch."""


def check_guards(
    guards: Sequence[tuple[Any, Origin]], traced: Mapping[tuple[int, int], Any], axes: Axes
) -> None:
    """`traced` has the symbol that export gave each axis."""
    symbols = {traced[at]: each for at, each in axes.items()}
    for condition, origin in guards if axes else ():
        used = {symbols[s].name: symbols[s] for s in condition.free_symbols if s in symbols}
        ranges = [np.arange(each.low, each.high + 1) for each in used.values()]
        holds = np.array(False)
        if condition.free_symbols <= symbols.keys() and prod(map(len, ranges)) <= _MOST_TRIED:
            grid = dict(zip(used, np.ix_(*ranges), strict=True))
            holds = _value(condition, lambda s, grid=grid: symbols[s].length(grid[symbols[s].name]))  # type: ignore[misc]
        if not np.all(holds):
            names = {symbol: type(symbol)(each.text) for symbol, each in symbols.items()}
            raise _assumed(str(condition.xreplace(names)), origin, list(used.values()), holds)


def _value(expression: Any, symbol: Callable[[Any], Any]) -> Any:
    if expression.is_Symbol:
        return symbol(expression)
    if not expression.args:
        return float(expression) if expression.is_Number else bool(expression)
    operands = [_value(each, symbol) for each in expression.args]
    function = _BY_CLASS.get(type(expression).__name__, lambda *_: np.nan)
    return function(*operands) if len(operands) == 1 else reduce(function, operands)


def _assumed(condition: str, origin: Origin, axes: Sequence[Axis], holds: Any) -> RushlightError:
    fix = "Narrow the Dims until it holds, or keep Python from testing that size."
    if len(axes) == 1 and holds.ndim:
        axis, (sizes,) = axes[0], holds.nonzero()
        steps = np.unique(np.diff(sizes))
        if len(sizes) > 1 and list(steps) == [1]:
            low, high = sizes[[0, -1]] + axis.low
            fix = f"Write Dim({axis.name!r}, min={low}, max={high}), within which it holds."
        elif len(sizes) > 1 and len(steps) == 1:
            fix = f"It holds for one size in {steps[0]}. Write the axis as {steps[0]} * a Dim."
        elif len(sizes) == 1:
            fix = "This fixes the size. If it calls int(), len() or range(), use x.shape as it is."
    problem = (
        f"this is traced for {condition}, which does not hold for every size in dynamic_shapes."
    )
    return refusal(origin, problem, fix)
