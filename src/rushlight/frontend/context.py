"""What lowering a branch, a loop or a custom operator needs from the interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from rushlight.frontend.random_numbers import Generator
from rushlight.frontend.sizes import Sizes
from rushlight.frontend.tensors import TorchConstants
from rushlight.graph.torch_internals import OpOverload, pytree
from rushlight.ir.builder import Builder


class LoweringContext(ABC):
    def __init__(self, b: Builder, kernels: Mapping[OpOverload, str]) -> None:
        self.b = b
        self.kernels = kernels
        """The C symbol of each custom operator."""
        self.weights = TorchConstants(b)
        self.sizes = Sizes(b)
        self.generator: Generator | None = None
        """Set for a method that draws random numbers, if there is a seed."""

    @abstractmethod
    def run(self, module: GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """Builds a graph's operations in the current region, and returns its flat results."""

    def tensors(self, items: Any) -> Any:
        """The items with each of PyTorch's constant tensors as a constant of the IR."""
        return pytree.tree_map_only(torch.Tensor, self.weights.value, items)
