"""Outside tools that tests need. Without one a test skips, except in CI, where it fails."""

import importlib.util
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rushlight.runtime.selection import has_feature, runs_here
from rushlight.targets import AVX2, AVX512, TARGETS


def require(*, program=None, module=None, install):
    """`install` is the command that provides the program or the Python module."""
    if shutil.which(program) if program else importlib.util.find_spec(module):
        return
    pytest.skip(f"{program or module} is missing. Install it with: {install}")


WITH_FPU = ["cortex-m4", "cortex-m4 gcc", "cortex-m7", "cortex-m33", "cortex-m55", "cortex-m55 gcc"]
EMULATED = ["neon", *WITH_FPU, "cortex-m0plus", "rv32imc", "wasm"]
"""Targets for `use_target`, some with the compiler that is not the default."""


def use_target(choice, monkeypatch):
    """Requires the tools for a target, chooses its compiler, and returns the target's name."""
    if choice.startswith("avx512"):
        return use_avx512(choice == "avx512", monkeypatch)
    target, _, compiler = choice.partition(" ")
    if target == "wasm":
        require(module="wasmtime", install="pip install 'rushlight[wasm]'")
    elif cross := target in TARGETS and TARGETS[target].cross:
        require(program=cross.emulator, install=f"sudo apt-get install {cross.package}")
    if compiler:
        require_arm_gcc()
        monkeypatch.setenv("RUSHLIGHT_CROSS_COMPILER", compiler)
    return target


def use_avx512(with_vnni, monkeypatch):
    """Natively if the machine has what it takes, and otherwise emulated."""
    flags = tuple(flag for flag in AVX512.flags if with_vnni or "vnni" not in flag)
    if runs_here(AVX512) and (has_feature("AVX512VNNI") or not with_vnni):
        monkeypatch.setitem(TARGETS, "avx512", replace(AVX512, flags=flags))
    else:
        emulate_avx512(flags, monkeypatch)
    return "avx512"


def emulate_avx512(flags, monkeypatch):
    """Makes this a machine with AVX-512, whose intrinsics come from `c/emulated/immintrin.h`."""
    if not runs_here(AVX2):
        pytest.skip("Emulating AVX-512 takes a machine with AVX2.")
    if not Path("/usr/include/simde").exists():
        pytest.skip("SIMDe is missing. Install it with: sudo apt-get install libsimde-dev")
    macros = (f"-D__{flag[2:].upper()}__" for flag in flags if flag not in AVX2.flags)
    flags = (*AVX2.flags, *macros, f"-I{Path(__file__).parent / 'c' / 'emulated'}", "-Wno-psabi")
    monkeypatch.setitem(TARGETS, "avx512", replace(AVX512, flags=flags, features=AVX2.features))


def require_arm_gcc():
    packages = "gcc-arm-none-eabi libnewlib-arm-none-eabi"
    require(program="arm-none-eabi-gcc", install=f"sudo apt-get install {packages}")
