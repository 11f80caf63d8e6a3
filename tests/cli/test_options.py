"""The compile options that run a pass first, choose a device or set a limit."""

import numpy as np
import pytest
import torch

import rushlight
from rushlight.cli import main
from tests.tools import require, use_target

SOURCE = """
import torch
from torch import nn

def build():
    layers = nn.Conv1d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv1d(8, 4, 3)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 2, 16),)
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    return f"{tmp_path / 'model.py'}:build"


@pytest.fixture
def int8(tmp_path):
    """The options that stream the model and calibrate it."""
    require(module="torchao", install="pip install torchao")
    np.save(tmp_path / "frames.npy", np.random.default_rng(0).normal(size=(40, 1, 2, 4)))
    return "--stream", "-1:4", "--int8", tmp_path / "frames.npy"


def test_stream_gives_the_delay_and_a_model_that_takes_chunks(command, model, tmp_path):
    facts = command("compile", model, "--stream", "-1:4", "-o", tmp_path / "out", "--json")
    assert facts["delay"] == 3
    assert rushlight.load(tmp_path / "out")(torch.ones(1, 2, 4)).shape == (1, 4, 4)
    assert command("verify", model, "--stream", "2:1").startswith("Matches PyTorch")


def test_threads_reach_the_saved_folder(command, model, tmp_path):
    command("compile", model, "--threads", "3", "-o", tmp_path / "out")
    assert rushlight.load(tmp_path / "out").manifest.threads == 3


def test_int8_reports_its_error_and_spares_a_named_layer(command, model, int8):
    every, spared = (
        command("report", model, *int8, *more, "--json")["quantization_error"]
        for more in ([], ["--keep-float", "2"])
    )
    assert 0 < spared["overall"] < every["overall"] < 0.05
    assert command("verify", model, *int8).startswith("Matches PyTorch over 40 calls")


def test_int8_io_takes_real_calls_and_gives_codes(command, model, int8, tmp_path):
    command("compile", model, *int8, "--int8-io", "-o", tmp_path / "out")
    command("run", tmp_path / "out", "--inputs", int8[-1], "-o", tmp_path / "results.npz")
    assert np.load(tmp_path / "results.npz")["output"].dtype == np.int8


@pytest.mark.parametrize("where", [("--target", "tosa"), ("--delegate", "tosa")])
def test_vela_saves_a_command_stream(command, model, int8, where, tmp_path):
    require(module="ethosu", install="pip install ethos-u-vela")
    npu = "--vela", "ethos-u55-128"
    facts = command("compile", model, *int8, *where, *npu, "-o", tmp_path / "out", "--json")
    (stream,) = facts["streams"]
    assert stream["cycles"] > 0
    assert (tmp_path / "out" / stream["commands_file"]).stat().st_size > 0


@pytest.mark.parametrize("flag", ["--max-ram", "--max-flash"])
def test_a_limit_fails_the_compile_and_writes_nothing(
    command, model, flag, tmp_path, capfd, monkeypatch
):
    use_target("cortex-m4", monkeypatch)
    arguments = ["compile", model, "--target", "cortex-m4", "-o", str(tmp_path / "out"), flag]
    assert main([*arguments, "100"]) == 1
    assert "100" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()
    assert command(*arguments, "64K").startswith("Wrote")


@pytest.mark.parametrize(
    "wrong", [["--stream", "4"], ["--max-ram", "lots"], ["--int8-io"], ["--inputs", "calls.npz"]]
)
def test_a_malformed_option_is_named(model, wrong, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["report", model, *wrong])
    assert wrong[0] in capfd.readouterr().err.splitlines()[-1]
