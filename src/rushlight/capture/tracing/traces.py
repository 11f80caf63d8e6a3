"""The trace of one call: a functional graph, with its inputs and outputs sorted by their roles."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from rushlight.capture import refusals
from rushlight.capture.heap.python_model import PythonModel
from rushlight.capture.heap.snapshots import Snapshot
from rushlight.capture.suitability import refuse_running_statistics
from rushlight.capture.tracing.exact_numbers import use_pythons_precision
from rushlight.errors import Origin
from rushlight.graph import fold_noops, functionalize
from rushlight.graph.operators import (
    aliased_operands,
    name_of,
    needed_nodes,
    outputs_of,
    written_operands,
)
from rushlight.graph.origins import origin_of
from rushlight.graph.signature import destinations, inputs_of, stored_tensor
from rushlight.graph.torch_internals import FakeTensor, pytree, without_effect_tokens

_VIEWS_OR_COPIES = {
    f"aten::{name}" for name in ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
}


@dataclass(frozen=True)
class HeapSlot:
    """A path whose value is an input of the trace: a tensor, or a number held as one."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    leader: str
    """The first of the paths that hold this same value."""
    is_number: bool = False

    @property
    def type(self) -> tuple[torch.dtype, tuple[int, ...], bool]:
        return self.dtype, self.shape, self.is_number


@dataclass(frozen=True)
class HeapChanges:
    after: Snapshot | None
    """None if the call was stopped at a test of the state."""
    assigned: dict[str, Any]
    """The new tensor or number of each path that the call assigned."""
    moves: list[tuple[str, str]]
    """Pairs of paths, where the first is left with memory that the second had."""


@dataclass(frozen=True, eq=False)
class Trace:
    """If it stops at a test of the state, that test's condition is its one result."""

    program: ExportedProgram
    slots: Mapping[str, HeapSlot]
    reads: dict[Node, str]
    """The path of each placeholder that stands for a slot."""
    inputs: list[Node]
    results: list[Any]
    following: dict[str, Any]
    """For each path that the call changes, the node or the number that it then holds."""
    written_inputs: dict[int, Node]
    written: dict[str, Origin]
    """The paths whose tensors are written in place."""
    written_if_contiguous: dict[str, Origin]
    """The paths for which that depends on their strides, as it does through `reshape`."""
    changes: HeapChanges
    former_names: dict[str, str] = field(default_factory=dict)

    @property
    def after(self) -> Snapshot | None:
        return self.changes.after

    @property
    def reassigned(self) -> set[str]:
        """The paths that are given another tensor."""
        return self.changes.assigned.keys() & (self.after.tensors if self.after else ())

    @property
    def nesting(self) -> Any:
        """How the results nest in what the call returns."""
        return self.program.call_spec.out_spec.child(0)


def read_trace(
    exported: ExportedProgram,
    names: Mapping[str, str],
    model: PythonModel,
    slots: Mapping[str, HeapSlot],
    changes: HeapChanges,
) -> Trace:
    """`exported` returns the call's result and a dict of assigned tensors. `names` gives the path
    of each of its parameters and buffers.
    """
    paths = _rename_inputs(exported, names, model)
    refuse_running_statistics(exported)
    uncertain = _written_if_contiguous(exported, paths)
    program = fold_noops(without_effect_tokens(functionalize(exported)))
    specs, outputs = inputs_of(program), outputs_of(program.graph)
    reads = {node: paths[spec.target] for node, spec in specs.items() if spec.target in paths}
    inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    for node, spec in specs.items():
        if isinstance(stored_tensor(program, spec), FakeTensor) and node.users:
            raise refusals.unrepeatable(origin_of(next(iter(node.users))))  # an earlier trace's

    in_place, written_inputs = {}, {}
    for position, node in destinations(program).items():
        if node in reads:
            in_place[reads[node]] = outputs[position]
        elif node in inputs:
            written_inputs[inputs.index(node)] = outputs[position]
        else:
            raise refusals.unreachable_tensor(origin_of(outputs[position]))
    written = {
        path: in_place[slot.leader] for path, slot in slots.items() if slot.leader in in_place
    }

    kinds = (spec.kind for spec in program.graph_signature.output_specs)
    own = [
        each for each, kind in zip(outputs, kinds, strict=True) if kind is OutputKind.USER_OUTPUT
    ]
    result_nesting, assigned_nesting = program.call_spec.out_spec.children()
    count, kept = result_nesting.num_leaves, changes.after.tensors if changes.after else {}
    following = {path: node for path, node in written.items() if path in kept}
    following |= changes.assigned | pytree.tree_unflatten(own[count:], assigned_nesting)
    counters = [node for node, path in reads.items() if slots[path].is_number]
    if counters:
        numbers = [new for path, new in following.items() if path not in kept]
        use_pythons_precision(program.graph, counters, needed_nodes(numbers))
    origins = {path: origin_of(node) for path, node in written.items()}
    return Trace(
        program,
        slots,
        reads,
        inputs,
        own[:count],
        following,
        written_inputs,
        origins,
        uncertain,
        changes,
    )


def _written_if_contiguous(
    exported: ExportedProgram, paths: Mapping[str, str]
) -> dict[str, Origin]:
    specs, found = inputs_of(exported), {}
    for write in exported.graph.nodes:
        for node in written_operands(write):
            may_copy = False
            while sources := aliased_operands(node):
                may_copy |= name_of(node) in _VIEWS_OR_COPIES
                node = sources[0]
            if may_copy and node in specs and (path := paths.get(specs[node].target or "")):
                found[path] = origin_of(write)
    return found


def _rename_inputs(
    exported: ExportedProgram, names: Mapping[str, str], model: PythonModel
) -> dict[str, str]:
    """Names each slot as the model does, and drops those that go unused. Gives their paths."""
    paths, specs, stored = {}, [], {}
    for node, spec in inputs_of(exported).items():
        if spec.target is None or spec.target not in names:
            specs.append(spec)
        elif not node.users:
            exported.graph.erase_node(node)
        else:
            name = model.name(path := names[spec.target])
            name = model.qualified_name(path) if name in paths else name
            paths[name], stored[name] = path, exported.state_dict[spec.target]
            specs.append(replace(spec, target=name))
    exported.graph_signature.input_specs[:] = specs
    exported.state_dict.clear()
    exported.state_dict.update(stored)
    exported.graph_module.recompile()
    return paths
