"""The ways in which speech and audio models are written. Each stream outlasts its example."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import rushlight
from tests.harness import close
from tests.streaming.harness import joined, starts_like, streams
from tests.streaming.networks import Apply

torch.manual_seed(0)
W, TABLE, START = torch.randn(2, 2, 3), torch.randn(4, 100), torch.randn(2, 4, 3)


def conv(size=3, **options):
    return nn.Conv1d(4, 4, size, **options)


def frames_of(x):
    return torch.arange(x.shape[-1])


def gaps(x):
    return frames_of(x)[:, None] - frames_of(x)


def window(x, past=3, ahead=0):
    return (gaps(x) <= past) & (gaps(x) >= -ahead)


def enhance(x, size=8, hop=4, taper=torch.hann_window, **options):
    options["window"] = taper(options.get("win_length", size))
    spectrum = torch.stft(x[:, 0], size, hop, return_complex=True, **options)
    return torch.istft(spectrum * spectrum.abs().sigmoid(), size, hop, **options)


def amplifier(x, first, second, mode="constant"):
    padded, length = F.pad(x, (10, 0), mode), x.shape[-1]
    y = first(padded).tanh()
    y = y + padded[..., -y.shape[-1] :]
    return second(y).tanh() + y[..., -length:]


def dual_path(x, across, along):
    batch, bands, length = x.shape
    y = x.mT.reshape(batch * length, bands, 1)
    y = across(y, torch.zeros(2, batch * length, 4).chunk(2, -1)[0].contiguous())[0]
    y = y.reshape(batch, length, bands, 4).transpose(1, 2).reshape(batch * bands, length, 4)
    return along(y)[0].reshape(batch, bands, length)


def deep_filter(x):
    z = torch.view_as_complex(x.unflatten(1, (2, 2)).mT.contiguous())
    taps = torch.stack([z, z.conj(), z * z], 1)
    filtered = torch.einsum("bftn,bnft->bft", F.pad(z, (1, 1)).unfold(2, 3, 1), taps)
    result = torch.empty(*z.shape, 2)
    result[..., 0], result[..., 1] = filtered.real, filtered.imag
    return result.mT


def emphasis(x):
    y = x.clone()
    y[..., 1:] -= 0.9 * x[..., :-1]
    return y


def heads(x):
    q = x.unflatten(1, (2, 2)).mT
    scores = q @ q.mT / 2 - gaps(x) * torch.tensor([0.5, 0.25])[:, None, None]
    return (scores.masked_fill(~window(x), -1e9).softmax(-1) @ q.sin()).mT


def by_einsum(x):
    mask = torch.ones(x.shape[-1], x.shape[-1]).tril(1).triu(-2).log()
    return torch.einsum(
        "bqk,bck->bcq", (torch.einsum("bcq,bck->bqk", x, x.sin()) + mask).softmax(2), x
    )


def rotary(x):
    angles = torch.outer(frames_of(x).type_as(x), 0.5 ** torch.arange(2)).repeat(1, 2)
    q = x.mT * angles.cos() + x.mT.roll(2, -1) * angles.sin()
    return F.scaled_dot_product_attention(q, q, x.mT, window(x)).mT


def cumulative_norm(x):
    counts = torch.from_numpy(np.arange(4, 4 * (x.shape[-1] + 1), 4)).type(x.type())
    return x - x.sum(1, keepdim=True).cumsum(2) / counts


def to_a_multiple(x, down, up):
    return up(down(F.pad(x, (0, -x.shape[-1] % 4))))[..., : x.shape[-1]]


def attend(x, layer):
    return layer(x.mT, x.mT, x.mT, attn_mask=~window(x))[0].mT


def overwrite(x, c):
    x[:, :2] = c(F.pad(x, (2, 0)))[:, 2:]
    return x


def recur(x, c, rnn):
    return rnn(c(x).permute(2, 0, 1))[0].permute(1, 2, 0)


IDIOMS = {
    # Padding and cropping. Each row gives the chunk, the delay, a function and its layers.
    "one pad for a stack": (1, 0, amplifier, conv(), conv(dilation=4)),
    "padding before a recurrence": (
        *(1, 0),
        lambda x, rnn, c: c(rnn(F.pad(x, (2, 0), value=0.5).mT)[0].mT.cumsum(2)),
        *(nn.LSTM(4, 4, batch_first=True), conv()),
    ),
    "padding before strides": (
        *(2, 0),
        lambda x, a, b: b(a(F.pad(x, (5, 0))).sigmoid()),
        *(conv(stride=2), conv()),
    ),
    "padding before a merge": (
        *(1, 0),
        lambda x, c: c(F.pad(x, (2, 0)).mT.reshape(-1, 4).cos().reshape(2, -1, 4).mT),
        conv(),
    ),
    "a learned prefix": (1, 0, lambda x, a, b: b(torch.cat([START, a(x)], 2)), conv(2), conv()),
    "a crop to the input's length": (
        *(4, 0, to_a_multiple),
        *(conv(4, stride=4), nn.ConvTranspose1d(4, 4, 8, 4)),
    ),
    "reflection": (1, 4, lambda x, c: c(F.pad(x, (4, 0), mode="reflect")), conv(dilation=2)),
    "reflection with a stride": (
        2,
        1,
        lambda x, c: c(F.pad(x, (2, 0), "reflect")),
        conv(4, stride=2),
    ),
    "reflection on both sides": (
        1,
        2,
        lambda x, c: c(x),
        conv(5, padding=2, padding_mode="reflect"),
    ),
    "reflection alone": (1, 3, lambda x, c: F.pad(c(x), (2, 0), "reflect"), conv(2)),
    "replication": (1, 0, lambda x, c: c(F.pad(x, (2, 0), mode="replicate")), conv()),
    "one replication for a stack": (
        *(1, 0),
        *(lambda *parts: amplifier(*parts, "replicate"), conv(), conv(dilation=4)),
    ),
    "replication before strides": (
        *(2, 0),
        lambda x, a, b: b(a(F.pad(x, (7, 0), "replicate")).sigmoid()),
        *(conv(stride=2), conv()),
    ),
    "replication before upsampling": (
        *(1, 0),
        lambda x, c: c(F.pad(x, (1, 0), "replicate"))[..., 3:-3],
        nn.ConvTranspose1d(4, 4, 6, 3),
    ),
    "reflection before upsampling": (
        *(1, 2),
        lambda x, c: c(F.pad(x, (1, 0), "reflect")),
        nn.ConvTranspose1d(4, 4, 4, 2, 2),
    ),
    "a crop of a reflection": (1, 2, lambda x, c: c(F.pad(x, (3, 0), "reflect")[..., 1:]), conv()),
    "reflections that join": (
        *(1, 3),
        lambda x, c: F.pad(c(x), (2, 0), "reflect") * F.pad(x[..., :-1], (2, 0), "reflect"),
        conv(2),
    ),
    "zeros like the first frames": (
        1,
        0,
        lambda x: torch.cat([torch.zeros_like(x[..., :2]), x], 2),
    ),
    "replication by hand": (1, 0, lambda x: x - torch.cat([x[..., :1], x[..., :-1]], 2)),
    "reflection by hand": (1, 2, lambda x, c: c(torch.cat([x[..., 1:3].flip(2), x], 2)), conv()),
    "a write to later frames": (1, 0, emphasis),
    "pre-emphasis": (1, 0, lambda x: torch.cat([x[..., :1], x[..., 1:] - 0.9 * x[..., :-1]], 2)),
    "pre-emphasis by an index": (1, 0, lambda x: torch.cat([x[..., 0].unsqueeze(2), x.diff()], 2)),
    "first frames that stay": (1, 2, lambda x, c: torch.cat([x[..., :2], c(x)], 2), conv(5)),
    "a pool of integers": (1, 1, lambda x: F.max_pool2d((x * 9).int(), (1, 3), 1, (0, 1))),
    "differences": (1, 1, lambda x: x.diff()),
    "a split in time": (1, 2, lambda x: x.split([2, x.shape[-1] - 2], -1)[1]),
    "a write to the input": (1, 0, overwrite, conv()),
    "an LSTM after a look ahead": (1, 6, recur, conv(dilation=3), nn.LSTM(4, 3, 2)),
    "a GRU after a look ahead": (2, 3, recur, conv(4), nn.GRU(4, 3, 2, bias=False)),
    # Each frame alone
    "einsum": (1, 0, lambda x: torch.einsum("bgit,gio->bgot", x.unflatten(1, (2, 2)), W)),
    "an inverse": (
        1,
        0,
        lambda x: (x.mT.unflatten(2, (2, 2)) + 9 * torch.eye(2)).inverse().sum(2).mT,
    ),
    "indices": (1, 0, lambda x: x.gather(1, x.argsort(1))[:, [2, 0]] + x.median(1, True).values),
    "a codebook": (1, 0, lambda x: F.embedding(torch.cdist(x.mT, TABLE.T).argmin(2), TABLE.T).mT),
    "a norm for each frame": (
        1,
        0,
        lambda x: F.group_norm(x.mT.flatten(0, 1), 2).view(2, -1, 4).mT,
    ),
    "two recurrences": (
        *(1, 0, dual_path),
        *(nn.GRU(1, 2, batch_first=True, bidirectional=True), nn.GRU(4, 1, batch_first=True)),
    ),
    "attention to a table": (
        1,
        0,
        lambda x: F.scaled_dot_product_attention(x.mT, TABLE.T, TABLE.T).mT,
    ),
    "complex frames": (1, 1, deep_filter),
    # Rates
    "stacked frames": (3, 1, lambda x, c: c(x).mT.reshape(2, -1, 12).mT, conv(4)),
    "repeated frames": (1, 3, lambda x, c: c(x).repeat_interleave(3, -1), conv(2)),
    "interleaved channels": (1, 0, lambda x: x.unflatten(1, (2, 2)).mT.flatten(2)),
    "a pixel shuffle": (2, 0, lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[:, None], 2).sin(), 2)),
    "linear upsampling": (1, 2, lambda x: F.interpolate(x, scale_factor=4, mode="linear")),
    "odd upsampling": (1, 1, lambda x: F.interpolate(x, scale_factor=3, mode="linear")),
    "upsampling to a size": (1, 0, lambda x: F.interpolate(x, 2 * x.shape[-1])),
    # Positions
    "sinusoids": (2, 2, lambda x, c: (y := c(x)) + (frames_of(y) * TABLE[:, :1]).sin(), conv()),
    "a table of positions": (1, 0, lambda x: x + TABLE[:, : x.shape[-1]]),
    "positions over padding": (
        1,
        0,
        lambda x, c: c((y := F.pad(x, (2, 0))) + frames_of(y)),
        conv(),
    ),
    "a triangle beyond the example": (1, 0, lambda x: x.tril(24)),
    "positions alone": (2, 0, lambda x: frames_of(x).cos()),
    "a running mean": (1, 0, lambda x: x.cumsum(2) / torch.ones(x.shape[-1]).cumsum(0)),
    "a cumulative norm": (1, 0, cumulative_norm),
    "running extremes": (1, 1, lambda x: x.diff().cummax(2).values + x.diff().logcumsumexp(2)),
    # Attention
    "rotary attention": (2, 0, rotary),
    "attention over padding": (1, 0, lambda x: rotary(F.pad(x, (3, 0), value=1.0))[..., 3:]),
    "attention with a bias": (1, 0, heads),
    "attention with channels first": (
        *(1, 0),
        lambda x: x @ torch.where(window(x), x.mT @ x, -1e4).softmax(2).transpose(1, 2),
    ),
    "attention with gaps": (
        *(1, 0),
        lambda x: F.scaled_dot_product_attention(*[x.mT] * 3, window(x, 6) & (gaps(x) % 3 == 0)).mT,
    ),
    "attention by einsum": (1, 1, by_einsum),
    "a layer of attention": (1, 0, attend, nn.MultiheadAttention(4, 2, batch_first=True)),
    "a transformer": (
        *(1, 3),
        lambda x, c, layer: layer((y := c(x)).mT, ~window(y, 4, 1)).mT,
        *(conv(), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    ),
    # Overlap-add
    "istft": (4, 4, enhance),
    "istft without centring": (
        2,
        6,
        lambda x: enhance(x, 8, 2, torch.hamming_window, center=False),
    ),
    "istft with a short window": (2, 6, lambda x: enhance(x, 12, 2, win_length=7, normalized=True)),
    "fold": (
        2,
        0,
        lambda x: F.fold(x[..., ::2].sin(), (1, x.shape[-1] + 2), (1, 4), stride=(1, 2)),
    ),
    "unfold and fold": (
        *(1, 4),
        lambda x: F.fold(
            F.unfold(x[:, None], (2, 3), (1, 2), 1).sin(), x.shape[1:], (2, 3), (1, 2), 1
        ),
    ),
}


COMPILED = [
    *("padding before a recurrence", "a learned prefix", "reflection with a stride"),
    *("complex frames", "a table of positions", "running extremes", "rotary attention"),
    *("attention with a bias", "istft", "two recurrences"),
]


def delay_of(name, **options):
    chunk, _, *parts = IDIOMS[name]
    torch.manual_seed(0)
    return streams(Apply(*parts).eval(), torch.randn(2, 4, 36), chunk, **options)


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_streams_in_calls_of_any_size(name):
    assert delay_of(name, varies=True) == IDIOMS[name][1]


@pytest.mark.parametrize("name", COMPILED)
def test_an_idiom_compiles(name):
    assert delay_of(name, compiled=True) == IDIOMS[name][1]


@pytest.mark.parametrize(
    "name", ["a GRU after a look ahead", "complex frames", "running extremes", "istft"]
)
def test_an_idiom_compiles_for_calls_of_any_size(name):
    assert delay_of(name, varies=True, compiled=True) == IDIOMS[name][1]


@pytest.mark.parametrize("length", [Dim("t", min=8, max=20), Dim.AUTO])
def test_a_program_with_dynamic_shapes_streams(length):
    network = Apply(lambda x, c: (y := c(x)) + x[..., -y.shape[-1] :] * frames_of(y).cos(), conv())
    x, shapes = torch.randn(2, 4, 36), ({2: length},)
    exported = torch.export.export(network.eval(), (x[..., :20].clone(),), dynamic_shapes=shapes)
    program, delay = rushlight.stream(exported, chunk=2)
    assert delay == 2
    starts_like(joined(program.module(), x, 2), delay, network(x))


def test_dynamic_shapes_show_which_numbers_follow_the_length():
    network, shapes = Apply(lambda x: x / x.shape[-1]), ({0: Dim("t", max=99)},)
    exported = torch.export.export(network, (torch.ones(20),), dynamic_shapes=shapes)
    with pytest.raises(rushlight.RushlightError, match=r"networks.py:\d+.*with the length"):
        rushlight.stream(exported)


def test_a_table_may_be_hardly_longer_than_the_example():
    network = Apply(lambda x: x + TABLE[:, :20][:, : x.shape[-1]] * frames_of(x))
    x = torch.randn(4, 20)
    program, delay = rushlight.stream(network, (x[:, :18],))
    assert delay == 0
    starts_like(joined(program.module(), x, 1), delay, network(x))


@pytest.mark.parametrize("name", ["one pad for a stack", "rotary attention", "istft"])
def test_an_exported_program_streams_though_it_cannot_be_traced_again(name):
    chunk, expected, *parts = IDIOMS[name]
    network, x = Apply(*parts).eval(), torch.randn(2, 4, 36)
    exported = torch.export.export(network, (x[..., :20].clone(),))
    program, delay = rushlight.stream(exported, chunk=chunk)
    assert delay == expected
    starts_like(joined(program.module(), x, chunk), delay, network(x))


def test_positions_stay_exact_after_days():
    network = Apply(lambda x: x + frames_of(x) % 7 + (frames_of(x) * 1e-9).sin())
    model = rushlight.compile(rushlight.stream(network, (torch.zeros(8),), chunk=2)[0])
    model.load_state_dict({"position": torch.tensor([2**33])})
    frames = 2**34 + torch.arange(6)
    close(joined(model, torch.zeros(6), 2), frames % 7 + (frames * 1e-9).sin())


def test_a_stream_that_outlasts_its_table_of_positions_is_an_error():
    network = Apply(lambda x: x + TABLE[:, : x.shape[-1]])
    model = rushlight.compile(rushlight.stream(network, (torch.zeros(4, 8),), chunk=50)[0])
    close(joined(model, torch.zeros(4, 100), 50), TABLE)
    with pytest.raises(rushlight.RushlightError, match="index"):
        model(torch.zeros(4, 50))


def test_encodec_streams_from_samples_to_samples():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_filters": 2, "hidden_size": 4, "codebook_size": 16, "num_lstm_layers": 1}
    codec = transformers.EncodecModel(transformers.EncodecConfig(upsampling_ratios=[4], **sizes))
    streams(nn.Sequential(codec.encoder, codec.decoder).eval(), torch.randn(1, 1, 200), 4)
