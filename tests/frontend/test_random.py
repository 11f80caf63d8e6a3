"""Random operators follow PyTorch's distributions, from a generator that is part of the state."""

import math

import numpy as np
import pytest
import torch
from torch import distributions
from torch._higher_order_ops.map import map as map_rows
from torch.nn import functional as F

import rushlight
from rushlight.frontend.random_numbers import threefry
from rushlight.ir.builder import Builder
from rushlight.ir.types import INT32
from tests.frontend.harness import Function
from tests.tools import use_target

SIZE, CALLS = 2000, 10
X = torch.zeros(SIZE)
WEIGHTS = torch.tensor([0.0, 1.0, 0.0, 3.0, 6.0, 0.0])


def drawing(function, x=X, seed=0, **options):
    return rushlight.compile(Function(function), (x,), seed=seed, **options)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_answers_that_its_authors_publish(key, counter, expected):
    b = Builder()
    key, counter = ([b.constant(np.uint32(n).view(INT32)) for n in pair] for pair in (key, counter))
    assert tuple(int(word.data) % 2**32 for word in threefry(b, key, counter)) == expected


DRAWS = {
    "rand": lambda x: torch.rand(SIZE),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 3),
    "randn": lambda x: torch.randn(SIZE),
    "randn_like": torch.randn_like,
    "normal": lambda x: torch.normal(x + 1, 2.0) + torch.normal(1.0, x + 2),
    "normal_": lambda x: x.clone().normal_(3, 0.5),
    "normal with a size": lambda x: torch.normal(2.0, 3.0, (SIZE,)),
    "randint": lambda x: torch.randint(-3, 4, (SIZE,)),
    "wide randint": lambda x: torch.randint(3 * 2**40, (SIZE,)),
    "randint_like": lambda x: torch.randint_like(x, 2, 9) + torch.randint_like(x, 3),
    "random_": lambda x: x.long().random_(5) + x.to(torch.int8).random_(),
    "bernoulli": lambda x: torch.bernoulli(x + 0.3),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8) + x.clone().bernoulli_(x + 0.1),
    "multinomial": lambda x: torch.multinomial(WEIGHTS + x[0], SIZE, replacement=True),
    "multinomial of rows": lambda x: torch.multinomial(WEIGHTS + x[:, None], 1)[:, 0],
    "without replacement": lambda x: (
        torch.multinomial(WEIGHTS + x[:, None], 2) @ torch.tensor([6, 1])
    ),
    "exponential_": lambda x: x.clone().exponential_(2),
    "gumbel_softmax": lambda x: F.gumbel_softmax(WEIGHTS.sqrt() + x[:, None]).argmax(-1),
    "dropout": lambda x: F.dropout(x + 1, 0.25, training=True),
    "randperm": lambda x: (torch.randperm(SIZE) - torch.arange(SIZE)).abs(),
    "Normal": lambda x: distributions.Normal(x, x + 2).sample(),
    "Categorical": lambda x: distributions.Categorical(WEIGHTS + x[:, None]).sample(),
    "two draws": lambda x: torch.rand(SIZE) - torch.rand(SIZE),
    "neighbours": lambda x: torch.rand(2 * SIZE).view(SIZE, 2).prod(1),
}


def assert_same_distribution(ours, theirs):
    """The Kolmogorov-Smirnov test, which samples of one distribution fail once in 100,000."""
    ours, theirs = (np.sort(np.ravel(each)) for each in (ours, theirs))
    points = np.concatenate([ours, theirs])
    gap = np.abs(ours.searchsorted(points, "right") - theirs.searchsorted(points, "right")).max()
    assert gap / len(ours) < math.sqrt(math.log(2e5) / len(ours))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_pytorchs_distribution(name):
    torch.manual_seed(0)
    ours = torch.stack(drawing(DRAWS[name]).run([(X,)] * CALLS))
    theirs = torch.stack([DRAWS[name](X) for _ in range(CALLS)])
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert_same_distribution(ours, theirs)
    assert abs(np.corrcoef(ours[1:].ravel(), ours[:-1].ravel())[0, 1]) < 0.05 or name == "randperm"
    if len(theirs.unique()) < 10:
        assert torch.equal(ours.unique(), theirs.unique())


def test_each_trip_of_a_loop_draws_its_own():
    def walk(x):
        def step(trip, total):
            return trip + 1, total + map_rows(torch.randn_like, x.view(4, -1)).sum(0)

        start = torch.tensor(0), x[:500].clone()
        return torch.while_loop(lambda trip, _: trip < 4, step, start)[1]

    torch.manual_seed(0)
    assert_same_distribution(drawing(walk).run([(X,)] * CALLS), 4 * torch.randn(CALLS, 500))


def test_the_generator_is_state():
    model = drawing(torch.rand_like)
    first = model(X)
    saved, twin, second = model.state_dict(), model.clone(), model(X)
    assert torch.equal(twin(X), second) and not torch.equal(first, second)
    model.load_state_dict(saved)
    assert torch.equal(model(X), second)
    model.reset()
    assert torch.equal(model(X), first)
    assert not torch.equal(drawing(torch.rand_like, seed=2**32)(X), first)


def test_the_count_of_calls_carries_into_its_high_word():
    model = drawing(torch.rand_like)
    model.load_state_dict({"rushlight.random": np.array([0, 0, -1, 0])})
    model(X)
    assert model.state_dict()["rushlight.random"].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("target", ["c", "cortex-m4", "tosa"])
def test_every_target_draws_the_same(target, monkeypatch):
    def draw(x):
        return torch.rand_like(x), torch.randint(10, (5,))

    models = (drawing(draw, X[:5], target=t) for t in ("host", use_target(target, monkeypatch)))
    torch.testing.assert_close(*(model.run([(X[:5],)] * 2) for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.multinomial(x, 1)])
def test_bad_probabilities_are_an_error_as_in_pytorch(draw):
    with pytest.raises(rushlight.RushlightError, match="state is as it was"):
        drawing(draw, X[:3])(torch.tensor([0.5, -1.0, 0.5]))


def test_without_a_seed_it_is_refused_and_with_one_verify_is():
    with pytest.raises(rushlight.RushlightError, match=r"(?s)is random.*seed=0"):
        drawing(torch.rand_like, seed=None)
    with pytest.raises(rushlight.RushlightError, match="draws random numbers"):
        rushlight.verify(drawing(torch.rand_like), Function(torch.rand_like), [(X,)])
