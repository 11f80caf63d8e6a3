"""Finds the state that several methods share, matched by buffer name."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rushlight.errors import RushlightError
from rushlight.frontend.doubles import is_double
from rushlight.frontend.ports import own_type
from rushlight.frontend.tensors import HALVES, Unsupported, element_type, same_contents
from rushlight.graph import buffer_aliases
from rushlight.graph.ties import FORMER_NAMES
from rushlight.graph.values import describe_value
from rushlight.ir.program import State
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import FLOAT64

WRITES_STATE = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
HOLDS_STATE = (InputKind.BUFFER, InputKind.PARAMETER, InputKind.CONSTANT_TENSOR)


def stored_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Parameters, buffers and constants, by name."""
    stored = {**program.constants, **program.state_dict}
    return {name: item for name, item in stored.items() if isinstance(item, torch.Tensor)}


def find_states(programs: Mapping[str, ExportedProgram]) -> tuple[State, ...]:
    """One state for each buffer that any method writes, under all the names that it has."""
    tied: dict[str, tuple[str, ...]] = {}
    written = []
    for program in programs.values():
        for names in buffer_aliases(program).values():
            merged = tuple(dict.fromkeys(n for name in names for n in tied.get(name, (name,))))
            tied.update(dict.fromkeys(merged, merged))
        specs = program.graph_signature.output_specs
        written += [spec.target for spec in specs if spec.kind in WRITES_STATE and spec.target]
    stored = {method: stored_tensors(program) for method, program in programs.items()}
    groups = dict.fromkeys(tied.get(name, (name,)) for name in written)
    former = _former_names(programs)
    return tuple(_state(names, former, stored) for names in groups)


def _former_names(programs: Mapping[str, ExportedProgram]) -> dict[str, str]:
    """Maps each buffer's name to its former one, leaving out any that two buffers share."""
    found: dict[str, str] = {}
    for program in programs.values():
        found = program.graph_module.meta.get(FORMER_NAMES, {}) | found
    counts = Counter(found.values())
    return {name: former for name, former in found.items() if counts[former] == 1}


def _state(
    names: tuple[str, ...],
    former: Mapping[str, str],
    stored: Mapping[str, Mapping[str, torch.Tensor]],
) -> State:
    (owner, first), *others = [
        (method, tensors[name].detach().cpu())
        for method, tensors in stored.items()
        for name in names
        if name in tensors
    ]
    for method, other in others:
        if (first.dtype, first.shape) != (other.dtype, other.shape):
            clash = (
                f"is {describe_value(first)} in `{owner}` but {describe_value(other)} in `{method}`"
            )
        elif not same_contents(first, other):
            clash = f"has different initial values in `{owner}` and `{method}`"
        else:
            continue
        raise RushlightError(
            f"The buffer `{names[0]}` {clash}.\nMethods share state by buffer name: export them "
            "from modules in the same state, or give the buffers different names."
        )
    try:
        dtype = FLOAT64 if is_double(first) else element_type(first.dtype)
        if first.is_complex():
            raise Unsupported("is complex state", "Store it through torch.view_as_real.")
    except Unsupported as problem:
        raise RushlightError(f"The buffer `{names[0]}` {problem}.\n{problem.fix}") from None
    initial = np.array(
        (first.float() if first.dtype in HALVES else first).numpy(), dtype, order="C"
    )
    form = StateFormat(
        names,
        tuple(range(first.ndim)),
        torch_dtype=own_type(first.dtype),
        former_names=tuple(former[name] for name in names if name in former),
    )
    return State(form, initial)
