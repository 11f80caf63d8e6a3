"""Seeded random expressions of sizes mean what they do on integers."""

import itertools
import operator
import random

import pytest

from rushlight.ir.sizes import ARITHMETIC, Named, Undecided, bounds_of, fold, larger, smaller

N, M = Named("n", 2, 23), Named("m", 0, 9)


def expression(rng, depth):
    """A function of the two sizes."""
    if not depth:
        number = rng.randint(-9, 9)
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: number])
    left, right, divisor = expression(rng, depth - 1), expression(rng, depth - 1), rng.randint(1, 6)
    if rng.random() < 0.4:
        divide = rng.choice([operator.floordiv, operator.mod])
        return lambda n, m: divide(left(n, m), divisor)
    join = rng.choice([operator.add, operator.sub, operator.mul, larger, smaller])
    return lambda n, m: join(left(n, m), right(n, m))


def value_of(size, sizes):
    def apply(function, x, y):
        assert function != "quotient" or x >= 0  # or C would round the other way
        return ARITHMETIC[function](x, y)

    return fold(size, sizes.__getitem__, apply, int)


@pytest.mark.parametrize("seed", range(3))
def test_an_expression_keeps_its_value_and_its_bounds(seed):
    rng = random.Random(seed)
    for function in (expression(rng, 3) for _ in range(60)):
        size = function(N.size, M.size)
        low, high = bounds_of(size)
        for n, m in itertools.product(range(N.low, N.high + 1, 3), range(M.low, M.high + 1, 3)):
            assert low <= value_of(size, {N: n, M: m}) == function(n, m) <= high


def test_equal_lengths_have_one_form():
    n = N.size
    assert ((n - 1) // 2 + 1 - 1) // 2 + 1 == (n + 3) // 4
    assert (2 * n + 1) // 4 == n // 2
    assert (n * 6 + 6) * M.size // (n + 1) == 6 * M.size
    assert larger(n, 2) == n


@pytest.mark.parametrize("question", [lambda n: n < 5, int, range, float, lambda n: 7 // n])
def test_what_the_bounds_do_not_settle_is_undecided(question):
    with pytest.raises(Undecided):
        question(N.size)
