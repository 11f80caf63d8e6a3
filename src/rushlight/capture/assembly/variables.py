"""Gives each live path a place in the compiled model, with a name and an initial value."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import torch

from rushlight.capture.heap.python_model import PythonModel
from rushlight.capture.phases.first_call import initial_value
from rushlight.capture.phases.knowledge import Phase
from rushlight.capture.phases.machine import Machine
from rushlight.capture.tracing.traces import HeapSlot

PHASE = "rushlight.phase"
"""The state that says which phase a model is in, if it has several."""
Key = tuple[str, torch.dtype, bool]
"""A path, a type, and whether it is for a Python number."""


@dataclass(frozen=True, eq=False)
class ProgramVariable:
    """A weight or a piece of state. In a phase where it is smaller, it uses its first elements."""

    names: tuple[str, ...]
    initial: torch.Tensor


def phase_variable() -> ProgramVariable:
    return ProgramVariable((PHASE,), torch.zeros((), dtype=torch.int32))


def key_of(path: str, slot: HeapSlot) -> Key:
    return path, slot.dtype, slot.is_number


def find_variables(
    model: PythonModel,
    machine: Machine,
    original: Phase,
    values: Mapping[str, torch.Tensor],
    live: Collection[str],
    shared_by_name: Collection[str],
) -> dict[Key, ProgramVariable]:
    """Paths share a variable if they hold the same value in every phase.

    `values` are initial values that the `original` phase lacks. Under the owners that are
    `shared_by_name`, paths of one name keep that name, which makes them one state.
    """
    slots: dict[Key, list[HeapSlot]] = defaultdict(list)
    for phase in machine.trees:
        for path, slot in phase.slots.items():
            if path in live:
                slots[key_of(path, slot)].append(slot)
    groups: dict[Hashable, list[Key]] = defaultdict(list)
    for key in slots:
        groups[key[1:], *(_holds(phase, key[0]) for phase in machine.trees)].append(key)

    aliases = defaultdict(list)
    for alias, path in model.buffers.items():
        aliases[path].append(alias)
    paths = [
        [a for path, *_ in keys for a in aliases.get(path, [path])] for keys in groups.values()
    ]
    changed = {path for step in machine.steps() for path in step.trace.following}
    variables: dict[Key, ProgramVariable] = {}
    for keys, names in zip(groups.values(), _names(model, paths, shared_by_name), strict=True):
        largest = max(reversed(slots[keys[0]]), key=lambda slot: math.prod(slot.shape))
        initial = _initial(machine.start, original, values, keys[0], largest)
        if any(path in changed for path, *_ in keys):  # or it could seem tied to another
            initial = initial.detach().clone(memory_format=torch.contiguous_format)
        variables |= dict.fromkeys(keys, ProgramVariable(names, initial))
    return variables


def _holds(phase: Phase, path: str) -> Hashable:
    return phase.slots.get(path) or repr(phase.snapshot.numbers.get(path))


def _names(
    model: PythonModel, groups: list[list[str]], shared_by_name: Collection[str]
) -> list[tuple[str, ...]]:
    """Each path's plain name, unless another variable has that too."""
    owners = defaultdict(set)
    for paths in groups:
        for name, path in {model.name(path): path for path in reversed(paths)}.items():
            owners[name].add(model.owner(path))
    taken: Counter[str] = Counter()
    found = []
    for paths in groups:
        names = {}
        for path in paths:
            owner, name = model.owner(path), model.name(path)
            is_shared = owner in shared_by_name
            if (
                len(owners[name]) > 1
                and not is_shared
                and (not owner or len(owners[name] - {""}) > 1)
            ):
                name = model.qualified_name(path)
            names[name] = f"{owner} {name}" if is_shared else name
        taken.update(names.values())
        found.append(tuple(n if taken[k] == 1 else f"{n}#{taken[k]}" for n, k in names.items()))
    return found


def _initial(
    start: Phase, original: Phase, values: Mapping[str, torch.Tensor], key: Key, largest: HeapSlot
) -> torch.Tensor:
    path, slot = key[0], start.slots.get(key[0])
    slot = slot if slot and key_of(path, slot) == key else largest
    own = values[path] if path in values and slot is start.slots[path] else None
    own = initial_value(original, path, slot) if own is None else own
    if own is not None and own.shape == largest.shape:
        return own
    whole = torch.zeros(largest.shape, dtype=largest.dtype)
    if own is not None:
        whole.view(-1)[: own.numel()] = own.detach().reshape(-1)
    return whole
