"""The locals in which a reduction gathers its terms.

The rounding error of a float sum grows with its length. So a long one is a cascade, as in PyTorch:
its loops are cut into short blocks, and each block has a partial sum of its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import prod

from rushlight.c.index.expression import (
    Apply,
    Expression,
    Index,
    Literal,
    Reduction,
    Variable,
    literal,
)
from rushlight.c.kernels.kernel_builder import Bounds, KernelBuilder
from rushlight.c.kernels.loop_ir import Argument, Form, Intrinsic, Let, Local, Store, call
from rushlight.c.kernels.vectorisation import INTEGER_TYPES, INTRINSICS
from rushlight.ir.elementwise import identity_of
from rushlight.ir.types import BOOL, FLOAT32, DType

_LONGEST_PLAIN_SUM = 32
_LONGEST_PLAIN_PRODUCT = 256
"""For a sparse product, which may round as much as a GEMM's block does."""
_CASCADE_BLOCK = 16


def identity(function: str, dtype: DType) -> Literal:
    return literal(identity_of(function, dtype), dtype)


def splat(x: Expression) -> Intrinsic:
    """A vector with the same scalar in each lane."""
    floats = call("i_splat" if x.dtype in INTEGER_TYPES else "v_splat", x)
    return call("m_from_floats", floats) if x.dtype == BOOL else floats


def combine(function: str, total: Local, term: Expression) -> Store:
    if total.form is Form.VECTOR:
        return Store(total, call(INTRINSICS[total.dtype][function], total, term))
    return Store(total, Apply(total.dtype, function, (total, term)))


class Accumulators:
    def __init__(self, b: KernelBuilder, reduction: Reduction) -> None:
        self.b, self.reduction = b, reduction
        self.start = identity(reduction.function, reduction.dtype)
        self.levels: list[dict[Form, Local]] = []
        """From the whole reduction inwards, one local for single terms and one for vectors."""

    def total(self, form: Form) -> Local:
        """The innermost accumulator of this form."""
        return self.levels[-1].setdefault(form, self.b.local(self.reduction.dtype, form))

    def add(self, term: Expression, form: Form) -> None:
        self.b.emit(combine(self.reduction.function, self.total(form), term))

    @contextmanager
    def level(self) -> Iterator[dict[Form, Local]]:
        """Declares the accumulators that the block uses, and then adds them to the outer ones."""
        self.levels.append({})
        with self.b.scope() as body:
            yield self.levels[-1]
        totals = self.levels.pop()
        for form, total in totals.items():
            start: Argument = splat(self.start) if form is Form.VECTOR else self.start
            self.b.emit(Let(total, start, mutable=True))
        self.b.emit(*body)
        for form, total in totals.items() if self.levels else ():
            self.add(total, form)

    def loop(self, variable: Variable, step: int, bounds: Bounds) -> AbstractContextManager[Index]:
        node, trips = self.reduction, (bounds[1] - bounds[0]).bounds[1] // step
        rounds = node.function == "add" and node.dtype == FLOAT32 and trips > 1
        longest = _LONGEST_PLAIN_PRODUCT if node.stop else _LONGEST_PLAIN_SUM
        if not rounds or prod(each.extent for each in node.over) <= longest * step:
            return self.b.loop(variable, step, bounds, parallel=False)
        sizes = [1]
        while trips > _LONGEST_PLAIN_SUM * sizes[0]:
            sizes.insert(0, sizes[0] * _CASCADE_BLOCK)
        return self.b.strip_mined(variable, step, bounds, sizes[:-1], self.level)
