"""Folders that load without a compiler."""

import json
import re
import sys
import venv
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import rushlight
from rushlight import RushlightError
from rushlight.runtime.host import library
from rushlight.targets import TARGETS
from tests.c.programs import run
from tests.harness import close, follows
from tests.models import notebook

FOR_LOADING = ("numpy", "msgspec", "platformdirs", "filelock")
"""What the manual says to install beside the package."""
USE = """
import importlib.util, json, shutil, sys, numpy as np, rushlight
assert not any(map(importlib.util.find_spec, ("torch", "ziglang"))) and not shutil.which("cc")
model = rushlight.load(sys.argv[1])
print(json.dumps([model(np.ones((1, 6), "f4"), np.array([n]))[0].tolist() for n in range(3)]))
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], weights="external", threads=2)
    model.save(tmp_path / "out", prebuilt=True)
    monkeypatch.setenv("CC", "no-such-compiler")
    return tmp_path / "out"


def test_it_runs_in_a_fresh_environment_without_a_compiler_or_torch(saved, tmp_path):
    venv.create(tmp_path / "home")
    (site,) = tmp_path.glob("home/lib/*/site-packages")
    (site / "rushlight").symlink_to(Path(rushlight.__file__).parent)
    for needed in map(distribution, FOR_LOADING):
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(needed.locate_file(top))
    environment = {"PATH": "", "HOME": str(tmp_path)}
    printed = run(tmp_path / "home/bin/python", "-I", "-c", USE, saved, env=environment)
    module, _ = notebook()
    expected = [module(torch.ones(1, 6), torch.tensor([n]))[0].detach() for n in range(3)]
    close([*map(torch.tensor, json.loads(printed))], expected)


def test_a_machine_with_only_the_baseline_takes_that_library(saved, monkeypatch):
    manifest = rushlight.load(saved).manifest
    assert manifest.libraries[-1].target == manifest.target
    if extension := TARGETS.get(manifest.extension):
        monkeypatch.setitem(TARGETS, extension.name, replace(extension, features=("none has",)))
    follows(rushlight.load(saved), *notebook())


@pytest.mark.parametrize("change", [(sys, "platform", "plan9"), (library, "HARNESS_VERSION", -1)])
def test_a_library_that_does_not_fit_is_built_again(change, saved, monkeypatch):
    monkeypatch.setattr(*change)
    with pytest.raises(RushlightError, match="no-such-compiler"):
        rushlight.load(saved)
    monkeypatch.delenv("CC")
    follows(rushlight.load(saved), *notebook())


@pytest.mark.parametrize("compiler", [f"{sys.executable} -m ziglang cc", "gcc -march=native"])
def test_a_library_needs_no_more_of_a_processor_than_its_target(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    model = rushlight.compile(torch.nn.Linear(64, 64), torch.ones(8, 64), target="c")
    model.save(tmp_path, prebuilt=True)
    listing = run("objdump", "-d", *tmp_path.glob("prebuilt/*")).decode()
    assert "<rl_call>:" in listing and not re.search(r"\tv(mov|mul|add|fmadd)", listing)


def test_an_emulated_target_is_refused(tmp_path):
    model = rushlight.compile(torch.nn.Tanh(), torch.ones(2), target="cortex-m4")
    with pytest.raises(RushlightError, match="cannot run cortex-m4"):
        model.save(tmp_path, prebuilt=True)
