"""Calls in the forms that people save them."""

import io
import itertools
import os

import numpy as np
import pytest
import torch

import rushlight
from rushlight.cli.call_files import read_calls
from tests.models import notebook


def as_folder(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


FORMS = {
    "plain": lambda path, arrays: np.savez(path, **arrays),
    "compressed": lambda path, arrays: np.savez_compressed(path, **arrays, notes=np.ones(2)),
    "float64": lambda path, arrays: np.savez(path, **{k: v * 1.0 for k, v in arrays.items()}),
    "Fortran order, big-endian": lambda path, arrays: np.savez(
        path, **{k: v.astype(v.dtype.newbyteorder(">"), order="F") for k, v in arrays.items()}
    ),
    "a folder": as_folder,
}


@pytest.fixture
def arrays(files):
    return dict(np.load(files / "calls.npz"))


@pytest.mark.parametrize("form", FORMS)
def test_run_gives_eagers_results(command, files, arrays, tmp_path, form):
    FORMS[form](tmp_path / "mes appels.npz", arrays)
    command("run", files / "out", "--inputs", tmp_path / "mes appels.npz", "-o", tmp_path / "é.npz")
    module, calls = notebook()
    with torch.no_grad():
        expected = [np.stack(c) for c in zip(*(module(*call) for call in calls), strict=True)]
    for got, wanted in zip(np.load(tmp_path / "é.npz").values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_one_input_may_come_as_one_npy_file(command, tmp_path):
    (tmp_path / "m.py").write_text("import torch\nbuild = lambda: (torch.nn.ReLU(), torch.ones(2))")
    np.save(tmp_path / "x.npy", [[1.0, -2.0]] * 3)
    command("compile", tmp_path / "m.py:build", "-o", tmp_path / "out")
    command("run", tmp_path / "out", "--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz")
    assert [array.tolist() for array in np.load(tmp_path / "y.npz").values()] == [[[1, 0]] * 3]


def archive(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def huge_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: b"", "is empty"),
        (lambda a: b"x,position\n1,2\n", "not a NumPy"),
        (lambda a: archive(**a)[:-40], "truncated"),
        (lambda a: huge_header(), "over the limit"),
        (lambda a: archive(x=a["x"], pos=a["position"]), "the inputs are: x, position"),
        (lambda a: archive(**a | {"x": a["x"].astype(object)}), "only numbers are read"),
        (lambda a: archive(**a | {"x": a["x"][0]}), "x must have shape [calls, 1, 6]"),
        (lambda a: archive(**a | {"x": a["x"][:2]}), "different numbers of calls"),
        (lambda a: archive(**a | {"position": a["position"] / 2}), "no int64"),
    ],
)
def test_bad_calls_get_one_line_and_no_results(failure, files, arrays, tmp_path, make, message):
    calls, results = tmp_path / "calls.npz", tmp_path / "results.npz"
    calls.write_bytes(make(arrays))
    assert message in failure("run", files / "out", "--inputs", calls, "-o", results)
    assert not results.exists()


def test_results_never_replace_the_inputs(failure, files):
    calls = files / "calls.npz"
    assert "overwrite the inputs" in failure("run", files / "out", "--inputs", calls, "-o", calls)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_no_damaged_byte_gives_a_raw_exception(tmp_path, save):
    signature = rushlight.compile(torch.nn.ReLU(), (torch.ones(2),)).default_method.signature
    save(stream := io.BytesIO(), np.ones((3, 2), np.float32))
    whole, refused = stream.getvalue(), 0
    for position, byte in itertools.product(range(len(whole)), b"\0\x0e(9\xff"):
        (tmp_path / "calls").write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            read_calls(tmp_path / "calls", signature)
        except rushlight.RushlightError:
            refused += 1
    assert refused > len(whole)


def test_results_may_go_to_a_pipe_but_not_replace_a_folder(command, failure, files, tmp_path):
    arguments = "run", files / "out", "--inputs", files / "calls.npz", "-o"
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    command(*arguments, tmp_path / "pipe")
    assert list(np.load(io.BytesIO(os.read(reader, 1 << 16)))) == ["output_0", "output_1"]
    os.close(reader)
    assert "Is a directory" in failure(*arguments, tmp_path)


def test_results_never_replace_the_model(failure, files):
    run = "run", files / "out", "--inputs", files / "calls.npz", "-o"
    assert "overwrite the model" in failure(*run, files / "out/manifest.json")
    assert "overwrite the model" in failure(
        "report", files / "book.pt2", "--html", files / "book.pt2"
    )


def test_an_impossible_path_and_a_model_that_exits_get_one_line(failure, tmp_path):
    assert "too long" in failure("report", "a" * 300)
    (tmp_path / "m.py").write_text("import sys\nsys.exit(0)")
    assert "m.py:2: SystemExit" in failure("report", tmp_path / "m.py:build")
