"""A file or an option that cannot be used gets one clear line."""

import random
import shutil
import subprocess
import sys

import onnx
import pytest
import torch

import rushlight
from rushlight import RushlightError
from tests.importers.onnx_files import write
from tests.importers.test_onnx import BRANCH, CACHE, cached
from tests.importers.test_tflite_state import branching, looping, streaming_convolution
from tests.importers.tflite_files import Net

pytestmark = pytest.mark.filterwarnings("ignore:Some outputs look like")


def refusal(path, **options):
    with pytest.raises(RushlightError) as caught:
        rushlight.import_model(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_unsupported_operators_are_listed_together(tmp_path):
    text = (
        "g (float[2] x) => (float[2] y) { [a] t = own.One(x) [b] u = own.One(t) [c] y = Unique(u) }"
    )
    assert "lacks: own.One (`a` and 1 more), Unique (`c`)." in refusal(write(tmp_path, text))


def test_unsupported_tflite_operators_are_listed_together(tmp_path):
    net = Net()
    own = net.op("CUSTOM", net.input((4,)), to=net.tensor(name="a"))
    net.model.operatorCodes[-1].customCode = "Own"
    message = refusal(net.give(net.op("UNIQUE", own, to=net.tensor(name="b"))).save(tmp_path))
    assert "lacks: custom:Own (`a`), UNIQUE (`b`)." in message


def test_a_missing_shape_names_the_input_and_a_flag_that_works(tmp_path):
    path = write(tmp_path, "g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }")
    flag = refusal(path).split(" or ")[-1].rstrip(".").split()
    assert flag == ["--shape", "x=1,3"]
    command = [sys.executable, "-m", "rushlight", "verify", path, *flag]
    assert b"Matches ONNX Runtime" in subprocess.run(command, capture_output=True).stdout


@pytest.mark.parametrize(
    "options, message",
    [
        ({"shapes": {"z": (1,)}}, "no such input. It has: x, cache."),
        ({"shapes": {"x": (1, 4, 3)}}, "has the shape [1, 4, 2] in the file"),
        ({"shapes": {"x": "wide"}}, "must be lengths and Dims"),
        ({"shapes": [(1, 4, 2)]}, "must be a dict"),
        ({"state": {"cache": "z"}}, "no such output"),
        ({"state": {"cache": "y"}}, "cannot be the next value of `cache`"),
        ({"constants": {"x": "text"}}, "must be numbers"),
        ({"constants": {"x": None}}, "must be numbers"),
        ({"constants": {"x": 1j}}, "must be numbers"),
        ({"constants": {"x": 1e300}}, "does not fit its type"),
    ],
)
def test_bad_options(tmp_path, options, message):
    assert message in refusal(cached(tmp_path), **options)


def test_an_inconsistent_node_is_named(tmp_path):
    assert "the node `conv` (Conv) fails" in refusal(
        write(tmp_path, CACHE, weight=(3, 5, 3), two=[2], end=[9])
    )


@pytest.mark.parametrize(
    "body, message",
    [
        ("y = ConstantOfShape(huge)", "beyond the limit of 536,870,912 elements"),
        ("y = Expand(x, huge)", "beyond the limit of 536,870,912 elements"),
        ("y = Relu(nothing)", "`nothing` is read before anything gives it"),
    ],
)
def test_limits_and_gaps(tmp_path, body, message):
    text = f"g (float[1] x) => (float[1] y) {{ {body} }}"
    assert message in refusal(write(tmp_path, text, huge=[1 << 20, 1 << 20]))


def test_a_function_that_calls_itself(tmp_path):
    text = """g (float[1] x) => (float[1] y) { y = own.Again(x) }
    <domain: "own", opset_import: ["": 18, "own": 1]> Again (a) => (b) { b = own.Again(a) }"""
    assert "nested beyond the limit" in refusal(write(tmp_path, text))


def test_external_data_loads_from_the_models_own_folder_only(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    path, x = folder / "model.onnx", (torch.ones(1, 4, 2), torch.ones(1, 4, 6))
    settings = {"location": "weights.bin", "size_threshold": 64}
    onnx.save(onnx.load(cached(tmp_path)), path, save_as_external_data=True, **settings)
    assert torch.equal(rushlight.compile(path)(*x)[0], rushlight.compile(cached(tmp_path))(*x)[0])
    shutil.move(folder / "weights.bin", tmp_path)
    assert "which is not beside it" in refusal(path)
    (folder / "weights.bin").symlink_to(tmp_path / "weights.bin")
    assert "outside its own folder" in refusal(path)


def test_other_formats_get_the_way_to_convert_them(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "net.pt")
    with pytest.raises(RushlightError, match=r"is TorchScript.*torch\.onnx\.export"):
        rushlight.compile(tmp_path / "net.pt")
    module, path = torch.jit.load(tmp_path / "net.pt"), tmp_path / "model.onnx"
    torch.onnx.export(module, (torch.ones(2),), path, dynamo=False)
    torch.testing.assert_close(rushlight.compile(path)(torch.ones(2)), module(torch.ones(2)))
    (tmp_path / "net.keras").write_bytes(b"PK")
    assert "TFLiteConverter" in refusal(tmp_path / "net.keras")
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    assert "is not onnx" in refusal(tmp_path / "page.onnx")


SMALL_FILES = {
    "onnx branch": lambda folder: write(folder, BRANCH, weight=(4, 4)),
    "onnx cache": cached,
    "tflite branch": lambda folder: branching().save(folder),
    "tflite loop": lambda folder: looping().save(folder),
    "tflite int8 state": lambda folder: streaming_convolution("int8").save(folder),
}


@pytest.mark.parametrize("name", SMALL_FILES)
def test_seeded_mutations_import_or_get_one_line(tmp_path, name):
    original = SMALL_FILES[name](tmp_path)
    rng, data, refused = random.Random(name), original.read_bytes(), 0
    for number in range(120):
        damaged = bytearray(data[: rng.randrange(len(data))] if number % 4 == 0 else data)
        for _ in range(number % 4):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 127, 255, rng.randrange(256)])
        original.write_bytes(damaged)
        try:
            rushlight.import_model(original)
        except RushlightError as error:
            assert len(str(error).splitlines()) == 1
            refused += 1
    assert refused > 60
