"""Seeded random int8 layers give the evaluator's very bits, on every target and compiler."""

import numpy as np
import pytest

from tests.c.int8_layers import LAYERS, inputs
from tests.harness import agrees_with_evaluator, single_method
from tests.tools import EMULATED, use_target

EACH = 6
"""Layers of one kind in one program."""
DISTINCT = [name for name in EMULATED if name not in ("cortex-m7", "cortex-m33")]
"""Those two have the routines of the M4."""


def side_by_side(layers):
    def body(b, *given):
        given, results = list(given), []
        for types, build in layers:
            made = build(b, *(given.pop(0) for _ in types))
            results += made if isinstance(made, tuple) else [made]
        return results

    return [each for types, _ in layers for each in types], body


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "seed, target",
    list(enumerate(["host", "c", *DISTINCT, "avx512", "neon-dotprod", "avx512 without VNNI"])),
)
def test_random_layers_are_exact(layer, seed, target, monkeypatch):
    rng = np.random.default_rng([seed, LAYERS.index(layer)])
    types, body = side_by_side([layer(rng) for _ in range(EACH)])
    calls = [[inputs(rng, type_, extreme=n > 1) for type_ in types] for n in range(4)]
    target = use_target(target, monkeypatch)
    agrees_with_evaluator(single_method(types, body), calls, target, rtol=0, atol=0)
