"""The offline keyword network: streamed, on three runtimes, and in the example firmware."""

import re
import subprocess

import pytest
import torch
from elftools.elf.elffile import ELFFile
from executorch.extension.pybindings import portable_lib

import rushlight
from examples.keyword_stream import spot
from tests.c.programs import FIRMWARE, run
from tests.harness import close
from tests.tools import require, require_arm_gcc, use_target


def test_a_frame_is_cheap_and_the_firmware_checks_itself_and_gives_scores(tmp_path, monkeypatch):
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

    ticks = {layer: int(count) for count, layer in re.findall(r"(?m)^ +(\d+)  (\S+)", printed)}
    assert "self-test: passed" in printed and ticks["3"] > 2 * ticks["2"] > 0

    image = tmp_path / "build" / "firmware.elf"
    with image.open("rb") as file:
        elf = ELFFile(file)
        weights, kernels = (elf.get_section_by_name(f".model_{n}") for n in ("weights", "kernels"))
    report = rushlight.load(tmp_path / "kws").report
    assert weights["sh_size"] >= report.weight_bytes
    assert kernels["sh_size"] > report.image.code_bytes / 2

    damaged = bytearray(image.read_bytes())
    damaged[weights["sh_offset"] + 200] ^= 0x80  # the sign of one weight
    image.write_bytes(damaged)
    done = subprocess.run(
        ["cmake", "--build", tmp_path / "build", "--target", "run"],
        capture_output=True,
        timeout=120,
    )
    assert done.returncode and re.search(
        rb"in call \d+, output\[\d+\] is \S+ and should", done.stdout
    )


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
