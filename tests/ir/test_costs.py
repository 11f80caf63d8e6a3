"""Masks, shifted state and padding take no memory that they do not need."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rushlight
from tests.corpus.cases import Stateful
from tests.frontend.harness import Function
from tests.harness import agrees, close


def attend(x, keys=None, **options):
    keys = x if keys is None else keys
    return F.scaled_dot_product_attention(x, keys, keys, **options)


def band(length):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(-9)


MASKED = {
    "causal": lambda x: attend(x, is_causal=True),
    "more keys than queries": lambda x: attend(x[:, :, :200], x, is_causal=True),
    "shared heads": lambda x: attend(x, x[:, :1], is_causal=True, enable_gqa=True),
    "sliding window": lambda x: attend(x, attn_mask=band(256)),
    "written out": lambda x: (
        (x @ x.mT + torch.full((256, 256), -torch.inf).triu(1)).softmax(-1) @ x
    ),
}


@pytest.mark.parametrize("target", ["host", "tosa"])
@pytest.mark.parametrize("name", MASKED)
def test_a_causal_mask_is_not_stored_whole(name, target):
    model = agrees(Function(MASKED[name]), [(torch.randn(2, 2, 256, 4),)], target=target)
    assert model.report.weight_bytes < 256 * 256 // 8


def rolled(history, x):
    moved = history.T.roll(-1, 0)
    moved[-1] = x[0]
    return moved.T


SHIFTS = {
    "a transposed frame": lambda h, x: torch.cat([h, x.T], 1)[:, 1:],
    "transposed state": lambda h, x: torch.cat([x, h.T[:-1]]).T,
    "an added axis": lambda h, x: torch.cat([h[None], x[..., None]], 2)[0, :, 1:],
    "a split axis": lambda h, x: torch.cat([h.view(2, 4, 500), x.view(2, 4, 1)], 2)[
        ..., 1:
    ].reshape(8, 500),
    "flat state": lambda h, x: torch.cat([h.flatten()[500:], x[0, :1].expand(500)]).view(8, 500),
    "padding": lambda h, x: F.pad(h[:, 1:], (0, 1), value=2.0),
    "a transposed roll": rolled,
}


class Shifting(Stateful):
    def forward(self, x):
        oldest = self.history[:, 0] + x[0]
        self.history.copy_(self.shift(self.history, x))
        return oldest


@pytest.mark.parametrize("name", SHIFTS)
def test_state_that_shifts_behind_views_is_a_ring(name):
    module = Shifting(history=torch.randn(8, 500))
    module.shift = SHIFTS[name]
    model = agrees(module, [(torch.randn(1, 8),) for _ in range(3)])
    assert model.manifest.states[0].format.ring
    assert model.report.scratch_bytes < 500


def test_views_that_shuffle_the_kept_part_make_no_ring():
    module = Shifting(history=torch.randn(8, 500))
    module.shift = lambda h, x: torch.cat(
        [h.view(2, 4, 500).transpose(0, 1).reshape(8, 500), x.T], 1
    )[:, 1:]
    model = agrees(module, [(torch.randn(1, 8),) for _ in range(3)])
    assert not model.manifest.states[0].format.ring


def test_one_shifted_value_can_go_to_two_buffers():
    class Twice(Stateful):
        def forward(self, x):
            joined = torch.cat([self.h[8:], self.g[:8]])
            self.g.copy_(joined)
            self.h.copy_(joined)
            return joined + x

    agrees(Twice(h=torch.randn(16, 8), g=torch.randn(16, 8)), [(torch.randn(8),)] * 3)


PADDINGS = {
    "zeros": lambda x: F.pad(x, (0, 1, 0, 1)),
    "channels last": lambda x: F.pad(x.permute(0, 2, 3, 1), (0, 0, 2, 1, 1, 0)).permute(0, 3, 1, 2),
    "without the batch": lambda x: F.pad(x[0], (4, 0, 0, 3))[None],
    "concatenated": lambda x: torch.cat([x.new_zeros(1, 16, 2, 24), x], 2),
}


def padded_network(padding):
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), Function(padding)]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 3, 2, groups=16), nn.Conv2d(16, 2, 1)).eval()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", PADDINGS)
def test_zero_padding_joins_its_convolution(name, int8):
    module, x = padded_network(PADDINGS[name]), torch.randn(1, 16, 24, 24)
    source = rushlight.quantize(module, [(x,)]) if int8 else module
    in_c, in_tosa = (rushlight.compile(source, (x,), target=each) for each in ("c", "tosa"))
    for model in (in_c, in_tosa):
        close(model(x), module(x), atol=0.02 if int8 else 1e-5)
    assert not {"PAD", "CONCAT"} & dict(in_tosa.report.graphs[0].operators).keys()
    padded = 16 * 24 * 24 * (1 if int8 else 4)
    assert max(tensor.bytes for tensor in in_c.report.arena) <= padded


def test_padding_of_a_float_input_joins_an_int8_convolution():
    torch.manual_seed(0)
    module = nn.Sequential(Function(PADDINGS["zeros"]), nn.Conv2d(16, 32, 3)).eval()
    x = torch.randn(1, 16, 24, 24)
    model = rushlight.compile(rushlight.quantize(module, [(x,)]), target="tosa")
    close(model(x), module(x), atol=0.05)
    operators = dict(model.report.graphs[0].operators)
    assert "RESCALE" in operators and "PAD" not in operators


@pytest.mark.parametrize("value", [0.0, 1.0, -torch.inf])
def test_padding_joins_only_a_window_that_would_ignore_it(value):
    def windows(x):
        padded = F.pad(x, (1, 2, 3, 0), value=value)
        return (
            F.max_pool2d(padded, 2),
            F.avg_pool2d(padded, 2),
            F.conv2d(padded, x.new_ones(1, 2, 2, 2)),
        )

    agrees(Function(windows), [(torch.randn(1, 2, 5, 5),)])
