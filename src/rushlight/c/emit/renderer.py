"""Prints the loop IR of a kernel as a C function, and keeps each distinct function once."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod

from rushlight.c.emit.c_operators import C_TYPES, SPECIAL, literal_text, scalar_call
from rushlight.c.emit.writer import Writer
from rushlight.c.index.expression import (
    ZERO,
    Apply,
    Atom,
    Computed,
    Division,
    Expression,
    Index,
    Iota,
    Literal,
    Load,
    Variable,
    Weight,
    format_index,
)
from rushlight.c.kernels.generators import Generated, build_kernel, family_of
from rushlight.c.kernels.loop_ir import (
    Address,
    Argument,
    For,
    Form,
    IfThenElse,
    Intrinsic,
    Let,
    Local,
    Return,
    Statement,
    Store,
    without_single_trips,
)
from rushlight.c.kernels.vectorisation import INTEGER_TYPES
from rushlight.c.kernels.work_sharing import share_work
from rushlight.c.schedule.steps import Assertion, Compute
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, DType
from rushlight.targets import Target

_SMALL_ELEMENTS = 4
"""A kernel of so few elements costs less than a call, so the C compiler may inline it."""
_INDEX_HINT = "k"
"""Not `i`, since `i8` is a type."""
_STRUCTURES = {Form.MASK_ROW: "mask_row", Form.RUNNING_TOTAL: "rl_scan"}


@dataclass(frozen=True)
class Invocation:
    function: str
    arguments: tuple[Value | Weight, ...]
    tasks: int = 1
    """With several, it is called through its `_task`, which takes an array of pointers."""


class KernelSet:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._entries: dict[str, str] = {}
        self.headers: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}
        self._counts = Counter[str]()

    def invoke(
        self, work: Generated, place_of: Callable[[Value], Hashable], threads: int
    ) -> Invocation:
        kernel, family = build_kernel(work, self.target), family_of(work)
        checks = isinstance(work, Assertion)
        renderer = _Renderer(place_of, None if isinstance(work, Assertion) else work.output)
        sharing = share_work(kernel, work, threads)
        share = [f"idx {renderer.declare(edge)}" for edge in sharing.share] if sharing else []
        renderer.block(kernel.body)
        self.headers |= kernel.headers | renderer.headers
        small = (
            isinstance(work, Compute | Assertion)
            and family in ("check", "pointwise", "copy", "fill")
            and prod(v.extent for v in work.variables) <= _SMALL_ELEMENTS
        )
        parameters = renderer.parameters.values()
        renderer.w.lines(
            *(f"(void){p.name};" for p in parameters if not renderer.w.mentions(p.name))
        )
        listed = ", ".join([*(parameter.declaration for parameter in parameters), *share]) or "void"
        before = f"{'RL_SMALL_KERNEL' if small else 'RL_KERNEL'} {'int' if checks else 'void'}"
        key = before, f"({listed}) {{\n{renderer.w.text}}}\n"
        if key not in self._names:
            self._counts[family] += 1
            self._names[key] = f"{family}_{self._counts[family]}"
        name, sources = self._names[key], tuple(parameter.source for parameter in parameters)
        if sharing:
            self._entries[name] = _task_entry(name, len(sources))
        return Invocation(name, sources, sharing.tasks if sharing else 1)

    def definitions(self) -> list[str]:
        kernels = (f"{before} {name}{after}" for (before, after), name in self._names.items())
        return [*kernels, *self._entries.values()]


def _task_entry(kernel: str, pointers: int) -> str:
    """Gives every kernel that threads share the same type. Only its first pointer is written to."""
    listed = ", ".join(["(void *)(uintptr_t)p[0]", *(f"p[{n}]" for n in range(1, pointers))])
    opening = f"static void {kernel}_task(const void *const *p, idx first, idx stop)"
    return f"{opening} {{\n    {kernel}({listed}, first, stop);\n}}\n"


@dataclass(frozen=True)
class _Parameter:
    name: str
    dtype: DType
    source: Value | Weight

    @property
    def declaration(self) -> str:
        return (
            f"{'' if self.name == 'out' else 'const '}{C_TYPES[self.dtype]} *restrict {self.name}"
        )


class _Renderer:
    """Names depend only on the order of statements, so equal kernels come out as equal text."""

    def __init__(self, place_of: Callable[[Value], Hashable], output: Value | None) -> None:
        self.w, self.place_of = Writer(depth=1), place_of
        self.headers: set[str] = set()
        self.parameters: dict[Hashable, _Parameter] = {}
        if output:
            self.parameters[place_of(output)] = _Parameter("out", output.dtype, output)
        self.names: dict[Local | Variable, str] = {}
        self.counts = Counter[str]()

    def block(self, statements: Sequence[Statement]) -> None:
        """Drops each constant that nothing in the block reads, of which C would warn."""
        outer, constants = self.counts.copy(), []
        for statement in without_single_trips(statements):
            self.statement(statement)
            if isinstance(statement, Let) and not statement.mutable:
                constants.append((self.w.last_line, self.names[statement.name]))
        for line, name in reversed(constants):
            if not self.w.mentions(name, after=line):
                self.w.delete(line)
        self.counts = outer

    def declare(self, name: Local | Variable) -> str:
        hint = name.hint if isinstance(name, Local) else _INDEX_HINT
        self.names[name] = f"{hint}{self.counts[hint]}"
        self.counts[hint] += 1
        return self.names[name]

    def statement(self, statement: Statement) -> None:
        w, text = self.w, self.text
        match statement:
            case Let(Variable() as variable, value):
                w.line(f"const idx {self.declare(variable)} = {text(value)};")
            case Let(Local() as local, value, mutable):
                declared = f"{_c_type(local, mutable)}{self.declare(local)}"
                if local.length:
                    w.line(
                        f"RL_ALIGNED {declared}[{local.length}]{' = {0}' * (value is not None)};"
                    )
                else:
                    w.line(f"{declared};" if value is None else f"{declared} = {text(value)};")
            case Store(destination, value):
                w.line(f"{text(destination)} = {text(value)};")
            case For(variable, start, stop, step, parallel, body):
                i = self.declare(variable)
                advance = f"{i}++" if step == 1 else f"{i} += {step}"
                header = f"for (idx {i} = {text(start)}; {i} < {text(stop)}; {advance})"
                with w.block(f"{header} /* parallel */" if parallel else header):
                    self.block(body)
                self.counts[_INDEX_HINT] -= 1
            case IfThenElse(conditions, then, otherwise):
                with w.block(f"if ({' && '.join(map(self.condition, conditions))})"):
                    self.block(then)
                if otherwise:
                    with w.block("else"):
                        self.block(otherwise)
            case Return(status):
                w.line(f"return {status};")
            case Intrinsic():
                w.line(f"{text(statement)};")

    def condition(self, condition: Index | Expression) -> str:
        if not isinstance(condition, Index):
            return self.text(condition)
        if condition.terms and condition.terms[0][1] < 0:
            return f"{self.text(condition * -1 + condition.offset)} > {condition.offset}"
        return f"{self.text(condition - condition.offset)} < {-condition.offset}"

    def text(self, argument: Argument) -> str:
        match argument:
            case Local():
                return self.names[argument]
            case Intrinsic(name, arguments):
                return f"{name}({', '.join(map(self.text, arguments))})"
            case Index():
                return format_index(argument, self.atom)
            case Load(_, _, position):
                return f"{self.pointer(argument)}[{self.text(position)}]"
            case Address(Load(_, _, position) as element) if position is ZERO:
                return self.pointer(element)
            case Address(element):
                return f"&{self.text(element)}"
            case Apply(dtype, function, operands):
                self.headers.update(["rushlight_special.h"] if function in SPECIAL else [])
                return scalar_call(function, operands[-1].dtype, dtype, [*map(self.text, operands)])
            case Literal():
                return literal_text(argument)
            case Iota(dtype, index):
                return f"({C_TYPES[dtype]})({self.text(index)})"
            case int() | None:
                return "NULL" if argument is None else str(argument)
        raise InvalidProgram(f"{argument} is no operand of the loop IR")

    def atom(self, atom: Atom) -> str:
        match atom:
            case Division("wrap", dividend, divisor):
                return f"wrap({self.text(dividend)}, {divisor})"
            case Division(operator, dividend, divisor):
                return f"(idx)((size_t)({self.text(dividend)}) {operator} {divisor})"
            case Computed(value):
                return f"(idx){self.text(value)}"
        return self.names[atom]

    def pointer(self, element: Load) -> str:
        """One parameter serves all buffers in one place, as `restrict` demands."""
        source, dtype = element.source, element.dtype
        if isinstance(source, Expression):
            return self.text(source)
        key, prefix = (source, "w") if isinstance(source, Weight) else (self.place_of(source), "in")
        if key not in self.parameters:
            number = sum(each.name.startswith(prefix) for each in self.parameters.values())
            self.parameters[key] = _Parameter(f"{prefix}{number}", dtype, source)
        name, own_type = self.parameters[key].name, self.parameters[key].dtype
        return name if own_type == dtype else f"((const {C_TYPES[dtype]} *){name})"


def _c_type(local: Local, mutable: bool) -> str:
    """With the space or star that comes before the name."""
    if local.form is Form.POINTER:
        return f"const {C_TYPES[local.dtype]} *"
    name = _STRUCTURES.get(local.form) or C_TYPES[local.dtype]
    if local.form is Form.VECTOR:
        name = "vm" if local.dtype == BOOL else "vi" if local.dtype in INTEGER_TYPES else "vf"
    return f"{name} " if mutable else f"const {name} "
