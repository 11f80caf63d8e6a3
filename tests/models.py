"""Small stateful models that several folders of tests share."""

import torch
from torch import nn


class Notebook(nn.Module):
    """Writes a row of a cache, and keeps a total and a delay line."""

    def __init__(self, width=6):
        super().__init__()
        self.mix = nn.Linear(width, width)
        self.register_buffer("cache", torch.zeros(4, width))
        self.register_buffer("history", torch.arange(40.0 * width).reshape(width, 40))
        self.register_buffer("count", torch.tensor(5))

    def forward(self, x, position):
        self.count += 1
        self.cache.index_copy_(0, position, self.mix(x).tanh())
        joined = torch.cat([self.history, x.T], 1)
        self.history.copy_(joined[:, 1:])
        return self.cache.sum(0) + joined[:, 0], self.count * 2


def notebook(width=6, count=6):
    torch.manual_seed(0)
    calls = [(torch.randn(1, width), torch.tensor([n % 4])) for n in range(count)]
    return Notebook(width).eval(), calls


class LateIndex(nn.Module):
    """Indexes with what a loop made of the state, so the check comes after a write."""

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("table", torch.arange(4.0))

    def forward(self, steps):
        def body(n, place, table):
            return n - 1, place + 1, table.index_add(0, place, torch.ones(1))

        carries = (steps, self.place, self.table)
        _, place, table = torch.while_loop(lambda n, *_: n > 0, body, carries)
        self.place.copy_(place)
        self.table.copy_(table)
        return table.sum()
