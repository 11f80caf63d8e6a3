import copy
import json
import pathlib
import shutil
import subprocess
import sys
import threading
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rushlight
from rushlight import RushlightError
from rushlight.capture import capture, capture_methods
from rushlight.graph.origins import origin_of
from rushlight.graph.torch_internals import register_quantized_operators
from tests.corpus import awkward, cases
from tests.corpus.cases import noise
from tests.graph.harness import assert_matches, build, export, module_of, node_of, operators

X = torch.ones(4)
REFUSED = {
    "while_returns_carry": r"Return a \.clone",
    "scan_carry_is_output": r"Return a \.clone",
    "python_if_on_tensor": r"x\.sum\(\) > 0.*torch\.cond",
    "growing_state": r"`self\.past` grows on every call",
    "overlapping_buffers": r"`self\.part`.*`self\.whole`",
    "aliased_inputs": r"`a` is written.*`b`",
    "state_written_through_data": r"`self\.s\.data`.*self\.s\.copy_",
}


def contents(module):
    tensors = vars(module) | dict(module.named_buffers()) | dict(module.named_parameters())
    kept = {name: item for name, item in tensors.items() if isinstance(item, torch.Tensor | int)}
    return {name: (id(item), copy.deepcopy(item)) for name, item in kept.items()}


@pytest.mark.parametrize("name", awkward.CASES)
def test_awkward_program_is_right_or_refused_and_nothing_changes(name, capfd, recwarn):
    module, calls = build(awkward.CASES[name])
    before, arguments = contents(module), copy.deepcopy(calls[0])
    if name in REFUSED:
        with pytest.raises(RushlightError, match=rf"(?s)^awkward\.py:\d+ .*{REFUSED[name]}"):
            capture(module, calls[0])
    else:
        program = capture(module, calls[0])
    assert (capfd.readouterr().err, len(recwarn)) == ("", 0)
    if name not in REFUSED:
        assert_matches(program, module, calls)
        program.module()(*copy.deepcopy(calls[0]))
    torch.testing.assert_close((contents(module), calls[0]), (before, arguments))


def test_a_loop_that_reads_two_views_of_one_tensor_is_told_so():
    def forward(self, x):
        low, high = x.chunk(2)
        return torch.while_loop(lambda v: v.sum() < 9, lambda v: (v + low * high,), (low + 1,))

    with pytest.raises(RushlightError, match=r"(?s)two tensors that share memory.*views inside"):
        capture(module_of(forward), (X,))


def test_assignments_in_submodules_and_of_inputs():
    def remember(self, x):
        previous, self.h = self.h, x
        return previous

    def forward(self, x):
        self.h = self.h + self.inner(x)
        return self.inner(x * 2), self.h * 1

    module = module_of(forward, h=torch.zeros(4), inner=module_of(remember, h=torch.ones(4)))
    assert_matches(capture(module, X), module, noise(4))


def test_writes_through_data_and_to_tensors_in_plain_objects():
    def forward(self, x):
        self.s.data.add_(x)
        self.s.data[0] = 1
        return self.s * self.cache.steps.add_(1)

    module = module_of(forward, s=torch.zeros(4))
    module.cache = types.SimpleNamespace(steps=torch.zeros(1))
    program = capture(module, X)
    assert module.cache.steps == 0
    assert_matches(program, module, noise(4))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_attributes_that_are_only_written_are_not_state():
    def forward(self, x):
        self.last_input = x
        return self.linear(x)

    module = module_of(forward, linear=nn.utils.weight_norm(nn.Linear(4, 4)))
    module.lock = threading.Lock()
    program = capture(module, X)
    assert not hasattr(module, "last_input")
    assert not program.graph_signature.buffers_to_mutate
    running = program.module()
    for (x,) in noise(4):
        torch.testing.assert_close(running(x), module(x))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        nn.BatchNorm1d(3),
        nn.InstanceNorm1d(3, track_running_stats=True),
        nn.GRU(4, 4, 2, dropout=0.5),
        nn.TransformerEncoderLayer(4, 2, 8),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_training_mode_is_refused_where_it_matters(layer):
    module, x = module_of(lambda self, x: self.layer(x), layer=layer).train(), torch.ones(2, 3, 4)
    for source in (module, export(module, (x,))):
        with pytest.raises(RushlightError, match=r"(?s)`layer.*training mode.*eval\(\)"):
            capture(source, x)
    assert module.training
    assert_matches(capture(module.eval(), x), module, noise(2, 3, 4, calls=1))


def test_training_mode_is_fine_where_it_does_not():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.LayerNorm(4), nn.GRU(4, 4))
    program = capture(module, torch.ones(2, 4))
    assert operators(program)[:2] == ["linear", "layer_norm"]
    assert_matches(program, module, noise(2, 4))


def test_a_dimension_without_a_bound_is_refused():
    program = export(nn.ReLU(), (torch.ones(3, 4),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    with pytest.raises(RushlightError, match=r"(?s)Axis 1 of the input `input`.*Dim"):
        capture(program)


def test_one_tensor_for_two_arguments():
    module = module_of(lambda self, a, b: a - 2 * b)
    assert_matches(capture(module, (X, X)), module, [(X, -X)])
    with pytest.raises(RushlightError, match="were the same tensor"):
        capture(export(module, (X, X)))


@pytest.mark.parametrize(
    "args", [X, [X], np.ones(4), (np.ones(4, ">f4"),), [np.ones(8, np.float32)[::-2]]]
)
def test_example_arguments_in_any_natural_form(args):
    module = nn.Linear(4, 2)
    with torch.inference_mode():
        program = capture(module, args)
    assert_matches(program, module, noise(4))
    assert program.state_dict["weight"].data_ptr() == module.weight.data_ptr()


@pytest.mark.parametrize(
    "case",
    [cases.streaming_convolution, awkward.plain_attribute_in_place, awkward.cond_mutates_buffer],
)
def test_module_made_in_inference_mode(case):
    with torch.inference_mode():
        module, calls = build(case)
    program = capture(module, calls[0])
    assert_matches(program, *build(case))


def test_list_that_is_one_argument_and_keywords():
    module = module_of(lambda self, pair, *, gain: (pair[0] - pair[1]) * gain)
    program = capture(module, [X, X], {"gain": np.float32(2)})
    assert program.module()([X, -X], gain=torch.tensor(3.0)).tolist() == [6] * 4


@pytest.mark.parametrize(
    ("source", "args", "message"),
    [
        (nn.Linear(4, 2), (), "missing a required argument"),
        (nn.Linear(4, 2), (X, X), "too many"),
        (
            module_of(lambda self, x: F.linear(x, x[None, :3])),
            X,
            r"test_capture.py:\d+.*export failed",
        ),
        (module_of(lambda self, x: x.numpy()), X, r"test_capture.py:\d+.*export failed"),
        (torch.relu, X, "must be a torch.nn.Module"),
    ],
)
def test_bad_source_or_arguments(source, args, message):
    with pytest.raises(RushlightError, match=message):
        capture(source, args)


def helper(x):
    return x.sin()


def test_origin_is_the_users_line_with_its_layer():
    module, calls = build(cases.cond_captures_weights)
    program = capture(module, calls[0])
    origin = origin_of(
        next(n for n in program.graph_module.true_graph_0.graph.nodes if n.name == "linear")
    )
    assert (pathlib.Path(origin.file).name, origin.operator) == ("cases.py", "aten.linear")
    assert origin.code.startswith("lambda v: self.big(v)")
    assert (
        origin_of(node_of(capture(module_of(lambda self, x: helper(x)), X), "sin")).function
        == "helper"
    )
    module, calls = build(cases.streaming_convolution)
    origin = origin_of(node_of(capture(module, calls[0]), "conv1d"))
    assert (origin.code, origin.label) == ("return self.conv(window)", "conv: aten.conv1d")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    module, calls = build(cases.slice_at_runtime_offset)
    path = tmp_path_factory.mktemp("original") / "é model.pt2"
    torch.export.save(export(module, calls[0]), path)
    return path


@pytest.fixture
def saved(original, tmp_path):
    """A copy that the test may damage."""
    return pathlib.Path(shutil.copy(original, tmp_path))


def rewrite(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, change(data) if name.endswith(suffix) else data)


def test_saved_program_loads(saved):
    module, calls = build(cases.slice_at_runtime_offset)
    assert_matches(capture(saved), module, calls)
    assert_matches(capture(str(saved)), module, calls)


def test_quantised_file_loads_in_a_process_that_has_not_registered_its_operators(tmp_path):
    def forward(self, x):
        operators, parameters = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
        return operators.dequantize_per_tensor(
            operators.quantize_per_tensor(x, *parameters), *parameters
        )

    register_quantized_operators()
    torch.export.save(export(module_of(forward), (X,)), tmp_path / "int8.pt2")
    script = "import sys, rushlight.capture as c; print(c.capture(sys.argv[1]))"
    run = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "int8.pt2"], capture_output=True, text=True
    )
    assert run.stderr == ""
    assert "dequantize_per_tensor" in run.stdout


def newer_schema(data):
    return json.dumps(json.loads(data) | {"schema_version": {"major": 99, "minor": 0}})


def nested(data):
    regions = json.loads('{"as_graph": ' * 33 + "{}" + "}" * 33)
    return json.dumps(json.loads(data) | {"regions": regions})


def claim_size(path, suffix, size):
    """Makes the archive's directory say that a record unpacks to this size."""
    with zipfile.ZipFile(path, "a") as archive:
        next(r for r in archive.infolist() if r.filename.endswith(suffix)).file_size = size
        archive.comment = b"changed"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pathlib.Path.unlink, "no such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "is truncated"),
        (lambda path: path.write_text("hello"), "not a .pt2"),
        (lambda path: torch.save({"x": X}, path), "not a .pt2"),
        (lambda path: rewrite(path, "archive_version", lambda _: "7"), "newer torch"),
        (lambda path: rewrite(path, "model.json", newer_schema), "newer torch"),
        (lambda path: rewrite(path, "model.json", lambda data: data[:99]), "is damaged"),
        (lambda path: rewrite(path, "model.json", nested), "limit of 32 levels"),
        (lambda path: rewrite(path, "model.json", lambda _: "[" * 10**6), "limit of 32 levels"),
        (lambda path: claim_size(path, "model.json", 2 << 30), "limit of 1 GiB"),
        (lambda path: claim_size(path, "weight_0", 65 << 30), "limit of 64 GiB"),
        (lambda path: rewrite(path, "weight_0", lambda data: data[:4]), "is damaged"),
        (
            lambda path: rewrite(
                path, "model.json", lambda data: data.replace(b"aten.mul", b"own.mul")
            ),
            "own::mul",
        ),
        (
            lambda path: rewrite(
                path, "model.json", lambda data: data.replace(b"Symbol(", b"print(")
            ),
            "--trust",
        ),
    ],
)
def test_bad_file_gets_one_line(saved, damage, message, capfd):
    damage(saved)
    with pytest.raises(RushlightError, match=message) as caught:
        capture(saved)
    assert str(caught.value).startswith(str(saved))
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_run_only_with_trust(saved, tmp_path):
    marker = tmp_path / "unpickled"
    torch.save(Touch(marker), tmp_path / "pickle")
    pickled = (tmp_path / "pickle").read_bytes()
    rewrite(saved, "sample_inputs/model.pt", lambda _: pickled)
    capture(saved)
    rewrite(saved, "weight_0", lambda _: pickled)
    rewrite(
        saved, "weights_config.json", lambda data: data.replace(b'pickle": false', b'pickle": true')
    )
    with pytest.raises(RushlightError, match=r"pickled object 'cache'.*--trust"):
        capture(saved)
    assert not marker.exists()

    torch.save(torch.ones(6), tmp_path / "pickle")
    rewrite(saved, "weight_0", lambda _: (tmp_path / "pickle").read_bytes())
    assert capture(saved, trust=True).state_dict["cache"].tolist() == [1] * 6


def test_examples_that_do_not_fit_an_exported_program_get_a_warning(recwarn):
    def forward(self, x, *, gain, shift):
        return x * gain + shift

    keywords = {"gain": torch.ones(1), "shift": torch.ones(())}
    shapes = {"x": {0: torch.export.Dim("n", min=2, max=8)}, "gain": None, "shift": None}
    program = torch.export.export(module_of(forward), (X,), keywords, dynamic_shapes=shapes)
    capture_methods({"forward": program})
    capture_methods({"forward": (program, (np.ones(7),), dict(reversed(keywords.items())))})
    assert not [each for each in recwarn if "are ignored" in str(each.message)]
    with pytest.warns(
        UserWarning, match=r"shapes \[\[2, 4\], \[1\], \[\]\], and are ignored"
    ) as seen:
        model = rushlight.compile(program, (torch.ones(2, 4),), keywords)
    assert [each.filename for each in seen if "are ignored" in str(each.message)] == [__file__]
    assert model(X, **keywords).tolist() == [2] * 4
