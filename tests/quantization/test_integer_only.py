"""`integer_only` leaves no float, stays near eager PyTorch, and gives the same bits everywhere."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rushlight
from rushlight import RushlightError
from rushlight.quantization import running
from tests.graph.harness import module_of, reloaded
from tests.harness import close, relative_error
from tests.quantization.harness import eager
from tests.runtime.images import soft_float_routines
from tests.tools import use_target
from tests.tosa.checks import validated


def noise(*shape, calls=24):
    return [(torch.randn(shape),) for _ in range(calls)]


def cell(kind=nn.LSTMCell):
    def forward(self, x):
        if kind is nn.LSTMCell:
            self.h, self.c = self.cell(x, (self.h, self.c))
        else:
            self.h = self.cell(x, self.h)
        return self.head(self.h)

    state = {"h": torch.zeros(1, 16), "c": torch.zeros(1, 16)}
    return module_of(forward, cell=kind(8, 16), head=nn.Linear(16, 4), **state), noise(1, 8)


def over_time(layer):
    return module_of(lambda self, x: self.layer(x)[0], layer=layer), noise(2, 5, 8)


def after_a_layer(function, **parts):
    module = module_of(lambda s, x: function(s, s.layer(x)), layer=nn.Linear(8, 16), **parts)
    return module, noise(2, 6, 8)


def attending(**options):
    return after_a_layer(lambda s, x: F.scaled_dot_product_attention(x, x.flip(1), x, **options))


def masked_by_hand(self, x):
    scores = (x @ x.mT / 4).masked_fill(x[..., :6].mT * 0 + self.future > 0, -math.inf)
    return scores.softmax(-1) @ x


def padded(self, x, real):
    hidden = (1.0 - real.float()) * torch.finfo(torch.float32).min
    return (x @ x.mT / 8 + hidden).softmax(-1) @ x


def adding_loop(self, x, trips):
    def body(count, total):
        return count + 1, total + x

    return torch.while_loop(lambda count, _: count < trips, body, (torch.tensor(0), x.clone()))[1]


def sine_branch(self, x):
    y = torch.cond(x.sum() > 0, lambda x: x.sin() + self.last, lambda x: x - self.last, (x,))
    self.last.copy_(x)
    return y


def from_samples(self, pcm):
    return self.layer(((pcm / 32768).square().mean(-1) + 1e-3).log())


MODELS = {
    "lstm_cell": cell,
    "gru_cell": lambda: cell(nn.GRUCell),
    "lstm": lambda: over_time(nn.LSTM(8, 12, 2, bidirectional=True, batch_first=True, proj_size=6)),
    "gru": lambda: over_time(nn.GRU(8, 12, bias=False)),
    "rnn": lambda: over_time(nn.RNN(8, 12, nonlinearity="relu")),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu"), noise(6, 1, 16)),
    "causal": lambda: attending(is_causal=True),
    "blind_query": lambda: attending(attn_mask=torch.ones(6, 6).tril(-1).bool()),
    "masked_by_hand": lambda: after_a_layer(masked_by_hand, future=torch.ones(6, 6).triu(1)),
    "mask_in_a_buffer": lambda: after_a_layer(
        lambda s, x: F.scaled_dot_product_attention(x, x, x, s.mask),
        mask=nn.Transformer.generate_square_subsequent_mask(6),
    ),
    "mask_by_multiplying": lambda: (
        module_of(padded),
        [(torch.randn(6, 8), (torch.arange(6) <= n % 6).long()) for n in range(24)],
    ),
    "rms_norm": lambda: after_a_layer(lambda s, x: s.norm(x), norm=nn.RMSNorm(16)),
    "group_norm": lambda: after_a_layer(lambda s, x: s.norm(x), norm=nn.GroupNorm(2, 6)),
    "prelu": lambda: after_a_layer(lambda s, x: F.prelu(x, s.slopes), slopes=torch.randn(6)),
    "glu": lambda: after_a_layer(lambda s, x: F.glu(x).log_softmax(-1)),
    "normalize": lambda: after_a_layer(lambda s, x: F.normalize(x, dim=-1) / (2 + x.cos())),
    "einsum": lambda: after_a_layer(lambda s, x: torch.einsum("bik,bjk->bij", x, x)),
    "matrix_first": lambda: after_a_layer(lambda s, x: s.bank @ x.sin(), bank=torch.randn(5, 6)),
    "loop": lambda: (
        module_of(adding_loop),
        [(torch.randn(8), torch.tensor(n % 6)) for n in range(24)],
    ),
    "branch": lambda: (module_of(sine_branch, last=torch.zeros(8)), noise(8)),
    "samples": lambda: (
        module_of(from_samples, layer=nn.Linear(4, 3)),
        [((torch.randn(4, 32) * 300 * n).short(),) for n in range(24)],
    ),
}


def in_integers(name):
    torch.manual_seed(0)
    module, calls = MODELS[name]()
    return module.eval(), calls, rushlight.quantize(module.eval(), calls, integer_only=True)


def as_codes(model, calls):
    def code(port, x):
        return torch.from_numpy(port.quantization.quantize(x.numpy())) if port.quantization else x

    return [tuple(map(code, model.default_method.signature.inputs, call)) for call in calls]


def as_reals(model, results):
    (port,) = model.default_method.signature.outputs
    return [torch.from_numpy(port.quantization.dequantize(y.numpy())) for y in results]


@pytest.mark.parametrize("name", MODELS)
def test_it_stays_near_float_with_the_same_bits_in_c_and_in_tosa(name, tmp_path):
    module, calls, program = in_integers(name)
    model, in_tosa = (rushlight.compile(program, target=each) for each in ("host", "tosa"))
    codes = as_codes(model, calls)
    results = model.run(codes)
    assert relative_error(as_reals(model, results), eager(module, calls)) < 0.04
    close(in_tosa.run(codes[:4]), results[:4], rtol=0, atol=0)
    assert "f32" not in "".join(validated(in_tosa, tmp_path))
    assert in_tosa.manifest.tosa_files[0].profiles == ("PRO-INT",)
    assert rushlight.verify(model, program, codes[:4])


@pytest.mark.parametrize(
    "name, npu",
    [
        *((name, "u85-256") for name in ("loop", "branch")),
        *((name, "u55-128") for name in ("gru_cell", "causal", "matrix_first")),
    ],
)
def test_an_npu_takes_it_whole(name, npu):
    model = rushlight.compile(in_integers(name)[2], target="tosa", vela=f"ethos-{npu}")
    assert model.report.streams[0].cycles > 0


def test_an_npu_that_meets_float_asks_for_integer_only():
    module, calls = MODELS["loop"]()
    program = rushlight.quantize(module, calls, int8_io=True)
    with pytest.raises(RushlightError, match="integer_only=True"):
        rushlight.compile(program, target="tosa", vela="ethos-u85-256")


@pytest.mark.parametrize("name", ["lstm_cell", "gru_cell"])
def test_state_has_16_bits_and_does_not_drift_over_ten_thousand_steps(name):
    module, calls, program = in_integers(name)
    model, long = rushlight.compile(reloaded(program)), noise(1, 8, calls=10_000)
    assert {state.dtype for state in model.manifest.states} == {"int16"}
    long = [(x.clamp(-2, 2),) for (x,) in long]
    actual = as_reals(model, model.run(as_codes(model, long)))
    expected = rushlight.compile(module, calls[0]).run(long)
    early, late = (relative_error(actual[at:][:500], expected[at:][:500]) for at in (100, 9500))
    assert late < min(1.2 * early, 0.03)
    twin = rushlight.compile(program)
    twin.load_state_dict(model.state_dict())
    assert np.array_equal(twin(*as_codes(model, calls)[0]), model(*as_codes(model, calls)[0]))


def test_a_counter_is_refused_as_a_float_and_taken_as_an_index():
    def build(angles):
        def forward(self, x):
            self.position += 1
            return x * angles(self)

        rates = torch.tensor([0.1, 0.7])
        table = (torch.arange(100)[:, None] * rates).cos()
        return module_of(
            forward, position=torch.zeros(1, dtype=torch.int64), rates=rates, table=table
        )

    with pytest.raises(RushlightError, match="a counter in the state becomes a float"):
        rushlight.quantize(
            build(lambda s: (s.position * s.rates).cos()), noise(2), integer_only=True
        )
    module, calls = build(lambda s: s.table[s.position][0]), noise(2, calls=90)
    calls = [(x.sign(),) for (x,) in calls]  # so that only the counter leaves the calibrated range
    model = rushlight.compile(rushlight.quantize(module, calls[:30], integer_only=True))
    assert (
        relative_error(as_reals(model, model.run(as_codes(model, calls))), eager(module, calls))
        < 0.02
    )


@pytest.mark.parametrize("name", ["lstm_cell", "encoder"])
def test_a_core_without_an_fpu_gives_the_same_bits_and_links_no_soft_float(name, monkeypatch):
    _, calls, program = in_integers(name)
    model = rushlight.compile(program, target=use_target("cortex-m0plus", monkeypatch))
    codes = as_codes(model, calls[:3])
    close(model.run(codes), rushlight.compile(program).run(codes), rtol=0, atol=0)
    assert not soft_float_routines(model)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda s, x: torch.atan2(x, x.flip(0)), r"test_integer_only.py:\d+.*`aten.atan2` has no"),
        (lambda s, x: x.relu().log(), "NaN or infinity"),
        (lambda s, x: torch.cond(x.sum() > 1e6, torch.sin, torch.cos, (x,)), "never ran"),
    ],
)
def test_what_prevents_it_is_named(function, message):
    with pytest.raises(RushlightError, match=message):
        rushlight.quantize(*after_a_layer(function), integer_only=True)


class Varying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


def test_ports_whose_sizes_vary_have_scales():
    module, calls = Varying(torch.tanh), [(torch.randn(2, n, 8),) for n in (5, 2, 9)]
    shapes = {"dynamic_shapes": ({1: torch.export.Dim("time", min=2, max=9)},)}
    program = rushlight.quantize(module, calls, integer_only=True, **shapes)
    model = rushlight.compile(program)
    (port,) = model.default_method.signature.tensor_inputs
    codes = [(torch.from_numpy(port.quantization.quantize(x.numpy())),) for (x,) in calls]
    for actual, expected in zip(
        as_reals(model, model.run(codes)), eager(module, calls), strict=True
    ):
        close(actual, expected, rtol=0, atol=0.05)
    assert rushlight.verify(model, program, codes)
    assert 0 < rushlight.quantization_error(program, module, calls, **shapes).overall < 0.04
    with pytest.raises(RushlightError, match=r"`aten.div` has no integer form"):
        rushlight.quantize(Varying(lambda x: x / x.shape[1]), calls, integer_only=True, **shapes)


def test_a_counter_that_wraps_may_become_a_float():
    def forward(self, x):
        y = x * self.slot.float()
        self.slot.copy_((self.slot + 1) % 4)
        return y

    module, calls = module_of(forward, slot=torch.zeros(1, dtype=torch.int64)), noise(8)
    program = rushlight.quantize(module, calls, integer_only=True)
    assert rushlight.quantization_error(program, module, calls).overall < 0.04


@pytest.mark.parametrize("limit", [None, 0.1])
def test_a_loop_that_rounding_makes_endless_is_refused(limit, monkeypatch):
    def forward(self, x):
        return torch.while_loop(lambda y: y > 1e-6, lambda y: (y * 0.75,), (x.clone(),))[0]

    monkeypatch.setattr(running, "_MOST_TRIPS", 200)
    with pytest.raises(RushlightError, match=r"(?s)integer_only.py:\d+.*this loop never ends"):
        rushlight.quantize(
            module_of(forward), [(torch.tensor(3.0),)], integer_only=True, max_error=limit
        )
