"""Methods that were traced apart share state rightly, or the user hears of it."""

import warnings

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from rushlight.capture import capture, capture_methods
from tests.corpus.cases import noise
from tests.harness import close, relative_error
from tests.importers.onnx_files import write
from tests.tools import require

CALLS = noise(4, 8)


def streamed(net, chunk=2):
    return rushlight.stream(net, (torch.ones(1, 2, 16),), chunk=chunk)[0]


def causal():
    return nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(2, 2, 3)).requires_grad_(False)


def compiled_quietly(methods):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return rushlight.compile(methods)


def test_streams_of_two_networks_do_not_share_a_history(tmp_path):
    torch.export.save(streamed(causal()), tmp_path / "saved.pt2")
    with pytest.raises(RushlightError, match=r"`a` and `b` share the state `1\.history`"):
        rushlight.compile({"a": streamed(causal()), "b": tmp_path / "saved.pt2"})
    sums = {"a": lambda x: (x * 2).cumsum(-1), "b": lambda x: (x * -3).cumsum(-1)}
    with pytest.raises(RushlightError, match="stream different networks"):
        rushlight.compile({name: streamed(each) for name, each in sums.items()})


def test_nor_do_they_in_executorch():
    require(module="executorch", install="pip install 'rushlight[executorch]'")
    with pytest.raises(RushlightError, match="stream different networks"):
        rushlight.to_executorch({name: streamed(causal()) for name in "ab"})


def test_two_heads_share_the_history_of_their_trunk():
    trunk, x = causal(), torch.randn(1, 2, 4)
    nets = {name: nn.Sequential(trunk, nn.Conv1d(2, 3, 1)).requires_grad_(False) for name in "ab"}
    with pytest.warns(UserWarning, match="Unless they take one stream"):
        model = rushlight.compile({name: streamed(net) for name, net in nets.items()})
    model.methods["a"](x[..., :2])
    close(model.methods["b"](x[..., 2:]), nets["b"](x)[..., 2:])


def test_one_network_takes_two_chunk_sizes_unless_it_counts_chunks():
    net, x = causal(), torch.randn(1, 2, 10)
    model = compiled_quietly({f"of_{n}": streamed(net, n) for n in (1, 4)})
    chunks = [model.methods[f"of_{c.shape[2]}"](c) for c in x.split([1, 4] * 2, 2)]
    close(torch.cat(chunks, 2), net(x))

    centred = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=1) for _ in range(2)))
    with pytest.warns(UserWarning, match=r"call `reset`.*chunk=torch"):
        capture_methods({f"of_{n}": streamed(centred, n) for n in (1, 4)})


class Smoother(nn.Module):
    """Beside a buffer, it keeps what `kind` names."""

    def __init__(self, kind="buffer"):
        super().__init__()
        self.layer, self.kind = nn.Linear(8, 8).requires_grad_(False), kind
        self.register_buffer("total", torch.zeros(4, 8))
        self.first, self.last, self.plain, self.gain = True, None, torch.zeros(4, 8), 1

    def forward(self, x):
        y = self.layer(x) * self.gain
        if self.kind == "flag":
            y, self.first = y if self.first else -y, False
        elif self.kind == "None":
            y = self.last = y + (torch.zeros_like(y) if self.last is None else self.last)
        elif self.kind == "tensor":
            y = self.plain = self.plain * 0.5 + y
        return self.total.mul_(0.5).add_(y) * 1

    def restart(self):
        self.first, self.last, self.plain = True, None, torch.zeros(4, 8)
        self.clear()

    def clear(self):
        self.total.zero_()

    def peek(self, x):
        return self.layer(x) + self.total

    def amplify(self):
        self.gain = 2


@pytest.mark.parametrize("kind", ["flag", "None", "tensor"])
def test_state_outside_buffers_is_not_shared_with_a_method_that_resets_it(kind):
    module = Smoother(kind)
    program = capture(module, CALLS[0])
    assert len(capture_methods({"forward": program, "unrelated": (nn.ReLU(), CALLS[0])})) == 2
    for restart in (module.restart, ()), capture(module.restart):
        with pytest.raises(RushlightError, match=r"(?s)in `Smoother`.*registered buffers"):
            rushlight.compile({"forward": program, "restart": restart})


@pytest.mark.parametrize("kind", ["None", "tensor"])
def test_programs_that_both_have_such_state_share_it(kind):
    module = Smoother(kind)
    model = compiled_quietly({name: capture(module, CALLS[0]) for name in "ab"})
    for name, call in zip("abba", CALLS, strict=False):
        close(model.methods[name](*call), module(*call))


def test_python_code_shares_a_buffer_with_a_quantised_program():
    module = Smoother()
    program = rushlight.quantize(module, CALLS)
    model = compiled_quietly({"forward": program, "clear": (module.clear, ())})
    model.run(CALLS)
    model.methods["clear"]()
    assert relative_error(model(*CALLS[0]), module(*CALLS[0])) < 0.05


def test_two_programs_do_not_share_a_phase():
    methods = {name: capture(Smoother("flag"), CALLS[0]) for name in "ab"}
    with pytest.raises(RushlightError, match=r"traced apart.*rushlight\.phase"):
        rushlight.compile(methods)


def test_warnings_where_sharing_by_name_is_seldom_meant(tmp_path):
    module, outer = Smoother(), nn.Module()
    program, outer.encoder = capture(module, CALLS[0]), module
    clear = type(outer.train)(lambda self: self.encoder.clear(), outer)
    for other, message in (
        ((Smoother(), CALLS[0]), "share the state `total` by its name, but no weight"),
        ((module.amplify, ()), "`forward` will not see that `other` changes `gain`"),
        (rushlight.quantize(module.peek, CALLS), "`other` was quantised while `total` stayed"),
        ((clear, ()), r"`total` in `forward` and `encoder\.total` in `other` are two"),
    ):
        with pytest.warns(UserWarning, match=message):
            capture_methods({"forward": program, "other": other})

    text = "f (float[2] x, float[2] h) => (float[2] y, float[2] n) { n = %s(h, x) y = Neg(h) }"
    files = {op: write(tmp_path, text % op, name=f"{op}.onnx") for op in ("Add", "Sub")}
    with pytest.warns(UserWarning, match="share the state `h`"):
        capture_methods({k: rushlight.import_model(f, state={"h": "n"}) for k, f in files.items()})


def test_quantize_says_that_it_takes_one_method():
    with pytest.raises(RushlightError, match="takes one method"):
        rushlight.quantize({"forward": Smoother()}, CALLS)
