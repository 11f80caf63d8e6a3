"""Each command, as a user types it."""

import subprocess
import sys
from pathlib import Path

import pytest

import rushlight
from tests import models

FUNCTION = f"{models.__file__}:notebook"
PROGRAM = Path(sys.executable).with_name("rushlight")


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(flag):
    arguments = [sys.executable, "-X", "importtime", "-m", "rushlight", flag]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "rushlight" in done.stdout
    assert "numpy" not in done.stderr
    assert "torch" not in done.stderr


def test_a_compile_shows_progress_and_none_of_torchs_noise(files, tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_PROGRESS", "1")
    arguments = [PROGRAM, "compile", files / "book.pt2", "-o", tmp_path, "--target", "c"]
    done = subprocess.run([*arguments, "--name", "vad"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"Wrote vad for c to {tmp_path}")
    assert {line.split()[0] for line in done.stderr.splitlines()} == {"rushlight:"}
    assert (tmp_path / "vad.h").exists()


def test_verify_takes_a_functions_calls_a_file_or_random_ones(command, files):
    assert command("verify", FUNCTION, "--json")["calls"] == 6
    assert command("verify", files / "book.pt2", "--json")["errors"]["state count"] == 0
    printed = command("verify", files / "book.pt2", "--inputs", files / "calls.npz")
    assert printed.startswith("Matches PyTorch over 6 calls.")


def test_verify_fails_on_a_difference(failure):
    assert "differs from PyTorch" in failure("verify", FUNCTION, "--rtol", "0", "--atol", "0")


def test_bench_profiles_by_the_models_own_layers(command):
    facts = command("bench", FUNCTION, "--profile", "--json")
    (mix,) = (kernel for kernel in facts["profile"]["kernels"] if kernel["layer"] == "mix")
    assert min(facts["microseconds"], mix["floor"]) > 0
    assert "floor/time" in command("bench", FUNCTION, "--profile")


def test_report_gives_the_models_figures(command, files):
    report = rushlight.load(files / "out").report
    assert command("report", files / "book.pt2").strip() == str(report)
    assert command("report", files / "book.pt2", "--json")["state_bytes"] == report.state_bytes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.pt2", "", "is empty"),
        ("model.pt2", "<html>", "model.pt2"),
        ("model.py", "", "model.py:build"),
        ("model.py:build", "", "no function named 'build'"),
        ("model.py:build", "def build():\n    return 1 / 0", "model.py:2: ZeroDivisionError"),
        ("model.py:build", "def build():\n    return 1", "must return a module"),
    ],
)
def test_a_bad_model_gets_one_line(failure, tmp_path, name, text, message):
    (tmp_path / name.partition(":")[0]).write_text(text)
    assert message in failure("report", tmp_path / name)


def test_an_unknown_target_lists_the_known(failure):
    assert "cortex-m4" in failure("report", FUNCTION, "--target", "gpu")
