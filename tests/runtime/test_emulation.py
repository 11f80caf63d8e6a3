"""Models under QEMU: answers, counts, footprints and failures."""

import copy
import re
import sys

import pytest
import torch
from torch import nn

import rushlight
from benchmarks import workloads
from benchmarks.cortex_m import CMSIS_NN
from rushlight import CKernel, RushlightError
from rushlight.runtime.qemu import runner as emulated
from rushlight.runtime.qemu.linking import cross_compiler
from rushlight.targets import TARGETS
from tests.c.programs import STRICT, run
from tests.corpus.cases import CASES
from tests.graph.harness import module_of
from tests.harness import build, close, follows
from tests.models import notebook
from tests.tools import EMULATED, WITH_FPU, require_arm_gcc, use_target


def runs_like(module, calls, target):
    """All the calls in one start of the emulator."""
    model = rushlight.compile(module, copy.deepcopy(calls[0]), target=target)
    mine, theirs = copy.deepcopy(calls), copy.deepcopy(calls)
    with torch.no_grad():
        close(model.run(mine), [copy.deepcopy(module(*call)) for call in theirs], atol=1e-4)
    close(mine, theirs)
    for name, array in model.state_dict().items():
        close(torch.as_tensor(array), module.get_buffer(name), atol=1e-4)


@pytest.mark.parametrize("number, name", list(enumerate(CASES)))
def test_the_cases_in_turn_on_each_core(number, name, monkeypatch):
    runs_like(*build(CASES[name]), use_target(EMULATED[number % len(EMULATED)], monkeypatch))


@pytest.mark.parametrize("core", EMULATED)
def test_nan_propagates_on_every_core(core, monkeypatch):
    def forward(self, x, y):
        compared = x == y, x < y, x <= y, x > 0, x >= 1, ~(x < 2), x.isnan(), x.isfinite()
        chosen = x.maximum(y), x.minimum(y), x.fmax(y), x.nan_to_num(), x.clamp(-1, 1)
        return *compared, *chosen, x.amax(0), x.amin(1), x.sign(), x.log(), x.softmax(0)

    edges = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1, -1.5, 30, -0.25])
    pairs = tuple(grid.contiguous() for grid in torch.meshgrid(edges, edges, indexing="ij"))
    target = use_target(core, monkeypatch)
    runs_like(module_of(forward), [pairs], target)
    runs_like(*build(CASES["nan_and_inf_propagate"]), target)


@pytest.mark.parametrize("name", workloads.ALL)
def test_a_workload_on_neon(name, monkeypatch):
    module, calls = workloads.load(name)
    runs_like(module, calls[:6], use_target("neon", monkeypatch))


@pytest.fixture
def m4(monkeypatch):
    return use_target("cortex-m4", monkeypatch)


def test_a_saved_model_carries_state_from_call_to_call_and_survives_a_bad_index(m4, tmp_path):
    module, calls = notebook()
    rushlight.compile(module, calls[0], target=m4, weights="external").save(tmp_path)
    model = rushlight.load(tmp_path)
    with pytest.raises(RushlightError, match="out of range"):
        model(calls[0][0], calls[0][1] + 1000)
    follows(model, module, calls)


LIMITS = {
    "ds_cnn": (0.65, 0.70, 17_000),
    "autoencoder": (0.65, 0.90, 3_000),
    "resnet8": (0.65, 0.75, 36_000),
}


@pytest.mark.parametrize("name", LIMITS)
def test_int8_takes_fewer_instructions_than_cmsis_nn(name, monkeypatch):
    module, calls = workloads.load(name)
    program, (*shares, ram) = rushlight.quantize(module, calls[:8]), LIMITS[name]
    for core, share in zip(("cortex-m4", "cortex-m55"), shares, strict=True):
        model, anchor = (
            rushlight.compile(program, target=use_target(core, monkeypatch)),
            CMSIS_NN[name, core],
        )
        assert 0.1 < model.benchmark(calls[:1]).instructions / anchor.instructions <= share
        assert model.report.image.code_bytes <= 1.5 * anchor.code_bytes
        assert model.report.state_bytes + model.report.scratch_bytes <= ram


def test_a_quiet_frame_costs_almost_nothing(m4):
    module, calls = workloads.load("gated_spotter")
    model = rushlight.compile(rushlight.quantize(module, calls), target=m4)
    loud, quiet = (model.benchmark([call]).instructions for call in calls[:2])
    assert quiet < 0.02 * loud


@pytest.mark.parametrize("core", WITH_FPU)
def test_int8_builds_without_a_warning_or_libm_and_the_stack_is_as_reported(
    core, tmp_path, monkeypatch
):
    module, calls = workloads.load("ds_cnn")
    program, target = rushlight.quantize(module, calls[:2]), use_target(core, monkeypatch)
    model = rushlight.compile(program, target=target)
    model.save(tmp_path)
    _, compiler = cross_compiler(TARGETS[target].cross)
    flags = ["-std=c99", "-O2", "-fno-math-errno", "-S", "-o", tmp_path / "model.s"]
    run(
        *compiler.command,
        *flags,
        *STRICT,
        "-Wno-unused-command-line-argument",
        tmp_path / "model.c",
    )
    text = (tmp_path / "model.s").read_text()
    assert not re.search(r"\bbl\s+(?!q_|mem|__aeabi_mem|\w+_\d)", text)
    largest = max(int(size) for size in re.findall(r"sub\S*\s+sp, (?:sp, )?#(\d+)", text))
    assert largest < model.report.image.stack_bytes < largest + 400


@pytest.mark.parametrize(
    "flags", ["thumb-freestanding-eabi -mcpu=cortex_m0plus", "riscv32-freestanding"]
)
def test_portable_c_builds_for_the_smallest_cores(flags, tmp_path):
    module, calls = workloads.load("gru_denoiser")
    rushlight.compile(rushlight.quantize(module, calls), target="c").save(tmp_path)
    sources, image = sorted(tmp_path.glob("*.c")), tmp_path / "image.elf"
    options = ["-std=c99", "-Os", *STRICT, "-Wl,-e,model_forward", "-o", image]
    run(sys.executable, "-m", "ziglang", "cc", "-target", *flags.split(), *options, *sources)
    assert image.read_bytes()[:5] == b"\x7fELF\x01"


@pytest.mark.parametrize("memory, named", [("ram", "state +history"), ("flash", r"weights +first")])
def test_a_limit_fails_the_compile_and_names_the_largest_tensors(memory, named, m4):
    def forward(self, x):
        self.history.add_(1)
        return self.first(x + self.history)

    module, x = (
        module_of(forward, history=torch.zeros(2000), first=nn.Linear(2000, 3)),
        torch.ones(2000),
    )
    needed = getattr(rushlight.compile(module, x, target=m4).report.image, f"{memory}_bytes")
    rushlight.compile(module, x, target=m4, **{f"max_{memory}": needed})
    with pytest.raises(RushlightError, match=rf"(?s)needs {needed:,} bytes.*{named}"):
        rushlight.compile(module, x, target=m4, **{f"max_{memory}": needed - 1})


def test_an_endless_loop_is_an_error(m4, monkeypatch):
    def forward(self, x):
        return torch.while_loop(lambda x: x > 0, lambda x: (x * 0.5,), (x,))[0]

    model = rushlight.compile(module_of(forward), torch.tensor(1.0), target=m4)
    monkeypatch.setenv("RUSHLIGHT_EMULATOR_TIMEOUT", "1")
    with pytest.raises(RushlightError, match="may be endless"):
        model(torch.tensor(torch.inf))


@torch.library.custom_op("tests::faulty", mutates_args=())
def faulty(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


faulty.register_fake(torch.empty_like)


def test_a_fault_is_an_error(m4, tmp_path):
    require_arm_gcc()
    (tmp_path / "bad.c").write_text("int bad(const float *x, float *y) { __builtin_trap(); }")
    kernel = CKernel(faulty, "bad", [tmp_path / "bad.c"])
    model = rushlight.compile(
        module_of(lambda self, x: faulty(x)), torch.ones(2), target=m4, kernels=[kernel]
    )
    with pytest.raises(RushlightError, match="stopped the emulator with a fault"):
        model(torch.ones(2))


def test_without_the_emulator_a_model_can_still_be_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(emulated.shutil, "which", lambda name: None)
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], target="cortex-m4")
    model.save(tmp_path)
    with pytest.raises(RushlightError, match="apt-get install qemu-system-arm"):
        model(*calls[0])


@pytest.mark.parametrize("target", ["cortex-m55", "cortex-m55 gcc"])
def test_a_conversion_beside_a_power_of_two_is_right_on_helium(target, monkeypatch):
    def forward(self, whole, short, x):
        scaled = [whole / 2, whole * 0.25, short * 0.5, (x * 2).int(), (x * 4).clamp(-9, 9).char()]
        return [*scaled, whole + 1, short + 2]

    whole = torch.tensor([7, -1, -10, 2], dtype=torch.int32)
    runs_like(
        module_of(forward), [(whole, whole.short(), whole / 3)], use_target(target, monkeypatch)
    )


@pytest.mark.parametrize("target", ["cortex-m55", "cortex-m55 gcc"])
def test_words_that_lie_32_apart_are_read_rightly_on_helium(target, monkeypatch):
    def forward(self, whole, x):
        spread = torch.zeros(200, 32)
        spread[:, 3] = x[:, 1]
        return whole.T.contiguous(), x.T.contiguous(), x[:, 5] * 2, whole.flip(0)[:, 0] + 1, spread

    whole = torch.arange(200 * 32, dtype=torch.int32).reshape(200, 32)
    runs_like(module_of(forward), [(whole, whole / 8)], use_target(target, monkeypatch))
