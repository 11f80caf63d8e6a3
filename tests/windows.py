"""`make wine`: saved folders, built for Windows and run under Wine.

If WINDOWS_PYTHON names a python.exe that has rushlight's dependencies (torch apart), rushlight
itself runs there too. Its library is built here, since Zig does not run under Wine 8.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rushlight
from benchmarks import workloads
from rushlight.c.emit import weight_storage
from rushlight.c.emit.build_files import C_FLAGS
from rushlight.runtime.host import library
from rushlight.targets import TARGETS
from tests.c.programs import COMPILERS, STRICT, run

MAIN = r"""
#include <stdio.h>
#include "net_selftest.h"

static net_state state;
static net_scratch scratch;

int main(void) {
    static net_context context;
#ifdef NET_WEIGHTS_BYTES
    static NET_ALIGNED unsigned char weights[NET_WEIGHTS_BYTES];
    context.weights = weights;
    context.weights_size = fread(weights, 1, sizeof weights, fopen("net.weights", "rb"));
#endif
#ifdef NET_THREADS
    if (net_start_threads(&context, NET_THREADS)) return 1;
#endif
    const net_selftest_result result = net_selftest(&context, &state, &scratch, NULL, NULL);
#ifdef NET_THREADS
    net_stop_threads(&context);
#endif
    printf("%s after %d calls", result.passed ? "passed" : "failed", result.call);
    return 0;
}
"""
IN_PYTHON = """
import pickle, sys, numpy as np, rushlight
assert sys.platform == "win32"
recorded = np.load("calls.npz")

def check(model):
    np.testing.assert_allclose(model.run(list(recorded["x"])), recorded["y"], atol=1e-4)
    return model

model = check(rushlight.load("saved"))
assert model.benchmark(list(recorded["x"])).microseconds > 0
model.reset()
check(pickle.loads(pickle.dumps(model)))
for _ in range(2):
    model.save("again", selftest=list(recorded["x"]))
check(rushlight.load("again"))
print("passed", end="")
"""


def wine(*command, folder):
    settings = {"WINEDEBUG": "-all", "PYTHONPATH": f"Z:{Path(rushlight.__file__).parents[1]}"}
    return run("wine", *command, cwd=folder, env=os.environ | settings, stdin=subprocess.PIPE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gru_denoiser", {"target": "c"}),
        ("greedy_loop", {}),
        ("kv_decoder", {"weights": "external"}),
        ("kv_decoder", {"weights": "embedded", "weight_dtype": "int4"}),
        ("resnet8", {"weights": "external", "threads": 3}),
        ("ds_cnn", {"int8": True}),
    ],
)
def test_a_folder_passes_its_selftest(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_storage, "LARGEST_LITERAL_BYTES", 500_000)  # to try `.incbin` too
    source, calls = workloads.load(name)
    if options.pop("int8", False):
        source = rushlight.quantize(source, calls[:4])
    model = rushlight.compile(source, calls[0], name="net", **options)
    model.save(tmp_path, selftest=calls[:8])
    assert ("IN_PARALLEL(" in (tmp_path / "net.c").read_text()) == ("threads" in options)
    (tmp_path / "main.c").write_text(MAIN)
    flags = [
        "-target",
        "x86_64-windows-gnu",
        *C_FLAGS,
        *TARGETS[model.manifest.target].flags,
        "-I.",
    ]
    run(*COMPILERS["clang"], *flags, *STRICT, *tmp_path.glob("*.c"), "-o", "net.exe", cwd=tmp_path)
    assert wine("net.exe", folder=tmp_path) == b"passed after 8 calls"


@pytest.mark.skipif("WINDOWS_PYTHON" not in os.environ, reason="WINDOWS_PYTHON is not set")
def test_the_package_loads_runs_and_saves_a_folder(tmp_path, monkeypatch):
    module, calls = workloads.load("ds_cnn")
    model = rushlight.compile(module, calls[0], target="avx2", weights="external", threads=2)
    monkeypatch.setenv("CC", f"{sys.executable} -m ziglang cc -target x86_64-windows-gnu")
    monkeypatch.setattr(library, "_platform", lambda: "win32-amd64")
    monkeypatch.setattr(library, "LIBRARY_SUFFIX", ".dll")
    model.save(tmp_path / "saved", prebuilt=True)
    x = torch.stack([x for (x,) in calls[:3]])
    np.savez(tmp_path / "calls.npz", x=x, y=torch.stack([*map(module, x)]).detach())
    (tmp_path / "use.py").write_text(IN_PYTHON)
    assert wine(os.environ["WINDOWS_PYTHON"], "use.py", folder=tmp_path) == b"passed"
