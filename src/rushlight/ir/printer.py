"""The IR as text, for people and for tests that read as before and after."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Program, Region, Value
from rushlight.ir.simplify import uniform

_UNSHOWN = ("shape", "dtype", "message", "entries")


def format_program(program: Program) -> str:
    lines = []
    for state in program.states:
        lines.append(f"state {'='.join(state.format.names) or '_'}: {state.type}")
    for method in program.methods:
        lines += _Printer().region(method.name, method.body, "")
    return "\n".join(lines)


def format_region(region: Region) -> str:
    return "\n".join(_Printer().region("region", region, ""))


def kind_name(kind: kinds.Kind) -> str:
    if isinstance(kind, kinds.Elementwise):
        return kind.function
    return re.sub(r"(?<!^)(?=[A-Z])", "_", type(kind).__name__).lower()


def titled_regions(operation: Operation) -> Iterator[tuple[str, Region]]:
    """The regions of a branch or a loop, each with its name. Other operations have none."""
    titles = ("then", "else") if isinstance(operation.kind, kinds.If) else ("test", "body")
    return zip(titles, operation.regions, strict=False)


class _Printer:
    def __init__(self) -> None:
        self.numbers: dict[Value, int] = {}

    def name(self, value: Value) -> str:
        if encoded := value.encoded:
            return f"encoded:{value.type} bits={encoded.bits} group={encoded.group}"
        if not value.is_constant:
            return f"%{self.numbers.setdefault(value, len(self.numbers))}"
        return f"constant:{value.type}" if (number := uniform(value)) is None else str(number)

    def names(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def declare(self, values: Sequence[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value.type}" for value in values)

    def region(self, title: str, region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({self.declare(region.parameters)}):"
        for operation in region.operations:
            yield from self.operation(operation, indent + "  ")
        yield f"{indent}  yield {self.names(region.results)}".rstrip()

    def operation(self, operation: Operation, indent: str) -> Iterator[str]:
        kind = operation.kind
        words = [kind_name(kind), self.names(operation.operands)]
        for attribute in () if isinstance(kind, kinds.Elementwise) else fields(kind):
            value = getattr(kind, attribute.name)
            if value != attribute.default and attribute.name not in _UNSHOWN:
                words.append(f"{attribute.name}={value}")
        assigned = f"{self.declare(operation.results)} = " if operation.results else ""
        yield f"{indent}{assigned}{' '.join(words)}"
        for title, region in titled_regions(operation):
            yield from self.region(title, region, indent + "  ")
