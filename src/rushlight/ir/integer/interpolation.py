"""Computes a function of int16 codes by linear interpolation in tables of 513 entries.

Logarithms, roots and reciprocals bend sharply near zero. So further tables, with closer entries,
hold what the first one misses around its largest error.
"""

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.integer.codes import Lookup
from rushlight.ir.integer.sums import Sum
from rushlight.ir.program import Value
from rushlight.ir.types import INT16, INT32, Array

_HALF = 1 << 15
_SPACINGS = (kinds.Interpolate.SPACING, 16, 1)
"""How many codes lie between two entries of each table."""
_GOOD, _BEARABLE = 2.0**-12, 2.0**-8
"""The error to aim for and the most to accept, as shares of the function's largest value."""


def interpolate(b: Builder, lookup: Lookup, low: float, high: float) -> Sum | None:
    """The function, clipped to `low` and `high`. None if tables cannot approximate it."""
    codes, defined = lookup.codes, np.flatnonzero(~np.isnan(lookup.entries))
    if not defined.size:
        return None
    # Where it has no value, as for the root of a negative number, its nearest one stands in.
    rest = np.interp(np.arange(2 * _HALF), defined, lookup.entries[defined].clip(low, high))
    total, largest = Sum((), np.zeros(())), float(np.abs(rest).max())
    for spacing in _SPACINGS:
        centre = 0 if spacing == _SPACINGS[0] else _worst_code(rest, spacing)
        knots = centre + np.arange(-256, 257) * spacing
        samples = rest[np.clip(knots, -_HALF, _HALF - 1) + _HALF]
        if unit := _unit(samples):
            entries = np.rint(samples / unit)
            part = _table(b, codes, entries, centre, spacing)
            bound = np.abs(entries).max() * kinds.Interpolate.SPACING
            total = total.plus(Sum.of(part, unit / kinds.Interpolate.SPACING, bound))
            rest = rest - np.interp(np.arange(-_HALF, _HALF), knots, entries * unit)
        if np.abs(rest).max() <= _GOOD * largest:
            break
    return total if np.abs(rest).max() <= _BEARABLE * largest else None


def _worst_code(errors: Array, spacing: int) -> int:
    """The code with the largest error, rounded down to an entry of the previous table."""
    step = _SPACINGS[_SPACINGS.index(spacing) - 1]
    return (int(np.abs(errors).argmax()) - _HALF) // step * step


def _unit(samples: Array) -> float:
    """A power of two in which the entries, and the steps between them, fit int16."""
    largest = max(np.abs(samples).max(), np.abs(np.diff(samples)).max())
    return float(2.0 ** np.ceil(np.log2(largest / (_HALF - 2)))) if largest else 0.0


def _table(b: Builder, codes: Value, entries: Array, centre: int, spacing: int) -> Value:
    """Stretches the codes around `centre` over the table. Those beyond it get its ends."""
    if (stretch := kinds.Interpolate.SPACING // spacing) > 1:
        wide = b.apply("multiply", b.apply("subtract", b.cast(codes, INT32), centre), stretch)
        codes = b.cast(b.clamp(wide, -_HALF, _HALF - 1), INT16)
    return b.emit(kinds.Interpolate(entries.astype(INT16).tobytes()), codes)
