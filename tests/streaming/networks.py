"""Seeded random networks on `[batch, channels, time]`, from every layer that can be streamed."""

import random

import torch
from torch import nn
from torch.nn import functional as F


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Builder:
    """Each layer keeps the number of channels. `rate` is the frames left of each that goes in."""

    def __init__(self, seed, channels=4):
        self.random, self.channels = random.Random(seed), channels
        self.stride = self.rate = 1

    def pick(self, *choices):
        return self.random.choice(choices)

    def network(self):
        anywhere = [self.same_length, self.same_length, self.valid, self.strided, self.transposed]
        anywhere += [self.pool, self.shift, self.branches, self.stack]
        return nn.Sequential(*(self.pick(*anywhere)() for _ in range(self.pick(3, 4, 5)))).eval()

    def slowed(self, stride):
        self.stride *= stride
        return stride

    def conv(self, size, **options):
        return nn.Conv1d(self.channels, self.channels, size, groups=self.pick(1, 2, 4), **options)

    def same_length(self):
        kinds = [self.causal, self.chomped, self.same, self.plane, self.by_frame, self.recurrent]
        return self.pick(*kinds, lambda: Apply(lambda x: 0.1 * x.cumsum(2)))()

    def causal(self):
        size, dilation, fill = self.pick(2, 3), self.pick(1, 2, 4), self.pick(0.0, 0.0, 0.5)
        padding = nn.ConstantPad1d(((size - 1) * dilation, 0), fill)
        return nn.Sequential(padding, self.conv(size, dilation=dilation), nn.Sigmoid())

    def chomped(self):
        dilation = self.pick(1, 3)
        conv = self.conv(3, dilation=dilation, padding=2 * dilation)
        return Apply(lambda x, conv: conv(x)[..., : -2 * dilation].cos(), conv)

    def same(self):
        return self.conv(self.pick(2, 3, 4, 5), dilation=self.pick(1, 2), padding="same")

    def valid(self):
        return self.conv(self.pick(1, 2, 3), dilation=self.pick(1, 2), padding=self.pick(0, 0, 3))

    def strided(self):
        stride = self.slowed(self.pick(2, 3))
        return self.conv(self.pick(1, 2, 3, 5), stride=stride, padding=self.pick(0, 1, 2))

    def transposed(self):
        stride, size = self.pick(1, 2, 3), self.pick(1, 2, 3, 4, 6)
        options = {"padding": self.pick(0, 1), "dilation": self.pick(1, 1, 2)}
        options |= {"output_padding": self.pick(0, stride - 1), "groups": self.pick(1, 2)}
        return nn.ConvTranspose1d(self.channels, self.channels, size, stride, **options)

    def pool(self):
        size, stride = self.pick(2, 3, 4), self.slowed(self.pick(1, 2))
        options = {"padding": self.pick(0, size // 2), "ceil_mode": self.pick(False, True)}
        if self.pick(False, True):
            return nn.MaxPool1d(size, stride, dilation=self.pick(1, 2), **options)
        return nn.AvgPool1d(size, stride, count_include_pad=self.pick(False, True), **options)

    def shift(self):
        widths = self.pick((2, 0), (1, 1), (-1, 0), (0, -2), (3, -3))
        return Apply(lambda x: F.pad(x.sin() + 1, widths, value=0.25).tanh())

    def stack(self):
        """Valid convolutions with residuals cropped from the end, after one pad for them all."""

        def run(x, padding, *layers):
            x = padding(x)
            for layer in layers:
                y = layer(x).tanh()
                x = y + x[..., -y.shape[-1] :]
            return x

        layers = [self.conv(self.pick(2, 3), dilation=dilation) for dilation in (1, 2)]
        return Apply(run, nn.ConstantPad1d((self.pick(2, 6, 9), 0), 0.5), *layers)

    def plane(self):
        """A 2-D convolution, with time as either of its axes."""
        conv = nn.Conv2d(1, 2, self.pick((3, 3), (2, 3), (3, 4)), padding="same")
        if self.pick(False, True):
            return Apply(lambda x, conv: conv(x[:, None]).mean(1), conv)
        return Apply(lambda x, conv: conv(x.mT.unsqueeze(1)).amax(1).transpose(1, 2), conv)

    def by_frame(self):
        count = self.channels
        norm = nn.BatchNorm1d(count)
        norm.running_mean.normal_()
        dense = nn.Sequential(nn.Linear(count, 2 * count), nn.GLU(), nn.LayerNorm(count))
        return self.pick(
            nn.Sequential(norm, nn.PReLU(count)),
            Apply(lambda x, dense: dense(x.permute(0, 2, 1)).permute(0, 2, 1), dense),
            Apply(lambda x: x.unflatten(1, (2, -1)).softmax(2).flatten(1, 2)),
        )

    def recurrent(self):
        kind, first = self.pick(nn.GRU, nn.LSTM), self.pick(False, True)
        layer = kind(self.channels, self.channels, self.pick(1, 2), batch_first=first)
        there, back = ((0, 2, 1), (0, 2, 1)) if first else ((2, 0, 1), (1, 2, 0))
        return Apply(lambda x, layer: layer(x.permute(there))[0].permute(back), layer)

    def branches(self):
        def halves(x, first, second):
            return torch.cat([first(x).chunk(2, 1)[0], second(x).split(2, 1)[1]], 1)

        join = self.pick(halves, lambda x, first, second: x + first(x) * second(x))
        return Apply(join, self.same_length(), self.same())
