"""Exports a module, leaving it as it was, and refuses the state that export would silently drop."""

import re
import traceback
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef

from rushlight.capture.attributes import MISSING, Change, Snapshot
from rushlight.errors import RushlightError, describe, refusal
from rushlight.graph.export_faults import changing_state, lazy_state
from rushlight.graph.operators import modules_in
from rushlight.graph.origins import innermost, is_library, parse_frames, running_model_frames
from rushlight.graph.quiet import first_line
from rushlight.graph.torch_internals import (
    FakeTensor,
    extending_stack_traces,
    keeping_regions,
    pytree,
    tracing_buffers_ourselves,
    write_mark,
)
from rushlight.graph.values import same_type

_KNOWN_FAULTS = {
    "Input-to-input aliasing": (
        "the body of this loop reads two tensors that share memory, which torch does not allow.",
        "Take the views inside the body, or .clone() one of them before the loop.",
    ),
    "Encountered aliasing": (
        "the body of this branch or loop returns one of its inputs, or one tensor twice.",
        "Return a .clone() of it.",
    ),
    "Encountered input mutation": (
        "the body of this loop writes to a tensor from outside it.",
        "Carry the tensor through the loop and return its new value, or use torch.while_loop.",
    ),
    "Data-dependent branching": (
        "Python control flow depends on the value of a tensor, which export cannot follow.",
        "Use torch.cond or torch.where for an `if`, and torch.while_loop for a loop. "
        "For a size or an offset, state its range with torch._check.",
    ),
}


def export_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExportedProgram:
    """The exported program, with each assignment to a buffer recorded as a write."""
    program, changes = _export(module, args, kwargs, [])
    if changes and not _are_never_read(changes, program, module, args, kwargs):
        if len(changes) > 1:  # name only the ones that matter
            culprits = [
                change
                for change in changes[:4]
                if not _are_never_read([change], program, module, args, kwargs)
            ]
            changes = culprits or changes
        raise RushlightError("\n".join(dict.fromkeys(map(_describe_dropped, changes))))
    return program


def _are_never_read(
    changes: list[Change],
    program: ExportedProgram,
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    """An attribute that only records something is no state. Spoiling it then changes nothing."""
    if not all(change.is_assignment for change in changes):
        return False
    try:
        again, _ = _export(module, args, kwargs, changes)
    except RushlightError:
        return False
    return _operations(again) == _operations(program)


class _Spoiled:
    """Fails whatever reads it."""

    def _fail(self, *arguments: Any) -> Any:
        raise TypeError("the attribute is read before it is assigned")

    __bool__ = __eq__ = __ne__ = _fail
    __hash__ = object.__hash__


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], spoiled: list[Change]
) -> tuple[ExportedProgram, list[Change]]:
    original = Snapshot(module)
    # Export really runs some writes to tensors that are neither parameters nor buffers.
    registered = set(map(id, (*module.parameters(), *module.buffers())))
    loose = [
        (tensor, write_mark(tensor), tensor.detach().clone())
        for tensor in original.tensors.values()
        if id(tensor) not in registered and not isinstance(tensor, FakeTensor)
    ]
    is_inference = any(tensor.is_inference() for tensor in original.tensors.values())
    watcher = _Watcher(original, spoiled)
    try:
        with (
            module.register_forward_pre_hook(watcher.enter, prepend=True),
            module.register_forward_hook(watcher.leave),
            watcher.patches,
            keeping_regions(),
            extending_stack_traces(running_model_frames),
            torch.inference_mode(is_inference),
            torch.no_grad(),
        ):
            return torch.export.export(module, args, kwargs, strict=False), watcher.dropped
    except RushlightError:
        raise
    except Exception as error:
        raise _explain(error) from None
    finally:
        original.restore()
        for tensor, writes, contents in loose:
            if write_mark(tensor) != writes:
                with torch.inference_mode(is_inference):
                    tensor.detach().copy_(contents)


class _Watcher:
    """Hooks that run inside export, just before and after the module's own call."""

    def __init__(self, original: Snapshot, spoiled: list[Change]) -> None:
        self.original, self.spoiled = original, spoiled
        self.dropped: list[Change] = []
        self.patches = ExitStack()

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        for change in self.spoiled:
            change.put(_Spoiled())
        self.before = Snapshot(module)
        self.writes = {label: write_mark(tensor) for label, tensor in self.before.tensors.items()}
        self.patches.enter_context(tracing_buffers_ourselves())

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        self.patches.close()
        changes = self.before.changes()
        self.before.restore()
        if not {change.label for change in changes} >= {change.label for change in self.spoiled}:
            raise RushlightError("the attribute is assigned on some calls only")
        self.dropped = [change for change in changes if not change.is_buffer]
        assigned = [change for change in changes if change.is_buffer]
        return self._write(assigned, output) if assigned else output

    def _write(self, assigned: list[Change], output: Any) -> Any:
        """Turns each `self.buffer = value` into a copy that leaves the old values' users alone."""
        for change in assigned:
            if not isinstance(change.before, torch.Tensor):
                raise lazy_state(change.origin, f"`{change.label}`")
            if not same_type(change.before, change.after):
                raise changing_state(
                    change.origin, f"`{change.label}`", change.before, change.after
                )
        self._refuse_changed_ties(assigned)
        old = {_memory(change.before) for change in assigned}

        def preserved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if _memory(tensor) in old else tensor

        output = pytree.tree_map_only(torch.Tensor, preserved, output)
        values = [preserved(change.after) for change in assigned]
        for change, value in zip(assigned, values, strict=True):
            change.before.copy_(value)
        return output

    def _refuse_changed_ties(self, assigned: list[Change]) -> None:
        """A copy stands for an assignment only while no write in place can tell them apart."""
        before = self.before.tensors
        after = before | {change.label: change.after for change in assigned}
        sharing = defaultdict(list)
        for label, tensor in after.items():
            sharing[_memory(tensor)].append(label)
        for change in assigned:
            group = sharing[_memory(change.after)]
            is_written = any(write_mark(before[label]) != self.writes[label] for label in group)
            others = [label for label in group if is_written and label != change.label] + [
                label
                for label, tensor in self.original.tensors.items()
                if tensor is self.original.tensors[change.label]
                and after.get(label) is not change.after
            ]
            if others:
                raise refusal(
                    change.origin,
                    f"this assignment changes whether `{change.label}` shares memory with "
                    f"`{others[0]}`, and compiled state cannot follow that.",
                    f"Write in place instead: self.{change.name}.copy_(value)",
                )


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _operations(program: ExportedProgram) -> list[str]:
    return [
        node.format_node() or ""
        for module in modules_in(program.graph_module)
        for node in module.graph.nodes
        if node.op == "call_function"
    ]


def _describe_dropped(change: Change) -> str:
    name, before = change.name, change.before
    if isinstance(change.after, torch.Tensor):
        what = "a tensor attribute, not a buffer, and is assigned"
        fix = f'self.register_buffer("{name}", torch.zeros({list(change.after.shape)}))'
    elif isinstance(before, bool | int | float):
        what = f"a Python {type(before).__name__} that changes"
        fix = f'self.register_buffer("{name}", torch.tensor({before}))'
    else:
        what = f"a Python {type(change.after).__name__} that changes"
        fix = f'self.register_buffer("{name}", torch.zeros(...)), of a fixed shape'
    fix = f"Make it a buffer: {fix}"
    if before is None or before is MISSING:
        fix += (
            "\nIf it is a constant that the first call computes, call the module once beforehand."
        )
    problem = (
        f"`{change.label}` is {what} during a call, "
        "so the compiled model would keep its first value."
    )
    return describe(change.origin, problem, fix)


def _explain(error: Exception) -> RushlightError:
    """Says what export could not do, at the model's line."""
    text = str(error)
    frames = list(traceback.extract_tb(error.__traceback__))
    frames += parse_frames(text.partition("from user code:")[2])  # inside a branch or loop
    origin = innermost(frame for frame in frames if not is_library(frame.filename))
    if isinstance(error, GuardOnDataDependentSymNode):
        text = "Data-dependent branching"
    for sign, (problem, fix) in _KNOWN_FAULTS.items():
        if sign in text:
            return refusal(origin, problem, fix)
    detail = re.search(r"(?s)with fake tensors: .*?: got ([^\n]*)", text)
    detail = detail or re.search(r"Explanation: (.*)", text)
    return refusal(
        origin,
        f"torch.export failed: {detail[1][:400] if detail else first_line(error)[:400]}",
        "Check that the module runs on the example arguments, and uses only tensor operations.",
    )
