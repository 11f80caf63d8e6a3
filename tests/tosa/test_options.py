"""With TOSA, each option of `compile` is honoured or refused."""

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError

X = torch.ones(1, 64)
WHOLE, DELEGATED = {"target": "tosa"}, {"delegate": "tosa"}


@pytest.mark.parametrize(
    ("route", "option", "value"),
    [
        (WHOLE, "weight_dtype", "int8"),
        (DELEGATED, "weight_dtype", "float16"),
        (WHOLE, "weight_dtype", "int4"),
        (WHOLE, "activation_dtype", "int8"),
        (DELEGATED, "activation_dtype", "int8"),
        (WHOLE, "weights", "external"),
        (WHOLE, "threads", 2),
        (WHOLE, "kernels", [rushlight.CKernel("aten::relu", "relu")]),
        (WHOLE, "max_ram", 1 << 20),
        (DELEGATED, "max_ram", 1 << 20),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(route, option, value):
    with pytest.raises(RushlightError, match=option):
        rushlight.compile(nn.Linear(64, 64).eval(), (X,), **route, **{option: value})


@pytest.mark.parametrize("route", [WHOLE, DELEGATED], ids=["whole", "delegated"])
def test_limits_count_what_the_device_needs(route):
    layer = nn.Linear(64, 64).eval()
    with pytest.raises(RushlightError, match=r"bytes of flash \(TOSA 1\d,\d+\)"):
        rushlight.compile(layer, (X,), max_flash=64 * 64 * 4, **route)
    program = rushlight.quantize(layer, [(X,), (-X,)], int8_io=True)
    with pytest.raises(RushlightError, match=r"bytes of RAM \(.*NPU \d+"):
        rushlight.compile(program, vela="ethos-u55-128", max_ram=16, **route)


def test_vela_gives_up_speed_to_fit_a_limit():
    layers = nn.Conv2d(4, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 3)
    x, npu = torch.randn(1, 4, 32, 32), {"target": "tosa", "vela": "ethos-u55-128"}
    program = rushlight.quantize(nn.Sequential(*layers).eval(), [(x,)], int8_io=True)
    small, fast = (rushlight.compile(program, max_ram=n, **npu).report for n in (50_000, None))
    assert small.streams[0].sram_bytes <= 50_000 < fast.streams[0].sram_bytes
