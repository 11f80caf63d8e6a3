"""The layers of the crossed programs. Each takes and gives `[1, channels, frames]`.

A program names them by the text of a call, such as `causal(3, 2, 1)`, without the channels.
"""

from collections import deque

import torch
from torch import nn
from torch.nn import functional as F

from tests.streaming.networks import Apply

ACTIVATIONS = ["relu", "relu6", "tanh", "sigmoid", "gelu", "silu", "hardswish", "leaky_relu"]


def on_frames(layer):
    return Apply(lambda x, layer: layer(x.transpose(1, 2)).transpose(1, 2), layer)


def conv(c, size, is_depthwise=False, **options):
    return nn.Conv1d(c, c, size, groups=c if is_depthwise else 1, **options)


# ---- What can be streamed ----


def activation(c, name):
    return Apply(lambda x: getattr(F, name)(x))


def causal(c, size, dilation, is_depthwise):
    padding = nn.ConstantPad1d(((size - 1) * dilation, 0), 0.0)
    return nn.Sequential(padding, conv(c, size, is_depthwise, dilation=dilation))


def centred(c, size, is_depthwise, mode):
    norm = nn.BatchNorm1d(c)
    norm.running_mean.normal_(0, 0.3)
    layer = conv(c, size, is_depthwise, padding=size // 2, padding_mode=mode)
    return nn.Sequential(layer, norm, nn.ReLU())


def bottleneck(c, factor, size):
    wide = factor * c
    inner = nn.Conv1d(c, wide, 1), nn.ReLU6(), *causal(wide, size, 1, True), nn.Conv1d(wide, c, 1)
    return Apply(lambda x, inner: x + inner(x), nn.Sequential(*inner))


def gated(c, dilation):
    def run(x, first, second):
        return x + first(x).tanh() * second(x).sigmoid()

    return Apply(run, causal(c, 2, dilation, False), causal(c, 2, dilation, False))


def dense(c, width, norm):
    layers = nn.Linear(c, width), nn.ReLU(), nn.Linear(width, c), getattr(nn, norm)(c)
    return on_frames(nn.Sequential(*layers))


def image(c, planes, size, is_depthwise):
    """Time is the image's rows, and the channels are its columns."""
    middle = nn.Conv2d(
        planes, planes, size, padding=size // 2, groups=planes if is_depthwise else 1
    )
    layers = (
        nn.Conv2d(1, planes, 3, padding=1),
        nn.ReLU(),
        middle,
        nn.ReLU(),
        nn.Conv2d(planes, 1, 1),
    )
    return Apply(
        lambda x, net: net(x.transpose(1, 2)[:, None])[:, 0].transpose(1, 2), nn.Sequential(*layers)
    )


def pool(c, kind, size):
    return getattr(nn, f"{kind}Pool1d")(size, 1, size // 2)


def down_and_up(c, size):
    return nn.Sequential(
        conv(c, 2, stride=2), nn.ReLU(), nn.ConvTranspose1d(c, c, size, 2, size // 2 - 1)
    )


def recurrent(c, kind):
    return on_frames(Apply(lambda x, layer: layer(x)[0], getattr(nn, kind)(c, c, batch_first=True)))


def shuffle(c, shift):
    return Apply(lambda x: torch.cat([x[:, shift:], -x[:, :shift]], 1))


def softmax(c):
    return Apply(lambda x: x.softmax(1) * 3)


def spectrum(c):
    return Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1) * 0.5j, c, dim=1) + x)


class Attention(nn.Module):
    """With a window it can be streamed."""

    def __init__(self, c, heads, width, window):
        super().__init__()
        self.heads, self.window = heads, window
        self.project, self.out = nn.Linear(c, 3 * heads * width), nn.Linear(heads * width, c)

    def split(self, x):
        return (
            self.project(x.transpose(1, 2))
            .unflatten(2, (3, self.heads, -1))
            .permute(2, 0, 3, 1, 4)
            .unbind()
        )

    def join(self, x, attended):
        return x + self.out(attended.transpose(1, 2).flatten(2)).transpose(1, 2)

    def forward(self, x):
        places = torch.arange(x.shape[2])
        behind = places[:, None] - places
        mask = (behind >= 0) & (behind < self.window) if self.window else None
        return self.join(x, F.scaled_dot_product_attention(*self.split(x), mask))


# ---- What needs the whole sequence ----


def squeeze_excite(c):
    return Apply(lambda x, fc: x * fc(x.mean(2)).sigmoid()[..., None], nn.Linear(c, c))


def both_ways(c, kind):
    layer = getattr(nn, kind)(c, c, batch_first=True, bidirectional=True)
    return on_frames(Apply(lambda x, layer: layer(x)[0][..., c // 2 : c // 2 + c], layer))


def branch(c):
    """Its test is far from any rounding, since it reads only a count of calls."""

    def run(self, x):
        self.calls += 1
        return torch.cond(self.calls % 3 == 1, self.layer, lambda x: x * 0.5, (x.contiguous(),))

    made = type("Branch", (nn.Module,), {"forward": run})()
    made.layer = conv(c, 1)
    made.register_buffer("calls", torch.tensor(0))
    return made


def repeated(c, trips):
    def run(x, layer):
        start = torch.tensor(0), x.clone(memory_format=torch.contiguous_format)
        return torch.while_loop(
            lambda n, x: n < trips, lambda n, x: (n + 1, layer(x).tanh()), start
        )[1]

    return Apply(run, conv(c, 1))


# ---- What has state ----


class History(nn.Module):
    """A causal convolution whose past is a buffer, an attribute, or made by the first call."""

    def __init__(self, c, dilation, is_depthwise, holder):
        super().__init__()
        self.layer, self.length = conv(c, 3, is_depthwise, dilation=dilation), 2 * dilation
        if holder == "buffer":
            self.register_buffer("past", torch.zeros(1, c, self.length))
        else:
            self.past = torch.zeros(1, c, self.length) if holder == "attribute" else None

    def forward(self, x):
        if self.past is None:
            self.past = x.new_zeros(1, x.shape[1], self.length)
        seen = torch.cat([self.past, x], 2)
        self.past = seen[..., -self.length :]
        return self.layer(seen)


class Carried(nn.Module):
    def __init__(self, c, kind):
        super().__init__()
        self.layer, self.hidden = getattr(nn, kind)(c, c, batch_first=True), None

    def forward(self, x):
        y, self.hidden = self.layer(x.transpose(1, 2), self.hidden)
        return y.transpose(1, 2)


class Echo(nn.Module):
    def __init__(self, c, calls):
        super().__init__()
        self.frames, self.layer = deque([torch.zeros(1, c, 1)] * calls, calls), conv(c, 1)

    def forward(self, x):
        y = x + self.layer(self.frames[0])
        self.frames.append(x[..., -1:].clone())
        return y


class Smoothed(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.level, self.is_first = torch.zeros(1, c, 1), True

    def forward(self, x):
        newest = x[..., :1]
        self.level = newest * 1 if self.is_first else 0.75 * self.level + 0.25 * newest
        self.is_first = False
        return x - 0.5 * self.level


class Cached(Attention):
    """Attends to the first frame of each recent call, through a cache at a Python counter."""

    def __init__(self, c, heads, width, slots):
        super().__init__(c, heads, width, None)
        self.keys, self.values = (torch.zeros(1, heads, slots, width) for _ in "kv")
        self.count = 0

    def forward(self, x):
        (queries, keys, values), slots = self.split(x), self.keys.shape[2]
        self.keys[:, :, self.count % slots] = keys[:, :, 0]
        self.values[:, :, self.count % slots] = values[:, :, 0]
        self.count += 1
        mask = (torch.arange(slots) < self.count)[None]
        return self.join(x, F.scaled_dot_product_attention(queries, self.keys, self.values, mask))


FLAG = [False, True]
STREAMING = {
    activation: [ACTIVATIONS],
    causal: [[1, 2, 3, 5], [1, 2, 8], FLAG],
    centred: [[1, 3, 5], FLAG, ["zeros", "zeros", "replicate"]],
    bottleneck: [[2, 4], [3, 5]],
    gated: [[1, 4]],
    dense: [[7, 32, 96, 130], ["Identity", "LayerNorm", "RMSNorm"]],
    image: [[3, 8, 16], [1, 3], FLAG],
    pool: [["Max", "Avg"], [3, 5]],
    down_and_up: [[2, 4]],
    recurrent: [["GRU", "LSTM", "RNN"]],
    shuffle: [[1, 2]],
    softmax: [],
    spectrum: [],
    Attention: [[1, 2, 3], [4, 16, 20], [2, 5]],
}
WHOLE = {
    squeeze_excite: [],
    both_ways: [["GRU", "LSTM"]],
    repeated: [[1, 3]],
    Attention: [[1, 4], [8, 32], [0]],
}
STATEFUL = {
    History: [[1, 4, 24], FLAG, ["buffer", "attribute", "first call"]],
    Carried: [["GRU", "LSTM"]],
    Echo: [[1, 3]],
    Smoothed: [],
    Cached: [[1, 2], [8, 16], [3, 40]],
    branch: [],
}
"""For each layer, the choices for each of its arguments."""


def build(texts, channels):
    makers = {
        make.__name__: lambda *arguments, make=make: make(channels, *arguments)
        for make in (*STREAMING, *WHOLE, *STATEFUL)
    }
    return nn.Sequential(*(eval(text, makers) for text in texts)).eval()
