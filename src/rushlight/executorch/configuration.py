"""Combines the caller's ExecuTorch configurations with the settings that state needs."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rushlight.errors import RushlightError


def split_config(config: Any) -> tuple[Any, Any]:
    """The edge and back-end configurations, from either one or from a collection of both."""
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig

    given = list(config.values()) if isinstance(config, Mapping) else config
    given = given if isinstance(given, list | tuple) else [given]
    by_type = {type(each): each for each in given if each is not None}
    is_valid = by_type.keys() <= {EdgeCompileConfig, ExecutorchBackendConfig}
    if not is_valid or len(by_type) < sum(each is not None for each in given):
        raise RushlightError(
            "config must be an EdgeCompileConfig, an ExecutorchBackendConfig, or a tuple of one "
            f"of each, and holds: {', '.join(type(each).__name__ for each in given)}."
        )
    backend = by_type.get(ExecutorchBackendConfig, ExecutorchBackendConfig())
    if backend.reinplace_extra_ops:
        raise RushlightError(
            "reinplace_extra_ops runs ExecuTorch's reinplace pass, which can overwrite values "
            "that are still needed. Leave it out: caches are written in place without it."
        )
    # Lowering edits the edge configuration, and has a safe pass of its own for run_reinplace_pass.
    edge = copy.copy(by_type.get(EdgeCompileConfig, EdgeCompileConfig()))
    return edge, replace(backend, run_reinplace_pass=False)


def with_planning(backend: Any, *, writes_inputs: bool, shares_state: bool) -> Any:
    """`backend`, with a memory planner under which every write reaches its destination."""
    from executorch.exir.passes import MemoryPlanningPass

    if not (writes_inputs or shares_state):
        return backend
    if not isinstance(backend.memory_planning_pass, MemoryPlanningPass):
        raise RushlightError(
            "A program that writes to an input, or whose methods share state, needs one "
            "MemoryPlanningPass for all its methods as the memory_planning_pass of config."
        )
    planner = copy.copy(backend.memory_planning_pass)
    planner.state = MemoryPlanningPass().state
    # A planned input is a copy of the caller's tensor, so a write to it would never reach them.
    planner.alloc_graph_input &= not writes_inputs
    planner.share_mutable_buffers |= shares_state and planner.alloc_mutable_buffers
    return replace(backend, memory_planning_pass=planner)
