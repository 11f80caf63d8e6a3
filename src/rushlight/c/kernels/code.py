"""The C function that is being written: its parameters, its names and its scopes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count

import numpy as np

from rushlight.c.emit.writer import Writer
from rushlight.c.index.expression import Index, Local, Source, Variable, Weight
from rushlight.ir.program import Value
from rushlight.ir.types import SHORT_NAMES, DType
from rushlight.targets import Target

C_TYPES = {**SHORT_NAMES, np.dtype(np.float16): "f16"}
_FIRST_NEW_VARIABLE = 1 << 20
Around = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    source: Value | Weight
    written: bool

    @property
    def declaration(self) -> str:
        return f"{'' if self.written else 'const '}{C_TYPES[self.dtype]} *restrict {self.name}"


class Code:
    """Names depend only on what is written, so that equal kernels come out as equal text."""

    def __init__(self, target: Target, place_of: Callable[[Value], Hashable]) -> None:
        self.target = target
        self.writer = Writer(depth=1)
        self.parameters: dict[Hashable, Parameter] = {}
        self.headers: set[str] = set()
        self.uses_integers = False
        """Whether it needs the target's integer header."""
        self._place_of = place_of
        self._counts = Counter[str]()
        self._numbers = count(_FIRST_NEW_VARIABLE)
        self._scopes: list[dict[Hashable, str]] = [{}]

    def line(self, text: str) -> None:
        self.writer.line(text)

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        """Names from inside a block are free again after it."""
        counts = self._counts.copy()
        self._scopes.append({})
        with self.writer.block(opening):
            yield
        self._scopes.pop()
        self._counts = counts

    def name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def define(self, c_type: str, text: str, prefix: str = "t") -> str:
        name = self.name(prefix)
        self.line(f"const {c_type}{'' if c_type.endswith('*') else ' '}{name} = {text};")
        return name

    def remember(self, key: Hashable, text: str) -> str:
        self._scopes[-1][key] = text
        return text

    def recall(self, key: Hashable) -> str | None:
        return next((scope[key] for scope in reversed(self._scopes) if key in scope), None)

    def variable(self, start: int, stop: int, name: str | None = None) -> Variable:
        """A new variable. With a name, it stands for a C variable that is already there."""
        made = Variable(next(self._numbers), start, stop)
        if name:
            self.remember(made, name)
        return made

    @contextmanager
    def loop(self, variable: Variable, step: int = 1, stop: int | None = None) -> Iterator[None]:
        """A block in which the variable counts. With one trip, it is simply a number."""
        start, stop = variable.start, variable.stop if stop is None else stop
        if stop - start <= step:
            with self.block():
                self.remember(variable, str(start))
                yield
            return
        name, counts = f"i{self._counts['i']}", self._counts.copy()
        self._counts["i"] += 1
        advance = f"{name}++" if step == 1 else f"{name} += {step}"
        with self.block(f"for (idx {name} = {start}; {name} < {stop}; {advance})"):
            self.remember(variable, name)
            yield
        self._counts = counts

    @contextmanager
    def blocked_loop(
        self, variable: Variable, step: int, stop: int, sizes: Sequence[int], around: Around
    ) -> Iterator[None]:
        """Nested loops that advance by each of `sizes` trips in turn, and last by one trip.

        `around` is entered around each of these loops.
        """
        first, end = str(variable.start), str(stop)
        with ExitStack() as stack:
            for size in (*sizes, 1):
                stack.enter_context(around())
                name, advance = self.name("i"), size * step
                opening = f"for (idx {name} = {first}; {name} < {end}; {name} += {advance})"
                stack.enter_context(self.block(opening))
                first, end = name, f"{name} + {advance}"
                if size > 1 and (stop - variable.start) % advance:
                    end = self.define("idx", f"{end} < {stop} ? {end} : {stop}", "end")
            self.remember(variable, first)
            yield

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """A loop, if there is more than one trip."""
        variable = self.variable(0, count)
        with self.loop(variable) if count > 1 else nullcontext():
            yield variable.index

    def output(self, value: Value) -> str:
        """Declares the pointer through which the kernel writes. It comes before any other."""
        self.parameters[self._place_of(value)] = Parameter("out", value.dtype, value, written=True)
        return "out"

    def pointer(self, source: Source, dtype: DType) -> str:
        """One parameter serves all variables in one place, as `restrict` demands."""
        if isinstance(source, Local):
            return source.name
        key = source if isinstance(source, Weight) else self._place_of(source)
        if key not in self.parameters:
            prefix = "w" if isinstance(source, Weight) else "in"
            number = sum(each.name.startswith(prefix) for each in self.parameters.values())
            self.parameters[key] = Parameter(f"{prefix}{number}", dtype, source, written=False)
        parameter = self.parameters[key]
        if parameter.dtype == dtype:
            return parameter.name
        return f"((const {C_TYPES[dtype]} *){parameter.name})"
