"""Builds the loop IR of one kernel, with a `with` block for each loop or branch."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import count

from rushlight.c.index.expression import ZERO, Expression, Index, Variable
from rushlight.c.kernels.loop_ir import Argument, For, Form, IfThenElse, Let, Local, Statement, call
from rushlight.ir.types import DType
from rushlight.targets import Target

Bounds = tuple[Index, Index]
"""Where a loop starts and stops."""
_FIRST_NUMBER = 1 << 20
"""Above the numbers of the loop variables that a step already has."""


class KernelBuilder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.body: list[Statement] = []
        self.headers: set[str] = set()
        self.computed = ChainMap[Hashable, Local]()
        """The expressions that a local in scope already holds, for CSE."""
        self.limits: dict[Variable, Index] = {}
        """Where the loop over a variable may stop, at or before the end of its range."""
        self._numbers = count(_FIRST_NUMBER)

    def emit(self, *statements: Statement) -> None:
        self.body += statements

    def local(self, dtype: DType, form: Form, length: int = 0, hint: str = "") -> Local:
        return Local(dtype, next(self._numbers), form, length, hint or form.value)

    def let(
        self, dtype: DType, value: Argument, form: Form = Form.SCALAR, mutable: bool = False
    ) -> Local:
        self.emit(Let(local := self.local(dtype, form), value, mutable))
        return local

    def array(self, hint: str, dtype: DType, length: int, form: Form = Form.SCALAR) -> Local:
        self.emit(Let(local := self.local(dtype, form, length, hint), None, mutable=True))
        return local

    def variable(self, start: int, stop: int) -> Variable:
        return Variable(next(self._numbers), start, stop)

    def bind(self, value: Argument, start: int, stop: int) -> Index:
        """The value as an index. The caller promises that it lies in `range(start, stop)`."""
        if isinstance(value, Index) and start <= value.bounds[0] and value.bounds[1] < stop:
            return value
        variable = self.variable(start, stop)
        if variable.extent > 1:
            self.emit(Let(variable, value))
        return variable.index

    @contextmanager
    def scope(self) -> Iterator[list[Statement]]:
        """Collects statements in a list of their own, which the caller then places."""
        outer, self.body, self.computed = self.body, [], self.computed.new_child()
        yield self.body
        self.body, self.computed = outer, self.computed.parents

    def stop_of(self, variable: Variable) -> Index:
        """Where the loop over a variable stops: at its limit, or else at the end of its range."""
        return self.limits.get(variable, ZERO + variable.stop)

    def at_most(self, index: Index, most: int) -> Index:
        if index.bounds[1] <= most:
            return index
        return self.bind(call("idx_minimum", index, most), min(index.bounds[0], most), most + 1)

    # ---- Loops ----

    @contextmanager
    def loop(
        self, variable: Variable, step: int = 1, bounds: Bounds | None = None, *, parallel: bool
    ) -> Iterator[Index]:
        """By default over the variable's whole range."""
        whole = ZERO + variable.start, ZERO + variable.stop
        start, stop = bounds if bounds and variable.extent != 1 else whole
        with self.scope() as body:
            yield variable.index
        self.emit(For(variable, start, stop, step, parallel, body))

    def each(self, stop: int, *, parallel: bool) -> AbstractContextManager[Index]:
        """A loop from zero, whose variable is the value of the `with`."""
        return self.loop(self.variable(0, stop), parallel=parallel)

    @contextmanager
    def blocks(self, bounds: Bounds, size: int, *, parallel: bool) -> Iterator[Bounds]:
        """A loop over blocks of a range, of which the last may be shorter."""
        start, stop = bounds
        length, highest = stop - start, stop.bounds[1]
        variable = self.variable(start.bounds[0], highest)
        with self.loop(variable, size, bounds, parallel=parallel) as first:
            end = first + size
            if length.terms or length.offset % size:
                end = self.bind(call("idx_minimum", end, stop), variable.start + 1, highest + 1)
            yield first, end

    @contextmanager
    def strip_mined(
        self,
        variable: Variable,
        step: int,
        bounds: Bounds,
        sizes: Sequence[int],
        around: Callable[[], AbstractContextManager[object]],
    ) -> Iterator[Index]:
        """Serial loops over blocks of each of `sizes` trips in turn, and last over single trips.

        `around` is entered around each of these loops.
        """
        with ExitStack() as stack:
            for size in sizes:
                stack.enter_context(around())
                bounds = stack.enter_context(self.blocks(bounds, size * step, parallel=False))
            with around(), self.loop(variable, step, bounds, parallel=False) as index:
                yield index

    # ---- Branches ----

    @contextmanager
    def when(self, *conditions: Index | Expression) -> Iterator[bool]:
        """Leaves out each index that is always negative, and gives whether any test remains."""
        tests = tuple(c for c in conditions if not isinstance(c, Index) or c.bounds[1] >= 0)
        with self.scope() as body:
            yield bool(tests)
        self.emit(*([IfThenElse(tests, body)] if tests else body))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Comes straight after a `when`."""
        branch = self.body.pop()
        assert isinstance(branch, IfThenElse)
        with self.scope() as body:
            yield
        self.emit(replace(branch, otherwise=body))

    @contextmanager
    def within(self, *limits: tuple[Index, int]) -> Iterator[tuple[list[Index], bool]]:
        """A branch for when each index is at least zero and below its limit.

        Gives the indices with those bounds, and whether the test can fail.
        """
        tests = (test for index, stop in limits for test in (index * -1 - 1, index - stop))
        with self.when(*tests) as can_fail:
            yield [self.bind(index, 0, max(stop, 1)) for index, stop in limits], can_fail
