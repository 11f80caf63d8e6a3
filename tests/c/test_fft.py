"""Fourier transforms: each radix and form on every instruction set, and what they cost."""

import numpy as np
import pytest
import torch

import rushlight
from rushlight.ir import kinds
from tests.graph.harness import module_of
from tests.harness import agrees, agrees_with_evaluator, close, floats, single_method
from tests.tools import use_target

TRANSFORMS = [
    kinds.Fourier(400, real=True),
    kinds.Fourier(72, inverse=True, real=True),
    kinds.Fourier(42, real=True),
    kinds.Fourier(256, inverse=True),
]


def input_shape(kind):
    if not kind.real:
        return 2, kind.length, 2
    return (2, kind.length // 2 + 1, 2) if kind.inverse else (2, kind.length)


@pytest.mark.parametrize("target", ["host", "avx512", "neon", "cortex-m55 gcc", "rv32imc"])
def test_every_radix_and_form_matches_the_evaluator(target, monkeypatch):
    rng = np.random.default_rng(0)
    chosen = TRANSFORMS[: 1 if target == "avx512" else None]  # whose emulation compiles slowly
    call = [rng.normal(0, k.length**-0.5, input_shape(k)).astype(np.float32) for k in chosen]
    program = single_method(
        [floats(*x.shape) for x in call], lambda b, *given: list(map(b.emit, chosen, given))
    )
    agrees_with_evaluator(program, [call], use_target(target, monkeypatch))


@pytest.mark.parametrize("target", ["c", "tosa"])
def test_transforms_follow_eager(target):
    def forward(self, x):
        z = torch.view_as_complex(x.reshape(3, 40, 2))
        spectra = torch.fft.fft(x), torch.fft.ifft(z, dim=0), torch.fft.rfft2(x, norm="ortho")
        frames = torch.stft(x, 40, 20, window=self.window, return_complex=True)
        signals = (
            torch.fft.irfft(z),
            torch.fft.irfft(z, 67),
            torch.istft(frames, 40, 20, 40, self.window),
        )
        return *map(torch.view_as_real, (*spectra, frames)), *signals

    module = module_of(forward, window=torch.hamming_window(40))
    agrees(module, [(torch.randn(3, 80) / 9,)], target=target)


def test_the_bins_at_both_ends_are_real():
    def forward(self, x, bins):
        return torch.fft.rfft(x).angle()[::64], torch.fft.irfft(torch.view_as_complex(bins))

    x, bins = torch.tensor([-3.0, 1.0] * 64), torch.randn(65, 2)
    bins[::64, 1] = 1e30
    agrees(module_of(forward), [(x, bins)])


def test_time_follows_the_number_of_rows(monkeypatch):
    module = module_of(lambda self, x: torch.fft.rfft(x).abs())
    shapes, target = ({0: torch.export.Dim("n", max=32)},), use_target("cortex-m4", monkeypatch)
    model = rushlight.compile(module, torch.ones(4, 64), dynamic_shapes=shapes, target=target)
    few, many = torch.randn(2, 64), torch.randn(32, 64)
    close(model(few), module(few))
    assert model.benchmark([(few,)]).instructions < model.benchmark([(many,)]).instructions / 10


def test_threads_share_the_rows(tmp_path):
    module, x = module_of(lambda self, x: torch.fft.rfft(x).imag), torch.randn(300, 512) / 20
    model = rushlight.compile(module, x, name="net", threads=2)
    close(model(x), module(x))
    model.save(tmp_path)
    assert "IN_PARALLEL(2, fft_1_task" in (tmp_path / "net.c").read_text()


@pytest.mark.parametrize("core, most", [("cortex-m4", 34_000), ("cortex-m55", 13_000)])
def test_a_real_transform_takes_few_instructions_and_no_scratch(core, most, monkeypatch):
    module = module_of(lambda self, x: torch.view_as_real(torch.fft.rfft(x)))
    model = rushlight.compile(module, x := torch.randn(1024), target=use_target(core, monkeypatch))
    close(model(x), module(x), atol=1e-4)
    assert model.benchmark([(x,)]).instructions < most
    assert not model.report.scratch_bytes
