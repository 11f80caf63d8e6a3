"""What long attention costs, in memory and in the report."""

import pytest
import torch
from torch import nn

from tests.harness import agrees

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
