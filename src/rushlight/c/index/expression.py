"""Index expressions: the value of one element, as immutable data.

Equal nodes are one object, so `is` compares them and a shared part is computed once. An `Index`
is a sum of multiples of atoms; everything else is an `Expression` with an element type.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from rushlight.ir.program import Value
from rushlight.ir.types import INDEX, Array, DType, Shape, strides_of

_UNBOUNDED = 1 << 62


class _Interned(type):
    _nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        return cls._nodes.get((cls, *fields)) or cls._nodes.setdefault(
            (cls, *fields), super().__call__(*fields)
        )


class Node(metaclass=_Interned):
    @cached_property
    def children(self) -> Sequence["Node"]:
        values = (getattr(self, name) for name in getattr(self, "__match_args__", ()))
        return [value for value in values if isinstance(value, Node)]

    @cached_property
    def variables(self) -> frozenset["Variable"]:
        """The variables on which the node depends."""
        return frozenset().union(*(child.variables for child in self.children))


AnyNode = TypeVar("AnyNode", bound=Node)

# ---- Indices ----


@dataclass(frozen=True, eq=False)
class Variable(Node):
    """A loop variable, which runs over `range(start, stop)`."""

    number: int
    start: int
    stop: int

    @cached_property
    def variables(self) -> frozenset["Variable"]:
        return frozenset([self])

    @property
    def extent(self) -> int:
        return self.stop - self.start

    @property
    def index(self) -> "Index":
        return Index((), self.start) if self.extent == 1 else Index(((self, 1),), 0)


@dataclass(frozen=True, eq=False)
class Division(Node):
    """`/`, `%` or `wrap` of an index that is not negative when it is computed."""

    operator: str
    dividend: "Index"
    divisor: int


@dataclass(frozen=True, eq=False)
class Computed(Node):
    """A part of an index that comes from data, such as a token or a ring's head."""

    value: "Expression"


Atom = Variable | Division | Computed


@dataclass(frozen=True, eq=False)
class Index(Node):
    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @cached_property
    def children(self) -> Sequence[Node]:
        return [atom for atom, _ in self.terms]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value."""
        ends = [sorted(end * factor for end in _bounds(atom)) for atom, factor in self.terms]
        return self.offset + sum(low for low, _ in ends), self.offset + sum(up for _, up in ends)

    def stride(self, variable: Variable) -> int | None:
        """How far one step of the variable moves this index, if always equally far."""
        if any(atom is not variable and variable in atom.variables for atom, _ in self.terms):
            return None
        return dict(self.terms).get(variable, 0)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _sum([*self.terms, *other.terms], self.offset + other.offset)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        return _sum([(atom, each * factor) for atom, each in self.terms], self.offset * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        return self._divided(divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return self._divided(divisor)[1]

    def _divided(self, divisor: int) -> tuple["Index", "Index"]:
        whole = _sum([(a, f // divisor) for a, f in self.terms if not f % divisor], 0)
        rest = self - whole * divisor
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return whole + low // divisor, rest - low // divisor * divisor
        if low < 0:  # C would round a negative rest the wrong way
            whole, rest = ZERO, self
        elif (unit := gcd(divisor, rest.terms[0][1])) > 1:  # (4 * i + 3) / 8 is i / 2
            units, part = rest._in_units(unit)
            if part.bounds[0] >= 0 and part.bounds[1] < unit:
                quotient, remainder = units._divided(divisor // unit)
                return whole + quotient, remainder * unit + part
        return whole + _atom(Division("/", rest, divisor)), _atom(Division("%", rest, divisor))

    def _in_units(self, unit: int) -> tuple["Index", "Index"]:
        """The terms that are multiples of the unit, divided by it, and what is left."""
        units = _sum([(a, f // unit) for a, f in self.terms if not f % unit], self.offset // unit)
        return units, self - units * unit


ZERO = Index((), 0)
Indices = tuple[Index, ...]


def _atom(atom: Atom) -> Index:
    return Index(((atom, 1),), 0)


def _bounds(atom: Atom) -> tuple[int, int]:
    match atom:
        case Variable(_, start, stop):
            return start, stop - 1
        case Division("/", dividend, divisor):
            return max(dividend.bounds[0], 0) // divisor, dividend.bounds[1] // divisor
        case Division(_, _, divisor):
            return 0, divisor - 1
    return -_UNBOUNDED, _UNBOUNDED


def _sum(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    for atom, factor in factors.items():  # n * (i / n) + i % n is i
        if factor and isinstance(atom, Division) and atom.operator == "%":
            quotient = Division("/", atom.dividend, atom.divisor)
            if factors.get(quotient) == factor * atom.divisor:
                rest = [term for term in factors.items() if term[0] not in (atom, quotient)]
                return _sum(rest, offset) + atom.dividend * factor
    kept = [term for term in factors.items() if term[1]]
    kept.sort(key=lambda term: (-abs(term[1]), getattr(term[0], "number", -1)))
    return Index(tuple(kept), offset)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    pairs = zip(indices, strides_of(shape), shape, strict=True)
    return sum((index * stride for index, stride, size in pairs if size > 1), ZERO)


def unflatten(position: Index, shape: Shape) -> tuple[Index, ...]:
    indices: list[Index] = []
    first_long = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            indices.append(ZERO)
        elif axis == first_long:
            indices.append(position)
        else:
            indices.append(position % shape[axis])
            position //= shape[axis]
    return tuple(reversed(indices))


def format_index(index: Index, name: Callable[[Atom], str]) -> str:
    """As in `8 * i - j + 3`, which is also C."""
    terms = [(f"{abs(n)} * {name(a)}" if abs(n) > 1 else name(a), n) for a, n in index.terms]
    terms += [(str(abs(index.offset)), index.offset)] if index.offset or not terms else []
    (first, sign), *others = terms
    return "-" * (sign < 0) + first + "".join(f" {'-' if n < 0 else '+'} {t}" for t, n in others)


# ---- Elements ----


class Expression(Node):
    dtype: DType


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    dtype: DType
    bits: bytes

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True, eq=False)
class Iota(Expression):
    """An index as the value of an element, so that `arange` needs no memory."""

    dtype: DType
    index: Index


@dataclass(frozen=True, eq=False)
class Weight:
    """A contiguous array that never changes."""

    data: Array

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.bytes).digest()

    @property
    def bytes(self) -> memoryview:
        return self.data.reshape(-1).view(np.uint8).data


def weight(data: Array) -> Weight:
    return Weight(np.ascontiguousarray(data))


@dataclass(frozen=True, eq=False)
class Load(Expression):
    dtype: DType
    source: Value | Weight | Expression
    """A buffer, a weight, or an array or pointer that is local to the kernel."""
    position: Index


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    """An elementwise function of the IR, or `cast` or `bitcast`."""

    dtype: DType
    function: str
    operands: tuple[Expression, ...]

    @cached_property
    def children(self) -> Sequence[Node]:
        return self.operands


@dataclass(frozen=True, eq=False)
class When(Expression):
    """`below` if the index is negative, else `otherwise`. Only the chosen one is computed."""

    dtype: DType
    index: Index
    below: Expression
    otherwise: Expression


@dataclass(frozen=True, eq=False)
class Reduction(Expression):
    """Combines `body` over some variables. With `locates`, gives where the extreme is."""

    dtype: DType
    function: str
    over: tuple[Variable, ...]
    body: Expression
    locates: bool
    stop: Index | None = None
    """In a sparse product: where its only variable stops, after at least one term.

    If it is float, it is a sum and its body is a product.
    """

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return self.body.variables.union((self.stop or ZERO).variables).difference(self.over)


@dataclass(frozen=True, eq=False)
class GemmResult(Expression):
    """The sum that the kernel's GEMM of this number gives for the element that is being stored."""

    dtype: DType
    number: int


def literal(number: Any, dtype: DType) -> Literal:
    return Literal(dtype, np.asarray(number, dtype).tobytes())


def when(
    index: Index, below: Callable[[], Expression], otherwise: Callable[[], Expression]
) -> Expression:
    """Builds only the sides that the index can reach."""
    low, high = index.bounds
    if high < 0 or low >= 0:
        return below() if high < 0 else otherwise()
    first, second = below(), otherwise()
    return first if first is second else When(first.dtype, index, first, second)


def as_index(value: Expression) -> Index:
    """An int32 element as an index. Constants, sums and wraps stay visible to the algebra."""
    match value:
        case Literal():
            return ZERO + int(value.number)
        case Iota(_, index):
            return index
        case Apply(dtype, "add", (first, second)) if dtype == INDEX:
            return as_index(first) + as_index(second)
        case Apply(_, "wrap", (dividend, Literal() as divisor)):
            return _atom(Division("wrap", as_index(dividend), int(divisor.number)))
    return _atom(Computed(value))


# ---- Traversal ----


def walk(
    *roots: Node, through: Callable[[Node], Sequence[Node]] = lambda node: node.children
) -> Iterator[Node]:
    """Each distinct node once, in a fixed order."""
    seen: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += reversed(through(node))


def substitute(root: AnyNode, replacements: Mapping[Any, Node]) -> AnyNode:
    """Puts indices in place of variables and expressions in place of others, and simplifies."""
    done: dict[Node, Any] = dict(replacements)

    def visit(node: Node) -> Any:
        if node not in done:
            done[node] = _rebuild(node, visit)
        return done[node]

    return cast(AnyNode, visit(root))


def _rebuild(node: Node, visit: Callable[[Node], Any]) -> Node:
    match node:
        case Variable():
            return node.index
        case Division("/", dividend, divisor):
            return cast(Index, visit(dividend) // divisor)
        case Division("%", dividend, divisor):
            return cast(Index, visit(dividend) % divisor)
        case Division(operator, dividend, divisor):
            return _atom(Division(operator, visit(dividend), divisor))
        case Computed(value):
            return as_index(visit(value))
        case Index(terms, offset):
            return cast(Index, sum((visit(atom) * factor for atom, factor in terms), ZERO + offset))
        case Iota(dtype, index):
            return Iota(dtype, visit(index))
        case Load(dtype, source, position):
            return Load(dtype, source, visit(position))
        case Apply(dtype, function, operands):
            return Apply(dtype, function, tuple(map(visit, operands)))
        case When(_, index, below, otherwise):
            return when(visit(index), lambda: visit(below), lambda: visit(otherwise))
        case Reduction(dtype, function, over, body, locates, Index() as stop):
            return Reduction(dtype, function, over, visit(body), locates, visit(stop))
        case Reduction(dtype, function, over, body, locates):
            return Reduction(dtype, function, over, visit(body), locates)
    return node
