"""State is found wherever Python holds it."""

import enum
import pickle
import subprocess
import threading

import numpy as np
import pytest
import torch

import rushlight
from tests.capture.harness import compiles_like_eager, replay
from tests.corpus import python_state
from tests.corpus.cases import noise
from tests.corpus.python_state import holding
from tests.harness import build, close, relative_error
from tests.tools import require, use_target


@pytest.mark.parametrize("name", python_state.CASES)
def test_state_has_its_path_as_its_name_and_resumes_from_any_call(name):
    model = compiles_like_eager(python_state.CASES[name])
    assert set(model.state_dict()) == python_state.NAMES[name]
    assert python_state.NAMES[name] or model.report.state_bytes == 0
    _, calls = build(python_state.CASES[name])
    expected, other = replay(model.clone(), calls), model.clone()
    for done in range(4):
        other.load_state_dict(model.state_dict())
        for resumed in (other, model.clone()):
            close(replay(resumed, calls[done:]), expected[done:], rtol=0, atol=0)
        model(*calls[done])


@pytest.mark.parametrize(
    "name", ["tensor_attribute_as_an_index", "delay_line_of_nones", "every_fortieth_call"]
)
@pytest.mark.parametrize("target", ["cortex-m4", "tosa"])
def test_other_targets(name, target, monkeypatch):
    require(module="tosa_tools", install="pip install '.[tosa]'")
    use_target(target, monkeypatch)
    compiles_like_eager(python_state.CASES[name], target=target)


@pytest.mark.parametrize("target", ["c", "cortex-m4", "cortex-m4 gcc", "cortex-m55"])
def test_python_floats_on_cores_without_double_precision(target, monkeypatch):
    case = python_state.counter_with_pythons_own_precision
    compiles_like_eager(case, target=use_target(target, monkeypatch))


def test_a_float_keeps_pythons_precision_over_many_calls():
    module, _ = build(python_state.float_that_advances)
    model, calls = rushlight.compile(module, (torch.ones(1),)), [(np.ones(1, np.float32),)] * 50_000
    assert model.run(calls)[-1] == np.float32(sum([0.1] * len(calls)))


def test_the_names_of_the_first_release_still_load_and_compile(tmp_path):
    """Release 0.1.0 gave these names to this model's state."""

    def forward(self, x):
        return self.inner(x * self.gain) + self.sums[0].add_(x * torch.tensor([1.0, 2.0]))

    inner = holding(lambda self, x: self.totals["x"].add_(x) * 1, totals={"x": torch.zeros(2)})
    module = holding(forward, gain=torch.ones(2), inner=inner, sums=[torch.zeros(2)])
    model = rushlight.compile(module, (torch.ones(2),), name="old")
    model.load_state_dict({"inner.lifted_tensor_0": [1.0, 2.0], "lifted_tensor_2": [3.0, 4.0]})
    np.testing.assert_equal(model.state_dict(), {"inner.totals.x": [1, 2], "sums.0": [3, 4]})

    model.save(tmp_path)
    (tmp_path / "main.c").write_text(
        '#include "old.h"\nstatic old_state state;\nint main(void) {\n'
        "float given[OLD_STATE_LIFTED_TENSOR_2_SIZE] = {5, 6}, found[2];\n"
        "old_set_lifted_tensor_2(&state, given); old_get_sums_0(&state, found);\n"
        "return found[1] != 6; }\n"
    )
    subprocess.run("cc *.c -march=native -lm && ./a.out", shell=True, check=True, cwd=tmp_path)
    loaded = rushlight.load(tmp_path)
    loaded.load_state_dict({"inner.lifted_tensor_0": [5.0, 6.0], "sums.0": [7.0, 8.0]})
    np.testing.assert_equal(loaded.state_dict(), {"inner.totals.x": [5, 6], "sums.0": [7, 8]})


def test_a_model_with_a_lock_verifies_and_pickles_with_its_state():
    def forward(self, x):
        self.total = self.total + x
        return self.total

    def case():
        return holding(forward, total=torch.ones(3), lock=threading.Lock()), noise(3)

    model, (module, calls) = compiles_like_eager(case), build(case)
    model.run(calls[:2])
    close(replay(pickle.loads(pickle.dumps(model)), calls[2:]), replay(module, calls)[2:])


def test_quantize_finds_the_same_state():
    module, calls = build(python_state.reassigned_history)
    model = rushlight.compile(rushlight.quantize(module, calls))
    assert list(model.state_dict()) == ["past"]
    assert relative_error(replay(model, calls), replay(module, calls)) < 0.02


def test_quantize_takes_a_model_with_phases():
    def forward(self, x):
        self.level = x if self.level is None else 0.5 * (self.level + x)
        return self.linear(self.level)

    module, calls = holding(forward, level=None, linear=torch.nn.Linear(8, 8)), noise(8, calls=9)
    model = rushlight.compile(rushlight.quantize(module, calls))
    assert model.manifest.quantized
    assert relative_error(model.run(calls), [module(*call) for call in calls]) < 0.03


def test_stream_refuses_a_model_that_has_state_in_python():
    module, calls = build(python_state.reassigned_history)
    with pytest.raises(rushlight.RushlightError, match="`past`, so it keeps state already"):
        rushlight.stream(module, calls[0])


def test_an_enum_is_a_fixed_argument(tmp_path):
    Mode, x = enum.Enum("Mode", "LOW HIGH"), torch.ones(2)
    rushlight.compile(holding(lambda self, x, mode: x * mode.value), (x, Mode.HIGH)).save(tmp_path)
    model = rushlight.load(tmp_path)
    assert model(x, Mode.HIGH).tolist() == [2, 2]
    with pytest.raises(rushlight.RushlightError, match=r"fixed at 'Mode\.HIGH'"):
        model(x, Mode.LOW)


def test_a_whole_power_of_a_python_float_is_exact():
    class Powers(torch.nn.Module):
        count = -4.0

        def forward(self, x):
            self.count += 1
            return [x + int(base**self.count) for base in (2.0, 3.0, 5.0, 0.5)]

    module, calls = Powers(), [(torch.zeros(1, dtype=torch.int64),)] * 24
    model = rushlight.compile(module, calls[0])
    close(replay(model, calls), replay(module, calls), rtol=0, atol=0)
