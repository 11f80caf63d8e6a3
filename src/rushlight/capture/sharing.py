"""Checks that methods which were traced apart mean the same by a buffer that both write."""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations

import torch
from torch.export import ExportedProgram

from rushlight.capture.assembly.variables import PHASE
from rushlight.errors import RushlightError
from rushlight.graph.private_state import stream_of

_APART = "Compile each as a model of its own, with its own `name`"


def check_sharing(programs: Mapping[str, ExportedProgram], traced: Collection[str]) -> list[str]:
    """Gives the warnings. The methods in `traced` were traced together, and the rest exported."""
    return [
        warning
        for pair in combinations(programs, 2)
        if not all(name in traced for name in pair)
        for warning in _check_pair({name: programs[name] for name in pair}, traced)
    ]


def _check_pair(pair: Mapping[str, ExportedProgram], traced: Collection[str]) -> Iterator[str]:
    both, (first, second) = " and ".join(f"`{name}`" for name in pair), pair.values()
    shared = sorted(_written(first) & _written(second))
    if PHASE in shared:
        raise RushlightError(
            f"{both} were traced apart, and each keeps its Python flags in `{PHASE}`.\n"
            f"{_APART}, or keep the flags in registered buffers."
        )
    if shared and stream_of(first) != stream_of(second):
        raise RushlightError(
            f"{both} would share `{shared[0]}`, which `stream` made, and which means something "
            f"else in each.\n{_APART}. For one network at several chunk sizes, stream it once "
            'with chunk=torch.export.Dim("n", max=...).'
        )
    are_alike = shared and _written(first) == _written(second) and pair.keys().isdisjoint(traced)
    if are_alike and _have_other_weights(first, second):
        yield (
            f"{both} share the state `{shared[0]}` by its name, but no weight. If they are "
            "different models, compile each on its own."
        )


def _written(program: ExportedProgram) -> set[str]:
    return set(program.graph_signature.buffers_to_mutate.values())


def _have_other_weights(first: ExportedProgram, second: ExportedProgram) -> bool:
    ours, theirs = (
        [w for name, w in each.state_dict.items() if w.ndim > 1 and name not in _written(each)]
        for each in (first, second)
    )
    same = (a.dtype == b.dtype and torch.equal(a, b) for a in ours for b in theirs)
    return bool(ours and theirs) and not any(same)
