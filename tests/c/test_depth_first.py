"""Chains of layers that run a band of rows at a time take less RAM, and give the same answers."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import rushlight
from rushlight import RushlightError
from rushlight.c.backend import Options, compile_to_c
from rushlight.c.depth_first import choice
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.kinds import Window
from rushlight.ir.types import FLOAT32, INT8, INT32, TensorType
from rushlight.runtime.loading import start
from rushlight.runtime.selection import host_target
from rushlight.targets import TARGETS
from tests.c.int8_layers import centred, pick, tail, weights, window, zero_point
from tests.harness import agrees, close, same_arrays, single_method
from tests.tools import use_target


class RandomLayers:
    """Floats stay small whole numbers, so that their sums are exact in any order."""

    def __init__(self, b, rng):
        self.b, self.rng = b, rng

    def narrowed(self, sums, spread):
        if sums.dtype == INT32:
            return tail(self.b, self.rng, sums, spread)
        return self.b.apply("fmod", sums, 7)

    def widened(self, x):
        return centred(self.b, self.rng, x) if x.dtype == INT8 else x

    def windows(self, x):
        return tuple(window(self.rng, length) for length in x.shape[1:-1])

    def convolution(self, x, windows=None, columns=None):
        rng, windows, channels = self.rng, windows or self.windows(x), x.shape[-1]
        columns = columns or pick(rng, channels, 3, 16, 24)
        groups = pick(rng, 1, channels) if columns == channels else 1
        codes = weights(rng, *(each.size for each in windows), channels // groups, columns)
        kind = kinds.Convolution(windows, groups, zero_point(rng) if x.dtype == INT8 else 0)
        sums = self.b.emit(kind, x, self.b.constant(codes, x.dtype))
        return self.narrowed(sums, 8000 * codes[..., 0].size ** 0.5)

    def same_size(self, x, columns=None):
        size = pick(self.rng, 1, 2, 3, 5)
        before = pick(self.rng, size // 2, size - 1, 0)
        windows = (Window(size, before=before, after=size - 1 - before),) * (x.rank - 2)
        return self.convolution(x, windows, columns)

    def residual(self, x):
        y = self.same_size(self.same_size(x), x.shape[-1])
        return self.narrowed(self.b.apply("add", self.widened(x), self.widened(y)), 150)

    def branches(self, x):
        return self.b.concat([self.same_size(x), self.same_size(x)], -1)

    def pool(self, x):
        size = min(pick(self.rng, 2, 3), *x.shape[1:-1])
        windows = (Window(size, pick(self.rng, 1, 2), 1, *[pick(self.rng, 0, size // 2)] * 2),)
        if self.rng.random() < 0.5:
            return self.b.emit(kinds.Pool("maximum", windows * (x.rank - 2)), x)
        sums = self.b.emit(kinds.Pool("add", windows * (x.rank - 2)), self.widened(x))
        return self.narrowed(sums, 400)

    def gate(self, x):
        peaks = self.b.broadcast(self.b.reduce("maximum", x, range(1, x.rank - 1)), x.shape)
        return self.narrowed(self.b.apply("multiply", *map(self.widened, (x, peaks))), 8000)

    def shifted(self, x):
        return self.b.slice(self.b.pad(x, 1, 2, 1, 5), 1, pick(self.rng, 0, 3), x.shape[1])

    def network(self, x):
        layers = [self.convolution, self.same_size] * 2 + [self.residual, self.branches]
        for _ in range(5):
            x = pick(self.rng, *layers, self.pool, self.gate, self.shifted)(x)
        return self.b.move_axis(x, -1, 1)


def random_network(seed):
    rng = np.random.default_rng(seed)
    space = pick(rng, (int(rng.integers(40, 200)),), (int(rng.integers(20, 50)), 7))
    type_ = TensorType(pick(rng, INT8, FLOAT32), (pick(rng, 1, 1, 2), *space, 4))
    program = single_method([type_], lambda b, x: RandomLayers(b, rng).network(x))
    return program, rng.integers(-128, 128, type_.shape).astype(type_.dtype)


@pytest.mark.parametrize("seed", range(1, 10))
def test_random_networks_give_the_same_bits_in_less_scratch(seed, monkeypatch):
    monkeypatch.setattr(choice, "_BAND_ROWS", [(1, 2, 3, 8)[seed % 4]])
    program, x = random_network(seed)
    name = use_target(("c", "host", "cortex-m4")[seed % 3], monkeypatch)
    target = host_target() if name == "host" else TARGETS[name]
    whole, least = (compile_to_c(program, Options("m", target, max_scratch=n)) for n in (10**9, 0))
    (outputs,) = start(least).run([[x]])
    expected, _, _ = evaluate_method(program.methods[0], [x], [])
    same_arrays(map(np.asarray, outputs), expected, rtol=0, atol=0)
    assert least.manifest.report.scratch_bytes < whole.manifest.report.scratch_bytes


class InvertedResidual(nn.Module):
    def __init__(self, narrow, wide, excites=False):
        super().__init__()
        depthwise = nn.Conv2d(wide, wide, 3, padding=1, groups=wide)
        self.grow = nn.Sequential(nn.Conv2d(narrow, wide, 1), nn.ReLU6(), depthwise, nn.ReLU6())
        self.gate = nn.Conv2d(wide, wide, 1) if excites else None
        self.shrink = nn.Conv2d(wide, narrow, 1)

    def forward(self, x):
        y = self.grow(x)
        return x + self.shrink(y * self.gate(y.mean((2, 3), True)).sigmoid() if self.gate else y)


def in_integers(module, x):
    """The program, and some codes for it."""
    program = rushlight.quantize(module.eval(), [(x,)], integer_only=True)
    return program, torch.randint(-128, 128, x.shape, dtype=torch.int8)


def bottleneck(**options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), InvertedResidual(8, 64, **options)
    module, x = nn.Sequential(*layers, nn.Conv2d(8, 2, 3, 2)), torch.randn(1, 3, 24, 24)
    return in_integers(module, x)


def test_a_microcontroller_holds_no_wide_tensor_and_loses_no_time(monkeypatch):
    (program, x), target = bottleneck(), use_target("cortex-m4", monkeypatch)
    chained = rushlight.compile(program, target=target)
    monkeypatch.setattr(choice, "_SMALL_TENSOR", 10**9)
    whole = rushlight.compile(program, target=target)
    assert 4 * chained.report.scratch_bytes < whole.report.scratch_bytes
    assert torch.equal(chained(x), whole(x))
    ours, theirs = (each.benchmark([(x,)]).instructions for each in (chained, whole))
    assert ours < 1.02 * theirs


def test_squeeze_excite_holds_one_wide_tensor_as_codes():
    report = rushlight.compile(bottleneck(excites=True)[0], target="c").report
    assert report.scratch_bytes < 1.5 * 24 * 24 * 64


def test_a_transposed_convolution_stores_no_sums():
    layer, x = nn.ConvTranspose2d(8, 8, 3, 2, 1, groups=4), torch.randn(1, 8, 9, 9)
    program, x = in_integers(nn.Sequential(layer, nn.ReLU(), nn.Conv2d(8, 1, 1)), x)
    model = rushlight.compile(program, target="c")
    rushlight.verify(model, program, [(x,)])
    assert not [each for each in model.report.arena if each.type.startswith("i32")]


def test_a_depthwise_layer_runs_in_place():
    class Gated(nn.Module):
        """The means need the whole input of the layer and its whole result."""

        def __init__(self):
            super().__init__()
            self.grow, self.filter = nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16)

        def forward(self, x):
            x = self.grow(x)
            x = self.filter(x * x.mean())
            return (x * x.mean()).amax((2, 3))

    tensor_bytes = 16 * 32 * 8 * 4
    agrees(Gated(), [(torch.randn(1, 1, 32, 8),)], target="c", max_ram=tensor_bytes * 5 // 4)


def test_a_model_fits_in_the_least_ram_that_a_failure_names(monkeypatch):
    (program, x), target = bottleneck(), use_target("cortex-m55", monkeypatch)
    with pytest.raises(RushlightError, match="least RAM") as raised:
        rushlight.compile(program, target=target, max_ram=1000)
    least = int(re.findall(r"reach is ([\d,]+)", str(raised.value))[0].replace(",", ""))
    small, usual = (rushlight.compile(program, target=target, max_ram=n) for n in (least, None))
    assert small.report.image.ram_bytes <= least < usual.report.image.ram_bytes
    assert torch.equal(small(x), usual(x))


class CausalStack(nn.Module):
    def __init__(self):
        super().__init__()
        wide = nn.Conv1d(2, 64, 3, dilation=2), nn.GELU(), nn.Conv1d(64, 64, 9, groups=64)
        self.layers = nn.Sequential(*wide, nn.Tanh(), nn.Conv1d(64, 2, 1))
        self.register_buffer("history", torch.zeros(1, 2, 12))

    def forward(self, x):
        seen = torch.cat([self.history, x], -1)
        self.history.copy_(seen[..., -12:])
        return self.layers(seen)


def test_a_chain_may_read_state_and_use_threads():
    calls = [(torch.randn(1, 2, 1009),) for _ in range(3)]
    agrees(CausalStack(), calls, max_ram=64 * 1009 * 4 // 2, threads=2)


def test_a_chain_may_have_a_length_that_varies():
    layers, shapes = CausalStack().layers.eval(), ({2: Dim("n", min=16, max=400)},)
    x, limit = torch.randn(1, 2, 400), 64 * 400 * 4 // 2
    model = rushlight.compile(layers, (x[..., :99].clone(),), dynamic_shapes=shapes, max_ram=limit)
    for length in (16, 101, 400):
        close(model(x[..., :length]), layers(x[..., :length]))


def test_the_report_counts_inputs_and_outputs(monkeypatch):
    target = use_target("cortex-m4", monkeypatch)
    report = rushlight.compile(nn.Linear(300, 2).eval(), (torch.ones(300),), target=target).report
    assert (report.input_bytes, report.output_bytes) == (1200, 8)
    assert re.search(rf"all RAM +{report.image.ram_bytes + 1208:,}", str(report))
