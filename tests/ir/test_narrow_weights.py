"""`weight_dtype="int4"` and `activation_dtype="int8"`, as users meet them."""

import copy

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from rushlight.ir import kinds
from tests.c.test_weights import Tied
from tests.harness import relative_error

NARROW = [("int4", "float32"), ("int4", "int8"), ("int8", "int8")]


class Layers(nn.Module):
    """Each kind of layer that has weights, in sizes that leave groups and panels unfilled."""

    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(77, 60), nn.Linear(60, 120)
        self.convolution = nn.Conv1d(120, 128, 3, padding=2, dilation=2, groups=2)
        self.depthwise, self.gru = nn.Conv1d(128, 128, 9, 1, 4, groups=128), nn.GRU(128, 48)

    def forward(self, tokens):
        x = self.linear(self.table(tokens)).relu()
        return self.gru(self.depthwise(self.convolution(x.T)).T)[0], x


def compiled(module, x, dtypes, **options):
    weights, activations = dtypes
    return rushlight.compile(
        module, (x,), weight_dtype=weights, activation_dtype=activations, **options
    )


@pytest.mark.parametrize("dtypes", NARROW, ids="-".join)
def test_every_kind_of_layer_is_narrowed_and_verifies(dtypes, monkeypatch, tmp_path):
    monkeypatch.delattr(kinds.EncodedConstant, "data")
    torch.manual_seed(0)
    module, tokens = Layers().eval(), torch.randint(77, (7,))
    model = compiled(module, tokens, dtypes)
    bits, error = {"int4": (6, 0.15), "int8": (11, 0.02)}[dtypes[0]]
    assert model.report.weight_bytes < sum(p.numel() for p in module.parameters()) * bits / 8
    assert error / 10 < relative_error(model(tokens), module(tokens)) < error
    model.save(tmp_path)
    assert ("g_add_codes" in (tmp_path / "layers.c").read_text()) == (dtypes[1] == "int8")
    rushlight.verify(rushlight.load(tmp_path), module, [(tokens,)])
    other = copy.deepcopy(module)
    other.linear.reset_parameters()
    with pytest.raises(RushlightError, match="At call 0"):
        rushlight.verify(model, other, [(tokens,)])


@pytest.mark.parametrize("dtypes", NARROW, ids="-".join)
def test_a_tied_output_layer_is_stored_once_in_int8(dtypes):
    torch.manual_seed(0)
    module, tokens = Tied().eval(), torch.tensor([0, 1002, 77])
    model = compiled(module, tokens, dtypes)
    assert relative_error(model(tokens), module(tokens)) < 0.02
    assert model.report.weight_bytes < 1.3 * 1003 * 130


@pytest.mark.parametrize("dtypes", NARROW[:2], ids="-".join)
def test_threads_give_the_same_bits(dtypes):
    module, x = nn.Linear(512, 520).eval(), torch.randn(33, 512)
    assert torch.equal(*(compiled(module, x, dtypes, threads=n)(x) for n in (1, 3)))


def test_a_large_input_with_small_weights_survives():
    torch.manual_seed(0)
    module, x = nn.Linear(64, 64, bias=False).eval(), torch.randn(8, 64)
    module.weight.data[:, 3] /= 25
    x[:, 3] *= 200
    model = compiled(module, x, NARROW[0])
    assert model.report.weight_bytes < 64 * 64 * 6 / 8
    assert relative_error(model(x), module(x)) < 0.3


@pytest.mark.parametrize("factor", [0, 1e-12, 1e12])
def test_weights_of_any_size_keep_their_precision(factor):
    torch.manual_seed(0)
    module, x = nn.Linear(64, 64, bias=False).eval(), torch.randn(2, 64)
    module.weight.data[:32] *= factor
    got, expected = compiled(module, x, NARROW[0])(x), module(x)
    for mine, theirs in zip(got.chunk(2, 1), expected.chunk(2, 1), strict=True):
        assert (mine - theirs).double().norm() <= 0.12 * theirs.double().norm()


def test_an_outlier_or_a_nan_spoils_only_its_own_block_or_row():
    torch.manual_seed(0)
    module, x = nn.Linear(64, 64).eval(), torch.randn(5, 64)
    module.weight.data[:, :32] = 0
    x[0, 5], x[1], x[3, 40], x[4, 41] = 1e6, 0, torch.nan, torch.inf
    got = compiled(module, x, NARROW[2])(x)
    assert relative_error(got[:3], module(x)[:3]) < 0.01
    assert not got[3:].isfinite().any()


@pytest.mark.parametrize("dtypes", [("float32", "int8"), ("float16", "int8"), ("int8", "int4")])
def test_activations_that_cannot_be_narrowed_are_refused(dtypes):
    with pytest.raises(RushlightError, match="activation_dtype"):
        compiled(nn.Linear(64, 64).eval(), torch.ones(64), dtypes)
