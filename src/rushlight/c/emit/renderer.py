"""Prints the loop IR of a kernel as a C function."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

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
)
from rushlight.c.kernels.strides import word_strides
from rushlight.c.kernels.vectorisation import INTEGER_TYPES
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.program import Value
from rushlight.ir.types import BOOL, DType

_INDEX_HINT = "k"
"""Not `i`, since `i8` is a type."""
_MISCOMPILED_STRIDE = 32
"""rushlight_base.h explains it."""
_STRUCTURES = {Form.MASK_ROW: "mask_row", Form.RUNNING_TOTAL: "rl_scan"}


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


class Renderer:
    """Names depend only on the order of statements, so equal kernels come out as equal text."""

    def __init__(self, place_of: Callable[[Value], Hashable], output: Value | None) -> None:
        self.w, self.place_of = Writer(depth=1), place_of
        self.headers: set[str] = set()
        self.parameters: dict[Hashable, _Parameter] = {}
        if output:
            self.parameters[place_of(output)] = _Parameter("out", output.dtype, output)
        self.unused = set(self.parameters)
        """The output, until a statement uses it. Other parameters are added at their first use."""
        self.names: dict[Local | Variable, str] = {}
        self.counts = Counter[str]()

    def function(self, body: Sequence[Statement], indices: Sequence[Variable]) -> str:
        """The text after the function's name. Its parameters are pointers, and then `indices`."""
        last = [f"idx {self.declare(variable)}" for variable in indices]
        self.block(body)
        self.w.lines(*(f"(void){self.parameters[key].name};" for key in self.unused))
        pointers = (parameter.declaration for parameter in self.parameters.values())
        return f"({', '.join([*pointers, *last]) or 'void'}) {{\n{self.w.text}}}\n"

    def block(self, statements: Sequence[Statement]) -> None:
        outer = self.counts.copy()
        for statement in statements:
            self.statement(statement)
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
                if _MISCOMPILED_STRIDE in word_strides(statement):
                    header = f"RL_STRIDE_OF_32 {header}"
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
        self.unused.discard(key)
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
