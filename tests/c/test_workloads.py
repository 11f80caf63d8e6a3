"""The workloads are right, and have the structure on which their speed and size rest."""

import functools
import re

import pytest
import torch

import rushlight
from benchmarks import workloads
from benchmarks.variations import ChunkedRecurrence, Tcn
from tests.harness import agrees, follows

# What ExecuTorch 1.4.1 plans at best, times the share of it that we allow ourselves.
RAM_LIMITS = {
    "silero_vad": 18_240,
    "gru_denoiser": 4_656,
    "lstm_masker": 11_376,
    "streaming_tcn": 0.6 * 327_424,
    "wavenet_amp": 0.6 * 270_400,
    "kv_decoder": 0.6 * 4_481_616,
    "gated_spotter": 70_048,
}


@functools.cache
def compiled(name, target="host"):
    module, calls = workloads.load(name)
    return rushlight.compile(module, calls[0], target=target), module, calls


def families(report):
    return [kernel.function.rpartition("_")[0] for kernel in report.kernels]


@pytest.mark.parametrize("target", ["host", "c"])
@pytest.mark.parametrize("name", workloads.ALL)
def test_a_workload_follows_eager_over_all_its_calls_in_little_memory(name, target):
    model, module, calls = compiled(name, target)
    follows(model.clone(), module, calls)
    report = model.report
    assert report.scratch_bytes <= 1.05 * report.scratch_bound_bytes
    assert report.state_bytes + report.scratch_bytes < RAM_LIMITS.get(name, float("inf"))


def test_a_cache_write_copies_only_its_rows():
    report = compiled("kv_decoder")[0].report
    assert report.state_bytes == 4 * 2 * 512 * 128 * 4
    assert report.copied_bytes <= 4 * 2 * 128 * 4
    assert families(report).count("attention") == 4


def test_a_call_copies_the_same_bytes_however_long_the_history():
    copied = []
    for dilation in (8, 800):
        module, calls = workloads.build(
            lambda d=dilation: (Tcn(16, [d, d]), workloads.noise(1, 40, 1))
        )
        report = agrees(module, calls).report
        copied.append(report.copied_bytes)
        assert report.scratch_bytes <= 256
    assert copied == [2 * 16 * 4] * 2


def test_a_convolution_network_is_one_kernel_a_layer_with_no_copies():
    report = compiled("ds_cnn")[0].report
    assert families(report) == ["convolution", *["depthwise", "matmul"] * 4, "reduce", "matvec"]
    assert len({kernel.function for kernel in report.kernels}) <= 6
    assert not report.copies


def test_the_gates_of_a_cell_fuse_with_their_products():
    kernels = compiled("gru_denoiser")[0].report.kernels
    cells = [k.origin.layer for k in kernels if k.origin.operator == "aten.gru_cell"]
    assert cells == ["voice.cell", "noise.cell", "denoise.cell"]


def test_a_long_sequence_is_a_loop_with_its_projection_outside(tmp_path):
    reports = []
    for length in (8, 80):
        module = ChunkedRecurrence(torch.nn.GRU, 6, 16, 1).eval()
        model = rushlight.compile(module, (torch.randn(1, length, 6),), name="m0", target="c")
        reports.append(model.report)
    assert len(reports[0].kernels) == len(reports[1].kernels)
    model.save(tmp_path / "out")
    before, inside = (tmp_path / "out" / "m0.c").read_text().split("for (;;)")
    assert re.search(r"matmul_\d+\(SCRATCH", before)
    assert len(re.findall(r"matvec_\d+\(", inside)) == 1


def test_steps_are_ordered_for_a_low_peak():
    class Fans(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.ModuleList(torch.nn.Linear(8, 1024) for _ in range(4))
            self.down = torch.nn.ModuleList(torch.nn.Linear(1024, 2 + n) for n in range(4))

        def forward(self, x):
            wide = [up(x).relu() for up in self.up]
            return torch.cat([down(y) for down, y in zip(self.down, wide, strict=True)], 1).tanh()

    assert agrees(Fans(), workloads.noise(1, 8)[:2]).report.scratch_bytes < 2 * 4096


def test_products_are_written_straight_into_a_concatenation():
    class Joined(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(8, 20), torch.nn.Linear(8, 12)

        def forward(self, x):
            return torch.cat([self.left(x).relu(), self.right(x)], 1)

    report = agrees(Joined(), workloads.noise(3, 8)[:2]).report
    assert (families(report), report.scratch_bytes) == (["matmul"] * 2, 0)


def test_kernels_inside_a_branch_have_their_layers_names():
    layers = [kernel.origin.layer for kernel in compiled("gated_spotter")[0].report.kernels]
    assert {"network.0.0", "network.8.0", "network.11"} <= set(layers)
