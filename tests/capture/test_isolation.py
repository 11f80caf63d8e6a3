"""Capture leaves the user's objects, torch and other threads as they were."""

import gc
import importlib
import math
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import rushlight
from tests.capture.harness import replay
from tests.corpus import python_state
from tests.corpus.python_state import holding
from tests.harness import build, close

X = torch.ones(3)


def process_state():
    return (
        dict(torch.nn.modules.module._global_buffer_registration_hooks),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
        torch.compiler.is_compiling(),
        torch.get_rng_state().tolist(),
        nn.Module.__call__,
        dict(vars(torch.SymInt)),
        (sys.gettrace(), max, math.sqrt),
    )


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (torch.relu, None),
        (lambda x: x if x.sum() > 0 else -x, rushlight.RushlightError),
        (interrupt, KeyboardInterrupt),
    ],
    ids=["compiled", "refused", "interrupted"],
)
def test_nothing_is_left_behind_however_a_compile_ends(ending, error):
    def forward(self, x):
        self.count += 1
        self.kept["x"], self.layer.seen = x, x
        self.register_buffer("made", x * 2)
        return ending(self.layer(x))

    module = holding(forward, {"count": torch.tensor(0)}, kept={}, layer=nn.Linear(3, 3))
    before, weight = process_state(), module.layer.weight
    with pytest.raises(error) if error else nullcontext():
        rushlight.compile(module, (X,))
    assert process_state() == before
    assert (module.count, module.kept, list(module._buffers)) == (0, {}, ["count"])
    assert module.layer.weight is weight and not hasattr(module.layer, "seen")


def test_compiles_on_two_threads():
    module, calls = build(python_state.counter_in_arithmetic)
    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: rushlight.compile(module, calls[0]), range(4)))
    assert process_state() == before
    expected = replay(module, calls)
    for model in models:
        close(replay(model, calls), expected)


SECONDS = 0.0


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_model(capfd):
    def account(phase, details):
        global SECONDS
        SECONDS += 0.5
        os.write(1, f"{type(SECONDS).__name__} ".encode())

    def forward(self, x):
        return x * len([[] for _ in range(5 * gc.get_threshold()[0])])

    thresholds = gc.get_threshold()
    gc.set_threshold(700)  # Python's own, which conftest.py has raised
    gc.callbacks.append(account)
    try:
        rushlight.compile(holding(forward), (X,))
    finally:
        gc.callbacks.remove(account)
        gc.set_threshold(*thresholds)
    kinds = capfd.readouterr().out.split()
    assert set(kinds) == {"float"} and len(kinds) / 2 == SECONDS
    assert gc.isenabled()


def test_what_an_import_registers_during_a_call_stays(tmp_path, monkeypatch):
    (tmp_path / "gains.py").write_text("REGISTRY = {}\n")
    (tmp_path / "loud.py").write_text("import gains\ngains.REGISTRY['loud'] = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = importlib.import_module("gains").REGISTRY

    def forward(self, x):
        importlib.import_module("loud")
        return x * registry["loud"]

    assert rushlight.compile(holding(forward), (X,))(X).tolist() == [2] * 3
    assert registry == {"loud": 2}


@pytest.mark.parametrize("nested", [True, False])
def test_a_warning_where_eagers_two_paths_differ(nested):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)
    module = holding(
        lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask), encoder=encoder
    )
    call = torch.randn(1, 3, 4), torch.tensor([[False, False, True]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = rushlight.compile(module, call)
    said = [str(each.message) for each in caught if "padding mask" in str(each.message)]
    assert [text.startswith("test_isolation.py:") for text in said] == [True] * nested
    close(model(*call), module(*call).detach())
    rushlight.verify(model, module, [call])
