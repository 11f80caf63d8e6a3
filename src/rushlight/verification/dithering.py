"""Shows how far a PT2E program magnifies rounding, by running it with some roundings flipped.

Integer kernels round a number near a tie either way. Later layers and calls may magnify that step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.capture import capture
from rushlight.graph.operators import modules_in, name_of
from rushlight.graph.quiet import quiet

_NOISE = {True: 1 / 8, False: 4.0}
"""In steps, by whether the codes have eight bits. Tables of int16 are a few steps off."""


def dithered(program: ExportedProgram, seed: int) -> Callable[..., Any]:
    """The program as a module that adds noise to whatever it is about to quantise."""
    rng = torch.Generator().manual_seed(seed)
    with quiet():
        module = capture(program).module()
    for each in modules_in(module):
        for node in each.graph.nodes:
            is_rounding = name_of(node) == "quantized_decomposed::quantize_per_tensor"
            # An input or a state is rounded alike everywhere.
            if is_rounding and node.all_input_nodes[0].op == "call_function":
                node.target = _with_noise(node.target, rng)
        each.recompile()
    return module


def _with_noise(quantize: Any, rng: torch.Generator) -> Callable[..., Any]:
    def quantize_with_noise(
        x: torch.Tensor, scale: Any, zero: Any, low: int, high: int, dtype: Any
    ) -> Any:
        size = scale * _NOISE[high - low < 256]
        is_on_a_code = torch.remainder(x, scale) == 0  # as a zero after ReLU is
        noise = torch.empty(x.shape).uniform_(-1, 1, generator=rng) * size * ~is_on_a_code
        return quantize(x + noise, scale, zero, low, high, dtype)

    return quantize_with_noise
