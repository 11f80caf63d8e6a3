"""Inverses, determinants and linear systems, as in a Kalman filter, by elimination in a loop.

Each trip updates whole matrices under masks, so that all shapes stay fixed.
"""

from math import prod
from typing import Any

import numpy as np

from rushlight.frontend.rules.arithmetic import sign
from rushlight.frontend.rules.indexing import checked_index, take_along
from rushlight.frontend.rules.table import Expected, along, rule
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import FLOAT32, INDEX, Shape

ROWS, COLUMNS = 1, 2


def _stack(b: Builder, x: Value, batch: Shape | None = None) -> Value:
    """Matrices along one leading axis."""
    whole = x if batch is None else b.broadcast(x, (*batch, *x.shape[-2:]))
    return b.reshape(whole, (prod(whole.shape[:-2]), *x.shape[-2:]))


def _transposed(b: Builder, x: Value, when: bool = True) -> Value:
    return b.move_axis(x, -1, -2) if when else x


def _indices(b: Builder, x: Value, axis: int) -> Value:
    return along(b, b.arange(x.shape[axis]), axis, 3)


def _line(b: Builder, x: Value, axis: int, number: Value) -> Value:
    return b.gather(x, axis, b.reshape(number, (1,)))


def _diagonal(b: Builder, x: Value) -> Value:
    count, height, width = x.shape
    return b.slice(b.reshape(x, (count, height * width)), 1, 0, min(height, width), width + 1)


def _identity(b: Builder, x: Value) -> Value:
    return b.broadcast(b.constant(np.eye(x.shape[ROWS], x.shape[COLUMNS]), FLOAT32), x.shape)


def _select_by_index(b: Builder, lines: Value, k: Value, before: Any, at: Any, after: Any) -> Value:
    """One of three values for each row or column, as its index is below, at or above `k`."""
    later = b.apply("select", b.apply("less", k, lines), after, before)
    return b.apply("select", b.apply("equal", lines, k), at, later)


def _reordered(b: Builder, x: Value, order: Value) -> Value:
    return take_along(b, x, ROWS, b.broadcast(order, x.shape))


def _swapped(b: Builder, x: Value, k: Value, other: Value) -> Value:
    rows = _indices(b, x, ROWS)
    order = b.apply("select", b.apply("equal", rows, other), k, rows)
    return _reordered(b, x, b.apply("select", b.apply("equal", rows, k), other, order))


def _first_failure(b: Builder, failed: Value) -> Value:
    """LAPACK's status: zero, or the first bad step counted from one."""
    if not failed.size:
        return b.full(failed.shape[:1], 0, INDEX)
    first = b.apply("add", b.emit(kinds.ArgReduce("maximum", 1), b.cast(failed, INDEX)), 1)
    return b.apply("select", b.reduce("maximum", failed, [1]), first, 0)


@rule("_linalg_check_errors")
def _check(b: Builder, out: Expected, status: Value, *_: Any, **options: bool) -> None:
    ok = b.apply("equal", status, 0)
    b.guard(ok, ok, "assertion", "a matrix is singular, or is not positive definite")


def _checked(b: Builder, out: Expected, status: Value, check_errors: bool) -> Value:
    if check_errors:
        _check(b, out, status)
    return status


# ---- Triangular systems ----


def _substitute(b: Builder, matrix: Value, x: Value, upper: bool, unit: bool = False) -> Value:
    def step(trip: Value, x: Value) -> list[Value]:
        k = b.apply("subtract", x.shape[ROWS] - 1, trip) if upper else trip
        column, solved = _line(b, matrix, COLUMNS, k), _line(b, x, ROWS, k)
        solved = solved if unit else b.apply("divide", solved, _line(b, column, ROWS, k))
        rest = b.apply("subtract", x, b.apply("multiply", column, solved))
        above, below = (rest, x) if upper else (x, rest)
        return [_select_by_index(b, _indices(b, x, ROWS), k, above, solved, below)]

    return b.repeat(x.shape[ROWS], [x], step)[0]


@rule("linalg_solve_triangular")
def _solve_triangular(
    b: Builder, out: Expected, matrix: Value, x: Value, upper: bool, left: bool, unitriangular: bool
) -> Value:
    matrix, x = (_transposed(b, _stack(b, each, out.shape[:-2]), not left) for each in (matrix, x))
    return _transposed(b, _substitute(b, matrix, x, upper == left, unitriangular), not left)


@rule("triangular_solve")
def _triangular_solve(
    b: Builder, out: Expected, x: Value, matrix: Value, upper: bool, transpose: bool, unit: bool
) -> list[Value]:
    system = _transposed(b, matrix, transpose)
    solution = _solve_triangular(b, out, system, x, upper != transpose, True, unit)
    return [solution, _stack(b, matrix, out.shape[:-2])]


# ---- Cholesky factors ----


@rule("linalg_cholesky_ex")
def _cholesky(b: Builder, out: Expected, x: Value, upper: bool, check_errors: bool) -> list[Value]:
    def step(k: Value, x: Value) -> list[Value]:
        column = _line(b, x, COLUMNS, k)
        column = b.apply("divide", column, b.apply("sqrt", _line(b, column, ROWS, k)))
        rest = b.apply("subtract", x, b.apply("multiply", column, _transposed(b, column)))
        return [_select_by_index(b, _indices(b, x, COLUMNS), k, x, column, rest)]

    (factor,) = b.repeat(x.shape[-1], [_transposed(b, _stack(b, x), upper)], step)
    status = _first_failure(b, b.apply("not", b.apply("less", 0, _diagonal(b, factor))))
    lower = b.apply("select", b.constant(np.tri(x.shape[-1], dtype=bool)), factor, 0)
    return [_transposed(b, lower, upper), _checked(b, out, status, check_errors)]


rule("cholesky")(lambda b, out, x, upper: _cholesky(b, out, x, upper, True))


@rule("cholesky_solve")
def _cholesky_solve(b: Builder, out: Expected, x: Value, factor: Value, upper: bool) -> Value:
    lower = _transposed(b, _stack(b, factor, out.shape[:-2]), upper)
    halfway = _substitute(b, lower, _stack(b, x, out.shape[:-2]), upper=False)
    return _substitute(b, _transposed(b, lower), halfway, upper=True)


@rule("cholesky_inverse")
def _cholesky_inverse(b: Builder, out: Expected, factor: Value, upper: bool) -> Value:
    _check(b, out, _first_failure(b, b.apply("equal", _diagonal(b, _stack(b, factor)), 0)))
    return _cholesky_solve(b, out, b.constant(np.eye(out.shape[-1]), FLOAT32), factor, upper)


# ---- LU factors ----


@rule("linalg_lu_factor_ex", "_lu_with_info")
def _factor(
    b: Builder, out: Expected, x: Value, pivot: bool = True, check_errors: bool = False
) -> list[Value]:
    """LU with partial pivoting, as LAPACK gives it: both factors, one-based pivots and a status."""
    x = _stack(b, x)
    steps, rows, columns = min(x.shape[1:]), _indices(b, x, ROWS), _indices(b, x, COLUMNS)

    def step(k: Value, x: Value, pivots: Value) -> list[Value]:
        sizes = b.apply("abs", _line(b, x, COLUMNS, k))
        best = b.emit(
            kinds.ArgReduce("maximum", ROWS), _select_by_index(b, rows, k, -1, sizes, sizes)
        )
        x = _swapped(b, x, k, best)
        row, column = _line(b, x, ROWS, k), _line(b, x, COLUMNS, k)
        corner = _line(b, row, COLUMNS, k)
        ratios = b.apply(
            "divide", column, b.apply("select", b.apply("equal", corner, 0), 1, corner)
        )
        rest = b.apply("subtract", x, b.apply("multiply", ratios, row))
        below = _select_by_index(b, columns, k, x, ratios, rest)
        chosen = b.reshape(b.apply("add", best, 1), x.shape[:1])
        return [_select_by_index(b, rows, k, x, x, below), b.scatter(pivots, 1, k, chosen)]

    factors, pivots = b.repeat(steps, [x, b.full((x.shape[0], steps), 0, INDEX)], step)
    status = _first_failure(b, b.apply("equal", _diagonal(b, factors), 0))
    return [factors, pivots, _checked(b, out, status, check_errors)]


def _pivoted(b: Builder, x: Value, pivots: Value, undo: bool = False) -> Value:
    steps = pivots.shape[-1]
    places = checked_index(b, b.apply("subtract", pivots, 1), x.shape[ROWS], "a pivot")
    places = b.reshape(places, (x.shape[0], steps, 1))

    def step(trip: Value, x: Value) -> list[Value]:
        k = b.apply("subtract", steps - 1, trip) if undo else trip
        return [_swapped(b, x, k, _line(b, places, ROWS, k))]

    return b.repeat(steps, [x], step)[0]


@rule("lu_unpack")
def _unpack(b: Builder, out: Expected, factors: Value, pivots: Value, *_: Any) -> list[Value]:
    factors = _stack(b, factors)
    count, height, width = factors.shape
    below = b.constant(np.tri(height, width, -1, dtype=bool))
    lower = b.apply("select", below, factors, _identity(b, factors))
    upper = b.apply("select", below, 0, factors)
    square = _identity(b, b.full((count, height, height), 0, FLOAT32))
    permutation = _pivoted(b, square, pivots, undo=True) if pivots.size else square
    steps = min(height, width)
    return [permutation, b.slice(lower, COLUMNS, 0, steps), b.slice(upper, ROWS, 0, steps)]


rule("linalg_lu")(lambda b, out, x, pivot: _unpack(b, out, *_factor(b, out, x)[:2]))


def _solve_factored(b: Builder, factors: Value, pivots: Value, x: Value, transposed: bool) -> Value:
    if not x.size:
        return x
    if not transposed:
        halfway = _substitute(b, factors, _pivoted(b, x, pivots), upper=False, unit=True)
        return _substitute(b, factors, halfway, upper=True)
    halfway = _substitute(b, _transposed(b, factors), x, upper=False)
    solved = _substitute(b, _transposed(b, factors), halfway, upper=True, unit=True)
    return _pivoted(b, solved, pivots, undo=True)


@rule("linalg_lu_solve")
def _lu_solve(
    b: Builder, out: Expected, factors: Value, pivots: Value, x: Value, left: bool, adjoint: bool
) -> Value:
    batch = out.shape[:-2]
    pivots = b.broadcast(pivots, (*batch, pivots.shape[-1]))
    x = _transposed(b, _stack(b, x, batch), not left)
    solution = _solve_factored(b, _stack(b, factors, batch), pivots, x, adjoint == left)
    return _transposed(b, solution, not left)


@rule("_linalg_solve_ex")
def _solve(
    b: Builder, out: Expected, matrix: Value, x: Value, left: bool, check_errors: bool
) -> list[Value | None]:
    factors, pivots, status = _factor(b, out, matrix, check_errors=check_errors)
    batch = out.shape[:-2]
    if x.rank == 1 or x.shape == matrix.shape[:-1]:
        x, batch = b.reshape(x, (*x.shape, 1)), out.shape[:-1]
    factors = _stack(b, b.reshape(factors, matrix.shape), batch)
    pivots = b.broadcast(b.reshape(pivots, matrix.shape[:-1]), (*batch, matrix.shape[-1]))
    solution = _solve_factored(
        b, factors, pivots, _transposed(b, _stack(b, x, batch), not left), not left
    )
    return [_transposed(b, solution, not left), None, None, status]


@rule("linalg_inv_ex")
def _inverse(b: Builder, out: Expected, x: Value, check_errors: bool) -> list[Value]:
    factors, pivots, status = _factor(b, out, x, check_errors=check_errors)
    return [_solve_factored(b, factors, pivots, _identity(b, factors), False), status]


def _determinant_terms(b: Builder, out: Expected, x: Value) -> Value:
    factors, pivots, _ = _factor(b, out, x)
    stayed = b.apply("equal", pivots, b.apply("add", b.arange(x.shape[-1]), 1))
    diagonal = _diagonal(b, factors)
    return b.apply("select", stayed, diagonal, b.apply("negate", diagonal))


rule("_linalg_det")(lambda b, out, x: [b.reduce("multiply", _determinant_terms(b, out, x), [1])])


@rule("_linalg_slogdet")
def _log_determinant(b: Builder, out: Expected, x: Value) -> list[Value]:
    terms = _determinant_terms(b, out, x)
    logarithms = b.apply("log", b.apply("abs", terms))
    return [b.reduce("multiply", sign(b, terms), [1]), b.reduce("add", logarithms, [1])]
