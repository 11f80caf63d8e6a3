"""Norms and sums over long rows with a large offset are about as accurate as PyTorch's."""

import functools
import math

import pytest
import torch
from torch.nn import functional as F

import rushlight
from tests.frontend.harness import Function

ULP = 2.0**-23
OFFSET = 1013.3

NORMS = {
    "layer norm": (lambda x: F.layer_norm(x, [1000]), (2, 1000)),
    "long layer norm": (lambda x: F.layer_norm(x, [16_000]), (16_000,)),
    "layer norm over two axes": (lambda x: F.layer_norm(x, [40, 98]), (40, 98)),
    "group norm": (lambda x: F.group_norm(x, 2, eps=1e-8), (1, 40, 98)),
    "instance norm": (F.instance_norm, (1, 2, 70, 70)),
    "batch statistics": (lambda x: F.batch_norm(x, None, None, training=True), (30, 2, 50)),
    "variance": (lambda x: x.var(0), (3000, 3)),
    "deviation": (torch.std, (48_000,)),
}
SUMS = {
    "sum": (torch.sum, (100_003,)),
    "mean down columns": (lambda x: x.mean(0), (4001, 3)),
    "global average pool": (lambda x: F.adaptive_avg_pool2d(x, 1), (1, 3, 112, 112)),
    "adaptive average pool": (lambda x: F.adaptive_avg_pool1d(x, 3), (1, 2, 4000)),
    "vector norm": (torch.linalg.vector_norm, (16_000,)),
    "rms norm": (lambda x: F.rms_norm(x, [4096], eps=1e-6), (4096,)),
    "softmax": (lambda x: (x.floor() % 2).softmax(0), (32_000,)),
    "log softmax": (lambda x: (x.floor() % 2).log_softmax(0), (32_000,)),
    "dot product": (lambda x: x @ x, (16_000,)),
    "cumsum": (lambda x: x.cumsum(0), (16_000,)),
}
CASES = NORMS | SUMS


@functools.cache
def outcomes(target):
    """For each case, what is computed and what is exact, on a constant signal and a noisy one."""
    torch.manual_seed(0)
    module = Function(lambda *xs: [f(x) for (f, _), x in zip(CASES.values(), xs, strict=True)])
    calls = [
        tuple(OFFSET + noise * torch.randn(shape) for _, shape in CASES.values())
        for noise in (0, 1)
    ]
    model = rushlight.compile(module, calls[0], target=target)
    pairs = [zip(model(*call), module(*(x.double() for x in call)), strict=True) for call in calls]
    return dict(zip(CASES, zip(*pairs, strict=True), strict=True))


@pytest.mark.parametrize("target", ["host", "c", "tosa"])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_zero_for_a_constant_signal_and_loses_only_the_rounding_of_its_mean(name, target):
    (constant, _), (noisy, exact) = outcomes(target)[name]
    assert not constant.any()
    assert (noisy - exact).abs().max() < math.ulp(OFFSET) * 2**29 * 0.6  # of a float32


@pytest.mark.parametrize("target", ["host", "c", "tosa"])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, target):
    for computed, exact in outcomes(target)[name]:
        assert (computed / exact - 1).abs().max() < 8 * ULP


def test_an_outlier_in_first_place_costs_no_accuracy():
    x = torch.randn(4096)
    x[0] = 1e4
    norm = Function(lambda x: F.layer_norm(x, [4096]))
    got = rushlight.compile(norm, (x,))(x)
    torch.testing.assert_close(got, norm(x), rtol=1e-5, atol=2e-5)
