"""Threads give the same bits, without races, and cost nothing where they are not used."""

import gc
import multiprocessing
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from benchmarks import workloads
from rushlight.c.backend import Options, compile_to_c
from rushlight.c.kernels import tiling, work_sharing
from rushlight.ir.types import TensorType
from rushlight.runtime.build.entry_points import entry_header
from rushlight.runtime.loading import start
from rushlight.runtime.selection import host_target
from rushlight.targets import TARGETS
from tests.c import int8_layers, test_int8, test_loops
from tests.c.programs import COMPILERS, STRICT, link, run
from tests.harness import agrees, single_method
from tests.tools import require, use_target

HERE = Path(__file__).parent
ACTIVITY = r"State:.*|ctxt_switches:.*"


@pytest.fixture
def sharing_everything(monkeypatch):
    monkeypatch.setattr(work_sharing, "_cycles", lambda *_: 1 << 40)
    monkeypatch.setattr(tiling, "CACHED_INPUT_BYTES", 0)  # so that small layers have cache blocks


def float_layers(rng):
    cases = [family(rng) for family in test_loops.FAMILIES for _ in range(3)]
    arrays = [array for operands, _ in cases for array in operands]
    layers = [([TensorType(a.dtype, a.shape) for a in operands], make) for operands, make in cases]
    return single_method(*test_int8.side_by_side(layers)), arrays


def integer_layers(rng):
    types, body = test_int8.side_by_side([layer(rng) for layer in int8_layers.LAYERS * 2])
    call = [int8_layers.inputs(rng, each, extreme=False) for each in types]
    return single_method(types, body), call


def bits(results):
    return [np.asarray(each).tobytes() for each in results]


def source_of(model):
    return model._instance.runner.bundle.files[f"{model.manifest.name}.c"].decode()


@pytest.mark.parametrize("layers", [float_layers, integer_layers])
@pytest.mark.parametrize(("target", "threads"), [("host", 2), ("host", 7), ("c", 3)])
def test_random_layers_have_the_same_bits(layers, target, threads, sharing_everything):
    program, call = layers(np.random.default_rng(threads))
    chosen = host_target() if target == "host" else TARGETS[target]
    alone, shared = (
        start(compile_to_c(program, Options("model", chosen, threads=n))) for n in (1, threads)
    )
    assert source_of(shared).count("IN_PARALLEL(") > 10
    assert bits(shared(*call)) == bits(alone(*call))


class Block(nn.Module):
    """Has state, updates in place, and kernels of each kind that are large enough to share."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(8, 36, 3, padding=1), nn.LayerNorm(36)
        self.register_buffer("level", torch.zeros(1, 4, 133, 36))

    def forward(self, x):
        y = self.norm(self.stem(x).permute(0, 2, 3, 1)).reshape(1, 4, 133, 36)
        self.level.mul_(0.5).add_(nn.functional.scaled_dot_product_attention(y, y, y))
        return self.level.cumsum(2).tanh()


@pytest.fixture(scope="module")
def block():
    """A model with threads, a call, and the bits of its first result on one thread."""
    torch.manual_seed(0)
    module, call = Block().eval(), (torch.randn(1, 8, 19, 28),)
    expected = bits(rushlight.compile(module, call)(*call))
    return rushlight.compile(module, call, name="net", threads=3), call[0].numpy(), expected


def first_result(model, x):
    model.reset()
    return bits(model(x))


def workers():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def test_a_saved_or_pickled_model_keeps_its_threads_until_it_is_dropped(block, tmp_path):
    model, x, expected = block
    model.save(tmp_path)
    for make in (lambda: rushlight.load(tmp_path), lambda: pickle.loads(pickle.dumps(model))):
        copy, before = make(), workers()
        assert first_result(copy, x) == expected
        started = workers() - before
        assert len(started) == 2
        del copy
        gc.collect()
        assert eventually(lambda started=started: not started & workers())


def eventually(holds):
    return any(holds() or time.sleep(0.01) for _ in range(3000))


def test_idle_workers_sleep(block):
    model, x, expected = pickle.loads(pickle.dumps(block))
    before = workers()
    for _ in range(2):
        assert first_result(model, x) == expected
        statuses = [Path(f"/proc/self/task/{each}/status") for each in workers() - before]
        assert len(statuses) == 2

        def rests(statuses=statuses):
            """A status counts the times that its thread gave up the core."""
            seen = [re.findall(ACTIVITY, path.read_text()) for path in statuses]
            time.sleep(0.1)
            same = seen == [re.findall(ACTIVITY, path.read_text()) for path in statuses]
            return same and all("sleeping" in state for state, *_ in seen)

        assert any(rests() for _ in range(100))


def test_clones_run_side_by_side(block):
    model, x, expected = block

    def repeat(clone):
        return all(first_result(clone, x) == expected for _ in range(30))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(repeat, [model.clone() for _ in range(4)]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_starts_its_own_workers(block):
    model, x, expected = block

    def child():
        assert first_result(model, x) == expected
        assert len(workers()) == 3

    assert first_result(model, x) == expected
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert first_result(model, x) == expected


def test_workers_flush_subnormal_numbers_if_the_caller_does():
    layer, x = nn.Linear(512, 512, bias=False).eval(), torch.full((256, 512), 1e-39)
    model = rushlight.compile(layer, (x,), threads=2)
    assert model(x).any()
    assert torch.set_flush_denormal(True)
    try:
        results = [model(x) for _ in range(20)]
    finally:
        torch.set_flush_denormal(False)
    assert not torch.stack(results).any()


def client(model, folder):
    model.save(folder / "out")
    (folder / "entry.h").write_bytes(entry_header(model.manifest))
    signature = model.default_method.signature
    sizes = ", ".join(str(port.type.nbytes) for port in signature.inputs + signature.outputs)
    return f"#define SIZES {sizes}\n" + (HERE / "threads_client.c").read_text()


def under_thread_sanitizer(model, call, folder):
    program = link(client(model, folder), [folder / "out"], "-O1", "-g", "-fsanitize=thread")
    # The sanitizer's own layout of memory cannot bear as much randomness as newer kernels add.
    run("setarch", "-R", program, input=b"".join(bits(call)), timeout=300)


def test_a_model_and_its_pool_have_no_races(block, tmp_path):
    under_thread_sanitizer(block[0], [block[1]], tmp_path)


@pytest.mark.parametrize("layers", [float_layers, integer_layers])
def test_random_layers_have_no_races(layers, sharing_everything, tmp_path):
    program, call = layers(np.random.default_rng(0))
    model = start(compile_to_c(program, Options("net", host_target(), threads=3)))
    under_thread_sanitizer(model, call, tmp_path)


def test_the_sanitizer_sees_shares_that_overlap(block, tmp_path):
    source, header = client(block[0], tmp_path), tmp_path / "out" / "rushlight_threads.h"
    header.write_text(header.read_text().replace("(idx)(start / job->tasks)", "0"))
    program = link(source, [tmp_path / "out"], "-O1", "-fsanitize=thread")
    options = {"input": block[1].tobytes(), "env": {"TSAN_OPTIONS": "halt_on_error=1"}}
    with pytest.raises(AssertionError, match="data race"):
        run("/usr/bin/setarch", "-R", program, **options)


def test_cmake_has_a_target_for_the_pool(block, tmp_path):
    require(program="cmake", install="sudo apt-get install cmake")
    (tmp_path / "main.c").write_text(client(block[0], tmp_path))
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(client C)\nadd_subdirectory(out)\n"
        "add_executable(client main.c)\ntarget_link_libraries(client net_threads)\n"
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    run(tmp_path / "build" / "client", input=block[1].tobytes())


@pytest.mark.parametrize("system", ["x86_64-windows-gnu", "aarch64-macos", "aarch64-linux-musl"])
def test_the_pool_compiles_for_other_systems(system, block, tmp_path):
    require(module="ziglang", install="pip install ziglang")
    block[0].save(tmp_path)
    flags = ["-target", system, "-std=c99", *STRICT, "-c", "-o", tmp_path / "pool.o"]
    run(*COMPILERS["clang"], *flags, tmp_path / "net_threads.c")


def test_a_small_model_keeps_its_code():
    module, calls = workloads.load("gru_denoiser")
    alone, shared = (rushlight.compile(module, calls[0], threads=n) for n in (1, 8))
    assert source_of(shared) == source_of(alone)


@pytest.mark.parametrize("options", [{"target": "neon"}, {"weights": "external"}], ids=str)
def test_threads_go_with_other_options(options, monkeypatch):
    use_target(options.get("target", "host"), monkeypatch)
    model = agrees(nn.Linear(256, 200), [(torch.randn(16, 256),)], threads=2, **options)
    assert "IN_PARALLEL(2" in source_of(model)


def test_a_method_may_have_the_name_of_a_function_of_the_pool():
    model = rushlight.compile({"stop_threads": nn.ReLU()}, (torch.ones(3),), threads=2)
    assert model(torch.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("threads", [0, -1, 2.0, True, "2", None, 5000])
def test_a_number_that_is_no_count_of_threads_is_refused(threads):
    with pytest.raises(rushlight.RushlightError, match="threads must be an integer from 1"):
        rushlight.compile(nn.ReLU(), (torch.ones(3),), threads=threads)


def test_a_microcontroller_refuses_threads():
    with pytest.raises(rushlight.RushlightError, match="cortex-m4 is one"):
        rushlight.compile(nn.ReLU(), (torch.ones(3),), target="cortex-m4", threads=2)
