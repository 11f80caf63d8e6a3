"""The offline keyword network: streamed, on three runtimes, and in the example firmware."""

import re

import pytest
import torch
from executorch.extension.pybindings import portable_lib

import rushlight
from examples.keyword_stream import spot
from tests.c.programs import FIRMWARE, run
from tests.harness import close
from tests.tools import require, require_arm_gcc, use_target


def test_a_frame_is_cheap_and_the_firmware_gives_its_scores(tmp_path, monkeypatch):
    use_target("cortex-m4", monkeypatch)
    assert spot.main(tmp_path / "kws") > 10

    require_arm_gcc()
    require(program="cmake", install="sudo apt-get install cmake")
    run("cmake", "-S", FIRMWARE, "-B", tmp_path / "build", f"-DMODEL={tmp_path / 'kws'}")
    printed = run("cmake", "--build", tmp_path / "build", "--target", "run", timeout=120).decode()
    scores = [[*map(float, line.split())] for line in re.findall(r"scores:(.*)", printed)]
    features = (torch.arange(1, 151) * torch.arange(3, 13)[:, None] % 17 - 8) / 4
    expected = rushlight.load(tmp_path / "kws").run(spot.frames_of(features[None]))[49::50]
    close(torch.tensor(scores), torch.cat(expected)[..., 0])


def on_executorch(program):
    buffer = rushlight.to_executorch(program).buffer
    loaded = portable_lib._load_for_executorch_from_buffer(buffer)
    return lambda frame, alive=buffer: loaded.forward([frame])[0].clone()


@pytest.mark.parametrize("start", [on_executorch, lambda p: rushlight.compile(p, target="tosa")])
def test_the_streamed_program_serves_other_runtimes(start):
    module, clip = spot.network(), torch.randn(1, spot.FEATURES, 60)
    program, delay = rushlight.stream(module, (clip,))
    step = start(program)
    scores = torch.cat([step(*call) for call in spot.frames_of(clip)], -1)
    assert delay == spot.FRAMES - 1
    close(scores[..., delay:], module(clip))
