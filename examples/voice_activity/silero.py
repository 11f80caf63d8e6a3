"""Silero VAD as a stateful module. The network and its weights are by the Silero team (MIT).

The weights come from their package, `silero-vad`.
"""

import importlib.util
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

SAMPLE_RATE = 16_000
CHUNK = 512


class SileroVad(nn.Module):
    """The probability of speech in 512 samples at 16 kHz, with the published weights."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
        self.lstm_cell = nn.LSTMCell(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)
        for name, size in (("context", 64), ("h", 128), ("c", 128)):
            self.register_buffer(name, torch.zeros(1, size), persistent=False)
        package = Path(importlib.util.find_spec("silero_vad").origin).parent
        self.load_state_dict(load_file(package / "data" / "silero_vad_16k.safetensors"))

    def forward(self, chunk: Tensor) -> Tensor:
        x = torch.cat([self.context, chunk], 1)
        self.context.copy_(chunk[:, -64:])
        x = self.stft_conv(F.pad(x.unsqueeze(1), (0, 64), mode="reflect"))
        x = torch.sqrt(x[:, :129] ** 2 + x[:, 129:] ** 2)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        h, c = self.lstm_cell(x.squeeze(-1), (self.h, self.c))
        self.h.copy_(h)
        self.c.copy_(c)
        return self.final_conv(h.relu().unsqueeze(-1)).sigmoid().squeeze(-1)


def build() -> tuple[nn.Module, tuple[Tensor]]:
    """For the command line: `rushlight compile silero.py:build -o vad --name vad`."""
    return SileroVad().eval(), (torch.zeros(1, CHUNK),)
