"""`weight_dtype` rounds the weights of layers, and nothing that it would ruin."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rushlight
from rushlight.c.passes.legalize_fourier import legalize_fourier
from rushlight.capture import capture
from rushlight.frontend.lower import lower
from rushlight.ir import kinds
from rushlight.ir.passes.encode_weights import encode_weights
from rushlight.ir.passes.pipeline import optimise
from rushlight.ir.types import INDEX, TensorType
from tests.corpus.cases import Stateful
from tests.frontend.harness import Function
from tests.graph.harness import reloaded
from tests.harness import agrees, agrees_with_evaluator, floats, relative_error, single_method


def stored_types(module, *args, dtype="int8"):
    """How each large constant is stored."""
    program = optimise(lower({"forward": capture(module.eval(), args)}))
    program = encode_weights(legalize_fourier(program, lanes=1), dtype)
    large = (v for op in program.walk() for v in op.operands if v.is_constant)
    large = [v for v in large if v.size >= 1024 and 0 not in v.data.strides]
    return {v.encoded.codes.dtype.name if v.encoded else v.dtype.name for v in large}


def alibi():
    steps = torch.arange(64)
    return torch.full((64, 64), -1e9).triu(1) - 0.1 * (steps[:, None] - steps).clamp(min=0)


class Masked(Stateful):
    def forward(self, x, row):
        return (x + self.bias[row]).softmax(-1)


class Transform(Stateful):
    def forward(self, x):
        basis = (self.basis * self.window).type_as(self.gain)
        return F.conv1d(x, basis[:, None], stride=32), x.view(-1, 64) @ self.basis


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_masks_and_the_tables_of_transforms_stay_exact(dtype):
    agrees(Masked(bias=alibi()), [(torch.randn(1, 64), torch.tensor([40]))], weight_dtype=dtype)
    assert stored_types(
        Function(lambda x: torch.fft.fft(x).abs()), torch.randn(37 * 37), dtype=dtype
    ) == {"float32"}
    module = Transform(basis=torch.randn(64, 64))
    module.window, module.gain = nn.Parameter(torch.rand(64)), nn.Parameter(torch.rand(99, 99))
    assert stored_types(module, torch.randn(1, 1, 128), dtype=dtype) == {"float32"}


LAYERS = {
    "batch norm": (lambda: nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)), (1, 16, 5, 5)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), (2, 64)),
    "transposed convolution": (lambda: nn.ConvTranspose1d(32, 16, 4, 2), (1, 32, 5)),
    "recurrent": (lambda: nn.GRU(32, 32), (3, 1, 32)),
    "attention": (lambda: nn.TransformerEncoderLayer(32, 2, 64), (3, 1, 32)),
    "half precision": (lambda: nn.Linear(64, 64).bfloat16(), (2, 64)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_weights_that_are_computed_from_parameters_are_rounded(name):
    make, shape = LAYERS[name]
    module = make()
    x = torch.randn(shape, dtype=next(module.parameters()).dtype)
    assert stored_types(module, x) == {"int8"}


@pytest.mark.parametrize(
    ("factor", "where", "asked", "stored"),
    [
        (1e-7, ..., "float16", "float16"),
        (1e7, ..., "float16", "float16"),
        (1e-20, 3, "float16", "float16"),
        (1e3, (..., 0), "int8", "float32"),
        (1e-3, (..., 0), "int8", "float32"),
        (1e14, (..., 0), "float16", "float32"),
    ],
)
def test_weights_that_a_type_would_ruin_are_scaled_or_kept_wider(factor, where, asked, stored):
    torch.manual_seed(0)
    module, x = nn.Linear(64, 64, bias=False).eval(), torch.randn(2, 64)
    module.weight.data[where] *= factor
    x /= module.weight.data.abs().amax(0)
    assert stored_types(module, x, dtype=asked) == {stored}
    got, expected = rushlight.compile(module, (x,), weight_dtype=asked)(x), module(x)
    assert relative_error(got, expected) < 1e-3
    assert relative_error(got[:, 3] * 1e9, expected[:, 3] * 1e9) < 1e-2


def test_a_learned_mask_is_kept_wider():
    module = Masked()
    module.bias = nn.Parameter(alibi())
    assert stored_types(module, torch.randn(1, 64), torch.tensor([40])) == {"float32"}


def test_the_evaluator_and_the_c_decode_groups_alike():
    rng = np.random.default_rng(0)
    codes = rng.integers(-8, 8, (6, 64), np.int8)
    table = kinds.EncodedConstant(codes, rng.random((6, 2), np.float32), bits=4)
    weights = kinds.EncodedConstant(codes.T, rng.random((1, 6), np.float32), bits=4)
    assert table.data[5, 31:33].tolist() == (codes[5, 31:33] * table.scales[5]).tolist()

    def body(b, row, x):
        return b.matmul(b.apply("add", b.gather(b.encoded(table), 0, row), x), b.encoded(weights))

    program = single_method([TensorType(INDEX, (2,)), floats(64)], body)
    agrees_with_evaluator(program, [[np.int32([5, 0]), rng.random(64, np.float32)]])


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_compiling_never_decodes_a_weight(dtype, monkeypatch):
    monkeypatch.delattr(kinds.EncodedConstant, "data")
    layers = nn.Embedding(64, 64), nn.Linear(64, 64), nn.Conv1d(32, 32, 3)
    module, tokens = nn.Sequential(*layers).eval(), torch.arange(32)
    model = rushlight.compile(module, (tokens,), weight_dtype=dtype)
    assert 0 < relative_error(model(tokens), module(tokens)) < 0.02


def test_weights_stay_learned_through_saving_streaming_and_quantising():
    layers = nn.Conv1d(32, 32, 3), nn.BatchNorm1d(32), nn.Conv1d(32, 2, 1)
    module, x = nn.Sequential(*layers).eval(), torch.randn(1, 32, 8)
    programs = (
        torch.export.export(module, (x,)),
        rushlight.stream(module, (x,), chunk=8)[0],
        rushlight.quantize(module, [(x,)], keep_float=["0"]),
    )
    for program in programs:
        model = rushlight.compile(reloaded(program), weight_dtype="float16")
        assert model.report.weight_bytes < 3 * layers[0].weight.numel()
