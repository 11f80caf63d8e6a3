"""Products with weights in groups, against the evaluator and between targets."""

import numpy as np
import pytest

from rushlight.c.passes.legalize_groups import legalize_groups
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.types import FLOAT32, INDEX, INT8, TensorType
from rushlight.runtime.selection import runs_here
from rushlight.targets import TARGETS
from tests.harness import agrees_with_evaluator, compile_program, floats, single_method
from tests.tools import use_target

RUNNABLE = [n for n, t in TARGETS.items() if t.cross or runs_here(t) or n == "avx512"]
WINDOWS = kinds.Window(3, 2, 1, 1, 1), kinds.Window(2, 1, 2, 2, 0)
LAYERS = [  # the kind, the shapes of the input and weights, the group, the bits, and zero points
    (kinds.MatMul(), (1, 96), (96, 37), 32, 4, False),
    (kinds.MatMul(), (7, 128), (128, 32), 64, 4, True),
    (kinds.MatMul(), (2, 3, 48), (2, 48, 16), 16, 8, True),
    (kinds.MatMul(), (4, 70), (70, 30), 70, 8, False),
    (kinds.MatMul(), (2, 36), (36, 16), 12, 4, False),
    (kinds.Convolution(WINDOWS, 2), (2, 5, 3, 48), (3, 2, 24, 30), 24, 4, False),
]


def encoded(rng, shape, group, bits, has_zero_points):
    limit, groups = 1 << (bits - 1), (*shape[:-2], shape[-2] // group, shape[-1])
    codes, zero_points = (rng.integers(-limit, limit, each, INT8) for each in (shape, groups))
    scales = rng.uniform(-0.1, 0.1, groups) / limit
    scales = scales.astype(FLOAT32 if has_zero_points else np.float16).astype(FLOAT32)
    return kinds.EncodedConstant(codes, scales, bits, zero_points if has_zero_points else None)


def layers():
    """A program with each of the layers, and arguments for it."""
    rng = np.random.default_rng(0)
    weights = [encoded(rng, *layer[2:]) for layer in LAYERS]

    def body(b, *inputs):
        triples = zip(LAYERS, inputs, weights, strict=True)
        return [b.emit(layer[0], x, b.encoded(w)) for layer, x, w in triples]

    call = [rng.standard_normal(layer[1], FLOAT32) for layer in LAYERS]
    return single_method([floats(*x.shape) for x in call], body), call


@pytest.mark.parametrize("target", RUNNABLE)
def test_float_inputs_match_the_evaluator(target, monkeypatch):
    program, call = layers()
    agrees_with_evaluator(program, [call], use_target(target, monkeypatch))


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, True)])
def test_a_table_gives_its_rows(bits, has_zero_points):
    table = encoded(np.random.default_rng(0), (60, 37), 20, bits, has_zero_points).transposed()
    program = single_method(
        [TensorType(INDEX, (37,))], lambda b, i: b.gather(b.encoded(table), 0, i)
    )
    agrees_with_evaluator(program, [[np.arange(37, dtype=INDEX)[::-1].copy()]], rtol=0, atol=0)


@pytest.mark.parametrize("target", RUNNABLE)
def test_int8_inputs_give_the_same_bits_on_every_target(target, monkeypatch):
    program, call = layers()
    exact = evaluate_method(program.methods[0], call, [])[0]
    program = legalize_groups(program, "int8")
    (expected,) = compile_program(program, "c").run([call])
    (got,) = agrees_with_evaluator(program, [call], use_target(target, monkeypatch)).run([call])
    for mine, portable, unrounded in zip(got, expected, exact, strict=True):
        np.testing.assert_array_equal(mine, portable)
        assert 1e-4 < np.linalg.norm(mine - unrounded) / np.linalg.norm(unrounded) < 0.01


@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_codes_do_not_saturate(bits):
    limit = 1 << (bits - 1)
    codes = np.tile(np.array([-limit, limit - 1], INT8), (64, 8))
    weights = kinds.EncodedConstant(codes, np.ones((2, 16), FLOAT32), bits)

    def body(b, x, scales):
        return b.matmul(b.apply("multiply", b.cast(x, FLOAT32), scales), b.encoded(weights))

    program = single_method([TensorType(INT8, (2, 64)), floats(2, 1)], body)
    call = [np.array([[-128], [127]], INT8).repeat(64, 1), np.ones((2, 1), FLOAT32)]
    agrees_with_evaluator(program, [call], rtol=0, atol=0)
    (product,) = (
        op for op in legalize_groups(program, "float32").walk() if op.kind == kinds.MatMul()
    )
    assert product.operands[0].dtype == INT8
