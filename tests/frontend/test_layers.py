"""Layers and loops reach the IR in the forms that back ends make fast."""

import pytest
import torch
from torch import nn

from rushlight.ir import kinds
from rushlight.tosa.expansion import expand
from tests.corpus.cases import CASES, noise
from tests.frontend.harness import Function, assert_evaluates_like_eager, kinds_in, lowered


@pytest.mark.parametrize(
    ("layer", "shape", "loops"),
    [
        (nn.GRU(3, 4, 2, bidirectional=True, batch_first=True), (2, 5, 3), 4),
        (nn.GRU(3, 4, bias=False), (5, 3), 1),
        (nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True, dropout=0.5), (5, 2, 3), 4),
        (nn.LSTM(3, 4, bias=False, proj_size=3), (5, 3), 1),
        (nn.LSTM(3, 4), (1, 1, 3), 0),
        (nn.RNN(3, 4, 2, nonlinearity="relu"), (5, 2, 3), 2),
        (nn.RNN(3, 4, bidirectional=True), (5, 2, 3), 2),
        (nn.RNNCell(3, 4), (3,), 0),
        (nn.GRUCell(3, 4, bias=False), (2, 3), 0),
        (nn.LSTMCell(3, 4), (3,), 0),
    ],
    ids=str,
)
def test_each_direction_of_a_recurrent_layer_is_one_loop(layer, shape, loops):
    program = assert_evaluates_like_eager(layer.eval(), noise(*shape, calls=1))
    assert kinds_in(program).count(kinds.While) == loops


def test_a_cache_write_is_one_scatter_straight_on_the_state():
    module, calls = CASES["kv_cache_attention"]()
    (method,) = lowered(module, *calls[0]).methods
    for state in method.states:
        written = method.next_values[state]
        assert (written.kind, written.operands[0]) == (kinds.Scatter(2, unique=True), state)
    assert method.outputs[0].kind == kinds.Attention(0.5)


def test_batch_norm_is_a_product_and_a_sum_with_constants():
    norm = nn.BatchNorm1d(3).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    (method,) = assert_evaluates_like_eager(norm, noise(2, 3, 4, calls=1)).methods
    assert [op.kind.function for op in method.body.operations] == ["multiply", "add"]
    assert all(op.operands[1].data is not None for op in method.body.operations)


def test_a_transposed_convolution_is_one_convolution_with_no_inserted_zeros():
    (method,) = lowered(nn.ConvTranspose1d(2, 3, 8, stride=4), torch.ones(1, 2, 50)).methods
    (product,) = (op for op in method.body.walk() if isinstance(op.kind, kinds.Convolution))
    assert [operand.shape for operand in product.operands] == [(1, 50, 2), (2, 2, 12)]


@pytest.mark.parametrize("length", [4096, 4099])
def test_an_fft_in_tosa_costs_far_less_than_the_square_of_its_length(length):
    module = Function(lambda x: torch.fft.rfft(x, norm="ortho").abs())
    (method,) = assert_evaluates_like_eager(module, noise(length, calls=1)).methods
    products = [op for op in expand(method.body).walk() if isinstance(op.kind, kinds.MatMul)]
    assert sum(op.result.size * op.operands[0].shape[-1] for op in products) < length**2 / 1.5
    assert max(op.operands[1].size for op in products) <= 32 * 32


def test_a_loop_may_carry_python_integers_and_complex_tensors():
    def function(x):
        def step(n, z):
            return n + 1, z * z / (n + 1)

        n, z = torch.while_loop(lambda n, z: n < 3, step, (0, torch.complex(x, x.flip(0))))
        return torch.view_as_real(z) + n

    assert_evaluates_like_eager(Function(function), noise(3, calls=2))


@pytest.mark.parametrize(
    "layer",
    [
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.utils.parametrizations.weight_norm(
            nn.Conv1d(5, 4, 3, padding=2, padding_mode="circular")
        ),
        nn.InstanceNorm1d(5, affine=True, track_running_stats=True),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_stock_layers_match_eager(layer):
    assert_evaluates_like_eager(layer.eval(), noise(2, 5, 8, calls=1))
