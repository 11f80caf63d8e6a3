"""Programs whose sizes vary. Each gives a module, its successive calls and `dynamic_shapes`."""

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.corpus.cases import Stateful

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def module_of(forward, **members):
    return type("Varying", (Stateful,), {"forward": forward})(**members).eval()


def of_lengths(shape, *lengths):
    """Calls of one random tensor, whose axes that are None take each length in turn."""
    return [(torch.randn([size or length for size in shape]),) for length in lengths]


def along(axis, most, least=1):
    return ({axis: Dim("n", min=least, max=most)},)


@case
def subsampling():
    layers = nn.Conv1d(3, 20, 5, 2, 2), nn.GELU(), nn.Conv1d(20, 20, 3, 1, 1, groups=20)
    net = nn.Sequential(*layers, nn.MaxPool1d(3, 2, 1), nn.ConvTranspose1d(20, 4, 4, 2, 1))
    module = module_of(lambda self, x: (y := self.net(x), y.var(-1)), net=net)
    return module, of_lengths((2, 3, None), 30, 70, 9, 41), along(2, 70, 9)


@case
def transformer_over_a_batch():
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
    shapes = ({0: Dim("batch", max=3), 1: Dim("n", max=40)},)
    calls = [(torch.randn(*size, 16),) for size in ((2, 7), (1, 1), (3, 40), (1, 19), (3, 1))]
    return module_of(lambda self, x: self.layer(x), layer=layer), calls, shapes


@case
def image_classifier():
    layers = nn.Conv2d(3, 16, 3, 1, 1), nn.InstanceNorm2d(16), nn.Conv2d(16, 16, 3, 1, 1)
    net = nn.Sequential(*layers, nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    calls = [(torch.randn(1, 3, *size),) for size in ((6, 9), (16, 20), (11, 4))]
    shapes = ({2: Dim("h", min=4, max=16), 3: Dim("w", min=4, max=20)},)
    return module_of(lambda self, x: self.net(x), net=net), calls, shapes


@case
def audio_blocks():
    def forward(self, x):
        seen = torch.cat([self.history, x], 2)
        self.history.copy_(seen[:, :, -40:])
        return self.conv(seen)

    module = module_of(forward, conv=nn.Conv1d(6, 6, 3, dilation=20), history=torch.zeros(1, 6, 40))
    return module, of_lengths((1, 6, None), 32, 1, 5, 100, 39, 40, 2, 41), along(2, 100)


@case
def recurrent_layers():
    def forward(self, x):
        y, self.hidden = self.gru(x, self.hidden)
        return self.lstm(y)[0]

    lstm = nn.LSTM(6, 5, bidirectional=True, batch_first=True)
    module = module_of(forward, gru=nn.GRU(3, 6, 2, batch_first=True), lstm=lstm)
    module.hidden = None
    return module, of_lengths((2, None, 3), 4, 1, 12, 7), along(1, 12)


@case
def cache_with_a_python_counter():
    def forward(self, x):
        places = self.filled + torch.arange(x.shape[2])
        self.keys[:, :, places] = x
        self.filled += x.shape[2]
        seen = torch.arange(48) <= places[:, None]
        return F.scaled_dot_product_attention(x, self.keys, -self.keys, seen)

    module = module_of(forward, keys=torch.zeros(1, 2, 48, 8))
    module.filled = 0
    return module, of_lengths((1, 2, None, 8), 9, 1, 1, 20, 1, 2), along(2, 20)


@case
def python_asks_whether_a_size_is_one():
    module = module_of(lambda self, x: x.cumsum(0) if x.shape[0] > 1 else -x)
    return module, of_lengths((None, 2), 1, 3, 2, 1), along(0, 5)


@case
def branch_and_loop():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x.flip(0) - x.mean(0), (x,))
        more, step = (lambda n, y: n < 3), (lambda n, y: (n + 1, y + y.sum(0)))
        return torch.while_loop(more, step, (torch.tensor(0), y))[1]

    return module_of(forward), of_lengths((None, 3), 4, 9, 2, 1, 5, 6), along(0, 9)


@case
def derived_size_and_a_mutated_input():
    def forward(self, x, y):
        x.add_(y.view(-1, 2, 3).sum(1))
        return y[1::2] / y.shape[0]

    n = Dim("n", max=6)
    calls = [(torch.randn(size, 3), torch.randn(2 * size, 3)) for size in (3, 6, 1)]
    return module_of(forward), calls, ({0: n}, {0: 2 * n})


@case
def detections():
    def forward(self, boxes, scores):
        best, classes = scores.max(1)
        keep = best > 0.8
        order = best[keep].argsort(descending=True)
        return boxes[keep][order], classes[keep][order], torch.nonzero(scores > 0.9)

    scores = torch.rand(14, 3), torch.zeros(14, 3), torch.rand(14, 3) + 1, torch.rand(14, 3)
    return module_of(forward), [(torch.randn(14, 4), each) for each in scores], None


@case
def greedy_ctc():
    def forward(self, logits):
        tokens = torch.unique_consecutive(logits.argmax(-1))
        return tokens.masked_select(tokens != 0)

    return module_of(forward), of_lengths((None, 3), 12, 1, 30, 2), along(0, 30)


@case
def slice_whose_length_is_an_input():
    module = module_of(lambda self, x, length: (x[: length.item()], x[length.item() :].sum(0)))
    return module, [(torch.randn(8, 3), torch.tensor(n)) for n in (3, 8, 0, 20, -2)], None


@case
def each_sequence_alone():
    """What the refusal of a packed sequence advises."""

    def forward(self, x, lengths):
        finals = []
        for i in range(x.shape[0]):
            n = lengths[i].item()
            torch._check(n >= 1)
            torch._check(n <= x.shape[1])
            finals.append(self.lstm(x[i : i + 1, :n])[1][0])
        return torch.cat(finals, 1)

    calls = [(torch.randn(2, 5, 4), torch.tensor(n)) for n in ([5, 3], [1, 4])]
    lstm = nn.LSTM(4, 6, batch_first=True, bidirectional=True)
    return module_of(forward, lstm=lstm), calls, None


@case
def buffers_used_to_their_full_length():
    def forward(self, x):
        n = x.shape[1]
        self.cache[:, :n] = x
        return (x @ x.mT).masked_fill(self.mask[:, :n, :n] == 0, -1), self.cache.sum(1)

    module = module_of(forward, cache=torch.zeros(2, 9, 4), mask=torch.ones(1, 9, 9).tril())
    return module, of_lengths((2, None, 4), 9, 5, 1, 9, 8), along(1, 9)


@case
def median_and_running_log_sum():
    module = module_of(lambda self, x: x.median(0)[0].logcumsumexp(0) + x.logcumsumexp(0))
    return module, of_lengths((None, 3), 4, 2, 9, 7), along(0, 9, 2)


@case
def lengths_of_one_inside():
    def forward(self, x):
        return self.conv(x), F.pad(x, (0, -x.shape[2] % 4)).reshape(3, -1, 4).sum(-1)

    module = module_of(forward, conv=nn.Conv1d(3, 2, 3, 2, 1))
    return module, of_lengths((1, 3, None), 7, 1, 2, 3, 4, 5, 12), along(2, 12)


@case
def branch_on_a_derived_length_of_one():
    module, n = (
        module_of(lambda self, x, y: y * 2 if y.shape[0] == 1 else y),
        Dim("n", min=2, max=6),
    )
    return module, [(torch.randn(k), torch.randn(k - 1)) for k in (4, 2, 6)], ({0: n}, {0: n - 1})


@case
def diagonal():
    shapes = (dict.fromkeys((0, 1), Dim("n", min=2, max=7)),)
    return module_of(lambda self, x: x.diagonal()), of_lengths((None, None), 4, 7, 2), shapes
