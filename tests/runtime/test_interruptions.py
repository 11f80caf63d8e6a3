"""Ctrl-C and a full disk end a job with an ordinary exception, and lose nothing."""

import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import rushlight
from rushlight import RushlightError
from tests.graph.harness import module_of
from tests.models import notebook

X = torch.ones(4)


@contextmanager
def signalled(handler):
    """Calls `handler` as a signal's, after each 50 ms that this process spends computing."""
    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def ctrl_c(*_):
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    raise KeyboardInterrupt


def halve(x):
    return torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))[0]


@pytest.fixture(scope="module")
def writes_after_its_loop():
    module = module_of(lambda self, x: self.total.add_(halve(x)) * 1, total=torch.zeros(4))
    return rushlight.compile(module, (X,))


@pytest.mark.parametrize("use", ["__call__", "run", "benchmark"])
def test_ctrl_c_ends_an_endless_loop(writes_after_its_loop, use):
    model, endless = writes_after_its_loop.clone(), X * torch.inf
    model(X)
    with pytest.raises(KeyboardInterrupt), signalled(ctrl_c):
        getattr(model, use)(endless if use == "__call__" else [endless])
    assert model(X).tolist() == [0.5] * 4


def test_a_loop_that_was_writing_state_asks_for_a_reset():
    def forward(self, x):
        return self.level.copy_(halve(self.level.mul_(x))).sum()

    model = rushlight.compile(module_of(forward, level=X * 8), (X,))
    with pytest.raises(KeyboardInterrupt), signalled(ctrl_c):
        model(X * torch.inf)
    with pytest.raises(RushlightError, match="interrupted after it had begun to write"):
        model(X)
    model.reset()
    assert model(X) == 1


def test_a_handler_that_returns_lets_the_call_go_on():
    def forward(self, flag):
        def goes_on(n):
            return flag.gather(0, n % 2).sum() > 0

        return torch.while_loop(goes_on, lambda n: (n + 1,), (torch.zeros(1, dtype=torch.int64),))

    flag = np.ones(2, np.int64)
    model = rushlight.compile(module_of(forward), (torch.zeros(2, dtype=torch.int64),))
    with signalled(lambda *_: flag.fill(0)):
        assert model(flag)[0] > 64


@contextmanager
def full_disk():
    """No file may grow beyond 512 bytes. Python ignores the signal that comes with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("weights", ["embedded", "external"])
def test_a_full_disk_is_a_clear_error(weights, tmp_path, monkeypatch):
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], weights=weights)
    model.save(tmp_path / "out")
    emulated = rushlight.compile(module, calls[0], weights=weights, target="cortex-m4")
    jobs = [
        lambda: emulated(*calls[0]),
        lambda: model.save(tmp_path / "out"),
        lambda: model.save(tmp_path / "fresh"),
        lambda: (
            monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path / "cache"))
            or rushlight.load(tmp_path / "out")
        ),
        lambda: rushlight.compile(module, calls[0], weights=weights),
    ]
    for job in jobs:
        with pytest.raises(RushlightError, match=r"Cannot .*: File too large"), full_disk():
            job()
    assert {path.name for path in tmp_path.iterdir()} == {"out", "cache"}
    assert torch.equal(rushlight.load(tmp_path / "out")(*calls[0])[0], model(*calls[0])[0])
