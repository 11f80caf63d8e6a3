"""Checks what a trace assumed about sizes that vary, by trying every size within the bounds.

Export's own check has to prove each assumption, and so rejects many that always hold.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from rushlight.errors import Origin, RushlightError, describe
from rushlight.graph.dimensions import Axes, Axis, Ranges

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
    "rint": "RoundToInt",
    "sqrt": "OpaqueUnaryFn_sqrt",
    "positive": "ToFloat Identity",
}
_BY_CLASS = {name: getattr(np, ufunc) for ufunc, names in _UFUNCS.items() for name in names.split()}
"""By the name of their class in SymPy or in torch."""


class HoldsWithin(RushlightError):
    """A trace is right only for these ranges of sizes. Variants may take the others."""

    def __init__(self, message: str, ranges: Ranges | None = None) -> None:
        super().__init__(message)
        self.ranges = dict(ranges or {})


def check_guards(
    guards: Sequence[tuple[Any, Origin]], traced: Mapping[tuple[int, int], Any], axes: Axes
) -> None:
    """Raises unless every guard holds for all sizes. `traced` has export's symbol for each axis."""
    symbols = {traced[at]: each for at, each in axes.items()}
    ranges = {each.name: range(each.low, each.high + 1) for each in axes.values()}
    narrowest = None
    for condition, origin in guards if axes else ():
        used = list({symbols[s].name: None for s in condition.free_symbols if s in symbols})
        holds = _holds(condition, symbols, {name: ranges[name] for name in used})
        if np.all(holds):
            continue
        names = {symbol: type(symbol)(each.text) for symbol, each in symbols.items()}
        text = condition.xreplace(names)
        problem = (
            f"this is traced for {text}, which does not hold for every size in dynamic_shapes."
        )
        sizes = np.asarray(ranges[used[0]])[holds] if holds.ndim == 1 else np.arange(0)
        if list(np.unique(np.diff(sizes))) != [1]:
            raise RushlightError(describe(origin, problem, _fix(sizes, used)))
        ranges[used[0]] = range(sizes[0], sizes[-1] + 1)
        fix = f"Write Dim({used[0]!r}, min={sizes[0]}, max={sizes[-1]}), within which it holds."
        narrowest = describe(origin, problem, fix)
    if narrowest:
        raise HoldsWithin(narrowest, ranges)


def _holds(condition: Any, symbols: Mapping[Any, Axis], ranges: Ranges) -> Any:
    """Whether it holds, in an array with an axis for each size. False if it cannot be tried."""
    if condition.free_symbols <= symbols.keys() and prod(map(len, ranges.values())) <= _MOST_TRIED:
        grid = dict(zip(ranges, np.ix_(*map(np.asarray, ranges.values())), strict=True))
        with suppress(KeyError):
            return np.asarray(_value(condition, lambda s: symbols[s].length(grid[symbols[s].name])))
    return np.array(False)


def _value(expression: Any, symbol: Callable[[Any], Any]) -> Any:
    if expression.is_Symbol:
        return symbol(expression)
    if not expression.args:
        return float(expression) if expression.is_Number else bool(expression)
    operands = [_value(each, symbol) for each in expression.args]
    function = _BY_CLASS[type(expression).__name__]
    return function(*operands) if len(operands) == 1 else reduce(function, operands)


def _fix(sizes: Any, names: Sequence[str]) -> str:
    """The advice for a failed guard. If it has one name, `sizes` are those for which it holds."""
    if len(steps := np.unique(np.diff(sizes))) == 1:
        return f"It holds for one size in {steps[0]}. Write the axis as {steps[0]} * a Dim."
    if len(sizes) == 1:
        return "This fixes the size. If it calls int(), len() or range(), use x.shape as it is."
    if len(names) > 1:
        return "Give axes that are always equal one Dim. Or narrow the Dims until it holds."
    return "Narrow the Dims until it holds, or keep Python from testing that size."
