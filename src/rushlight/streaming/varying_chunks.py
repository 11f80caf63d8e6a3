"""Streams whose calls take any number of frames, up to a bound.

The rules build such a stream for calls of two units, and read every size from the input. Each size
in the graph is then a linear function of the input's, which a run with three units reveals. Tracing
with symbols would not do: torch fixes the length of a recurrent layer, and rules out a size of 1.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from rushlight.errors import RushlightError
from rushlight.graph.operators import modules_in
from rushlight.graph.signature import user_inputs
from rushlight.graph.torch_internals import pytree, root_of, update_program
from rushlight.graph.values import fake_mode_of, set_value

TRACED_UNITS = 2


@dataclass(frozen=True)
class ChunkRange:
    """A call takes from `least` to `most` units, each of `unit` frames."""

    name: str
    least: int
    most: int
    unit: int

    @property
    def example(self) -> int:
        """The frames of the example call."""
        return max(self.least, TRACED_UNITS) * self.unit

    def with_unit(self, unit: int) -> str:
        """The Python for about the same range, in other units."""
        most = max(self.most * self.unit // unit, 2)
        return f'{unit} * torch.export.Dim("{self.name}", max={most})'


def chunk_range(dim: Any) -> ChunkRange:
    """Reads `Dim("n", max=512)`, or a multiple of one."""
    name, least, most, unit, offset = root_of(dim)
    if most is None or most < TRACED_UNITS:
        raise RushlightError(
            f"`chunk` needs a bound of 2 or more, and `{name}` has none. "
            f'Use chunk=torch.export.Dim("{name}", max=512).'
        )
    if offset:
        raise RushlightError(f"`chunk` must be a Dim or a multiple of one, and is {dim.__name__}.")
    return ChunkRange(str(name), max(least, 1), most, unit)


def make_symbolic(program: ExportedProgram, axes: Mapping[Node, int], sizes: ChunkRange) -> None:
    """Gives the inputs' axes of time one bounded symbol, and every other size in terms of it."""
    larger = _values_with(program, axes, (TRACED_UNITS + 1) * sizes.unit)
    dim = Dim(sizes.name, min=sizes.least, max=sizes.most)
    donor = torch.export.export(
        torch.nn.Identity(),
        (torch.empty(sizes.example),),
        dynamic_shapes=({0: dim if sizes.unit == 1 else sizes.unit * dim},),
    )
    units = user_inputs(donor)[0].meta["val"].shape[0] // sizes.unit

    def size(small: int, large: int) -> Any:
        slope = large - small
        return slope * units + (small - slope * TRACED_UNITS) if slope else small

    def symbolic(small: Any, large: Any) -> Any:
        if not isinstance(small, torch.Tensor):
            return size(small, large) if type(small) is int else small
        if small.shape == large.shape:
            return torch.empty_strided(small.shape, small.stride(), dtype=small.dtype)
        order = sorted(range(large.ndim), key=lambda axis: -large.stride(axis))
        shape = list(map(size, small.shape, large.shape))
        return torch.empty_permuted(shape, order, dtype=small.dtype)

    with fake_mode_of(donor.graph):
        for module in modules_in(program.graph_module):
            for node in (each for each in module.graph.nodes if "val" in each.meta):
                small = node.meta["val"]
                set_value(node, pytree.tree_map(symbolic, small, larger.get(node, small)))
    # Export starts the symbol behind a multiple at 2, whatever its `Dim` says.
    ranges = {
        expression: type(bounds)(sizes.least, sizes.most) if expression.is_Symbol else bounds
        for expression, bounds in donor.range_constraints.items()
    }
    update_program(program, range_constraints=ranges)


def _values_with(
    program: ExportedProgram, axes: Mapping[Node, int], frames: int
) -> dict[Node, Any]:
    """The fake value of each node that depends on the stream, for a call of this many frames."""
    values: dict[Node, Any] = {}
    with fake_mode_of(program.graph):
        for node, axis in axes.items():
            shape = list(node.meta["val"].shape)
            shape[axis] = frames
            values[node] = node.meta["val"].new_empty(shape)
        for node in program.graph.nodes:
            if node.op == "call_function" and any(n in values for n in node.all_input_nodes):
                args, kwargs = map_arg(
                    (node.args, node.kwargs), lambda each: values.get(each, each.meta["val"])
                )
                values[node] = node.target(*args, **kwargs)
    return values
