"""Whole programs as TOSA, on Arm's reference model."""

import copy
import sys

import pytest
import torch
from torch import nn

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from tests.corpus.cases import CASES
from tests.graph.harness import module_of
from tests.harness import agrees, build, close, follows
from tests.models import notebook
from tests.tosa.checks import validate, validated

REFUSED = {"bits_read_before_write": "cannot read the bits"}


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_right_and_valid(name, tmp_path):
    module, calls = build(CASES[name])
    if name in REFUSED:
        with pytest.raises(RushlightError, match=rf"(?s)cases.py:\d+.*{REFUSED[name]}.*delegate"):
            rushlight.compile(module, calls[0], target="tosa")
    else:
        assert validated(agrees(module, calls, target="tosa"), tmp_path)


@pytest.mark.parametrize("name", workloads.ALL)
def test_a_workload_follows_eager_in_float(name, tmp_path):
    module, calls = workloads.load(name)
    model = rushlight.compile(module, calls[0], target="tosa")
    follows(model, module, calls[:5], atol=1e-4)
    assert validated(model, tmp_path)


@pytest.mark.parametrize("name", ["ds_cnn", "resnet8", "streaming_tcn", "gated_spotter"])
def test_int8_is_in_the_integer_profile_and_gives_the_bits_of_c(name, tmp_path):
    module, calls = workloads.load(name)
    program = rushlight.quantize(module, calls, int8_io=True)
    in_c, in_tosa = (rushlight.compile(program, target=target) for target in ("host", "tosa"))
    scale = in_c.manifest.signatures[0].inputs[0].quantization
    codes = [(scale.quantize(x.numpy()),) for (x,) in calls[:5]]
    close(in_tosa.run(codes), in_c.run(codes), rtol=0, atol=0)
    assert validated(in_tosa, tmp_path)
    assert in_tosa.manifest.tosa_files[0].profiles == ("PRO-INT",)


def test_the_validation_can_fail(tmp_path):
    rushlight.compile(nn.Tanh(), torch.ones(2), target="tosa").save(tmp_path)
    with pytest.raises(AssertionError, match="pro_fp"):
        validate(tmp_path / "forward.tosa", ["PRO-INT"])


def test_a_branch_over_many_layers_stays_within_level_8k(tmp_path):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layers(x), torch.sin, (x,))

    module = module_of(forward, layers=nn.Sequential(*(nn.Linear(3, 3) for _ in range(40))))
    assert validated(agrees(module, [(torch.ones(3),), (-torch.ones(3),)], target="tosa"), tmp_path)


def test_a_limit_of_level_8k_that_is_passed_is_named(tmp_path):
    layer, x = nn.Sequential(nn.Conv1d(1, 1, 3, dilation=4096)), torch.randn(1, 1, 8200)
    with pytest.warns(UserWarning, match="level 8K.*MAX_KERNEL is 8,192, and CONV2D has 12,288"):
        model = rushlight.compile(layer, x, target="tosa")
    model.save(tmp_path)
    assert rushlight.load(tmp_path).manifest.tosa_files[0].beyond_level_8k
    assert validate(tmp_path / "forward.tosa", ["PRO-FP"], level="none")
    with pytest.raises(AssertionError, match="MAX_KERNEL"):
        validate(tmp_path / "forward.tosa", ["PRO-FP"])


@pytest.mark.parametrize("name", ["greedy_loop", "kv_decoder", "gated_spotter"])
def test_a_file_needs_all_that_the_manifest_lists(name, tmp_path):
    module, calls = workloads.load(name)
    model = rushlight.compile(module, calls[0], target="tosa")
    model.save(tmp_path)
    (file,) = model.manifest.tosa_files
    for needed in (*file.profiles, *file.extensions):
        profiles = {"PRO-INT", "PRO-FP"} - {needed}
        with pytest.raises(AssertionError, match="requires"):
            validate(tmp_path / file.path, profiles, set(file.extensions) - {needed})


def test_nested_regions_are_real(tmp_path):
    (text,) = validated(agrees(*build(CASES["while_with_cond_inside"]), target="tosa"), tmp_path)
    assert text.index("tosa.while_loop") < text.index("tosa.cond_if")


def test_the_saved_manifest_pairs_the_state_and_holds_its_first_value(tmp_path):
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], target="tosa")
    model.run(calls)
    model.save(tmp_path)
    loaded = rushlight.load(tmp_path)
    (file,) = loaded.manifest.tosa_files
    taken, given = (
        {p.number for p in side if p.role == "state"} for side in (file.inputs, file.outputs)
    )
    assert taken == given == set(range(len(loaded.manifest.states)))
    follows(loaded, module, calls)


def test_an_index_out_of_range_is_an_error_and_the_state_survives():
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], target="tosa")
    model(*calls[0])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RushlightError, match=r"(?s)models.py:\d+.*out of range"):
        model(calls[1][0], calls[1][1] + 1000)
    close(model.state_dict(), before, rtol=0, atol=0)


def test_an_integer_that_does_not_fit_is_an_error_and_never_a_wrap():
    one = torch.ones(2, dtype=torch.int64)
    with pytest.raises(RushlightError, match="constant 1099511627776 does not fit"):
        rushlight.compile(module_of(lambda self, x: x + 2**40), one, target="tosa")
    model = rushlight.compile(module_of(lambda self, x: x * x), one, target="tosa")
    assert model(one * 46340).tolist() == [46340**2] * 2
    for value in (46341, 2**32 + 1):
        with pytest.raises(RushlightError, match="does not fit in int32"):
            model(one * value)


def test_a_loop_that_the_reference_model_cuts_short_is_an_error():
    def forward(self, stop):
        return torch.while_loop(lambda n: n < stop, lambda n: (n + 1,), (torch.tensor(0),))[0]

    model = rushlight.compile(module_of(forward), torch.tensor(3), target="tosa")
    assert model(torch.tensor(50)) == 50
    with pytest.raises(RushlightError, match="cut this loop short"):
        model(torch.tensor(10_050))


def test_a_missing_extra_gets_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "tosa_tools", None)
    with pytest.raises(RushlightError, match=r"pip install 'rushlight\[tosa\]'"):
        rushlight.compile(nn.Tanh(), torch.ones(2), target="tosa")
