"""Finds the state that several methods share, matched by buffer name."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram

from rushlight.errors import RushlightError
from rushlight.graph import buffer_aliases
from rushlight.graph.signature import inputs_of, stored_tensor
from rushlight.graph.values import describe_value, same_type


def shared_state(programs: Mapping[str, ExportedProgram]) -> set[str]:
    """Every name of each buffer that any of these functional programs writes."""
    names = {
        name
        for program in programs.values()
        for target in program.graph_signature.buffers_to_mutate.values()
        for name in buffer_aliases(program)[target]
    }
    first: dict[str, tuple[str, torch.Tensor]] = {}
    for method, program in programs.items():
        for spec in inputs_of(program).values():
            if spec.target in names and (tensor := stored_tensor(program, spec)) is not None:
                owner, initial = first.setdefault(spec.target, (method, tensor))
                if clash := _difference(initial, tensor):
                    raise RushlightError(
                        f"The buffer `{spec.target}` differs between `{owner}` and `{method}`: "
                        f"{clash}.\nMethods share state by buffer name: export them from modules "
                        "in the same state, or give the buffers different names."
                    )
    return names


def _difference(first: torch.Tensor, second: torch.Tensor) -> str:
    if not same_type(first, second):
        return f"it is {describe_value(first)} and {describe_value(second)}"
    same = torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return "" if same else "the initial values are not the same"
