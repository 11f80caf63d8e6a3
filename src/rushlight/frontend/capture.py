"""Turns whatever the user has into a functional `ExportedProgram`."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

Source = torch.nn.Module | ExportedProgram | str | os.PathLike[str]


def capture(
    source: Source, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, trust: bool = False
) -> ExportedProgram:
    """A new functional program in which every piece of state is a mutation output."""
    if isinstance(source, torch.nn.Module):
        with torch.no_grad():
            source = torch.export.export(copy.deepcopy(source), tuple(args), dict(kwargs or {}))
    elif not isinstance(source, ExportedProgram):
        source = torch.export.load(source)
    return source.run_decompositions({})
