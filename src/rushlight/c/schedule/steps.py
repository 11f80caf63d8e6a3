"""A function as a list of steps over buffers: kernels, moves, branches and loops.

A buffer is a `Value` of the IR that has memory. Unlike a value it may be assigned again: by an
update in place, by each arm of a branch, or by each trip of a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from rushlight.c.index.expression import ZERO, Expression, Index, Load, Node, Variable, walk
from rushlight.c.index.operands import Geometry, OperandView
from rushlight.c.weights.prepacking import Panels
from rushlight.errors import Origin
from rushlight.ir import kinds
from rushlight.ir.program import Value
from rushlight.ir.types import Scalar, Shape
from rushlight.targets.microkernels import Microkernel


@dataclass(frozen=True)
class Gemm:
    """A matrix product or a convolution."""

    geometry: Geometry
    microkernel: Microkernel
    input: OperandView
    weights: Panels | OperandView
    depth: int
    """The channels that one column reads at each tap."""
    fill: int
    """The value of the input's padding, which for int8 is its zero point."""
    companions: tuple[OperandView, ...] = ()
    """The scale and the sum of each block of int8 inputs, if the result is float."""

    @property
    def multiply_adds(self) -> int:
        return prod(self.geometry.shape) * self.geometry.taps * self.depth

    def matrix_number(self, batch: Index, group: Index) -> Index:
        """Packed weights have a matrix for each group, or for each batch, or only one."""
        assert isinstance(self.weights, Panels)
        if self.geometry.groups > 1:
            return group
        return batch if self.weights.matrices > 1 else ZERO


LoopLimits = tuple[tuple[Variable, Expression], ...]
"""Loop variables, each with the value at which its loop may stop early."""


@dataclass(frozen=True)
class Compute:
    """Sets `output[position] = element` for every value of the loop variables.

    With GEMMs the variables are those of their `geometry.shape`, and `element` is their epilogue.
    """

    output: Value
    variables: tuple[Variable, ...]
    position: Index
    element: Expression
    gemms: tuple[Gemm, ...] = ()
    ordered: bool = False
    """Whether a position may come twice, so that the order of the stores matters."""
    scan: str | None = None
    """With a function, what is stored is its running result along the last variable."""
    limits: LoopLimits = ()
    exact: Variable | None = None
    """A variable whose trips must stop at its limit."""
    pixel_limits: tuple[tuple[int, Expression], ...] = ()
    """For GEMMs, `(period, count)`: the first `count` of each `period` pixels are needed."""


@dataclass(frozen=True)
class Assertion:
    """Ends the call unless `element` is true for every value of the variables."""

    variables: tuple[Variable, ...]
    element: Expression
    guard: kinds.Guard
    limits: LoopLimits = ()


@dataclass(frozen=True)
class Attend:
    """Scaled dot-product attention, with each operand by batch, head, row and channel."""

    output: Value
    query: OperandView
    keys: OperandView
    values: OperandView
    mask: OperandView
    kind: kinds.Attention
    limits: LoopLimits = ()
    """The limits on the variables of the query."""


@dataclass(frozen=True)
class Repack:
    """Copies the corner of a tensor of `shape` into one piece if it `packs`, or else back."""

    output: Value
    source: Value
    shape: Shape
    lengths: tuple[Expression, ...]
    packs: bool


@dataclass(frozen=True)
class Sort:
    """Stores the indices that sort each run of `length` elements, which lie `stride` apart."""

    output: Value
    source: Value
    length: int
    stride: int
    descending: bool


@dataclass(frozen=True)
class Fft:
    """Stores the Fourier transform of each row."""

    output: Value
    source: Value
    kind: kinds.Fourier
    rows: Variable
    limits: LoopLimits = ()


@dataclass(frozen=True)
class ExternalCall:
    """Calls a custom operator's C function or a TOSA partition, which writes to `written`."""

    symbol: str
    arguments: tuple[Value | Scalar | tuple[int, ...] | None, ...]
    written: tuple[Value, ...]
    partition: int | None = None


Work = Compute | Assertion | Attend | Sort | Fft | Repack | ExternalCall


@dataclass(frozen=True, eq=False)
class Kernel:
    """A step that calls one C function."""

    work: Work
    origin: Origin
    updated: tuple[Value, ...] = ()
    """The buffers that it changes in place, and whose old contents it therefore needs."""
    protected_state: tuple[Value, ...] = ()
    """If it can fail: the state that must be unchanged when it does. This counts as a read."""

    @property
    def writes(self) -> tuple[Value, ...]:
        if isinstance(self.work, ExternalCall):
            return self.work.written
        return () if isinstance(self.work, Assertion) else (self.work.output,)

    @property
    def elementwise_loads(self) -> list[Load]:
        """The loads from buffers that a `Compute` makes for each element just before storing it."""
        if not isinstance(self.work, Compute):
            return []
        loads = _loads(self.work.element, self.work.position)
        return [load for load in loads if load.source is not self.work.output]

    @property
    def random_reads(self) -> list[Value]:
        """The buffers of which it may read any element at any time."""
        return [*self._random_operands(), *self.protected_state]

    def _random_operands(self) -> list[Value]:
        match work := self.work:
            case Sort():
                return [work.source]
            case Fft():
                return [work.source, *map(source_of, _loads(*(stop for _, stop in work.limits)))]
            case Repack():
                return [work.source, *map(source_of, _loads(*work.lengths))]
            case ExternalCall():
                given = (v for v in work.arguments if isinstance(v, Value))
                return [v for v in given if v.size and v.data is None and v not in work.written]
            case Assertion():
                roots = [work.element]
            case Attend():
                roots = [view.element for view in (work.query, work.keys, work.values, work.mask)]
            case Compute():
                operands = (x for g in work.gemms for x in (g.input, g.weights, *g.companions))
                roots = [view.element for view in operands if isinstance(view, OperandView)]
                roots += (stop for _, stop in work.pixel_limits)
        return [source_of(load) for load in _loads(*roots, *(stop for _, stop in work.limits))]


@dataclass(frozen=True)
class Move:
    """An assignment, which costs a copy only if the two buffers end up in different places."""

    destination: Value
    source: Value
    purpose: str


@dataclass(frozen=True, eq=False)
class Moves:
    """Assigns all at once. `copies` are the `(destination, source)` pairs that really run."""

    moves: tuple[Move, ...]
    origin: Origin
    copies: tuple[tuple[Value, Value], ...] = ()


@dataclass(frozen=True, eq=False)
class Condition:
    """Reads the bool that decides a branch, or whether a loop goes on."""

    predicate: Value
    origin: Origin


@dataclass(frozen=True, eq=False)
class BranchStep:
    test: Condition
    then: Sequence["Step"]
    otherwise: Sequence["Step"]


@dataclass(frozen=True, eq=False)
class LoopStep:
    """Each trip runs `head`, leaves unless `test` is true, and runs `body`."""

    head: Sequence["Step"]
    test: Condition
    body: Sequence["Step"]


Step = Kernel | Moves | BranchStep | LoopStep
Leaf = Kernel | Moves | Condition


def leaves(steps: Sequence[Step]) -> Iterator[Leaf]:
    """Every step that touches memory, in the order in which it is written down."""
    for step in steps:
        match step:
            case BranchStep(test, then, otherwise):
                yield from (test, *leaves(then), *leaves(otherwise))
            case LoopStep(head, test, body):
                yield from (*leaves(head), test, *leaves(body))
            case _:
                yield step


def map_steps(steps: Sequence[Step], change: Callable[[Kernel | Moves], Step]) -> list[Step]:
    """Applies `change` to every kernel and parallel move, inside branches and loops too."""

    def mapped(step: Step) -> Step:
        match step:
            case BranchStep(test, then, otherwise):
                return BranchStep(test, map_steps(then, change), map_steps(otherwise, change))
            case LoopStep(head, test, body):
                return LoopStep(map_steps(head, change), test, map_steps(body, change))
        return change(step)

    return [mapped(step) for step in steps]


def reads_of(leaf: Leaf) -> list[Value]:
    if isinstance(leaf, Kernel):
        return [*leaf.random_reads, *map(source_of, leaf.elementwise_loads), *leaf.updated]
    return [leaf.predicate] if isinstance(leaf, Condition) else [move.source for move in leaf.moves]


def writes_of(leaf: Leaf) -> Sequence[Value]:
    if isinstance(leaf, Moves):
        return [move.destination for move in leaf.moves]
    return leaf.writes if isinstance(leaf, Kernel) else ()


def source_of(load: Load) -> Value:
    assert isinstance(load.source, Value)
    return load.source


def _loads(*roots: Node) -> list[Load]:
    return [n for n in walk(*roots) if isinstance(n, Load) and isinstance(n.source, Value)]
