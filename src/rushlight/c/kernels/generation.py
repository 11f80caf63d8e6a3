"""Chooses the generator for a kernel, and keeps each distinct function once."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod

from rushlight.c.index.expression import Apply, Reduction, Weight, walk
from rushlight.c.kernels.code import Code
from rushlight.c.kernels.code_products import write_code_products
from rushlight.c.kernels.pointwise import write_check, write_scan, write_stores
from rushlight.c.kernels.products import write_products
from rushlight.c.kernels.routines import write_attention, write_sort
from rushlight.c.schedule.steps import Attend, Check, Sort, Store
from rushlight.ir.program import Value
from rushlight.targets import Target

Generated = Store | Check | Attend | Sort
_SMALL_ELEMENTS = 4
"""A kernel of so few elements costs less than a call, so the C compiler may inline it."""


@dataclass(frozen=True)
class Invocation:
    function: str
    arguments: tuple[Value | Weight, ...]


class KernelSet:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.headers: set[str] = set()
        self.uses_integers = False
        self._names: dict[tuple[str, str, str], str] = {}
        self._counts = Counter[str]()

    def __len__(self) -> int:
        return len(self._names)

    def invoke(self, work: Generated, place_of: Callable[[Value], Hashable]) -> Invocation:
        code = Code(self.target, place_of)
        _write(code, work)
        self.headers |= code.headers
        self.uses_integers |= code.uses_integers
        parameters = code.parameters.values()
        prefix = "RL_SMALL_KERNEL" if _is_small(work) else "RL_KERNEL"
        prefix += " int" if isinstance(work, Check) else " void"
        key = (prefix, ", ".join(p.declaration for p in parameters) or "void", code.writer.text)
        if key not in self._names:
            family = family_of(work)
            self._counts[family] += 1
            self._names[key] = f"{family}_{self._counts[family]}"
        return Invocation(self._names[key], tuple(parameter.source for parameter in parameters))

    def definitions(self) -> list[str]:
        return [
            f"{prefix} {name}({parameters}) {{\n{body}}}\n"
            for (prefix, parameters, body), name in self._names.items()
        ]


def family_of(work: Generated) -> str:
    """The word for what a kernel does."""
    if not isinstance(work, Store):
        return {Check: "check", Attend: "attention", Sort: "sort"}[type(work)]
    if geometry := work.geometry:
        if geometry.depthwise:
            return "depthwise"
        if geometry.down.size * geometry.across.size > 1:
            return "convolution"
        return "matmul" if prod(geometry.shape[:3]) > 1 else "matvec"
    if work.scan:
        return "scan"
    nodes = list(walk(work.element))
    if any(isinstance(node, Reduction) for node in nodes):
        return "reduce"
    if any(isinstance(node, Apply) for node in nodes):
        return "pointwise"
    return "copy" if len(nodes) > 1 else "fill"


def _write(code: Code, work: Generated) -> None:
    if isinstance(work, Check):
        write_check(code, work)
        return
    code.output(work.target)
    if isinstance(work, Attend):
        write_attention(code, work)
    elif isinstance(work, Sort):
        write_sort(code, work)
    elif work.products and work.products[0].is_integer:
        write_code_products(code, work)
    elif work.products:
        write_products(code, work)
    elif work.scan:
        write_scan(code, work, work.scan)
    else:
        write_stores(code, work.target, work.variables, work.position, work.element)


def _is_small(work: Generated) -> bool:
    if not isinstance(work, Store | Check) or family_of(work) not in (
        "check",
        "pointwise",
        "copy",
        "fill",
    ):
        return False
    return prod(variable.extent for variable in work.variables) <= _SMALL_ELEMENTS
