"""Refuses exported programs that no compiled model could match."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import Origin, refusal, refusals
from rushlight.graph.operators import (
    arguments_of,
    is_random,
    modules_in,
    updates_statistics,
)
from rushlight.graph.origins import origin_of
from rushlight.graph.signature import destinations, user_inputs
from rushlight.graph.ties import overlap
from rushlight.graph.torch_internals import pytree


def refuse_running_statistics(program: ExportedProgram) -> None:
    _refuse_training(program, updates_statistics, "normalises each batch by its own statistics")


def refuse_dropout(program: ExportedProgram) -> None:
    def drops(node: Node) -> bool:
        return is_random(node) and _has_training_switch(node)

    _refuse_training(program, drops, "is random")


def _refuse_training(
    program: ExportedProgram, is_training: Callable[[Node], bool], problem: str
) -> None:
    """Training mode matters only to layers that drop values or gather statistics."""
    nodes = (node for module in modules_in(program.graph_module) for node in module.graph.nodes)
    if origins := [origin_of(node) for node in nodes if is_training(node)]:
        raise refusals(
            [(at, f"`{at.label}` is in training mode, where it {problem}.") for at in origins[:3]],
            "Call module.eval() first, and pass training=self.training to functional dropout.",
        )


def refuse_merged_inputs(program: ExportedProgram) -> None:
    """Given one tensor for two arguments, export makes a graph that reads only one of them."""
    examples = _examples_by_input(program, program.example_inputs)
    for node, example in examples.items():
        for other, other_example in examples.items():
            if example is other_example and other.users and not node.users:
                raise refusal(
                    _first_use(other),
                    f"inputs `{node.name}` and `{other.name}` were the same tensor when this "
                    f"program was exported, so it reads `{other.name}` for both.",
                    "Export again with a separate tensor for each.",
                )


def refuse_aliased_inputs(program: ExportedProgram, examples: Any) -> None:
    tensors = _examples_by_input(program, examples)
    for written in destinations(program).values():
        for node, tensor in tensors.items():
            if written in tensors and node is not written and overlap(tensor, tensors[written]):
                raise refusal(
                    _first_use(written),
                    f"input `{written.name}` is written, and shares memory with "
                    f"input `{node.name}` in the example arguments.",
                    "Pass a separate tensor for each, or make them one argument.",
                )


def _has_training_switch(node: Node) -> bool:
    switches = {"train", "training", "dropout_p"}
    return not switches.isdisjoint(arguments_of(node))


def _examples_by_input(program: ExportedProgram, examples: Any) -> dict[Node, torch.Tensor]:
    pairs = zip(user_inputs(program), pytree.tree_leaves(examples), strict=False)
    return {node: example for node, example in pairs if isinstance(example, torch.Tensor)}


def _first_use(node: Node) -> Origin:
    return next((origin for user in node.users if (origin := origin_of(user)).file), Origin())
