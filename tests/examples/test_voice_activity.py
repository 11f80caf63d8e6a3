"""The demo, and the plain C program that gives the same probabilities."""

import re
import sys

import numpy as np
import pytest
import soundfile
import soxr
import torch

from examples.voice_activity import detect, silero
from tests.c.programs import run
from tests.tools import require


def test_the_demo_finds_the_speech_and_the_c_program_agrees(tmp_path, monkeypatch, capsys):
    require(program="cmake", install="sudo apt-get install cmake")
    monkeypatch.setattr(sys, "argv", ["detect", "--save", str(tmp_path / "vad")])
    detect.main()
    printed = capsys.readouterr().out
    assert printed.count("speech from") == 3
    assert float(re.search(r"from ONNX Runtime: (\S+)", printed)[1]) < 1e-4

    run(
        "cmake", "-S", detect.SAMPLE.parent, "-B", tmp_path / "build", f"-DMODEL={tmp_path / 'vad'}"
    )
    run("cmake", "--build", tmp_path / "build")
    chunks, module = detect.read_chunks(detect.SAMPLE), silero.build()[0]
    lines = run(tmp_path / "build" / "detect", input=chunks.tobytes()).split()
    expected = [module(torch.from_numpy(chunk)).item() for chunk in chunks]
    np.testing.assert_allclose([*map(float, lines)], expected, atol=1e-4)


def test_a_recording_may_have_any_rate_and_channels(tmp_path):
    samples, rate = soundfile.read(detect.SAMPLE)
    stereo = soxr.resample(samples, rate, 44_100)[:, None] * [0.5, 1.5]
    soundfile.write(tmp_path / "stereo.wav", stereo, 44_100, "FLOAT")
    converted, original = map(detect.read_chunks, (tmp_path / "stereo.wav", detect.SAMPLE))
    assert np.linalg.norm(converted - original) < 0.05 * np.linalg.norm(original)


def test_a_file_that_is_no_recording_gets_one_line(tmp_path):
    (tmp_path / "notes.wav").write_text("not sound")
    with pytest.raises(SystemExit, match="Cannot read"):
        detect.read_chunks(tmp_path / "notes.wav")
