"""Long sums of values with a large offset are about as accurate as PyTorch's."""

import functools

import pytest
import torch
from torch.nn import functional as F

import rushlight
from tests.harness import agrees
from tests.tools import use_target

ULP = 2.0**-23


def attention(queries):
    def attend(x):
        keys = torch.zeros_like(x)
        return F.scaled_dot_product_attention(keys[:, :, :queries], keys, x)

    return attend


# Each has a function, the shape of its input, and the relative error that it may have, in ULP.
# Equal terms round the same way at each step, so they are the worst case.
SUMS = {
    "sum": (torch.sum, (100_003,), 4),
    "sum of a short row": (torch.sum, (1000,), 4),
    "sum down columns": (lambda x: x.sum(0), (4001, 11), 4),
    "sum over two axes": (lambda x: x.sum((0, 2)), (300, 3, 70), 4),
    "sum of a concatenation": (lambda x: torch.cat([x, 2 * x[5:]]).sum(), (3000,), 4),
    "mean": (lambda x: x.mean((2, 3)), (1, 3, 112, 112), 4),
    "average pool": (lambda x: F.avg_pool2d(x, 56), (1, 9, 56, 56), 4),
    "norm": (torch.linalg.vector_norm, (16_000,), 4),
    "softmax": (lambda x: (x.floor() % 2).softmax(0), (32_000,), 6),
    "dot product": (lambda x: x @ x.flip(0), (16_000,), 32),
    "cumsum": (lambda x: x.cumsum(0), (480_000,), 1),
    "cumsum down columns": (lambda x: x.cumsum(0), (4000, 11), 1),
    "cumsum of a concatenation": (lambda x: torch.cat([x, x], 1).cumsum(1), (2, 999), 1),
    "linear layer": (lambda x: x @ torch.full((16_000, 9), 0.7, dtype=x.dtype), (1, 16_000), 32),
    "matrix product": (lambda x: x[:, :7].T @ x, (9000, 20), 32),
    "convolution": (lambda x: F.conv2d(x, x.new_ones(2, 512, 3, 3)), (1, 512, 4, 4), 32),
    "attention": (attention(1), (1, 1, 8192, 8), 16),
    "attention of many queries": (attention(16), (1, 1, 8192, 8), 16),
}


class Apply(torch.nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, *inputs):
        return [function(x) for function, x in zip(self.functions, inputs, strict=True)]


@functools.cache
def errors(target):
    """The worst error of each sum, over a constant signal and a noisy one."""
    torch.manual_seed(0)
    module = Apply(*(function for function, _, _ in SUMS.values()))
    calls = [
        tuple(1013.3 + noise * torch.randn(shape) for _, shape, _ in SUMS.values())
        for noise in (0, 1)
    ]
    worst = dict.fromkeys(SUMS, 0.0)
    model = rushlight.compile(module, calls[0], target=target)
    for call, results in zip(calls, model.run(calls), strict=True):
        exact = module(*(x.double() for x in call))
        for name, mine, theirs in zip(SUMS, results, exact, strict=True):
            worst[name] = max(worst[name], float((mine / theirs - 1).abs().max()) / ULP)
    return worst


@pytest.mark.parametrize("target", ["host", "c", "cortex-m55"])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_is_accurate(name, target, monkeypatch):
    assert errors(use_target(target, monkeypatch))[name] <= SUMS[name][2]


@pytest.mark.parametrize("target", ["host", "c"])
def test_a_long_running_product_is_accurate(target):
    x = torch.full((16_000,), 1 + 3 * ULP)
    (got,) = rushlight.compile(Apply(lambda x: x.cumprod(0)), (x,), target=target)(x)
    torch.testing.assert_close(got, x.cumprod(0), rtol=ULP, atol=0)


@pytest.mark.parametrize("target", ["host", "c"])
def test_running_totals_keep_infinities_and_small_terms(target):
    x = torch.ones(6, 100)
    x[:, 40] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e36, 0, 1e9])
    x[:, 70] = torch.tensor([-torch.inf, 2, 2, 1e-36, torch.inf, -1e9])
    x[3, 70:] = 1e-3
    agrees(Apply(lambda x: x.cumsum(1), lambda x: x.cumprod(1)), [(x, x.clone())], target=target)


def test_the_phase_of_an_oscillator_does_not_drift_and_takes_no_doubles(monkeypatch):
    hertz = torch.full((16_000,), 440.0)
    phase = Apply(lambda hertz: (hertz * (2 * torch.pi / 16_000)).cumsum(0))
    model = rushlight.compile(phase, (hertz,), target=use_target("cortex-m4", monkeypatch))
    torch.testing.assert_close(model(hertz)[0].sin(), phase(hertz)[0].sin(), rtol=0, atol=3e-4)
    assert not [name for name, _ in model.report.image.function_bytes if "aeabi_d" in name]
