"""The graph passes inside ExecuTorch's own pipeline, with no help from `to_executorch`."""

import pytest
import torch
from executorch import exir
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import (
    ExportedProgramPassBase,
    ExportedProgramPassResult,
    ExportPass,
    PassResult,
)
from executorch.exir.pass_manager import PassManager

from rushlight import RushlightError, graph
from tests.corpus.cases import indexed, noise
from tests.executorch.test_lowering import assert_runs_like
from tests.graph.harness import export, module_of, operators

OPTIMISATIONS = (
    graph.functionalize,
    graph.rebuild_signature,
    graph.fold_noops,
    graph.eliminate_common_subexpressions,
    graph.reinplace,
)


class HoldingTheProgram(ExportPass):
    def __init__(self, function, program):
        super().__init__()
        self.function, self.program = function, program

    def call(self, graph_module):
        result = self.function(self.program, graph_module)
        return PassResult(getattr(result, "graph_module", graph_module), True)


class Retracing(ExportPass):
    """Works on the graph module that `ExportPass` has just traced."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, graph_module):
        traced = super().call(graph_module).graph_module
        return PassResult(self.function(traced, traced) or traced, True)


class OnTheProgram(ExportedProgramPassBase):
    def __init__(self, function):
        self.function = function

    def call(self, program):
        result = self.function(program, program.graph_module)
        return ExportedProgramPassResult(result or program, True)


def transformed(route, program, functions):
    """Each function takes what names the program, and the graph module that its pass sees."""
    if route in ("held", "held after a retrace"):
        edge = exir.to_edge(program)
        passes = [HoldingTheProgram(each, edge.exported_program()) for each in functions]
        return edge.transform([ExportPass()] * (route != "held") + passes)
    if route == "held in a PassManager":
        edge = exir.to_edge(program)
        passes = [HoldingTheProgram(each, edge.exported_program()) for each in functions]
        return edge.transform(PassManager([ExportPass(), *passes]))
    if route == "graph module in a PassManager":
        return exir.to_edge(program).transform(PassManager([*map(Retracing, functions)]))
    if route == "held before lowering":
        passes = [HoldingTheProgram(each, program) for each in functions]
        return exir.to_edge_transform_and_lower(program, passes)
    wrapper = {"graph module": Retracing, "program": OnTheProgram}[route]
    return exir.to_edge_transform_and_lower(program, [*map(wrapper, functions)])


routes = pytest.mark.parametrize(
    "route",
    [
        "held",
        "held after a retrace",
        "held before lowering",
        "graph module",
        "program",
        "held in a PassManager",
        "graph module in a PassManager",
    ],
)


def accumulate(name):
    """A pass that adds 2 to the result, and then returns the sum of all results so far."""

    def add_state(program, module):
        two = graph.create_buffer(program, f"{name}_two", torch.full((4,), 2.0))
        total = graph.create_mutable_buffer(program, name, torch.zeros(4))
        assert [graph.is_mutable_buffer(program, node) for node in (two, total)] == [False, True]
        assert graph.buffer_aliases(program)[name] == (name,)
        output = module.graph.output_node()
        *writes, result = output.args[0]
        with module.graph.inserting_before(output):
            for term in (two, total):
                result = module.graph.call_function(ops.edge.aten.add.Tensor, (result, term))
        output.args = ((*writes, result),)
        graph.write_buffer(program, total, result)

    return add_state


@routes
def test_successive_passes_add_state(route):
    def twice_summed(self, x):
        return self.b.add_(self.a.add_(x.relu() + 2) + 2)

    source = export(torch.nn.ReLU(), (torch.ones(4),))
    edge = transformed(route, source, [accumulate("a"), accumulate("b")])
    assert list(edge.exported_program().graph_signature.buffers_to_mutate.values()) == ["a", "b"]
    assert not source.state_dict
    expected = module_of(twice_summed, a=torch.zeros(4), b=torch.zeros(4))
    assert_runs_like(edge.to_executorch(), expected, noise(4))


@routes
def test_state_is_added_to_a_program_whose_outputs_a_retrace_renames(route):
    def forward(self, x):
        self.first.copy_(x.sin())
        self.second.copy_(x.sin())
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    def summed(self, x):
        return self.a.add_(torch.where(x.sum() > 0, x.sin(), x.cos()) + 2)

    module = module_of(forward, first=torch.zeros(4), second=torch.zeros(4))
    edge = transformed(route, export(module, (torch.ones(4),)), [accumulate("a")])
    assert_runs_like(edge.to_executorch(), module_of(summed, a=torch.zeros(4)), noise(4))


def cache_and_repeats():
    def forward(self, index, x):
        self.cache[index] = (x * 2).sin() + (x * 2).cos()
        self.count.add_(1)
        return self.cache.clone().sum(0) + self.count

    module = module_of(forward, cache=torch.zeros(3, 4), count=torch.zeros(1))
    return module, indexed([[0], [-1], [1]], 1, 4)


def assert_optimised(edge, module, calls):
    called = operators(edge.exported_program())
    assert called.count("mul") == 1
    assert [name for name in called if name.endswith("_") or "clone" in name] == ["index_put_"]
    assert_runs_like(edge.to_executorch(), module, calls)


@routes
def test_every_optimisation_runs_inside_a_pass(route):
    module, calls = cache_and_repeats()
    functions = [lambda program, _, each=each: each(program) for each in OPTIMISATIONS]
    assert_optimised(transformed(route, export(module, calls[0]), functions), module, calls)


def test_the_optimisations_are_transform_passes_themselves():
    module, calls = cache_and_repeats()
    edge = exir.to_edge_transform_and_lower(export(module, calls[0]), list(OPTIMISATIONS))
    assert_optimised(edge, module, calls)


def test_the_source_of_a_transform_stays_valid():
    edge = exir.to_edge(export(torch.nn.ReLU(), (torch.ones(4),)))
    edge.transform([HoldingTheProgram(accumulate("a"), edge.exported_program())])
    edge.exported_program().validate()
    # The pass edits the graph that both programs share, so the source must have the state too.
    expected = module_of(lambda self, x: self.a.add_(x.relu() + 2), a=torch.zeros(4))
    assert_runs_like(edge.to_executorch(), expected, noise(4))


def test_a_region_is_not_taken_for_the_program():
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    edge = exir.to_edge(export(module_of(forward), (torch.ones(4),)))
    with pytest.raises(Exception, match="error occurred") as caught:
        edge.transform([lambda module: graph.fold_noops(next(module.children()))])
    assert isinstance(caught.value.__cause__, RushlightError)
    assert "not the top level" in str(caught.value.__cause__)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_layers_result_in_a_buffer_lowers_with_autograd_on(when):
    def forward(self, x):
        return self.h.copy_(self.cell(x, self.h)).mean()

    module, calls = (
        module_of(forward, cell=torch.nn.GRUCell(2, 3), h=torch.zeros(1, 3)),
        noise(1, 2),
    )
    program = export(module, calls[0])
    if when == "before":
        edge = exir.to_edge(graph.functionalize(program))
    else:
        edge = exir.to_edge_transform_and_lower(program, [graph.fold_noops])
    assert_runs_like(edge.to_executorch(), module, calls)
