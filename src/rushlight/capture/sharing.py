"""Checks that methods which were traced apart agree on what state they share.

What can only be wrong is refused. What is right for some uses gets a warning.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product

import torch
from torch.export import ExportedProgram

from rushlight.capture.assembly.variables import PHASE
from rushlight.errors import RushlightError
from rushlight.graph.import_options import options_text
from rushlight.graph.operators import name_of
from rushlight.graph.private_state import python_state_of, stream_of
from rushlight.graph.signature import inputs_of

_APART = "compile each as a model of its own"


@dataclass(frozen=True)
class _Method:
    name: str
    program: ExportedProgram

    def __str__(self) -> str:
        return f"`{self.name}`"

    @property
    def written(self) -> set[str]:
        return set(self.program.graph_signature.buffers_to_mutate.values())

    @property
    def weights(self) -> list[torch.Tensor]:
        stored, written = self.program.state_dict, self.written
        return [stored[name] for name in stored if stored[name].ndim > 1 and name not in written]


def check_sharing(programs: Mapping[str, ExportedProgram], traced: Collection[str]) -> list[str]:
    """Gives the warnings. The methods in `traced` were traced together."""
    notes: list[str] = []
    for a, b in combinations(map(_Method, programs, programs.values()), 2):
        if a.name not in traced or b.name not in traced:
            notes += _check_common_names(a, b)
            for one, other in ((a, b), (b, a)):
                for check in (_check_python_state, _check_longer_names, _check_calibration):
                    notes += check(one, other)
    return notes


def _check_common_names(a: _Method, b: _Method) -> Iterator[str]:
    if not (shared := a.written & b.written):
        return
    if PHASE in shared:
        raise RushlightError(
            f"{a} and {b} were traced apart, and each keeps its Python flags in `{PHASE}`.\n"
            f"Keep the flags in registered buffers, or {_APART}."
        )
    sharing = f"{a} and {b} share the state `{min(shared)}` by its name"
    first, second = stream_of(a.program), stream_of(b.program)
    if not (first and second):
        are_files = options_text(a.program) and options_text(b.program)
        are_alike = a.written == b.written and a.weights and b.weights
        if (are_files or are_alike) and not _have_a_weight_in_common(a, b):
            yield f"{sharing}, but no weight. If they are different models, {_APART}."
    elif first["network"] != second["network"]:
        if not _have_a_weight_in_common(a, b):
            raise RushlightError(f"{sharing}, but stream different networks.\nSo {_APART}.")
        yield f"{sharing}, but their networks differ. Unless they take one stream, {_APART}."
    elif first != second:
        yield (
            f"{a} and {b} count chunks of different sizes in one counter, so call `reset` before "
            'you change between them. Or stream once, with chunk=torch.export.Dim("n", max=...).'
        )


def _have_a_weight_in_common(a: _Method, b: _Method) -> bool:
    return any(x.dtype == y.dtype and torch.equal(x, y) for x, y in product(a.weights, b.weights))


def _check_python_state(writer: _Method, other: _Method) -> Iterator[str]:
    """The other's trace saw each such value as a constant, unless it has the same buffer."""
    ours, theirs = python_state_of(writer.program), python_state_of(other.program)
    changed = {name: k for name, k in ours["changed"].items() if k in theirs["reached"]}
    if not changed:
        return
    fix = f"Keep that state in registered buffers, or {_APART}: `reset` restarts one."
    if PHASE in ours["buffers"] or not other.program.state_dict.keys() >= set(ours["buffers"]):
        raise RushlightError(
            f"{writer} keeps state in `{min(changed.values())}` outside its buffers, which "
            f"{other} would not share, since they were traced apart.\n{fix}"
        )
    if unseen := changed.keys() - theirs["changed"].keys() - set(ours["buffers"]):
        yield f"{other} will not see that {writer} changes `{min(unseen)}`. {fix}"


def _check_longer_names(inner: _Method, outer: _Method) -> Iterator[str]:
    """A layer that was exported alone calls its buffers by shorter names than its owner does."""
    ours, theirs = (dict(each.program.named_buffers()) for each in (inner, outer))
    for short, long in product(inner.written - theirs.keys(), outer.written - ours.keys()):
        if long.endswith(f".{short}") and ours[short].shape == theirs[long].shape:
            yield (
                f"`{short}` in {inner} and `{long}` in {outer} are two pieces of state. If they "
                "are one buffer, take both methods from the same module."
            )


def _check_calibration(writer: _Method, reader: _Method) -> Iterator[str]:
    """Calibration runs one method, so a buffer that it only reads never left its first value."""
    read = {spec.target for node, spec in inputs_of(reader.program).items() if node.users}
    unseen = (writer.written & read) - reader.written
    if unseen and any(
        name_of(node).startswith("quantized_") for node in reader.program.graph.nodes
    ):
        yield (
            f"{reader} was quantised while `{min(unseen)}` stayed as it was, so its ranges may not "
            f"cover what {writer} writes there. Leave {reader} in float."
        )
