"""`verify` passes rounding that PyTorch itself suffers from, and catches small faults."""

import copy

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from tests.corpus import python_state
from tests.corpus.cases import noise
from tests.corpus.python_state import holding
from tests.harness import build


@pytest.fixture(scope="module")
def cancelling():
    """Large sums that nearly cancel, so that any two orders of adding give different answers."""
    torch.manual_seed(0)
    module, calls = nn.Linear(2048, 256), [(torch.randn(4, 2048) + 300,) for _ in range(2)]
    module.weight.data -= module.weight.data.mean(1, keepdim=True)
    return rushlight.compile(module, calls[0]), module, calls


def test_rounding_beyond_the_fixed_tolerance_passes_if_eager_has_as_much(cancelling):
    with pytest.raises(RushlightError, match="differs from PyTorch"):
        rushlight.verify(*cancelling, rtol=1e-4)
    assert rushlight.verify(*cancelling)["output"] > 1e-4


@pytest.mark.parametrize(
    "fault",
    [
        lambda module: module.bias.data[7].add_(0.01),
        lambda module: module.bias.data.add_(0.002),
        lambda module: module.weight.data[3, 5].add_(3e-5),
    ],
    ids=["one element", "every element", "one weight"],
)
def test_a_small_fault_is_caught_amid_that_rounding(cancelling, fault):
    model, module, calls = cancelling
    fault(other := copy.deepcopy(module))
    with pytest.raises(RushlightError, match=r"At call 0 .*output differs"):
        rushlight.verify(model, other, calls)


def test_a_fault_of_one_part_in_a_thousand_is_caught_in_an_ordinary_network():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8))
    model = rushlight.compile(module, (torch.ones(32),))
    for name, other in (("1", nn.GELU("tanh")), ("1", nn.Sequential(nn.GELU(), Scale()))):
        faulty = copy.deepcopy(module)
        faulty.add_module(name, other)
        with pytest.raises(RushlightError, match="output differs"):
            rushlight.verify(model, faulty, noise(32))


class Scale(nn.Module):
    def forward(self, x):
        return x * 1.001


def test_float64_excuses_nothing_when_it_takes_another_path():
    def forward(self, x):
        return x * self.gain * (1 if x.dtype is torch.float32 else 2)

    model = rushlight.compile(holding(forward, gain=1.0), (torch.ones(3),))
    with pytest.raises(RushlightError, match="output differs"):
        rushlight.verify(model, holding(forward, gain=1.01), noise(3))


@pytest.mark.parametrize(
    ("case", "fault", "name"),
    [
        (
            "helper_object",
            lambda module: module.cache.rows[8:10].add_(torch.tensor([[1], [-1]])),
            "cache.rows",
        ),
        ("every_fortieth_call", lambda module: setattr(module, "count", 1), "count"),
    ],
)
def test_state_that_differs_is_named_by_its_path(case, fault, name):
    module, calls = build(python_state.CASES[case])
    model = rushlight.compile(module, calls[0])
    fault(module)
    with pytest.raises(RushlightError, match=rf"At call 0 .*state {name} differs"):
        rushlight.verify(model, module, calls)


def test_the_imaginary_part_counts():
    x = torch.ones(2, dtype=torch.complex64) * 1j
    with pytest.raises(RushlightError, match="output differs"):
        rushlight.verify(rushlight.compile(nn.Identity(), (x,)), holding(lambda _, x: -x), [(x,)])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, module, calls: rushlight.verify(module, model, calls), "model first"),
        (lambda *given: rushlight.verify(*given, rtol=float("nan")), "zero or more"),
        (lambda model, module, calls: rushlight.verify(model, module, calls[0][0]), "a list"),
        (lambda model, module, calls: rushlight.verify(model, {"forward": module}, calls), "pair"),
    ],
)
def test_mistakes(cancelling, mistake, message):
    with pytest.raises(RushlightError, match=message):
        mistake(*cancelling)
