"""Cores that lack an FPU, misaligned loads or a wide multiplier."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight import CKernel, RushlightError
from rushlight.ir.types import INT32, TensorType
from rushlight.targets import CORTEX_M55, TARGETS
from tests.graph.harness import module_of
from tests.harness import agrees_with_evaluator, close, single_method
from tests.runtime.images import soft_float_routines
from tests.tools import use_target


@pytest.fixture(scope="module")
def integer_network():
    """A program without floats, a call, and what portable C answers."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    head = nn.Conv2d(32, 64, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 36, 16)
    calls = [(torch.randn(1, 3, 8, 8),) for _ in range(2)]
    program = rushlight.quantize(nn.Sequential(*layers, *head).eval(), calls, int8_io=True)
    codes = torch.randint(-128, 128, (1, 3, 8, 8), dtype=torch.int8)
    return program, codes, rushlight.compile(program, target="c")(codes)


@pytest.mark.parametrize(
    "core, most", [("cortex-m0plus", 6.5), ("cortex-m0plus gcc", 6.5), ("rv32imc", 4.5)]
)
def test_int8_links_no_soft_float_and_takes_few_instructions(
    core, most, integer_network, monkeypatch
):
    program, codes, expected = integer_network
    model = rushlight.compile(program, target=use_target(core, monkeypatch))
    assert torch.equal(model(codes), expected)
    assert not soft_float_routines(model)
    multiply_adds = sum(kernel.multiply_adds for kernel in model.report.kernels)
    assert 2 < model.benchmark([(codes,)]).instructions / multiply_adds < most


@pytest.mark.parametrize("core", ["cortex-m0plus", "rv32imc"])
def test_floats_do_link_soft_float(core, monkeypatch):
    module, target = module_of(lambda self, x: x * x), use_target(core, monkeypatch)
    assert soft_float_routines(rushlight.compile(module, torch.ones(3), target=target))


@pytest.mark.parametrize("core", ["cortex-m55", "cortex-m55 gcc"])
def test_helium_builds_without_an_fpu(core, integer_network, monkeypatch):
    cross = replace(
        CORTEX_M55.cross,
        clang_flags=("-target", "thumb-freestanding-eabi", "-mcpu=cortex_m55+mve", "-fhosted"),
        gcc_flags=("-mthumb", "-mfloat-abi=hard", "-mcpu=cortex-m55+nofp"),
    )
    monkeypatch.setitem(TARGETS, "cortex-m55", replace(CORTEX_M55, cross=cross))
    (program, codes, expected), target = integer_network, use_target(core, monkeypatch)
    model = rushlight.compile(program, target=target)
    assert torch.equal(model(codes), expected)
    assert not soft_float_routines(model)

    def forward(self, x):
        y = self.layer(x)
        return y.sigmoid(), y.abs().log().maximum(y), (9 * y).clamp(-9, 9).char() + 1, y.round()

    module, x = module_of(forward, layer=nn.Linear(5, 7)), torch.randn(3, 5)
    model = rushlight.compile(module, x, target=target)
    close(model(x), module(x))
    assert soft_float_routines(model)


def test_a_wide_product_from_halves_is_exact(monkeypatch):
    edges = np.array([-(2**31), -65537, -65536, -32768, -1, 0, 1, 65535, 65536, 2**31 - 1])
    rng = np.random.default_rng(0)
    numbers = np.concatenate([edges, rng.integers(-(2**31), 2**31, 20)])
    call = [a.astype(np.int32) for a in np.meshgrid(numbers, numbers[numbers >= 0], [31, 33, 47])]
    program = single_method(
        [TensorType(INT32, call[0].shape)] * 3,
        lambda b, *given: [b.apply("rescale", *given), b.apply("rescale", *given[:2], 40)],
    )
    agrees_with_evaluator(program, [call], use_target("cortex-m0plus", monkeypatch))


@torch.library.custom_op("tests::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


probe.register_fake(torch.empty_like)
PROBE = """
__attribute__((noinline)) static int inner(int n) { volatile char a[700]; a[n] = 1; return a[0]; }
int probe(const int *x, int *y) {
    volatile char a[9000];
    a[x[0]] = (char)inner(x[0]);
    y[0] = a[0] + *(const volatile int *)((const char *)x + x[0]);
    if (x[0] == 4) __builtin_trap();
    return 0;
}
"""


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m0plus gcc", "rv32imc"])
def test_large_frames_are_counted_and_faults_are_errors(core, tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_CROSS_COMPILER", "clang")
    (tmp_path / "probe.c").write_text(PROBE)
    x, kernel = torch.zeros(2, dtype=torch.int32), CKernel(probe, "probe", [tmp_path / "probe.c"])
    module, target = module_of(lambda self, x: probe(x)), use_target(core, monkeypatch)
    model = rushlight.compile(module, x, target=target, kernels=[kernel])
    assert 9700 < model.report.image.stack_bytes < 9900
    model(x)
    with pytest.raises(RushlightError, match="or a trap"):
        model(x + 4)
    if "m0plus" in core:
        with pytest.raises(RushlightError, match="misaligned"):
            model(x + 1)
