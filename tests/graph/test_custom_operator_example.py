import importlib.util
from pathlib import Path

import pytest
import torch

from rushlight.graph.operators import name_of
from tests.corpus.cases import noise
from tests.graph.harness import agree, export, to_edge

PATH = Path(__file__).parents[2] / "examples/custom_operator/int8_linear.py"
SPEC = importlib.util.spec_from_file_location("int8_linear", PATH)
example = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(example)


ROUTES = {
    "ATen": example.use_int8_linear,
    "edge": lambda program: example.use_int8_linear(to_edge(program)),
    "transform": lambda program: example.lower_to_edge(program).exported_program(),
}


@pytest.fixture(params=ROUTES)
def converted(request):
    if request.param != "ATen":
        pytest.importorskip("executorch")
    module, x = example.network()
    return module, ROUTES[request.param](export(module, (x,)))


@torch.no_grad()
def test_each_layer_fills_its_sums_on_the_first_call(converted):
    module, program = converted
    program.validate()
    assert not {"aten::linear", "aten::addmm", "aten::mm"} & set(map(name_of, program.graph.nodes))
    assert len(program.graph_signature.buffers_to_mutate) == 4
    running = program.module()
    assert not running.get_buffer("0.weight_sums").any()
    for (x,) in noise(2, 16):
        torch.testing.assert_close(running(x), module(x), rtol=0, atol=0.03)
        agree(running.get_buffer("0.weight_sums"), program.state_dict["0.weight"].sum(1).int())


@torch.no_grad()
def test_c_kernel_matches_the_python_operator(converted):
    _, program = converted
    model = example.compile_with_kernel(program)
    running = program.module()
    for (x,) in noise(2, 16):
        agree(model(x), running(x))
        for name, value in model.state_dict().items():
            agree(torch.as_tensor(value), running.get_buffer(name))
    assert model.state_dict()["2.weight_ready"]
    model.reset()
    assert not model.state_dict()["2.weight_ready"]
