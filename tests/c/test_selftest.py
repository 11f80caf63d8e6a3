"""The C function that replays recorded calls."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from tests.c.programs import link, run
from tests.graph.harness import module_of
from tests.harness import close
from tests.models import notebook

MAIN = r"""
#include <stdio.h>
#include "NAME_selftest.h"

static NAME_state state;
static NAME_scratch scratch;
static NAME_selftest_cost costs[UPPER_SELFTEST_LAYERS];
static uint32_t now = 0xfffffff0;
static uint32_t cycles(void) { return now += 5; }

int main(void) {
    const NAME_selftest_result r = NAME_selftest(NULL, &state, &scratch, cycles, costs);
    printf("%d %d %d %s %d\n", r.passed, r.call, r.status, r.output ? r.output : "-", (int)r.element);
    for (int n = 0; n < UPPER_SELFTEST_LAYERS; n++) printf("%d %s\n", (int)costs[n].cycles, costs[n].layer);
    return NAME_selftest(NULL, &state, &scratch, NULL, NULL).passed != r.passed;
}
"""  # noqa: E501


def selftest(folder, name="net", compiler="gcc"):
    """The line of the result, and then one for each layer."""
    source = MAIN.replace("NAME", name).replace("UPPER", name.upper())
    program = link(source, [folder], folder / f"{name}_selftest.c", compiler=compiler)
    return run(program).decode().splitlines()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_it_passes_and_times_each_layer_and_leaves_the_model_alone(compiler, tmp_path):
    module, calls = notebook()
    model = rushlight.compile(module, calls[0], name="net")
    model.run(calls[:2])
    before = model.state_dict()
    model.save(tmp_path / "out", selftest=calls)
    close(model.state_dict(), before, rtol=0, atol=0)
    result, *costs = selftest(tmp_path / "out", compiler=compiler)
    assert result == "1 6 0 - 0"
    steps = sum(kernel.origin.layer == "mix" for kernel in model.report.kernels)
    assert f"{5 * len(calls) * steps} mix (Linear)" in costs


def test_it_names_the_first_call_output_and_element_that_differ(tmp_path):
    def forward(self, x, row):
        return x * 2, self.table[row]

    calls = [(torch.ones(3), torch.tensor([n])) for n in range(4)]
    for folder, value in (("good", 0.0), ("bad", 0.001)):
        table = torch.zeros(4, 5).index_fill(1, torch.tensor(0), 1) + torch.arange(4.0)[:, None] / 9
        table[2, 3] += value
        model = rushlight.compile(module_of(forward, table=table), calls[0], name="net")
        model.save(tmp_path / folder, selftest=calls)
    shutil.copy(tmp_path / "bad" / "net_weights.c", tmp_path / "good")
    assert selftest(tmp_path / "good")[0] == "0 2 0 output_1 3"


def test_sizes_mutated_inputs_special_values_and_several_methods(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def choose(self, x):
            self.total += x.size(0)
            return x[x > 0], x.log(), x < 1

        def add(self, y):
            y += self.total.long()

    module, x, y = Both(), torch.tensor([1.0, -2, 0, 3]), torch.tensor([-(2**62), 5])
    shapes = {"choose": ({0: torch.export.Dim("n", max=8)},)}
    methods = {"choose": (module.choose, (x,)), "add": (module.add, (y,))}
    model = rushlight.compile(methods, name="net", dynamic_shapes=shapes)
    model.save(tmp_path / "out", selftest={"choose": [x, -x[:1]], "add": [y, y]})
    assert selftest(tmp_path / "out")[0] == "1 4 0 - 0"
    assert y.tolist() == [-(2**62), 5]


def test_a_released_folder_takes_one_and_a_second_replaces_it(tmp_path):
    model = rushlight.load(Path(__file__).parents[1] / "bundle/released/format-1-embedded")
    calls = [(np.ones((1, 6), np.float32), np.array([n])) for n in range(3)]
    model.save(tmp_path / "out", selftest=calls)
    rushlight.load(tmp_path / "out").save(tmp_path / "out", selftest=calls[:2])
    assert selftest(tmp_path / "out", "notebook")[0] == "1 2 0 - 0"
    assert (tmp_path / "out" / "CMakeLists.txt").read_text().count("notebook_selftest.c") == 1


@pytest.mark.parametrize(
    ("target", "calls", "message"),
    [
        ("c", [], "at least one call"),
        ("c", [torch.ones(3)], "Call 0: .* must have shape"),
        ("c", True, "Calls are a list"),
        ("tosa", [torch.ones(2)], "has no C"),
    ],
)
def test_what_cannot_be_recorded_is_refused_and_nothing_is_saved(target, calls, message, tmp_path):
    model = rushlight.compile(nn.Tanh(), torch.ones(2), target=target)
    with pytest.raises(RushlightError, match=message):
        model.save(tmp_path / "out", selftest=calls)
    assert not (tmp_path / "out").exists()
