"""Streamed equals whole."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import rushlight
from rushlight import RushlightError
from tests.frontend.harness import Function
from tests.graph.harness import reloaded
from tests.harness import close
from tests.streaming.harness import any_size, joined, least_delay, starts_like, streams, uneven
from tests.streaming.networks import Apply, Builder

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("seed", range(32))
def test_a_random_network_streams_as_it_runs_whole_with_the_least_delay(seed):
    torch.manual_seed(seed)
    builder = Builder(seed)
    network = builder.network()
    chunk = builder.stride * builder.pick(1, 1, 2, 3, 5)
    x = torch.randn(builder.pick(1, 2), 4, chunk * (2 + 60 * builder.stride // chunk))
    example, varies = x[..., : -builder.pick(1, 2, 5)], seed % 4 == 1
    program, delay = rushlight.stream(
        network, (example,), chunk=any_size(chunk) if varies else chunk
    )
    step = program.module() if seed % 4 else rushlight.compile(program)
    starts_like(joined(step, x, uneven(x.shape[-1], chunk) if varies else chunk), delay, network(x))
    assert delay == least_delay(network, x, chunk)


def causal(channels=3):
    return nn.Sequential(nn.ConstantPad1d((4, 0), 0.0), nn.Conv1d(3, channels, 3, dilation=2))


@pytest.mark.parametrize(
    "layer, chunk, expected",
    [
        (causal(), 1, 0),
        (Apply(lambda x, c: c(torch.cat([x.new_zeros(1, 3, 2), x], 2)), nn.Conv1d(3, 3, 3)), 2, 0),
        (Apply(lambda x: F.pad(x, (1, 0))[..., :-1]), 1, 0),
        (Apply(lambda x: x[..., 1:] - x[..., :-1]), 3, 1),
        (Apply(lambda x, c: torch.zeros(1, 3, 48) + c(x), nn.Conv1d(3, 3, 5, padding=2)), 4, 2),
        (nn.Conv1d(3, 3, 5), 1, 4),
        (nn.Conv1d(3, 3, 2, stride=2), 2, 0),
        (nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.Upsample(scale_factor=2)), 1, 2),
        (Apply(lambda x: x[..., 1::3].unfold(2, 3, 1).sum(3)), 6, 2),
        (
            Apply(
                lambda x: torch.stft(
                    x[0], 8, 4, window=torch.hann_window(8), center=False, return_complex=True
                ).abs()
            ),
            4,
            1,
        ),
        (Apply(lambda x: torch.ones(2, 3) @ x), 1, 0),
    ],
)
def test_the_delay_is_the_look_ahead_and_no_more(layer, chunk, expected):
    x = torch.randn(1, 3, 48)
    program, delay = rushlight.stream(layer.eval(), (x,), chunk=chunk)
    assert delay == expected
    starts_like(joined(rushlight.compile(program), x, chunk), delay, layer(x))


def attention_with_a_floor(x):
    hidden = torch.ones(x.shape[2], x.shape[2]).tril().triu(-2) == 0
    return (x.mT @ x).masked_fill(hidden, -1e9).softmax(-1).clamp(min=0.01) @ x.mT


def attention(x, mask_of):
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, mask_of(torch.arange(x.shape[2]))).mT


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(3, 3, 3, padding=1), nn.GRU(3, 3, batch_first=True)
        self.first = nn.Parameter(torch.randn(1, 1, 3))

    def forward(self, x, gain, side):
        y = self.gru(self.conv(x.mT).mT, self.first)[0]
        return {"late": y * gain + side, "prompt": side.tanh(), "timeless": gain * 2}


def test_inputs_and_outputs_keep_their_structure():
    module, x, gain, side = (
        TwoStreams().eval(),
        torch.randn(1, 12, 3),
        torch.rand(1, 1, 3),
        torch.randn(1, 12, 1),
    )
    before = copy.deepcopy(module.state_dict())
    program, delay = rushlight.stream(module, (x, gain, side), axis=1, chunk=4)
    assert delay == {"late": 1, "prompt": 0, "timeless": 0}
    model = rushlight.compile(reloaded(program))
    results = model.run(
        [(a, gain, b) for a, b in zip(x.split(4, 1), side.split(4, 1), strict=True)]
    )
    for key in ("late", "prompt"):
        streamed = torch.cat([result[key] for result in results], 1)
        starts_like(streamed, delay[key], module(x, gain, side)[key], axis=1)
    close([result["timeless"] for result in results], [gain * 2] * 3)
    close(tree_leaves(module.state_dict()), tree_leaves(before))


def test_a_causal_network_keeps_nothing_but_its_history():
    program, _ = rushlight.stream(
        nn.Sequential(causal(), nn.ReLU(), causal()).eval(), (torch.ones(1, 3, 20),)
    )
    state = rushlight.compile(program).state_dict()
    assert {name: array.shape for name, array in state.items()} == {
        "0.1.history": (1, 3, 4),
        "2.1.history": (1, 3, 4),
    }


@pytest.mark.parametrize(
    "layer, reason",
    [
        (Apply(lambda x: x - x.mean(2, keepdim=True)), "across time"),
        (Apply(lambda x: x / x.sum()), "across time"),
        (Apply(lambda x: x.flip(2)), "across time"),
        (Apply(lambda x: x[..., -1]), "across time"),
        (Apply(lambda x: x[..., -4:]), "from the end"),
        (Apply(lambda x: x.flatten(1)), "merges the axis"),
        (Apply(lambda x: x + torch.arange(16.0)), "differs from frame to frame"),
        (Apply(lambda x: x @ x.mT), "whole sequence"),
        (Apply(lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT)), "attention over time"),
        (
            Apply(lambda x, rnn: rnn(x.mT)[0], nn.GRU(4, 2, batch_first=True, bidirectional=True)),
            "bidirectional",
        ),
        (Apply(lambda x, rnn: rnn(x.mT)[1], nn.GRU(4, 2, batch_first=True)), "final state"),
        (nn.Softmax(2), "across time"),
        (nn.LayerNorm(16), "across time"),
        (nn.GroupNorm(2, 4), "across time"),
        (nn.InstanceNorm1d(4), "across time"),
        (nn.Linear(16, 16), "across time"),
        (nn.AdaptiveAvgPool1d(1), "whole sequence"),
        (nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), "copies the end"),
        (nn.Upsample(scale_factor=2.01), "length of the whole"),
        (Apply(lambda x: x / x.shape[2]), "length of the sequence"),
        (Apply(lambda x: x / torch.tensor(x.shape[2])), "length of the sequence"),
        (Apply(lambda x: x / torch.ones(x.shape[2]).sum()), "length of the sequence"),
        (Apply(lambda x: x * torch.linspace(0, 1, x.shape[2])), "length of the sequence"),
        (Apply(lambda x: x * torch.arange(x.shape[2]).flip(0)), "across time"),
        (Apply(lambda x: x[..., x.shape[2] - 4 :]), "from the end"),
        (Apply(lambda x: F.pad(x, (x.shape[2], 0))), "length of the whole"),
        (Apply(lambda x: torch.cat([x, x.sin()], 2)), "end to end"),
        (Apply(lambda x: x[..., -20:]), "from the end"),
        (Apply(lambda x: x[..., x.shape[2] // 2 :]), "from the end"),
        (Apply(lambda x: (x / x.shape[2])[..., :16]), "computes with the length"),
        (Apply(lambda x: x / (x.shape[2] // 2)), "computes with the length"),
        (Apply(lambda x: attention(x, lambda t: (t[:, None] - t) % 6 == 0)), "attention over time"),
        (Apply(attention_with_a_floor), "gives weight to the frames that its mask hides"),
        (Apply(lambda x: x.roll(1, 2)), "pad at one end"),
        (Apply(lambda x: x.sort(2).values), "across time"),
        (Apply(lambda x: x[..., :4]), "does not keep pace"),
        (Apply(lambda x: x + torch.randn_like(x)), "random numbers"),
        (Apply(lambda x: attention(x, lambda t: t[:, None] >= t)), "attention over time"),
        (Apply(lambda x: attention(x, lambda t: t[:, None] // 4 == t // 4)), "where a frame is"),
    ],
)
def test_what_needs_the_whole_sequence_is_refused_by_layer(layer, reason):
    with pytest.raises(RushlightError, match=rf"(?s)the layer `1[.\w]*`.*{reason}"):
        rushlight.stream(nn.Sequential(nn.Conv1d(4, 4, 1), layer).eval(), (torch.ones(1, 4, 16),))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"chunk": 4}, "no multiple of the network's total stride, 6"),
        ({"chunk": 0}, "positive number"),
        ({"chunk": Dim("n", max=64)}, r'Use chunk=6 \* torch.export.Dim\("n", max=10\)'),
        ({"chunk": Dim("n")}, "needs a bound"),
        ({"chunk": Dim.AUTO}, "or a range such as"),
        ({"chunk": Dim("n", max=8) + 1}, "a multiple of one"),
        ({"axis": 3}, "no axis 3"),
        ({"axis": 1}, "axis of channels"),
        ({"axis": (2, 2)}, "each of 1 inputs"),
    ],
)
def test_a_bad_chunk_or_axis_is_explained(options, message):
    network = nn.Sequential(nn.Conv1d(4, 4, 3, stride=2), nn.MaxPool1d(3)).eval()
    with pytest.raises(RushlightError, match=message):
        rushlight.stream(network, (torch.ones(1, 4, 60),), **options)


def test_a_model_that_keeps_state_is_refused():
    program, _ = rushlight.stream(causal().eval(), (torch.ones(1, 3, 20),))
    with pytest.raises(RushlightError, match="keeps state already"):
        rushlight.stream(program)


def test_a_streamed_running_sum_does_not_drift():
    steps = torch.full((16_000,), 440 * 2 * torch.pi / 16_000)
    program, _ = rushlight.stream(Function(lambda x: x.cumsum(0)), (steps,), chunk=2)
    model = rushlight.compile(program)
    phase = torch.cat([model(chunk) for chunk in steps.split(2)])
    torch.testing.assert_close(phase, steps.cumsum(0), rtol=2e-7, atol=0)
    model.load_state_dict({"total": torch.ones(1)})
    assert model(torch.tensor([1, torch.inf])).tolist() == [2, torch.inf]
    assert model(torch.ones(2)).tolist() == [torch.inf] * 2


@pytest.mark.parametrize(
    "refused, advice, mended",
    [
        (lambda x: x.mean(2), "cumsum", lambda x: x.cumsum(2) / torch.arange(1, x.shape[2] + 1)),
        (lambda x: x.amax(2), "cummax", lambda x: x.cummax(-1).values),
        (lambda x: x.roll(1, 2), r"F.pad\(x, \(1, -1\)\)", lambda x: F.pad(x, (1, -1))),
        (lambda x: x.flatten(1), "Put time first", lambda x: x.transpose(1, 2).flatten(1)),
        (lambda x: x.repeat(1, 1, 2), "repeat_interleave", lambda x: x.repeat_interleave(2, 2)),
        (
            lambda x: attention(x, lambda t: None),
            "gap < size",
            lambda x: attention(x, lambda t: (t[:, None] - t >= 0) & (t[:, None] - t < 3)),
        ),
    ],
)
def test_the_advice_of_a_refusal_works(refused, advice, mended):
    x = torch.randn(1, 4, 16)
    with pytest.raises(RushlightError, match=rf"(?s)test_stream.py:\d+.*{advice}"):
        rushlight.stream(Apply(refused), (x,))
    assert streams(Apply(mended), x) == 0


def test_cutting_a_sequence_in_halves_is_not_taken_for_stacking_frames():
    with pytest.raises(RushlightError, match="depends on the length"):
        rushlight.stream(Apply(lambda x: x.reshape(4, 2, -1)), (torch.ones(4, 16),), chunk=8)


def test_readers_of_one_tensor_share_its_history():
    def taps(x):
        return sum(F.pad(x, (3, 0))[..., n : n + x.shape[-1]] * n for n in range(4))

    x = torch.randn(2, 16)
    program, delay = rushlight.stream(Apply(taps), (x,))
    assert [each.shape for each in program.state_dict.values()] == [(2, 3)]
    assert delay == 0
    close(joined(program.module(), x, 1), taps(x))


def test_a_multiple_of_a_dim_may_be_one_unit():
    network = nn.Conv1d(1, 1, 4, stride=4).eval()
    program, _ = rushlight.stream(network, (torch.ones(1, 1, 16),), chunk=4 * Dim("n", max=8))
    ranges = {(each.lower, each.upper) for each in program.range_constraints.values()}
    assert ranges == {(1, 8), (4, 32)}
    x = torch.randn(1, 1, 40)
    close(joined(program.module(), x, [4, 32, 4]), network(x))


def test_a_chunk_that_varies_is_a_bounded_size_of_the_program():
    network, x = causal().eval(), torch.randn(1, 3, 40)
    program, delay = rushlight.stream(network, (x,), chunk=Dim("n", max=16))
    assert [(each.lower, each.upper) for each in program.range_constraints.values()] == [(1, 16)]
    assert delay == 0
    for step in (reloaded(program).module(), program.module()):
        starts_like(joined(step, x, [1, 16, 7, 16]), delay, network(x))
        with pytest.raises((AssertionError, RuntimeError), match="16"):
            step(x[..., :17])


def test_an_example_with_no_frames_is_refused():
    with pytest.raises(rushlight.RushlightError, match="has no frames"):
        rushlight.stream(torch.nn.ReLU(), (torch.ones(1, 2, 0),))
