"""Partitions in a C program."""

import pytest
import torch
from torch import nn

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from tests.c.programs import link, run
from tests.corpus.cases import CASES
from tests.graph.harness import module_of
from tests.harness import agrees, build
from tests.tools import use_target
from tests.tosa.checks import validated

X = [(torch.randn(2, 4),), (-torch.rand(2, 4),), (torch.rand(2, 4),)]


def places(model):
    return [graph.regions for graph in model.report.graphs]


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_right_and_its_partitions_are_valid(name, tmp_path):
    model = agrees(*build(CASES[name]), delegate="tosa")
    assert len(validated(model, tmp_path)) == len(model.report.graphs)


def test_partitions_are_as_large_as_they_can_be_without_a_cycle():
    def forward(self, x):
        y = self.layer(x)
        return y.sort().values.tanh() + y.exp() + x.sort().values.sin(), x.cos()

    model = agrees(module_of(forward, layer=nn.Linear(4, 4)), X, delegate="tosa")
    assert places(model) == [(), ()]
    assert "TOSA cannot sort" in {each.reason for each in model.report.left_in_c}
    assert "TOSA cannot sort" in str(model.report)


def test_a_branch_goes_whole_only_if_all_of_it_can():
    def branching(last):
        return module_of(
            lambda self, x: torch.cond(x.sum() > 0, lambda x: last(x.exp()), torch.sin, (x,))
        )

    whole = agrees(branching(torch.tanh), X, delegate="tosa")
    assert places(whole) == [()] and "COND_IF" in dict(whole.report.graphs[0].operators)
    split = agrees(branching(lambda x: x.argsort().float()), X, delegate="tosa")
    assert set(places(split)) == {(), ("then",), ("else",)}
    assert any("inside it" in each.reason for each in split.report.left_in_c)


def test_a_loop_with_a_counter_goes_whole_and_wide_integers_stay_exact():
    module, calls = workloads.load("greedy_loop")
    (graph,) = agrees(module, calls[:4], delegate="tosa").report.graphs
    assert "WHILE_LOOP" in dict(graph.operators)
    wide = module_of(lambda self, n, x: (n * n + 1, x.tanh()))
    assert (
        len(agrees(wide, [(torch.tensor([2**31 + 5]), X[0][0])], delegate="tosa").report.graphs)
        == 1
    )


@pytest.mark.parametrize("core", ["cortex-m55", "neon"])
def test_an_emulated_core_has_python_run_its_partitions(core, monkeypatch):
    def forward(self, x):
        self.total += self.layer(x).sort().values.tanh()
        return self.total.exp()

    module = module_of(forward, layer=nn.Linear(4, 4), total=torch.zeros(2, 4))
    model = agrees(module, X, target=use_target(core, monkeypatch), delegate="tosa")
    assert len(model.report.graphs) == 2


FIRMWARE = r"""
#include <stdio.h>
#include "net.h"

static int doubling(void *user, int partition, const void *const *in, void *const *out) {
    for (int i = 0; i < 2; i++) ((float *)out[0])[i] = 2 * ((const float *)in[0])[i];
    return partition + *(int *)user;
}

int main(void) {
    static net_state state;
    static net_scratch scratch;
    int failure = 0;
    net_context context = {0};
    float x[] = {3, 4}, y[2];
    printf("%d ", net_forward(&context, &state, &scratch, x, y) == NET_ERROR_DELEGATE_MISSING);
    context.delegate = doubling, context.user = &failure;
    printf("%d ", net_forward(&context, &state, &scratch, x, y));
    printf("%g %g ", y[0], y[1]);
    failure = 1;
    printf("%d", net_forward(&context, &state, &scratch, x, y) == NET_ERROR_KERNEL);
    return 0;
}
"""


def test_firmware_supplies_the_hook(tmp_path):
    module = module_of(lambda self, x: x * 2)
    rushlight.compile(module, torch.ones(2), name="net", delegate="tosa").save(tmp_path / "out")
    assert run(link(FIRMWARE, [tmp_path / "out"])) == b"1 0 6 8 1"
    assert rushlight.load(tmp_path / "out")(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"delegate": "npu"}, "no delegate 'npu'"),
        ({"delegate": "tosa", "target": "tosa"}, "needs a C target"),
        ({"vela": "ethos-u55-128"}, "choose the target tosa"),
        ({"vela": "u99", "target": "tosa"}, "ethos-u85-256"),
        ({"vela": "ethos-u85-256", "target": "tosa"}, "takes no float.*integer_only=True"),
    ],
)
def test_options_that_do_not_fit_are_explained(options, message):
    with pytest.raises(RushlightError, match=message):
        rushlight.compile(nn.Tanh(), torch.ones(2), **options)
