"""What targets with a cache do to convolutions: each method is chosen, and keeps the answer."""

import pytest
import torch
from torch import nn

import rushlight
from rushlight.c.kernels import gemm
from tests.harness import agrees, close
from tests.tools import use_target


@pytest.fixture(params=["host", "neon", "avx512"])
def target(request, monkeypatch):
    torch.manual_seed(0)
    return use_target(request.param, monkeypatch)


@pytest.fixture
def tilings(monkeypatch):
    chosen, choose = [], gemm.choose_tiling
    monkeypatch.setattr(gemm, "choose_tiling", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    return chosen


class SideBySide(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def check_side_by_side(layers, sizes, target):
    pairs = zip(layers, sizes, strict=True)
    images = tuple(torch.randn(batch, layer.in_channels, *size) for layer, (batch, *size) in pairs)
    return agrees(SideBySide(layers), [images], target=target)


def test_winograd_takes_odd_sizes_any_padding_and_a_batch(target, tilings):
    layers = [
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Conv2d(48, 37, 3),
        nn.Conv2d(272, 70, 3, padding=(2, 0)),
    ]
    check_side_by_side(layers, [(2, 9, 13), (1, 6, 31), (1, 8, 10)], target)
    assert all(each.geometry.winograd for each in tilings)


def test_with_winograd_a_nan_spreads_only_over_its_window():
    x = torch.randn(1, 16, 12, 12)
    x[0, 3, 4, 7] = x[0, 0, 11, 0] = torch.nan
    agrees(nn.Conv2d(16, 16, 3, padding=1), [(x,)])


def test_tiles_span_the_rows_of_small_images(target, tilings):
    layers = [
        nn.Conv2d(24, 64, 3, padding=1),
        nn.Conv2d(40, 33, 3, stride=2, padding=1),
        nn.Conv2d(64, 32, (2, 3), dilation=(2, 1), padding=(0, 1), groups=2),
        nn.Conv2d(100, 16, 1, stride=2),
    ]
    check_side_by_side(layers, [(1, 7, 7), (2, 13, 4), (1, 9, 2), (1, 14, 3)], target)
    assert any(each.spans_rows and each.geometry.is_padded for each in tilings)


@pytest.mark.parametrize("int8", [False, True])
def test_an_inverted_bottleneck_never_holds_its_wide_tensor(int8):
    wide = nn.Conv2d(4, 96, 1), nn.ReLU6(), nn.Conv2d(96, 96, 3, 2, 1, groups=96), nn.ReLU6()
    module, x = nn.Sequential(*wide, nn.Conv2d(96, 8, 1)).eval(), torch.randn(1, 4, 101, 80)
    source = (rushlight.quantize(module, [(x,)], int8_io=True),) if int8 else (module, (x,))
    x = torch.randint(-128, 128, x.shape, dtype=torch.int8) if int8 else x
    model, portable = (rushlight.compile(*source, target=target) for target in ("host", "c"))
    torch.testing.assert_close(model(x), portable(x), **{"rtol": 0, "atol": 0} if int8 else {})
    assert model.report.scratch_bytes < 96 * 101 * 80 * 4 / 2


class ThinEcho(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv1d(1, 2, 5, padding=2), nn.Conv1d(2, 2, 2, groups=2)
        self.dilated = nn.Conv1d(2, 2, 3, dilation=40)
        self.register_buffer("history", torch.zeros(2, 2, 80))

    def forward(self, block):
        window = torch.cat([self.history, self.stem(block)], 2)
        self.history.copy_(window[:, :, -80:])
        return self.head(self.dilated(window).tanh())


THIN = {
    "sound": (ThinEcho, (2, 1, 37)),
    "image": (lambda: nn.Conv2d(2, 1, (3, 2), (2, 1), (1, 1), (1, 2)), (1, 2, 7, 35)),
}


@pytest.mark.parametrize("name", THIN)
def test_few_channels_need_no_gemm(name, target, tilings):
    make, shape = THIN[name]
    agrees(make(), [(torch.randn(shape),) for _ in range(6)], target=target)
    assert not tilings


def test_a_long_padded_filter_loads_whole_vectors(tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 2, 9, padding=4), nn.Tanh(), nn.Conv1d(2, 1, 7, padding=6))
    agrees(module, [(torch.randn(1, 2, 100),)], dump=tmp_path)
    code = next(tmp_path.glob("*loops.c")).read_text()
    assert "v_load(" in code and "lanes" not in code


def test_the_input_under_a_masked_tap_does_not_matter():
    layer, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(1, 16, 12, 12)
    layer.weight.data[:, :, 2], x[:, :, 11] = 0, 1e9
    close(rushlight.compile(layer.eval(), (x,))(x)[:, :, :11], layer(x)[:, :, :11])


def test_a_limit_on_memory_comes_before_speed():
    x, layer = torch.randn(1, 32, 24, 24), nn.Conv2d(32, 32, 3, padding=1).eval()
    plain = layer.weight.nbytes + 1024
    assert agrees(layer, [(x,)]).report.weight_bytes > plain
    assert agrees(layer, [(x,)], max_flash=plain).report.weight_bytes <= plain

    program = rushlight.quantize(nn.Conv2d(32, 32, 3, groups=32).eval(), [(x,)], int8_io=True)
    assert rushlight.compile(program).report.scratch_bytes > 3 * x.numel()
    assert rushlight.compile(program, max_ram=3 * x.numel()).report.scratch_bytes <= 3 * x.numel()
