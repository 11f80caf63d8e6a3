"""A grouped product reads only the weights of the groups that have rows."""

import pytest
import torch
from torch import nn

import rushlight
from tests.corpus.python_state import holding
from tests.harness import close
from tests.tools import use_target


def experts(count):
    def forward(self, x, chosen):
        order = chosen.argsort()
        ends = torch.histc(chosen.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
        return torch.ops.transformers.grouped_mm_fallback(x[order], self.weights.mT, ends)

    pytest.importorskip("transformers.integrations.moe")
    return holding(forward, weights=nn.Parameter(torch.randn(count, 48, 64)))


def test_any_choice_of_experts_matches_eager():
    module, x = experts(5), torch.randn(3, 64)
    model = rushlight.compile(module, (x, torch.tensor([0, 0, 0])))
    for chosen in torch.tensor([[0, 0, 0], [4, 0, 2], [3, 3, 1], [4, 4, 4], [1, 9, 2]]):
        close(model(x, chosen), module(x, chosen).detach())


def test_the_cost_hardly_grows_with_the_number_of_experts(monkeypatch):
    call, target = (torch.randn(2, 64), torch.tensor([3, 1])), use_target("cortex-m4", monkeypatch)
    few, many = (rushlight.compile(experts(n), call, target=target) for n in (4, 32))
    assert many.benchmark([call]).instructions < 1.2 * few.benchmark([call]).instructions


def test_experts_are_layers_whose_weights_can_be_narrow():
    call = torch.randn(2, 64), torch.tensor([3, 1])
    report = rushlight.compile(experts(4), call, weight_dtype="int8").report
    assert report.weight_bytes < 1.2 * 4 * 48 * 64


@pytest.mark.parametrize("limits", [(-1, 1), (0, 0)])
def test_histogram(limits):
    module, x = holding(lambda self, x: torch.histc(x, 7, *limits)), torch.randn(100)
    model = rushlight.compile(module, (x,))
    for given in (x, x.round(), torch.ones(100)):
        close(model(given), module(given))
