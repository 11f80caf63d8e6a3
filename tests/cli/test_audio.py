"""Calls from recordings, and the advice for other kinds of file."""

import numpy as np
import PIL.Image
import pytest
import soundfile
import torch

import rushlight

MODEL = "import torch\nbuild = lambda: (torch.nn.Linear(160, 64).eval(), torch.ones(1, 160))\n"
TONE = 0.5 * np.sin(np.arange(1000) / 20, dtype=np.float32)


def identity(folder, shape, dtype=torch.float32):
    rushlight.compile(torch.nn.Identity(), torch.zeros(shape, dtype=dtype)).save(folder / "out")
    return ["run", folder / "out", "-o", folder / "y.npz", "--inputs"]


def results(folder):
    with np.load(folder / "y.npz") as saved:
        return saved["output"]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_recording_is_mixed_cut_and_padded(subtype, command, tmp_path):
    soundfile.write(tmp_path / "a.WAV", np.stack([TONE, 0 * TONE], 1), 8000, subtype, format="WAV")
    command(*identity(tmp_path, (1, 300)), tmp_path / "a.WAV")
    expected = np.pad(TONE / 2, (0, 200)).reshape(4, 1, 300)
    np.testing.assert_allclose(results(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 2, 500), (500, 2)])
def test_an_axis_of_channels_keeps_them_apart(shape, command, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([TONE, -TONE], 1), 8000, "FLOAT")
    command(*identity(tmp_path, shape), tmp_path / "a.wav")
    left, right = np.moveaxis(results(tmp_path), shape.index(2) + 1, 0).reshape(2, -1)
    assert np.array_equal(left, TONE) and np.array_equal(right, -TONE)


def test_integer_samples_are_kept_and_a_rate_is_honoured(command, tmp_path):
    samples = (TONE * 60000).astype(np.int16)
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    arguments = [*identity(tmp_path, (100,), torch.int16), tmp_path / "a.wav"]
    command(*arguments)
    assert np.array_equal(results(tmp_path).flatten(), samples)
    command(*arguments, "--sample-rate", "16000")
    np.testing.assert_allclose(results(tmp_path).flatten()[200:1800:2], samples[100:900], atol=40)


def test_a_folder_of_recordings_calibrates_and_becomes_a_selftest(command, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    for number in range(2):
        soundfile.write(tmp_path / f"{number}.wav", TONE, 16000)
    options = ["--int8", tmp_path, "--int8-io", "--selftest", "--prebuilt", "--name", "net"]
    command("compile", tmp_path / "model.py:build", *options, "-o", tmp_path / "out")
    assert "#define NET_SELFTEST_CALLS 14\n" in (tmp_path / "out" / "net_selftest.h").read_text()
    assert rushlight.load(tmp_path / "out").manifest.libraries


def test_a_recording_that_does_not_suit_gets_one_line(failure, tmp_path):
    soundfile.write(tmp_path / "a.wav", TONE, 8000)
    assert "numpy.savez(" in failure(*identity(tmp_path, (49, 10)), tmp_path / "a.wav")
    soundfile.write(tmp_path / "b.wav", TONE, 9000)
    assert "--sample-rate" in failure(*identity(tmp_path, (10,)), tmp_path)
    (tmp_path / "a.wav").write_text("no sound")
    assert "Cannot read" in failure(*identity(tmp_path, (10,)), tmp_path / "a.wav")


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (1, 4, 5, 3)])
def test_the_line_for_an_image_fits_its_size_and_its_order(shape, failure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PIL.Image.new("RGB", (10, 8), "red").save("x.png")
    exec(failure(*identity(tmp_path, shape), "x.png").partition("with: ")[2])
    (calls,) = np.load("calls.npz").values()
    assert np.moveaxis(calls, shape.index(3) + 1, -1).reshape(-1, 3).tolist() == [[1, 0, 0]] * 20


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.csv", lambda path: np.savetxt(path, np.ones((3, 16)), delimiter=",")),
        ("x.pt", lambda path: torch.save(torch.ones(48), path)),
        ("x.raw", lambda path: np.ones(48, np.float32).tofile(path)),
    ],
)
def test_another_kind_of_file_gets_a_line_that_works(
    name, write, command, failure, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / name)
    arguments = identity(tmp_path, (1, 3, 4, 4))
    exec(failure(*arguments, name).partition("with: ")[2])
    command(*arguments, "calls.npz")
    assert np.array_equal(results(tmp_path), np.ones((1, 1, 3, 4, 4)))
