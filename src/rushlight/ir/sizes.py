"""Sizes that vary between calls: bounded expressions of named sizes, which act like integers.

They stand in shapes only while the front end builds a program. `passes/pad_to_bounds.py` then
removes them, so every other pass sees static shapes. Equal expressions have one normal form, and
`==` compares those. A question that the bounds do not settle raises `Undecided`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

Result = TypeVar("Result")
_MOST_TRIED = 1 << 20
_Integer = int if TYPE_CHECKING else object
"""A size is an int only to the type checker, so no code uses it as a fixed number by mistake."""


class Undecided(Exception):
    """Code asked for the value of a size that varies."""


@dataclass(frozen=True)
class Named:
    name: str
    low: int
    high: int

    @property
    def size(self) -> int:
        return self.low if self.low == self.high else _of_atom(self)


@dataclass(frozen=True)
class _Quotient:
    dividend: "Size"
    divisor: int


@dataclass(frozen=True)
class _Positive:
    """The operand, or zero if that is more. So no atom is ever negative."""

    operand: "Size"


_Atom = Named | _Quotient | _Positive
_Term = tuple[tuple[_Atom, ...], int]
"""A product of atoms, and its coefficient."""


@dataclass(frozen=True, repr=False)
class Size(_Integer):  # type: ignore[misc, valid-type]
    """A polynomial that is not constant. Arithmetic gives a plain int wherever it can."""

    terms: tuple[_Term, ...]

    @cached_property
    def names(self) -> tuple[Named, ...]:
        found = fold(self, lambda named: (named,), lambda _, x, y: x + y, lambda _: tuple[Named]())
        return tuple(dict.fromkeys(found))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The range, by interval arithmetic. Where terms may cancel, by trying every value."""
        ranges = [range(each.low, each.high + 1) for each in self.names]
        may_cancel = len({factor > 0 for atoms, factor in self.terms if atoms}) > 1
        if may_cancel and prod(map(len, ranges)) <= _MOST_TRIED:
            grid = dict(zip(self.names, np.ix_(*map(np.asarray, ranges)), strict=True))
            values = fold(self, grid.__getitem__, lambda f, x, y: _NUMPY[f](x, y), np.asarray)
            return int(values.min()), int(values.max())
        low, high = fold(self, lambda each: (each.low, each.high), _on_ends, lambda n: (n, n))
        return low, high

    def __add__(self, other: int) -> int:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: int) -> int:
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, divisor: int) -> int:
        if isinstance(divisor, Size):
            return _exact_quotient(self, divisor)
        if divisor < 0:
            return -self // -divisor
        whole = _sum((atoms, factor // divisor) for atoms, factor in self.terms)
        return whole + _quotient(self - whole * divisor, divisor)

    def __mod__(self, divisor: int) -> int:
        return self - self // divisor * divisor

    def __lt__(self, other: int) -> bool:
        low, high = bounds_of(self - other)
        if low < 0 <= high:
            raise Undecided(f"whether {self} < {other}")
        return high < 0

    def __le__(self, other: int) -> bool:
        return self < other + 1

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __ge__(self, other: int) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        """A tensor that is only sometimes empty takes the path of those that are not."""
        return True

    def _undecided(self, *_: Any, **__: Any) -> NoReturn:
        raise Undecided(f"the value of {self}")

    def __repr__(self) -> str:
        def term(atoms: tuple[_Atom, ...], factor: int) -> str:
            factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms)
            return f" {'-' if factor < 0 else '+'} {' * '.join([*factors, *map(_text, atoms)])}"

        return "".join(term(*each) for each in self.terms).removeprefix(" +").strip()

    __radd__, __rmul__ = __add__, __mul__
    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = _undecided
    __rfloordiv__ = __rmod__ = __pow__ = __rpow__ = __array__ = bit_length = _undecided
    __array_ufunc__ = None


def varies(shape: Iterable[int]) -> bool:
    return any(isinstance(each, Size) for each in shape)


def bounds_of(size: int) -> tuple[int, int]:
    return size.bounds if isinstance(size, Size) else (size, size)


def at_bounds(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(max(bounds_of(each)[1], 0) for each in shape)


def names_in(shape: Iterable[int]) -> Iterator[Named]:
    return (name for each in shape if isinstance(each, Size) for name in each.names)


def larger(first: int, second: int) -> int:
    """`max`, for sizes of which either may be the larger."""
    excess = first - second
    low, high = bounds_of(excess)
    if low >= 0 or high <= 0:
        return first if low >= 0 else second
    assert isinstance(excess, Size)
    if excess.terms[0][1] < 0:
        return larger(second, first)
    return second + _of_atom(_Positive(excess))


def smaller(first: int, second: int) -> int:
    return first + second - larger(first, second)


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As NumPy's, but it leaves it to the IR to check that the shapes fit."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(each)) + tuple(each) for each in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def fold(
    size: int,
    named: Callable[[Named], Result],
    apply: Callable[[str, Result, Result], Result],
    number: Callable[[int], Result],
) -> Result:
    """Computes a size with `add`, `multiply`, `maximum`, and `quotient` of what is not negative."""

    def atom(each: _Atom) -> Result:
        if isinstance(each, _Quotient):
            return apply("quotient", whole(each.dividend), number(each.divisor))
        if isinstance(each, _Positive):
            return apply("maximum", whole(each.operand), number(0))
        return named(each)

    def term(atoms: tuple[_Atom, ...], factor: int) -> Result:
        factors = [*map(atom, atoms), *[number(factor)] * (factor != 1 or not atoms)]
        return reduce(lambda x, y: apply("multiply", x, y), factors)

    def whole(each: int) -> Result:
        return reduce(lambda x, y: apply("add", x, y), (term(*t) for t in _terms(each)))

    return whole(size)


ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "quotient": lambda x, y: x // y,
    "maximum": larger,
}
"""The functions of `fold`, on integers and on sizes."""
_NUMPY: dict[str, Any] = ARITHMETIC | {"maximum": np.maximum}


def _on_ends(function: str, first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
    ends = [ARITHMETIC[function](x, y) for x in first for y in second]
    return min(ends), max(ends)


def _of_atom(atom: _Atom) -> int:
    return Size((((atom,), 1),))


def _terms(size: int) -> Sequence[_Term]:
    return size.terms if isinstance(size, Size) else [((), int(size))]


def _sum(terms: Iterable[_Term]) -> int:
    factors = Counter[tuple[_Atom, ...]]()
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=repr))] += factor
    kept = sorted((t for t in factors.items() if t[1]), key=lambda t: (-len(t[0]), repr(t[0])))
    return Size(tuple(kept)) if any(atoms for atoms, _ in kept) else factors[()]


def _quotient(rest: int, divisor: int) -> int:
    """Floor division of a polynomial whose coefficients are all from zero to below the divisor."""
    low, high = bounds_of(rest)
    if not isinstance(rest, Size) or low // divisor == high // divisor:
        return low // divisor
    if (common := gcd(divisor, *(factor for atoms, factor in rest.terms if atoms))) > 1:
        return _sum((atoms, n // common) for atoms, n in rest.terms) // (divisor // common)
    for atoms, factor in rest.terms:
        if factor == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], _Quotient):
            others = rest - _of_atom(inner)
            return (inner.dividend + others * inner.divisor) // (inner.divisor * divisor)
    return _of_atom(_Quotient(rest, divisor))


def _exact_quotient(dividend: int, divisor: Size) -> int:
    """Polynomial long division. Raises `Undecided` if there is a remainder."""
    quotient, (leading, scale) = 0, divisor.terms[0]
    while dividend:
        atoms, factor = _terms(dividend)[0]
        if Counter(leading) - Counter(atoms) or factor % scale:
            raise Undecided(f"the quotient by {divisor}")
        step = _sum([(tuple((Counter(atoms) - Counter(leading)).elements()), factor // scale)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _text(atom: _Atom) -> str:
    """The atom as an expression in C."""
    if isinstance(atom, _Quotient):
        inner = f"({atom.dividend})" if len(atom.dividend.terms) > 1 else atom.dividend
        return f"({inner} / {atom.divisor})"
    return f"max({atom.operand}, 0)" if isinstance(atom, _Positive) else atom.name
