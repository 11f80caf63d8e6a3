"""Other shapes of the workloads' kinds: odd widths, other dilations and lengths, and chunks."""

import torch
from torch import Tensor, nn

from benchmarks.workloads import CausalConv, DecoderLayer, GruStep, Recipe, noise


class ChunkedRecurrence(nn.Module):
    """A stock recurrent layer over several frames a call."""

    def __init__(self, kind: type[nn.RNNBase], inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.layer = kind(inputs, width, layers, batch_first=True)
        self.head = nn.Linear(width, inputs)
        self.register_buffer("h", torch.zeros(layers, 1, width))
        self.register_buffer("c", torch.zeros(layers, 1, width))

    def forward(self, frames: Tensor) -> Tensor:
        if isinstance(self.layer, nn.LSTM):
            y, (h, c) = self.layer(frames, (self.h, self.c))
            self.c.copy_(c)
        else:
            y, h = self.layer(frames, self.h)
        self.h.copy_(h)
        return self.head(y).sigmoid()


class Tcn(nn.Module):
    def __init__(self, width: int, dilations: list[int], separable: bool = True) -> None:
        super().__init__()
        self.stem = nn.Conv1d(40, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                CausalConv(width, dilation, groups=width if separable else 1),
                nn.Conv1d(width, width, 1),
                nn.BatchNorm1d(width),
                nn.ReLU(),
            )
            for dilation in dilations
        )
        self.head = nn.Linear(width, 12)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stem(frames)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x[:, :, -1]).softmax(1)


class GatedWavenet(nn.Module):
    def __init__(self, width: int, dilations: list[int]) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.dilated = nn.ModuleList(CausalConv(width, dilation) for dilation in dilations)
        self.mix = nn.ModuleList(nn.Conv1d(width // 2, width, 1) for _ in dilations)

    def forward(self, block: Tensor) -> Tensor:
        x = self.stem(block)
        for dilated, mix in zip(self.dilated, self.mix, strict=True):
            signal, gate = dilated(x).chunk(2, 1)
            x = x + mix(signal.tanh() * gate.sigmoid())
        return self.head(x)


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int, context: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(300, width), nn.Linear(width, 300)
        self.layers = nn.ModuleList(DecoderLayer(width, heads, context) for _ in range(layers))
        half = width // heads // 2
        self.register_buffer("frequency", 1e4 ** -(torch.arange(half) / half))
        self.register_buffer("slots", torch.arange(context).view(1, -1))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.embed(token)
        angle, mask = position * self.frequency, self.slots <= position
        for layer in self.layers:
            x = layer(x, position, angle, mask)
        return self.head(x)


def decoder(width: int, heads: int, context: int, layers: int) -> Recipe:
    calls = [
        (torch.tensor([position % 300]), torch.tensor([position])) for position in range(context)
    ]
    return lambda: (Decoder(width, heads, context, layers), calls)


VARIATIONS: dict[str, Recipe] = {
    "odd_gru": lambda: (
        nn.Sequential(GruStep(37, 53), GruStep(53, 101), nn.Linear(101, 19)),
        noise(1, 37),
    ),
    "chunked_lstm": lambda: (ChunkedRecurrence(nn.LSTM, 40, 100, 2), noise(1, 10, 40)),
    "chunked_gru": lambda: (ChunkedRecurrence(nn.GRU, 65, 70, 1), noise(1, 16, 65)),
    "odd_tcn": lambda: (Tcn(45, [1, 3, 9, 27, 81]), noise(1, 40, 5)),
    "dense_tcn": lambda: (Tcn(52, [1, 4, 16, 64], separable=False), noise(1, 40, 8)),
    "gated_wavenet": lambda: (GatedWavenet(20, [1, 3, 9, 27, 81, 243] * 2), noise(1, 1, 100)),
    "odd_decoder": decoder(width=100, heads=5, context=300, layers=3),
    "long_decoder": decoder(width=96, heads=2, context=1500, layers=2),
}
