"""Builds and renders each kernel of a model, and keeps each distinct C function once."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import prod

from rushlight.c.emit.renderer import Renderer
from rushlight.c.index.expression import (
    Weight,
)
from rushlight.c.kernels.dead_code import eliminate_dead_code
from rushlight.c.kernels.generators import Generated, build_kernel, family_of
from rushlight.c.kernels.work_sharing import share_work
from rushlight.c.schedule.steps import Assertion, Compute
from rushlight.ir.program import Value
from rushlight.targets import Target

_SMALL_ELEMENTS = 4
"""A kernel of so few elements costs less than a call, so the C compiler may inline it."""


@dataclass(frozen=True)
class Invocation:
    function: str
    arguments: tuple[Value | Weight, ...]
    tasks: int = 1
    """With several, threads call `<function>_task`, which takes an array of pointers."""


class KernelSet:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.headers: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}
        """The name of each function, by its text before and after the name."""
        self._counts = Counter[str]()
        self._task_entries: dict[str, str] = {}

    def invoke(
        self, work: Generated, place_of: Callable[[Value], Hashable], threads: int
    ) -> Invocation:
        kernel, family = build_kernel(work, self.target), family_of(work)
        sharing = share_work(kernel, work, threads)
        output = None if isinstance(work, Assertion) else work.output
        renderer = Renderer(place_of, output)
        text = renderer.function(eliminate_dead_code(kernel.body), sharing.share if sharing else ())
        self.headers |= kernel.headers | renderer.headers

        qualifier = "RL_SMALL_KERNEL" if _is_small(work, family) else "RL_KERNEL"
        key = f"{qualifier} {'void' if output else 'int'}", text
        if key not in self._names:
            self._counts[family] += 1
            self._names[key] = f"{family}_{self._counts[family]}"
        name = self._names[key]
        sources = tuple(parameter.source for parameter in renderer.parameters.values())
        if sharing:
            self._task_entries[name] = _task_entry(name, len(sources))
        return Invocation(name, sources, sharing.tasks if sharing else 1)

    def definitions(self) -> list[str]:
        kernels = (f"{before} {name}{after}" for (before, after), name in self._names.items())
        return [*kernels, *self._task_entries.values()]


def _is_small(work: Generated, family: str) -> bool:
    return (
        isinstance(work, Compute | Assertion)
        and family in ("check", "pointwise", "copy", "fill")
        and prod(variable.extent for variable in work.variables) <= _SMALL_ELEMENTS
    )


def _task_entry(kernel: str, pointers: int) -> str:
    """Gives every kernel that threads share the same type. Only its first pointer is written to."""
    listed = ", ".join(["(void *)(uintptr_t)p[0]", *(f"p[{n}]" for n in range(1, pointers))])
    opening = f"static void {kernel}_task(const void *const *p, idx first, idx stop)"
    return f"{opening} {{\n    {kernel}({listed}, first, stop);\n}}\n"
