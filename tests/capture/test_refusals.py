"""What cannot be state is refused at the line that changes it, with advice that works."""

import collections
import functools
import itertools
import os
import random
import re
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from tests.capture.harness import compiles_like_eager, replay
from tests.corpus.cases import noise
from tests.corpus.python_state import Rows, holding
from tests.harness import build, close

X = torch.ones(3)
CASES = {}


def refused(message, **attributes):
    """Registers `forward(self, x, mended)`. Its line with the comment `# here` is to be blamed."""

    def register(forward):
        CASES[forward.__name__] = forward, message, attributes
        return forward

    return register


@refused(r"`self\.frames` grows.*collections\.deque", frames=list)
def list_that_grows(self, x, mended):
    if mended and not self.frames:
        self.frames = collections.deque([torch.zeros(3)] * 8, maxlen=8)
    self.frames.append(x)  # here
    return sum(self.frames)


@refused(r"`self\.keys` grows.*static cache", keys=lambda: torch.zeros(0, 3), at=int)
def tensor_that_grows(self, x, mended):
    if mended:
        self.rows = getattr(self, "rows", torch.zeros(8, 3))
        self.rows[self.at] = x
        self.at += 1
        return (self.rows * (torch.arange(8) < self.at)[:, None]).sum(0)
    self.keys = torch.cat([self.keys, x[None]])  # here
    return self.keys.sum(0)


@refused(r"`self\.at` changes.*\[: self\.at\].*mask them", rows=lambda: torch.ones(99, 3), at=int)
def counter_as_a_size(self, x, mended):
    self.at += 1  # here
    if mended:
        return x + (self.rows * (torch.arange(99) < self.at)[:, None]).sum(0)
    return x + self.rows[: self.at].sum(0)


@refused(r"`self\.at` changes.*str\(self\.at\).*only in arithmetic", at=int)
def counter_as_text(self, x, mended):
    self.at += 1  # here
    return x * (1 + (self.at > 9) if mended else len(str(self.at)))


@refused(r"`self\.at` changes.*self\.gains\[self\.at\]", gains=lambda: [0.5, 2.0, 3.0], at=int)
def counter_whose_error_the_model_catches(self, x, mended):
    self.at += 1  # here
    if mended:
        return x * torch.tensor([*self.gains, 1.0])[min(self.at, 3)]
    try:
        return x * self.gains[self.at]
    except Exception:
        return x * 1


@refused("generator of its own.*Leave out")
def own_generator(self, x, mended):
    options = {} if mended else {"generator": torch.Generator().manual_seed(0)}
    return x + torch.randn(3, **options) * 0  # here


@refused(r"`\.grad`.*attribute", weight=X.clone, total=int)
def gradient_as_state(self, x, mended):
    if mended:
        self.total = self.total + x
        return self.total
    self.weight.grad = x * 1 if self.weight.grad is None else self.weight.grad + x  # here
    return self.weight.grad


@refused(r"`self\.array` changes.*in a tensor", array=lambda: np.zeros(3), held=X.clone)
def array_that_changes(self, x, mended):
    if mended:
        return x * self.held.add_(1)[0]
    self.array[0] += 1  # here
    return x * float(self.array[0])


@refused(r"NumPy array.*attribute", array=lambda: np.zeros(3, np.float32), held=X.clone)
def array_written_through_torch(self, x, mended):
    total = self.held if mended else torch.from_numpy(self.array)
    return total.add_(x) * 1  # here


@refused("memoising cache.*attribute", get=lambda: functools.cache(torch.zeros), held=X.clone)
def memoised_tensor_that_is_written(self, x, mended):
    total = self.held if mended else self.get(3)
    return total.add_(x) * 1  # here


@refused(r"`self\.ticks` is an iterator.*self\.step \+= 1", ticks=itertools.count, step=int)
def iterator(self, x, mended):
    if mended:
        self.step += 1
        return x * torch.arange(9)[self.step]
    return x * next(self.ticks)  # here


def running_sum():
    def sums(total=0):
        while True:
            total = total + (yield total)

    next(generator := sums())
    return generator


@refused(r"`self\.sums` is an iterator", sums=running_sum, total=int)
def coroutine(self, x, mended):
    self.total = self.total + x if mended else self.sums.send(x)  # here
    return self.total


@refused("outside PyTorch.*torch.rand")
def python_random(self, x, mended):
    is_rare = torch.rand(()) < 0 if mended else random.random() < 1e-9  # here
    return x * is_rare


@refused("outside PyTorch.*torch.rand")
def numpy_random(self, x, mended):
    jitter = torch.randn(()) * 0 if mended else np.random.randn()  # here
    return x + jitter


@refused("outside PyTorch", rng=lambda: np.random.default_rng(0))
def numpy_generator(self, x, mended):
    return x + (torch.randn(3) * 0 if mended else torch.tensor(self.rng.normal(size=3)))  # here


@refused("set PyTorch's seed.*buffer", fixed=lambda: torch.randn(3))
def seed_set_by_the_call(self, x, mended):
    if mended:
        return x + self.fixed
    torch.manual_seed(1)
    return x + torch.randn(3)  # here


@refused("two calls from the same state differ.*as an input")
def clock(self, x, mended):
    return x * (x[0] if mended else time.perf_counter())  # here


@refused("two calls from the same state differ")
def entropy(self, x, mended):
    return x * (x[0] if mended else int.from_bytes(os.urandom(4)))  # here


@refused(r"torch\.where for an `if`", total=X.clone)
def branch_on_an_input(self, x, mended):
    self.total.add_(x)
    if mended:
        return torch.where(self.total.sum() > 0, x, -x)
    return x if self.total.sum() > 0 else -x  # here


@refused(r"`self\.part` is written.*`self\.whole`.*\.clone\(\)", part=X.clone, whole=X.clone)
def views_kept_of_one_tensor(self, x, mended):
    y = self.part.add_(1) + self.whole  # here
    both = torch.cat([x, y])
    self.part, self.whole = both[:3].clone() if mended else both[:3], both[1:4]
    return y


@refused(r"`self\.h` or to a copy.*\.contiguous\(\)", h=lambda: torch.zeros(3, 3))
def write_that_depends_on_strides(self, x, mended):
    self.h.reshape(-1)[:3] = x  # here
    self.h = (self.h + 1).t().contiguous() if mended else (self.h + 1).t()
    return self.h[0] * 1


@refused(r"return None and others float32\[3\].*zeros", last=lambda: None)
def nothing_from_the_first_call(self, x, mended):
    last, self.last = self.last, x
    if last is None:
        return torch.zeros(3) if mended else None
    return last - x  # here


@refused("outgrows 64 bits.*float that each call updates", n=lambda: 0, scale=lambda: 1.0)
def power_of_a_counter(self, x, mended):
    self.n, self.scale = self.n + 1, self.scale * -5.0
    return x * (self.scale if mended else int((-5.0) ** self.n))  # here


def recipe(name, mended):
    forward, _, attributes = CASES[name]
    random.seed(0)
    np.random.seed(0)
    held = {key: make() for key, make in attributes.items()}
    return holding(lambda self, x: forward(self, x, mended), **held), noise(3)


@pytest.mark.parametrize("name", CASES)
def test_refusal_names_the_line_and_leaves_the_model_as_it_was(name):
    _, message, _ = CASES[name]
    module, calls = build(lambda: recipe(name, False))
    with pytest.raises(RushlightError) as caught:
        rushlight.compile(module, calls[0], seed=0)
    assert re.match(rf"test_refusals\.py:\d+ in {name}: .*\n.*# here\n", str(caught.value))
    caught.match(f"(?s){message}")
    results = [module(*call) for call in calls]
    assert type(results[-1]) is torch.Tensor
    if name not in ("clock", "entropy"):
        fresh, _ = build(lambda: recipe(name, False))
        close(results, [fresh(*call) for call in calls])


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_compiles(name):
    module, calls = build(lambda: recipe(name, True))
    close(replay(rushlight.compile(module, calls[0], seed=0), calls), replay(module, calls))


@pytest.mark.parametrize("mend", [None, "copy_", "copy"])
def test_assignment_into_an_argument(mend):
    def forward(self, x, state):
        if mend == "copy_":
            return state["h"].copy_(state["h"] + x) * 2
        state = dict(state) if mend else state
        state["h"] = state["h"] + x
        return state

    def case():
        return holding(forward), [(torch.randn(3), {"h": torch.ones(3)}) for _ in range(2)]

    if mend:
        compiles_like_eager(case)
    else:
        with pytest.raises(RushlightError, match=r'(?s)`state` belongs.*state\["h"\] = .*copy_'):
            compiles_like_eager(case)


def test_an_object_as_an_argument_is_bound_instead():
    module = holding(lambda self, x, cache: cache.add(x))
    with pytest.raises(RushlightError, match=r"is a Rows.*functools\.partial"):
        rushlight.compile(module, (torch.ones(2), Rows()))
    compiles_like_eager(lambda: (functools.partial(module.forward, cache=Rows()), noise(2)))


def test_an_error_of_the_model_is_an_error_of_the_call():
    def forward(self, x):
        if self.at >= 3:
            raise ValueError(f"full at {self.at}")
        self.at += 1
        return self.total.add_(x) * 1

    model = rushlight.compile(holding(forward, at=0, total=torch.zeros(3)), (X,))
    model.run([(X,)] * 3)
    with pytest.raises(RushlightError, match=r"(?s)in forward.*ValueError: full.*as it was"):
        model(X)
    assert model.state_dict()["total"].tolist() == [3] * 3


def test_a_slice_beyond_the_cache_is_an_error_with_the_state_intact():
    def forward(self, x):
        self.cache[self.at : self.at + 3] = x
        self.at += 3
        return self.cache.sum()

    model = rushlight.compile(holding(forward, at=0, cache=torch.zeros(10)), (X,))
    assert model.run([(X,)] * 3) == [3, 6, 9]
    with pytest.raises(RushlightError, match="state is as it was"):
        model(X)


def test_an_integer_that_outgrows_int64_is_an_error():
    def forward(self, x):
        self.a, self.b = self.b, self.a + self.b
        return x * (self.a % 7)

    model, module = (make(holding(forward, a=1, b=2)) for make in (compiled, lambda m: m))
    close(model.run([(X,)] * 85), [module(X) for _ in range(85)])
    with pytest.raises(RushlightError, match="outgrown its 64 bits"):
        model.run([(X,)] * 10)


def test_a_branch_on_a_halved_length_is_refused_and_the_advice_works():
    def plain(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.halve(x),))

    def mended(self, x):
        arms = lambda y: y.sin().flatten(), lambda y: y.cos().flatten()
        return torch.cond(x.sum() > 0, *arms, (y := self.halve(x),)).view(y.shape)

    halve, x = nn.Conv1d(2, 2, 2, stride=2).requires_grad_(False), torch.randn(1, 2, 8)
    shapes = ({2: torch.export.Dim("n", min=4, max=20)},)
    with pytest.raises(RushlightError, match=r"(?s)in plain: .*strides.*\.flatten\(\)"):
        rushlight.compile(holding(plain, halve=halve), (x,), dynamic_shapes=shapes)
    module, calls = holding(mended, halve=halve), [(x,), (-x[..., :5].contiguous(),)]
    model = rushlight.compile(module, (x,), dynamic_shapes=shapes)
    close(replay(model, calls), replay(module, calls))


def compiled(module, **options):
    return rushlight.compile(module, (X,), **options)


def test_an_object_that_a_memoised_function_keeps():
    @functools.cache
    def kept():
        return types.SimpleNamespace(calls=0, ones=torch.ones(3))

    def forward(self, x):
        kept().calls += 1
        return x * kept().ones if kept().calls < 10 else -x

    with pytest.raises(RushlightError, match=r"(?s)in kept: calls change.*attribute"):
        compiled(holding(forward))
    assert (kept().calls, type(kept().ones)) == (0, torch.Tensor)


def test_many_tests_of_counters_are_refused_and_the_advice_works():
    def model(wrap):
        def forward(self, x):
            for number, length in enumerate((37, 41, 43, 47, 53)):
                self.heads[number] = wrap(self.heads[number] + 1, length)
            return x * sum(self.heads)

        return holding(forward, heads=[0] * 5), noise(3, calls=12)

    with pytest.raises(RushlightError, match=r"(?s)too many times.*% length"):
        compiles_like_eager(lambda: model(lambda at, length: 0 if at == length else at))
    compiles_like_eager(lambda: model(lambda at, length: at % length))


def test_tosa_refuses_a_python_float_by_name():
    def forward(self, x):
        self.time += 0.1
        return x * self.time

    with pytest.raises(RushlightError, match=r"(?s)in forward.*needs float64"):
        compiled(holding(forward, time=0.0), target="tosa")


def test_a_deep_chain_of_objects_compiles():
    chain = None
    for _ in range(5000):
        chain = types.SimpleNamespace(next=chain)
    compiles_like_eager(lambda: (holding(lambda self, x: x + 1, chain=chain), noise(3, calls=1)))


def test_a_sparse_buffer_is_refused_only_if_it_is_used():
    buffers = {"sparse": torch.eye(3).to_sparse()}
    assert rushlight.compile(holding(lambda self, x: x + 1, buffers), (X,))(X).tolist() == [2] * 3
    with pytest.raises(RushlightError, match=r"test_refusals\.py:\d+"):
        rushlight.compile(holding(lambda self, x: self.sparse @ x[:, None], buffers), (X,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(2), "Call the module once"),
        (lambda: torch.jit.script(nn.Linear(3, 2)), "TorchScript"),
    ],
)
def test_lazy_and_scripted_layers(make, message):
    module = nn.Sequential(make())
    with pytest.raises(RushlightError, match=message):
        rushlight.compile(module, (X,))
    assert type(module(X)) is torch.Tensor


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, nn.ReLU()), "must be a torch.nn.Module"),
        ((nn.ReLU, X), "must be a torch.nn.Module"),
        ((nn.Bilinear(3, 3, 1), X, X), "third argument is for keywords"),
        (({"step": (nn.ReLU(),)},), "'step' is a tuple of 1"),
        (({"step": (X, nn.ReLU())},), "must be a torch.nn.Module"),
    ],
)
def test_arguments_in_the_wrong_place(arguments, message):
    with pytest.raises(RushlightError, match=message):
        rushlight.compile(*arguments)
