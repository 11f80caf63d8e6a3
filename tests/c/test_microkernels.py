"""One set of seeded random layers, run on every microkernel of every target."""

import numpy as np
import pytest

from rushlight.ir import kinds
from rushlight.ir.types import FLOAT32, INT8, INT16, TensorType
from rushlight.runtime.selection import runs_here
from rushlight.targets import TARGETS, Target
from tests.c.int8_layers import pick, window
from tests.harness import agrees_with_evaluator, single_method
from tests.tools import use_target

LAYERS = 4


def name_of(microkernel):
    form = "depthwise" if microkernel.depthwise else f"{microkernel.tiles[0][0]}_pixels"
    return f"{microkernel.inputs}_by_{microkernel.weights}_{form}"


def random_array(rng, dtype, shape):
    if dtype == INT8:
        return rng.integers(-128, 128, shape).astype(dtype)
    if dtype == INT16:  # small enough for the longest sums to fit in int32
        return rng.integers(-640, 640, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def layer(rng, target, microkernel):
    """The input and the builder of a layer for which the target chooses this microkernel."""
    while True:
        lengths = [pick(rng, 1, 2, 5, 11) for _ in range(pick(rng, 1, 2))]
        point = not microkernel.depthwise and rng.random() < 0.3
        windows = tuple(kinds.Window(1) if point else window(rng, n) for n in lengths)
        pixels = np.prod([each.positions(n) for each, n in zip(windows, lengths, strict=True)])
        types = microkernel.inputs, microkernel.weights
        if target.microkernel(*types, microkernel.depthwise, pixels) == microkernel:
            break
    if microkernel.depthwise:
        groups, depth, columns = pick(rng, 2, 7, 16, 37, 70), 1, 1
    else:
        groups, depth, columns = pick(rng, 1, 1, 2), pick(rng, 1, 3, 16, 300), pick(rng, 2, 16, 70)
    x = random_array(rng, microkernel.inputs, (1, *lengths, groups * depth))
    shape = (*(each.size for each in windows), depth, groups * columns)
    weights = random_array(rng, microkernel.weights, shape)

    def build(b, x):
        if x.dtype in (INT8, INT16):
            kind = kinds.Convolution(windows, groups, 3 if x.dtype == INT8 else 0)
            return b.emit(kind, x, b.constant(weights))
        size = (1 + 73 * (microkernel.weights == INT8)) * np.sqrt(weights[..., 0].size)
        if microkernel.weights == FLOAT32:
            matrix = b.constant(weights / size, FLOAT32)
        else:
            scales = rng.uniform(0.5, 1, (1,) * (len(shape) - 1) + shape[-1:]) / size
            bits = 8 * weights.itemsize
            matrix = b.encoded(kinds.EncodedConstant(weights, scales.astype(FLOAT32), bits))
        return b.emit(kinds.Convolution(windows, groups), x, matrix)

    return x, build


def cases():
    """Each microkernel with each header that implements it, on the first target that has both."""
    found = {}
    for target in TARGETS.values():
        for each in target.microkernels:
            header = target.int8_header if each.inputs.startswith("int") else target.header
            found.setdefault((header, each), (target, each))
    return found.values()


@pytest.mark.parametrize(
    ("seed", "target", "microkernel"),
    [
        pytest.param(seed, target, microkernel, id=f"{target.name}-{name_of(microkernel)}")
        for seed, (target, microkernel) in enumerate(cases())
        if target.cross or runs_here(target.baseline or target)
    ],
)
def test_random_layers_match_the_evaluator(seed, target, microkernel, monkeypatch):
    rng = np.random.default_rng(seed)
    arrays, builders = zip(*(layer(rng, target, microkernel) for _ in range(LAYERS)), strict=True)
    program = single_method(
        [TensorType(x.dtype, x.shape) for x in arrays],
        lambda b, *given: [build(b, x) for build, x in zip(builders, given, strict=True)],
    )
    chosen, choose = [], Target.microkernel
    monkeypatch.setattr(Target, "microkernel", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    agrees_with_evaluator(program, [list(arrays)], use_target(target.name, monkeypatch))
    assert microkernel in chosen
