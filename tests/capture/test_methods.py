"""Bound methods and functions as sources, and several of them over one state."""

import warnings

import pytest
import torch
from torch import nn

import rushlight
from rushlight.capture import capture, capture_methods
from tests.capture.harness import compiles_like_eager
from tests.corpus.cases import noise
from tests.corpus.python_state import Rows, holding
from tests.harness import close, relative_error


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


# ---- Programs beside other methods ----


def streamed(net, chunk):
    return rushlight.stream(net, (torch.ones(1, 2, 16),), chunk=chunk)[0]


def causal():
    return nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(2, 2, 3)).requires_grad_(False)


def test_streams_of_two_networks_do_not_share_a_history(tmp_path):
    torch.export.save(streamed(causal(), 2), tmp_path / "saved.pt2")
    with pytest.raises(rushlight.RushlightError, match=r"`a` and `b` would share `1\.history`"):
        rushlight.compile({"a": streamed(causal(), 2), "b": tmp_path / "saved.pt2"})


def test_one_network_takes_two_chunk_sizes_unless_it_counts_chunks():
    net, x = causal(), torch.randn(1, 2, 10)
    model = rushlight.compile({f"of_{n}": streamed(net, n) for n in (1, 4)})
    chunks = [model.methods[f"of_{c.shape[2]}"](c.contiguous()) for c in x.split([1, 4] * 2, 2)]
    close(torch.cat(chunks, 2), net(x))

    centred = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=1) for _ in range(2)))
    with pytest.raises(rushlight.RushlightError, match=r"(?s)would share.*chunk=torch"):
        rushlight.compile({f"of_{n}": streamed(centred, n) for n in (1, 4)})


class Smoother(nn.Module):
    """Its first call differs, by a flag, by a `None` or by nothing but a buffer's value."""

    def __init__(self, kind):
        super().__init__()
        self.layer, self.kind, self.first = nn.Linear(8, 8).requires_grad_(False), kind, True
        self.register_buffer("total", torch.zeros(4, 8))
        self.last = None

    def forward(self, x):
        y = self.layer(x)
        if self.kind == "flag":
            y, self.first = y if self.first else -y, False
        elif self.kind == "None":
            y = self.last = y + (torch.zeros_like(y) if self.last is None else self.last)
        return self.total.mul_(0.5).add_(y) * 1

    def restart(self):
        self.first, self.last = True, None
        self.total.zero_()


@pytest.mark.filterwarnings("ignore:Nothing was quantised")
@pytest.mark.parametrize("kind", ["flag", "None", "buffer"])
def test_python_code_beside_a_quantised_program_shares_only_buffers(kind):
    module = Smoother(kind)
    calls = noise(4, 8)
    program = rushlight.quantize(module, calls)
    rushlight.compile({"forward": program, "unrelated": (lambda x: x + 1, calls[0])}, target="c")
    methods = {"forward": program, "restart": (module.restart, ())}
    if kind != "buffer":
        with pytest.raises(rushlight.RushlightError, match=r"(?s)in `Smoother`.*buffers"):
            rushlight.compile(methods)
        return
    model = rushlight.compile(methods)
    model.run(calls)
    model.methods["restart"]()
    assert relative_error(model(*calls[0]), module(*calls[0])) < 0.05


def test_programs_that_were_captured_apart_do_not_share_a_phase():
    methods = {name: capture(Smoother("flag"), noise(4, 8)[0]) for name in "ab"}
    with pytest.raises(rushlight.RushlightError, match=r"traced apart.*rushlight\.phase"):
        rushlight.compile(methods)


def test_a_warning_where_two_models_share_all_their_state_and_no_weight():
    one, other, call = Smoother("buffer"), Smoother("buffer"), noise(4, 8)[0]
    with pytest.warns(UserWarning, match="share the state `total` by its name, but no weight"):
        capture_methods({"a": capture(one, call), "b": capture(other, call)})
    with warnings.catch_warnings(action="error"):
        capture_methods({"a": capture(one, call), "b": capture(one, call)})


def test_quantize_says_that_it_takes_one_method():
    with pytest.raises(rushlight.RushlightError, match="takes one method"):
        rushlight.quantize({"forward": Smoother("buffer")}, noise(4, 8))
