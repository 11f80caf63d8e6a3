"""The loop IR: the statements of one kernel. Generators build it, and `emit/renderer.py` prints it.

Its operands are index expressions in which every `When` and `Reduction` has become statements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from rushlight.c.index.expression import Expression, Index, Load, Variable
from rushlight.ir.types import DType


class Form(Enum):
    """What a local holds. The last two are structures that our headers define."""

    SCALAR = "t"
    VECTOR = "v"
    POINTER = "p"
    MASK_ROW = "mask"
    RUNNING_TOTAL = "total"


@dataclass(frozen=True, eq=False)
class Local(Expression):
    """A name inside a kernel. With a length, it is an array on the stack."""

    dtype: DType
    number: int
    form: Form
    length: int
    hint: str
    """The start of its name in C."""


@dataclass(frozen=True)
class Address:
    of: Load | Local


@dataclass(frozen=True)
class Intrinsic:
    """A call of a function from our headers, such as `v_add`. It may be a statement."""

    name: str
    arguments: tuple["Argument", ...]


Argument = Expression | Index | Address | Intrinsic | int | None
"""`None` is a null pointer, or the absence of an initial value."""


@dataclass(frozen=True)
class Let:
    """Declares a name for the rest of the block. Only a mutable one can be stored to."""

    name: Local | Variable
    value: Argument
    mutable: bool = False


@dataclass(frozen=True)
class Store:
    destination: Local | Load
    value: Argument


@dataclass(frozen=True)
class For:
    """Runs the body for each value in `range(start, stop, step)`.

    The trips of a parallel loop are independent. They can run in any order, or at once on threads
    that each have a copy of the arrays on the stack. So can parallel loops that follow one another.
    A vectorised loop steps by the vector's width.
    """

    variable: Variable
    start: Index
    stop: Index
    step: int
    parallel: bool
    body: Sequence["Statement"]

    @property
    def trips(self) -> int:
        """The most that it can make."""
        return max(-(-(self.stop - self.start).bounds[1] // self.step), 1)


@dataclass(frozen=True)
class IfThenElse:
    """Runs `then` if all conditions hold. An index holds if it is negative, as in `When`."""

    conditions: tuple[Index | Expression, ...]
    then: Sequence["Statement"]
    otherwise: Sequence["Statement"] = ()


@dataclass(frozen=True)
class Return:
    status: int


Statement = Let | Store | For | IfThenElse | Return | Intrinsic


def call(name: str, *arguments: Argument) -> Intrinsic:
    return Intrinsic(name, arguments)


def offset_of(array: Local, position: Index) -> Address:
    """The address of an element of a local array, or of one that a local pointer leads to."""
    return Address(Load(array.dtype, array, position))
