"""The wheel, installed outside the checkout, with no extras."""

import importlib.metadata
import re
import shutil
import sys
import venv
from pathlib import Path

from packaging.requirements import Requirement

import rushlight
from tests import models
from tests.c.programs import run

ROOT = Path(__file__).parents[1]


def needed_by(distribution):
    """The installed distributions that this one needs when no extra is asked for."""
    for requirement in map(Requirement, distribution.requires or []):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield (needed := importlib.metadata.distribution(requirement.name))
            yield from needed_by(needed)


def test_the_wheel_holds_every_file_and_runs_the_main_job(tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pyc*", "*-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source / "src") for path in source.glob("src/**/*.*")}
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    venv.create(home)
    run(*pip, "--python", home / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    (site,) = home.glob("lib/*/site-packages")
    assert [name for name in files if not (site / name).exists()] == []

    (wheel,) = importlib.metadata.distributions(name="rushlight", path=[str(site)])
    for distribution in needed_by(wheel):  # links, since torch is too large to copy
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    model = f"{shutil.copy(models.__file__, tmp_path)}:notebook"
    assert b"Matches PyTorch" in run(home / "bin/rushlight", "verify", model, cwd=tmp_path)


def test_one_file_imports_the_private_modules_of_torch():
    private = re.compile(r"(?m)^\s*(from|import) torch[\w.]*(\._| import .*\b_[a-z])")
    files = Path(rushlight.__file__).parent.rglob("*.py")
    importers = [file.name for file in files if private.search(file.read_text())]
    assert importers == ["torch_internals.py"]
