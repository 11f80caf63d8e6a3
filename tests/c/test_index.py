"""Seeded properties of the index algebra: however it simplifies, the numbers stay the same."""

import itertools
from math import prod

import numpy as np
import pytest

from rushlight.c.index.expression import (
    Division,
    Variable,
    When,
    flatten,
    format_index,
    literal,
    substitute,
    unflatten,
    when,
)
from rushlight.c.index.indexer import reindex
from rushlight.ir.types import INDEX

pytestmark = pytest.mark.parametrize("seed", range(10))
TRIALS = 30


def value_of(index, point):
    """The index at every point at once, computed as the generated C does."""

    def atom(each):
        if isinstance(each, Variable):
            return point[each]
        dividend = value_of(each.dividend, point)
        assert dividend.min() >= 0, "C divides without a sign"
        return dividend // each.divisor if each.operator == "/" else dividend % each.divisor

    zeros = 0 * next(iter(point.values()))
    return sum((atom(each) * factor for each, factor in index.terms), zeros + index.offset)


def every_point(variables):
    grid = np.array(list(itertools.product(*(range(v.start, v.stop) for v in variables))))
    return dict(zip(variables, grid.T, strict=True))


def random_variables(rng, first=0):
    starts = rng.choice([0, 0, 2], 3)
    return [Variable(first + n, int(s), int(s + rng.integers(1, 8))) for n, s in enumerate(starts)]


def random_index(rng, point, depth=4):
    """An index, and what plain integer arithmetic gives for it."""
    if not depth:
        variable = list(point)[rng.integers(len(point))]
        return variable.index, point[variable]
    (index, values), number = random_index(rng, point, depth - 1), int(rng.integers(-6, 9))
    match rng.integers(6):
        case 0:
            return index + number, values + number
        case 1:
            return index * number, values * number
        case 2 | 3:
            other, more = random_index(rng, point, depth - 1)
            return (index + other, values + more) if number % 3 else (index - other, values - more)
    shift, divisor = max(-int(values.min()), 0), abs(number) + 1
    index, values = index + shift, values + shift
    return (
        (index // divisor, values // divisor)
        if rng.integers(2)
        else (index % divisor, values % divisor)
    )


def trials(seed):
    rng = np.random.default_rng(seed)
    for _ in range(TRIALS):
        point = every_point(random_variables(rng))
        yield rng, point, *random_index(rng, point)


def test_simplifying_keeps_each_value_within_the_bounds(seed):
    for _, point, index, values in trials(seed):
        np.testing.assert_array_equal(value_of(index, point), values)
        assert index.bounds[0] <= values.min() and values.max() <= index.bounds[1]


def test_a_stride_is_the_difference_between_neighbours(seed):
    for _, point, index, values in trials(seed):
        grid = values.reshape([variable.extent for variable in point])
        for axis, variable in enumerate(point):
            if (stride := index.stride(variable)) is not None:
                assert set(np.diff(grid, axis=axis).flat) <= {stride}


def test_substituting_is_evaluating_at_the_new_value(seed):
    for rng, point, index, _ in trials(seed):
        replaced = list(point)[rng.integers(3)]
        inner, values = random_index(rng, point, depth=2)
        shift = max(-int(values.min()), 0)
        inner = (inner + shift) % replaced.extent + replaced.start
        moved = point | {replaced: (values + shift) % replaced.extent + replaced.start}
        got = value_of(substitute(index, {replaced: inner}), point)
        np.testing.assert_array_equal(got, value_of(index, moved))


def test_the_text_of_an_index_gives_its_value(seed):
    def name(atom):
        if isinstance(atom, Division):
            operator = atom.operator.replace("/", "//")
            return f"(({format_index(atom.dividend, name)}) {operator} {atom.divisor})"
        return f"v{atom.number}"

    for _, point, index, values in trials(seed):
        names = {name(variable): each for variable, each in point.items()}
        assert (eval(format_index(index, name), names) == values).all()


def test_a_choice_loses_only_a_side_that_is_never_taken(seed):
    below, otherwise = literal(0, INDEX), literal(1, INDEX)
    for _, _, index, values in trials(seed):
        chosen = when(index, lambda: below, lambda: otherwise)
        assert isinstance(chosen, When) or ((values < 0) == (chosen is below)).all()


def test_a_reshape_keeps_positions_and_leaves_no_division_in_them(seed):
    rng = np.random.default_rng(seed)
    for _ in range(TRIALS):
        factors = [int(n) for n in rng.choice([1, 2, 2, 3, 5], 5)]
        shape, other = (
            tuple(prod(part.tolist()) for part in np.split(rng.permutation(factors), cuts))
            for cuts in (sorted(rng.integers(6, size=2)), sorted(rng.integers(6, size=2)))
        )
        variables = [Variable(n, 0, size) for n, size in enumerate(shape)]
        point, indices = every_point(variables), [variable.index for variable in variables]
        moved = reindex(indices, shape, other)
        expected = np.unravel_index(np.arange(prod(shape)), other)
        np.testing.assert_array_equal([value_of(each, point) for each in moved], expected)
        position = Variable(9, 0, prod(shape)).index
        assert flatten(unflatten(position, other), other) is position
