"""AVX-512 and Arm's dot products, and the folders of `host` that also hold their baselines.

Where the machine lacks AVX-512, its intrinsics are emulated. The microkernels and the int8 layers
of both are in `test_microkernels.py` and `test_int8.py`.
"""

import platform
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight import option_checks
from rushlight.ir.types import FLOAT32, INT8, INT32
from rushlight.runtime.selection import target_of
from rushlight.targets import AVX2, AVX512, NEON, NEON_DOTPROD, TARGETS
from tests.c import test_kernels, test_loops
from tests.c.programs import COMPILERS, STRICT, run
from tests.c.test_builds import client
from tests.harness import close
from tests.tools import require, use_target

ON_X86 = pytest.mark.skipif(platform.machine() not in AVX2.machines, reason="needs x86-64")


@pytest.fixture
def avx512(monkeypatch):
    return use_target("avx512", monkeypatch)


@pytest.mark.parametrize("family", [*test_loops.FAMILIES, test_kernels.encoder_attention])
def test_random_float_kernels_match_the_evaluator(family, avx512):
    rng = np.random.default_rng(5)
    test_kernels.check_together(avx512, [family(rng) for _ in range(5)])


@pytest.mark.parametrize("dtype", [FLOAT32, INT8, INT32], ids=str)
def test_every_function_and_cast_at_the_edges_of_its_type(dtype, avx512):
    test_kernels.test_every_function_and_cast_at_the_edges_of_its_type(dtype, avx512)


def test_a_vector_may_be_filled_to_any_length(avx512):
    rng = np.random.default_rng(0)
    rows = [rng.standard_normal((3, n), np.float32) for n in range(1, 18)]
    cases = [((x,), lambda b, x: b.apply("subtract", x, b.reduce("add", x, [1]))) for x in rows]
    test_kernels.check_together(avx512, cases)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv1d(4, 24, 3), nn.Conv1d(24, 24, 3, groups=24)
        self.wide, self.last = nn.Linear(24, 272), nn.Linear(272, 40)

    def forward(self, x):
        y = self.depthwise(self.stem(x).relu()).transpose(1, 2)
        return self.last(self.wide(y).relu())


def with_attention(module):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, x):
            y = self.inner(x)[None]
            return nn.functional.scaled_dot_product_attention(y, y, y).tanh()

    return Attending().eval()


@pytest.fixture(scope="module", params=["float32", "int8"])
def subject(request):
    """An exported program, and its calls."""
    torch.manual_seed(0)
    calls = [(torch.randn(1, 4, 40),) for _ in range(2)]
    if request.param == "int8":
        return rushlight.quantize(Mixed().eval(), calls), calls
    return torch.export.export(with_attention(Mixed()), calls[0]), calls


def compiled_on(machine, program, monkeypatch, **options):
    monkeypatch.setattr(option_checks, "host_target", lambda: TARGETS[machine])
    return rushlight.compile(program, name="net", **options)


def lacking(extension, monkeypatch):
    monkeypatch.setitem(TARGETS, extension.name, replace(extension, features=("none has this",)))


@pytest.mark.parametrize("extension", [AVX512, NEON_DOTPROD], ids=lambda each: each.name)
def test_a_folder_of_host_runs_with_and_without_the_extension(
    extension, subject, tmp_path, monkeypatch
):
    (program, calls), name = subject, use_target(extension.name, monkeypatch)
    model = compiled_on(name, program, monkeypatch, weights="external", threads=2)
    alone = rushlight.compile(program, target=name, weights="external")
    assert (model.manifest.target, model.manifest.extension) == (extension.baseline.name, name)
    assert model.report.weight_bytes == alone.report.weight_bytes
    expected = rushlight.compile(program, target="c").run(calls)
    exact = {"rtol": 0, "atol": 0} if model.manifest.quantized else {}
    close(alone.run(calls), expected, **exact)
    close(model.run(calls), expected, **exact)
    if extension is AVX512:
        assert target_of(model.manifest).name == name
        close(model.run(calls), alone.run(calls), rtol=0, atol=0)
    model.save(tmp_path)
    lacking(extension, monkeypatch)
    assert target_of(model.manifest).name == extension.baseline.name
    close(rushlight.load(tmp_path).run(calls), expected, **exact)


def project(extension, subject, folder, monkeypatch):
    """The arguments that build a folder of `host` with a client that checks its results."""
    program, calls = subject
    reference = rushlight.compile(program, target="c", name="net")
    (folder / "main.c").write_text(client([(reference, calls)]))
    lacking(extension, monkeypatch)
    compiled_on(extension.name, program, monkeypatch).save(folder / "net")
    return [f"-I{folder / 'net'}", folder / "main.c", *(folder / "net").glob("*.c"), "-lm"]


@ON_X86
def test_cmake_builds_for_the_baseline(subject, tmp_path, monkeypatch):
    require(program="cmake", install="sudo apt-get install cmake")
    require(program="qemu-x86_64", install="sudo apt-get install qemu-user")
    project(AVX512, subject, tmp_path, monkeypatch)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(client C)\nadd_subdirectory(net)\n"
        "add_executable(client main.c)\ntarget_link_libraries(client net)\n"
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    run("qemu-x86_64", "-cpu", "Haswell", tmp_path / "build" / "client")


@ON_X86
@pytest.mark.parametrize("compiler", COMPILERS)
def test_real_compilers_build_avx512_with_and_without_flags(
    compiler, subject, tmp_path, monkeypatch
):
    require(module="ziglang", install="pip install ziglang")
    project(AVX512, subject, tmp_path, monkeypatch)
    rushlight.compile(subject[0], target="avx512", name="net").save(tmp_path / "alone")
    command = [*COMPILERS[compiler], "-std=c99", "-O2", *STRICT, "-c", "-o", tmp_path / "net.o"]
    for folder, flags in (("net", AVX512.flags), ("alone", ())):
        run(*command, *flags, tmp_path / folder / "net.c")
        code = run("objdump", "-d", tmp_path / "net.o").decode()
        assert re.search(r"(vpdpbusd|vfmadd\w+) .*%zmm", code)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("subject", ["int8"], indirect=True)
def test_dot_products_are_used_only_where_a_build_allows(compiler, subject, tmp_path, monkeypatch):
    use_target("neon", monkeypatch)
    require(program="aarch64-linux-gnu-gcc", install="sudo apt-get install gcc-aarch64-linux-gnu")
    command = {
        "gcc": ["aarch64-linux-gnu-gcc", "-static"],
        "clang": [*COMPILERS["clang"], *NEON.cross.clang_flags],
    }[compiler]
    sources, program = project(NEON_DOTPROD, subject, tmp_path, monkeypatch), tmp_path / "client"
    for flags in ((), NEON_DOTPROD.flags):
        run(*command, "-std=c99", "-O2", *STRICT, *flags, *sources, "-o", program)
        run("qemu-aarch64", "-cpu", "cortex-a76", program)
        older = ["qemu-aarch64", "-cpu", "cortex-a53", program]
        assert bool(subprocess.run(older, capture_output=True, cwd=tmp_path).returncode) == bool(
            flags
        )


def test_a_model_for_a_machine_that_this_is_not_can_be_saved(tmp_path, monkeypatch):
    lacking(AVX512, monkeypatch)
    model = rushlight.compile(nn.Linear(4, 4), (torch.ones(4),), target="avx512")
    model.save(tmp_path)
    for each in (model, rushlight.load(tmp_path)):
        with pytest.raises(rushlight.RushlightError, match="cannot run code for avx512"):
            each(torch.ones(4))
