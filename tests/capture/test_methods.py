"""Bound methods and functions as sources, and several of them over one state."""

import pytest
import torch
from torch import nn

import rushlight
from tests.capture.harness import compiles_like_eager
from tests.corpus.cases import noise
from tests.corpus.python_state import Rows, holding
from tests.harness import close


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 4), nn.GRUCell(2, 4)
        self.steps = 0

    def encode(self, source):
        self.memory, self.hidden, self.steps = self.encoder(source), None, 0
        return self.memory.sum()

    def decode(self, token):
        self.hidden = self.decoder(token, self.hidden) + self.memory
        self.steps += 1
        return self.hidden * self.steps


def follow(model, methods, order):
    """Calls the methods in this order, compiled and then as they are."""
    calls = [(name, tuple(map(torch.randn_like, methods[name][1]))) for name in order]
    rushlight.verify(model, methods, calls)
    with torch.no_grad():
        for name, args in calls:
            close(model.methods[name](*args), methods[name][0](*args))


def test_a_bound_method_is_a_source():
    model = compiles_like_eager(lambda: (Rows().add, noise(2)))
    assert set(model.state_dict()) == {"length", "rows"}
    assert rushlight.compile(Translator().encode, torch.ones(3)).manifest.name == "translator"


def test_an_encoder_and_a_decoder_share_state_in_any_order():
    module = Translator()
    methods = {
        "encode": (module.encode, (torch.ones(3),)),
        "decode": (module.decode, (torch.ones(2),)),
    }
    model = rushlight.compile(methods)
    with pytest.raises(rushlight.RushlightError, match=r"(?s)in decode.*AttributeError.*as it was"):
        model.methods["decode"](torch.ones(2))
    follow(model, methods, ["encode", *["decode"] * 4, "encode", "encode", "decode", "decode"])


def test_a_method_that_only_reads_is_not_folded():
    module = holding(lambda self, x: x * 2 if self.count > 1 else -x, count=torch.tensor(0))
    methods = {"read": (module, (torch.ones(2),)), "count": (lambda: module.count.add_(1) * 1, ())}
    follow(rushlight.compile(methods), methods, ["read", "count"] * 3)


def test_objects_share_state_by_identity_and_not_by_name():
    def forward(self, x):
        self.total = self.total + x
        return self.rows.add(self.total)

    rows = Rows()
    left, right = (holding(forward, total=torch.zeros(2), rows=rows) for _ in range(2))
    methods = {"left": (left, (torch.ones(2),)), "right": (right, (torch.ones(2),))}
    model = rushlight.compile(methods)
    assert set(model.state_dict()) == {"left.total", "right.total", "rows.length", "rows.rows"}
    follow(model, methods, ["left", "right", "right", "left"])


def test_bare_modules_and_programs_share_buffers_by_name():
    def counter(forward):
        return holding(forward, {"count": torch.tensor(0)})

    x = torch.ones(2)
    methods = {
        "up": torch.export.export(counter(lambda self, x: x * self.count.add_(2)), (x,)),
        "down": counter(lambda self, x: x * self.count.sub_(1)),
        "sign": counter(lambda self, x: x * 1 if self.count > 0 else -x),
    }
    model, order = rushlight.compile(methods, (x,)), ["sign", "up", "down", "sign"]
    assert [int(model.methods[name](x)[0]) for name in order] == [-1, 2, 1, 1]
    rushlight.verify(model, methods, [(name, (x,)) for name in order])


def test_a_method_that_empties_the_cache():
    def step(self, x):
        self.total = torch.zeros_like(x) if self.total is None else self.total
        return self.total.add_(x) * 1

    module = holding(step, total=None)
    methods = {
        "step": (module, (torch.ones(2),)),
        "clear": (lambda: setattr(module, "total", None), ()),
    }
    follow(rushlight.compile(methods), methods, ["clear", "step", "step", "clear", "step"])
