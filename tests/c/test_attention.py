"""What long attention costs, and attention over a cache of int8."""

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight.ir import kinds
from rushlight.ir.types import BOOL, FLOAT32, INT8, TensorType
from tests.harness import agrees, agrees_with_evaluator, single_method
from tests.tools import use_target

LENGTH, DEPTH = 300, 16


class Fused(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=self.causal)


class WrittenOut(Fused):
    def forward(self, x):
        scores = x @ x.transpose(-1, -2) / DEPTH**0.5
        if self.causal:
            later = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
            scores = scores.masked_fill(later, -torch.inf)
        return scores.softmax(-1) @ x


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", [Fused, WrittenOut])
def test_it_holds_no_matrix_of_scores_and_counts_the_slots_that_are_seen(kind, causal):
    report = agrees(kind(causal), [(torch.randn(1, 2, LENGTH, DEPTH),)]).report
    seen = LENGTH * (LENGTH + 1) // 2 if causal else LENGTH**2
    assert report.scratch_bytes < LENGTH**2
    assert sum(kernel.multiply_adds for kernel in report.kernels) == 2 * seen * 2 * DEPTH


def test_many_queries_read_heads_that_were_interleaved():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(3 * DEPTH, 3, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x.flip(1), need_weights=False)[0]

    agrees(Encoder(), [(torch.randn(1, LENGTH, 3 * DEPTH),)])


@pytest.mark.parametrize("target", ["host", "c", "neon", "cortex-m55", "avx512"])
def test_keys_and_values_may_each_be_codes(target, monkeypatch):
    rng, arrays = np.random.default_rng(0), []
    for key_type, value_type, depth in ((INT8, INT8, 19), (INT8, FLOAT32, 32), (FLOAT32, INT8, 70)):
        seen = rng.random((1, 4, 3, 90)) < 0.6
        seen[0, 1, 2] = False
        slots = (
            rng.integers(-128, 128, (1, 2, 90, depth)).astype(t) for t in (key_type, value_type)
        )
        arrays += [rng.standard_normal((1, 4, 3, depth), FLOAT32), *slots, seen.astype(BOOL)]

    def body(b, *given):
        return [b.emit(kinds.Attention(0.002, -7), *given[n : n + 4]) for n in (0, 4, 8)]

    program = single_method([TensorType(x.dtype, x.shape) for x in arrays], body)
    agrees_with_evaluator(program, [arrays], use_target(target, monkeypatch), atol=2e-4)


class Cached(nn.Module):
    def __init__(self, slots):
        super().__init__()
        self.project = nn.Linear(DEPTH, 3 * DEPTH)
        self.register_buffer("keys", torch.zeros(1, 1, slots, DEPTH))
        self.register_buffer("values", torch.zeros(1, 1, slots, DEPTH))

    def forward(self, x, position):
        query, key, value = self.project(x).chunk(3, -1)
        self.keys[:, :, position], self.values[:, :, position] = key, value
        seen = torch.arange(self.keys.shape[2]) <= position
        return nn.functional.scaled_dot_product_attention(query, self.keys, self.values, seen[None])


def test_the_empty_slots_of_an_int8_cache_are_not_read(monkeypatch):
    calls = [(torch.randn(1, 1, 1, DEPTH), torch.tensor([n])) for n in range(8)]
    target, costs = use_target("cortex-m4", monkeypatch), []
    for slots in (64, 1064):
        torch.manual_seed(0)
        module = Cached(slots).eval()
        model = rushlight.compile(rushlight.quantize(module, calls), target=target)
        rushlight.verify(model, module, calls)
        assert model.report.state_bytes < 2.1 * slots * DEPTH
        costs.append(model.benchmark(calls).instructions)
    assert (costs[1] - costs[0]) / 1000 < DEPTH  # less than one for each element of a key


def test_written_out_it_gives_nan_where_every_score_is_minus_infinity():
    class Plain(nn.Module):
        def forward(self, query, keys):
            return (query @ keys.T).softmax(-1) @ keys

    query, keys = torch.randn(LENGTH, DEPTH), torch.rand(LENGTH, DEPTH) + 0.1
    query[5, 0] = -torch.inf
    assert agrees(Plain(), [(query, keys)]).report.scratch_bytes < LENGTH**2


@pytest.mark.parametrize("bias", [False, True])
def test_layers_around_a_softmax_keep_their_narrow_weights(bias):
    module = nn.Sequential(nn.Linear(64, 1024, bias), nn.Softmax(-1), nn.Linear(1024, 64, bias))
    model = rushlight.compile(module.eval(), (torch.randn(64, 64),), weight_dtype="int8")
    assert model.report.weight_bytes < 1.2 * 2 * 64 * 1024
