"""Saved folders: whole or not at all, never at the cost of another file, and readable for good."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight import RushlightError
from tests.harness import follows
from tests.models import notebook

RELEASED = sorted(Path(__file__).with_name("released").glob("*/manifest.json"))


@pytest.fixture(scope="module")
def model():
    module, calls = notebook()
    return rushlight.compile(module, calls[0], weights="external")


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "mes modèles" / "out")
    return tmp_path / "mes modèles" / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_loaded_model_follows_eager_and_saves_the_same_files(folder, tmp_path):
    loaded = rushlight.load(folder)
    follows(loaded, *notebook())
    loaded.save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(folder)


def test_loading_and_calling_never_import_torch(folder):
    code = (
        "import sys, numpy as np, rushlight\n"
        "y, count = rushlight.load(sys.argv[1])(np.ones((1, 6), 'f4'), np.array([0]))\n"
        "print(count, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "12 False\n"


def test_saving_again_replaces_only_its_own_files(folder):
    (folder / "notes.txt").write_text("mine")
    module, calls = notebook()
    rushlight.compile(module, calls[0], name="other").save(folder)
    assert (folder / "notes.txt").read_text() == "mine"
    assert not list(folder.glob("notebook*"))
    follows(rushlight.load(folder), module, calls)


@pytest.mark.parametrize("name", ["notebook.c", "CMakeLists.txt", "manifest.json"])
def test_a_file_that_somebody_changed_is_never_overwritten(model, folder, name):
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(RushlightError, match="would overwrite"):
        model.save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("failing", [0, 3, 14])
def test_a_failed_save_leaves_the_folder_as_it_was(model, folder, monkeypatch, failing):
    before, rename, count = contents(folder), Path.rename, iter(range(1000))

    def unreliable(source, destination):
        if next(count) == failing:
            raise OSError(28, "No space left on device")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(RushlightError, match="No space left"):
        model.save(folder)
    assert contents(folder) == before


def edited(**fields):
    return lambda data: json.dumps({**json.loads(data), **fields}).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("manifest.json", lambda data: b"", "empty, truncated or not JSON"),
        ("manifest.json", lambda data: data[:100], "empty, truncated or not JSON"),
        ("manifest.json", lambda data: b"[" * 100_000, "empty, truncated or not JSON"),
        ("manifest.json", lambda data: b'{"name": "an app"}', "not written by rushlight"),
        ("manifest.json", edited(rushlight_format=99), "format 99.*Upgrade"),
        ("manifest.json", edited(files={"../outside": ""}), "list of files"),
        ("manifest.json", edited(signatures=3), "damaged"),
        ("manifest.json", lambda data: data.replace(b" 40", b" 41"), "damaged or was changed"),
        ("notebook.weights", lambda data: data[:-1], "truncated or was changed"),
    ],
)
def test_a_damaged_folder_gets_one_line(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(RushlightError, match=message) as raised:
        rushlight.load(folder)
    assert "\n" not in str(raised.value)


def test_there_is_a_released_folder_of_the_present_format(folder):
    formats = [json.loads(path.read_text())["rushlight_format"] for path in RELEASED]
    assert json.loads((folder / "manifest.json").read_text())["rushlight_format"] in formats


@pytest.mark.parametrize("manifest", RELEASED, ids=lambda path: path.parent.name)
def test_a_released_folder_loads_and_computes_what_pytorch_did(manifest):
    """Never regenerate these folders: add one when the format changes."""
    model = rushlight.load(manifest.parent)
    assert model.report.input_bytes > 0
    with np.load(manifest.parent.with_suffix(".npz")) as recorded:
        model.load_state_dict({name: recorded[name] for name in ("cache", "history", "count")})
        outputs = model.run(list(zip(recorded["x"], recorded["position"], strict=True)))
        np.testing.assert_allclose([y for y, _ in outputs], recorded["y"], rtol=1e-4, atol=1e-5)


KILLED_SAVES = """
import os, signal, sys, rushlight

folder, old, new = sys.argv[1], *map(rushlight.load, sys.argv[2:])


def killed_at(step, model):
    def count(event, _):
        nonlocal step
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and (step := step - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        sys.addaudithook(count)
        model.save(folder)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    print(rushlight.load(folder).manifest.name)
    return code


step = 0
while killed_at(step, new):
    killed_at(step // 2, new)  # the recovery may be killed too
    old.save(folder)
    step += 1
"""


def test_a_save_that_is_killed_leaves_one_whole_model(model, folder, tmp_path):
    module, calls = notebook()
    rushlight.compile(module, calls[0], name="new").save(tmp_path / "new")
    (folder / "notes.txt").write_text("mine")
    model.save(tmp_path / "old")
    command = [sys.executable, "-c", KILLED_SAVES, folder, tmp_path / "old", tmp_path / "new"]
    loaded = subprocess.check_output(command, text=True).split()
    assert (loaded[0], loaded[-1]) == ("notebook", "new")
    assert len(loaded) > 40
    assert contents(folder) == contents(tmp_path / "new") | {"notes.txt": b"mine"}


def test_saves_and_loads_at_once_take_turns(model, folder):
    def work(number):
        model.save(folder)
        return rushlight.load(folder).manifest.name

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(12))) == {"notebook"}
