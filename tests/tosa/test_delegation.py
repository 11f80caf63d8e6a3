"""Partitions in a C program, and Vela."""

from functools import cache

import pytest
import torch
from torch import nn

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from tests.c.programs import link, run
from tests.corpus.cases import CASES
from tests.graph.harness import module_of
from tests.harness import agrees, build, close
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


@cache
def in_int8(name):
    module, calls = workloads.load(name)
    return rushlight.quantize(module, calls, int8_io=True)


@pytest.mark.parametrize(
    "name, npu",
    [
        ("ds_cnn", "ethos-u85-256"),
        ("streaming_tcn", "ethos-u85-256"),
        ("gated_spotter", "ethos-u85-256"),
        ("ds_cnn", "ethos-u55-128"),
        ("streaming_tcn", "ethos-u55-128"),
    ],
)
def test_vela_compiles_a_whole_model(name, npu, tmp_path):
    rushlight.compile(in_int8(name), target="tosa", vela=npu).save(tmp_path)
    manifest = rushlight.load(tmp_path).manifest
    (stream,) = manifest.report.streams
    assert (tmp_path / stream.commands_file).read_bytes().startswith(b"COP1")
    sizes = {memory.region: memory.bytes for memory in stream.memories}
    assert sizes[0] == (tmp_path / stream.weights_file).stat().st_size
    for side in (stream.inputs, stream.outputs):
        assert sum(p.bytes for p in side if p.role == "state") == manifest.report.state_bytes
        assert all(p.offset + p.bytes <= sizes[p.region] for p in side)
    assert stream.cycles > 0 and stream.sram_bytes >= manifest.report.state_bytes
    assert any("both arms" in limit for limit in stream.limits) == (name == "gated_spotter")


def test_on_a_u55_the_branch_stays_in_c_around_the_network():
    program, npu = in_int8("gated_spotter"), "ethos-u55-128"
    with pytest.raises(RushlightError, match=r"(?s)no control flow.*delegate='tosa'"):
        rushlight.compile(program, target="tosa", vela=npu)
    model = rushlight.compile(program, delegate="tosa", vela=npu)
    (network,) = (graph for graph in model.report.graphs if "CONV2D" in dict(graph.operators))
    assert network.regions == ("then",) and dict(network.operators)["DEPTHWISE_CONV2D"] >= 4
    assert [s.source for s in model.report.streams] == [g.path for g in model.report.graphs]
    calls = [(torch.full((10,), code, dtype=torch.int8),) for code in (100, -20, -110)]
    close(model.run(calls), rushlight.compile(program).run(calls), rtol=0, atol=0)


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
