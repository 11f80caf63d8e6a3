"""A model file as plain data, in one form for every format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

from rushlight.errors import RushlightError
from rushlight.ir.types import Array, DType, Shape

LARGEST_FILE_BYTES = 2 << 30
LARGEST_TENSOR_ELEMENTS = 1 << 29
MOST_NODES = 200_000
DEEPEST_NESTING = 16
"""Of branches and loops."""


class BadFile(RushlightError):
    """What is wrong with a file, as the end of a sentence that begins with its name."""


class Names:
    """Hands out distinct names. A file's own may be missing, or be used twice."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name


def check_size(shape: Shape, what: str) -> None:
    if any(length < 0 for length in shape):
        raise BadFile(f"is inconsistent: {what} has the shape {list(shape)}.")
    if prod(max(length, 1) for length in shape) > LARGEST_TENSOR_ELEMENTS:
        raise BadFile(f"is beyond the limit of {LARGEST_TENSOR_ELEMENTS:,} elements in {what}.")


@dataclass(frozen=True)
class Node:
    operator: str
    name: str
    """What errors and reports call it."""
    inputs: tuple[str, ...]
    """An input that is left out has the empty name. So has an output that is not wanted."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, text, lists of those, arrays and graphs."""

    @property
    def graphs(self) -> list["Graph"]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType | None = None
    shape: tuple[int | str, ...] | None = None
    """A length that the file leaves open is its name there, which may be empty."""
    default: Shape | None = None
    """The shape that it has unless the user gives one, if the file says so."""


@dataclass(frozen=True)
class Variable:
    """State: a name that the graph reads, and that starts each call as the last one left it."""

    initial: Array
    following: str
    """The name of its next value."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Its nodes are in the order in which they run. A later one may define a name again."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    nodes: tuple[Node, ...]
    variables: Mapping[str, Variable] = field(default_factory=dict)
    """Only the main graph has any."""
    opset: int = 0
    """The version of the format's operators."""
    rounds_twice: bool = False
    """Whether its int8 convolutions round as TensorFlow Lite's do."""

    def walk(self) -> Iterator["Graph"]:
        """Itself, and the graphs inside its nodes at any depth."""
        yield self
        for node in self.nodes:
            for inner in node.graphs:
                yield from inner.walk()

    @cached_property
    def captures(self) -> list[str]:
        """The names that it reads from the graphs around it."""
        own, read = {"", *self.constants, *(each.name for each in self.inputs)}, list[str]()
        for node in self.nodes:
            inner = (name for graph in node.graphs for name in graph.captures)
            read += [name for name in (*node.inputs, *inner) if name not in own]
            own.update(node.outputs)
        return list(dict.fromkeys([*read, *(name for name in self.outputs if name not in own)]))
