"""Streamed equals whole."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import rushlight
from rushlight import RushlightError
from tests.frontend.harness import Function
from tests.graph.harness import reloaded
from tests.harness import close
from tests.streaming.networks import Apply, Builder

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def joined(step, x, chunk, axis=-1, output_axis=-1):
    with torch.no_grad():
        return torch.cat([step(part.contiguous()) for part in x.split(chunk, axis)], output_axis)


def starts_like(streamed, delay, whole, axis=-1):
    count = streamed.shape[axis] - delay
    assert 0 < count <= whole.shape[axis]
    close(streamed.narrow(axis, delay, count), whole.detach().narrow(axis, 0, count), atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_network_streams_as_it_runs_whole(seed):
    torch.manual_seed(seed)
    builder = Builder(seed)
    network = builder.network()
    chunk = builder.stride * builder.pick(1, 1, 2, 3, 5)
    x = torch.randn(builder.pick(1, 2), 4, chunk * (2 + 60 * builder.stride // chunk))
    program, delay = rushlight.stream(network, (x[..., : -builder.pick(1, 2, 5)],), chunk=chunk)
    model, whole = rushlight.compile(program), network(x)
    for step in (program.module(), model):
        starts_like(joined(step, x, chunk), delay, whole)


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
        (nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), "copies frames"),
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
