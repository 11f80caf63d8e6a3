"""What a compiled model costs, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rushlight.bundle.tosa import CommandStream, GraphUse, LeftInC
from rushlight.errors import Origin

Operand = tuple[str, tuple[int, ...]]
"""An element type and a shape."""
Node = tuple[Literal["step", "input", "state", "output"], int | str]
"""A step by its number among the report's kernels, or any of the others by its name."""
_LISTED_COPIES = 5


@dataclass(frozen=True)
class Copy:
    """A copy that remains in a call, with the reason why it could not be removed."""

    what: str
    bytes: int
    reason: str
    origin: Origin


@dataclass(frozen=True)
class KernelUse:
    """One call of a kernel within a method."""

    method: str
    function: str
    origin: Origin
    multiply_adds: int
    weight_bytes: int
    """The size of the weights that it reads."""
    operands: tuple[Operand, ...] = ()
    """What it reads, other than weights, as that lies in memory."""
    result: Operand | None = None
    weights: tuple[tuple[str, str, int], ...] = ()
    """From the largest: a key that equal weights share, the element type and the bytes."""
    regions: tuple[tuple[int, str], ...] = ()
    """Those around it, outermost first: a number that is its own, and `then`, `else` or `loop`."""


@dataclass(frozen=True)
class Edge:
    """Data that goes from one step, input or state of a method to a step, an output or a state."""

    method: str
    source: Node
    destination: Node


@dataclass(frozen=True)
class ScratchTensor:
    """One block of the scratch arena. `spans` are its live ranges, at two ticks for each step."""

    method: str
    type: str
    origin: Origin
    offset: int
    bytes: int
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Footprint:
    """The model's share of a linked image, including the library functions that it calls."""

    compiler: str
    code_bytes: int
    flash_bytes: int
    """Code, constants and embedded weights."""
    stack_bytes: int
    """The deepest that the stack gets, along any chain of calls."""
    ram_bytes: int
    """State, scratch, stack and any variables of custom operators."""
    function_bytes: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Report:
    state_bytes: int
    scratch_bytes: int
    scratch_bound_bytes: int
    """The most bytes that are live at once, with the steps as they are. Others may need fewer."""
    weight_bytes: int
    copies: tuple[Copy, ...] = ()
    kernels: tuple[KernelUse, ...] = ()
    arena: tuple[ScratchTensor, ...] = ()
    graphs: tuple[GraphUse, ...] = ()
    left_in_c: tuple[LeftInC, ...] = ()
    streams: tuple[CommandStream, ...] = ()
    image: Footprint | None = None
    """Set for a microcontroller, if a cross compiler was there to link it."""
    input_bytes: int = 0
    output_bytes: int = 0
    """The caller's own tensors, for the method that has most. They lie outside the scratch."""
    edges: tuple[Edge, ...] = ()

    @cached_property
    def _containers(self) -> set[str]:
        paths = [kernel.origin.layer.split(".") for kernel in self.kernels]
        return {".".join(path[:end]) for path in paths for end in range(1, len(path))}

    def layer_of(self, origin: Origin) -> str:
        """A row's name. What a module computes beside calling others has one for each operator."""
        if origin.layer in self._containers:
            return f"{origin.layer}: {origin.operator.removeprefix('aten.')}"
        return origin.title or "arguments and state"

    @property
    def npu_bytes(self) -> int:
        """The working memory that the generated C gives to an NPU."""
        return max((stream.working_bytes for stream in self.streams), default=0)

    @property
    def copied_bytes(self) -> int:
        """The sum of `copies`, each counted once wherever it runs."""
        return sum(copy.bytes for copy in self.copies)

    def __str__(self) -> str:
        distinct = len({kernel.function for kernel in self.kernels})
        sizes = [
            ("state", f"{self.state_bytes:,}", ""),
            ("scratch", f"{self.scratch_bytes:,}", f"{self.scratch_bound_bytes:,} live at most"),
            ("inputs", f"{self.input_bytes:,}", ""),
            ("outputs", f"{self.output_bytes:,}", ""),
            ("weights", f"{self.weight_bytes:,}", ""),
        ]
        if self.graphs and not self.kernels:  # the device then manages the scratch
            del sizes[1]
        if self.streams:
            sizes.append(("NPU", f"{self.npu_bytes:,}", "its working memory"))
        if image := self.image:
            with_ports = image.ram_bytes + self.input_bytes + self.output_bytes
            sizes += [
                ("code", f"{image.code_bytes:,}", f"as linked by {image.compiler}"),
                ("stack", f"{image.stack_bytes:,}", "at its deepest, with CMake's flags"),
                ("flash", f"{image.flash_bytes:,}", "code and embedded weights"),
                ("RAM", f"{image.ram_bytes:,}", "state, scratch and stack"),
                ("all RAM", f"{with_ports:,}", "with inputs and outputs"),
            ]
        parts = [table(("memory", "bytes", ""), sizes, right=[1])]
        if self.kernels:
            parts.append(f"{len(self.kernels)} steps, {distinct} distinct kernels")
        if self.kernels or self.streams or not self.graphs:
            parts.append(self._largest_copies() if self.copies else "no copies")
        return "\n\n".join([*parts, *self._tosa_tables()])

    def _largest_copies(self) -> str:
        ranked = sorted(self.copies, key=lambda copy: -copy.bytes)
        rows = [(c.what, f"{c.bytes:,}", c.origin.place, c.reason) for c in ranked[:_LISTED_COPIES]]
        if rest := ranked[_LISTED_COPIES:]:
            size = sum(copy.bytes for copy in rest)
            rows.append((f"and {len(rest)} more", f"{size:,}", "", "--html and --json list all"))
        return table(("copy", "bytes", "at", "why"), rows, right=[1])

    def _tosa_tables(self) -> Iterator[str]:
        if self.graphs:
            headings = ("file", "in", "needs", "TOSA operators")
            yield table(headings, [graph.row for graph in self.graphs])
        if self.left_in_c:
            rows = dict.fromkeys((e.origin.label, e.origin.place, e.reason) for e in self.left_in_c)
            yield table(("left in C", "at", "why"), list(rows))
        if self.streams:
            headings = ("command stream", "NPU", "SRAM bytes", "cycles")
            yield table(headings, [stream.row for stream in self.streams], right=[2, 3])
            yield "\n".join(dict.fromkeys(limit for each in self.streams for limit in each.limits))


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Plain text in columns. Those numbered in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.rjust(widths[n]) if n in right else cell.ljust(widths[n])
            for n, cell in enumerate(cells)
        )
        return "  ".join(padded).rstrip()

    rule = ["-" * width if heading else "" for heading, width in zip(headings, widths, strict=True)]
    return "\n".join(map(line, [headings, rule, *rows]))
