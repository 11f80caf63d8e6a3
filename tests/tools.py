"""Outside tools that tests need. Without one a test skips, except in CI, where it fails."""

import importlib.util
import shutil

import pytest


def require(*, program=None, module=None, install):
    """`install` is the command that provides the program or the Python module."""
    if shutil.which(program) if program else importlib.util.find_spec(module):
        return
    pytest.skip(f"{program or module} is missing. Install it with: {install}")


EMULATED = [
    "neon",
    "cortex-m4",
    "cortex-m4 gcc",
    "cortex-m7",
    "cortex-m55",
    "cortex-m55 gcc",
]
"""Targets for `use_target`, some with the compiler that is not the default."""


def use_target(choice, monkeypatch):
    """Requires the tools for a target, chooses its compiler, and returns the target's name."""
    target, _, compiler = choice.partition(" ")
    if target == "neon":
        require(program="qemu-aarch64", install="sudo apt-get install qemu-user")
    if target.startswith("cortex"):
        require(program="qemu-system-arm", install="sudo apt-get install qemu-system-arm")
    if compiler:
        require_arm_gcc()
        monkeypatch.setenv("RUSHLIGHT_CROSS_COMPILER", compiler)
    return target


def require_arm_gcc():
    packages = "gcc-arm-none-eabi libnewlib-arm-none-eabi"
    require(program="arm-none-eabi-gcc", install=f"sudo apt-get install {packages}")
