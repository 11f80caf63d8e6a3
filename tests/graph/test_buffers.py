import re

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError, graph
from rushlight.graph import (
    create_buffer,
    create_mutable_buffer,
    functionalize,
    is_mutable_buffer,
    write_buffer,
)
from tests.corpus.cases import noise
from tests.graph.harness import assert_matches, export, module_of, node_of, reloaded, to_edge

aten = torch.ops.aten
START = torch.tensor([1.0, 2.0, 3.0, 4.0])


def twins():
    """A module with a registered buffer `total`, and the program to which a pass has added it."""

    def common(self, x):
        self.calls.add_(1)
        x.mul_(self.gain)
        return self.norm(self.linear(x)).max(0).values

    def registered(self, x):
        y = common(self, x)
        self.total.add_(y)
        return y

    def make(forward, **extra):
        torch.manual_seed(0)
        layers = {"linear": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
        module = module_of(forward, calls=torch.tensor(0), **extra, **layers)
        module.gain = torch.tensor(0.5)
        return module

    program = functionalize(export(make(common), (torch.ones(2, 4),)))
    total = create_mutable_buffer(program, "total", START)
    output = program.graph.output_node()
    with program.graph.inserting_before(output):
        value = program.graph.call_function(aten.add.Tensor, (total, output.args[0][-1]))
    write_buffer(program, total, value)
    return make(registered, total=START.clone()), program


def shape_of(signature):
    return signature.input_specs, [(spec.kind, spec.target) for spec in signature.output_specs]


def test_added_buffer_has_the_signature_and_behaviour_of_a_registered_one():
    module, program = twins()
    registered = functionalize(export(module, (torch.ones(2, 4),)))
    for added in (program, reloaded(program)):
        assert shape_of(added.graph_signature) == shape_of(registered.graph_signature)
        assert_matches(added, module, noise(2, 4))
    modes = {node.meta["val"].fake_mode for node in program.graph.find_nodes(op="placeholder")}
    assert len(modes) == 1


def test_added_buffer_gives_the_same_c(tmp_path):
    def code(source, folder):
        rushlight.compile(source, (torch.ones(2, 4),), name="twin").save(folder)
        text = "".join(path.read_text() for path in sorted(folder.glob("twin*.[ch]")))
        return re.sub(r"(?s)/\*.*?\*/", "", text)

    module, program = twins()
    added = code(program, tmp_path / "added")
    assert "total" in added
    assert added == code(module, tmp_path / "registered")


@pytest.mark.parametrize("in_place", [False, True])
def test_added_cache_gives_the_same_executorch_program(in_place):
    exir = pytest.importorskip("executorch.exir")

    def registered(self, index, row):
        self.cache.index_put_((index,), row)
        return row * 2

    def emitted(program):
        config = exir.ExecutorchBackendConfig(run_reinplace_pass=in_place)
        plan = exir.EdgeProgramManager(program).to_executorch(config).executorch_program
        plan = plan.execution_plan[0]
        return plan.operators, plan.values, plan.chains[0].instructions

    args = torch.tensor([1]), torch.ones(1, 4)
    expected = to_edge(export(module_of(registered, cache=torch.zeros(3, 4)), args))
    program = to_edge(export(module_of(lambda self, index, row: row * 2), args))
    cache = create_mutable_buffer(program, "cache", torch.zeros(3, 4))
    index, row = (node for node in program.graph.nodes if node.name in ("index", "row"))
    with program.graph.inserting_before(row.next):
        put = program.graph.call_function(
            node_of(expected, "index_put").target, (cache, [index], row)
        )
    write_buffer(program, cache, put)
    program.validate()
    assert emitted(program) == emitted(expected)


@pytest.mark.parametrize(
    ("forward", "args"),
    [
        (lambda self: torch.arange(3), ()),
        (lambda self: None, ()),
        (lambda self, b_a_b: b_a_b + 1, (torch.ones(2),)),
        (lambda self, x, scale: x.sort()[0] * scale, (torch.ones(2), 3)),
    ],
    ids=["no inputs", "nothing at all", "name of a node", "several results"],
)
def test_new_buffer_is_state_that_keeps_its_value(forward, args):
    program = export(module_of(forward), args)
    nodes = [create_mutable_buffer(program, name, START) for name in ("a.b", "A b")]
    assert program.graph_signature.buffers_to_mutate == {nodes[0].name: "a.b", nodes[1].name: "A b"}
    assert all(node.target == node.name for node in nodes)
    for each in (program, reloaded(program)):
        assert_matches(each, module_of(forward), [args])
        assert torch.equal(each.state_dict["a.b"], START)
    assert program.state_dict["a.b"].data_ptr() != START.data_ptr()


def test_added_buffers_can_swap():
    def swap(self, x):
        self.a, self.b = self.b, self.a
        return x + 1

    program = export(module_of(lambda self, x: x + 1), (torch.ones(4),))
    a, b = create_mutable_buffer(program, "a", START), create_mutable_buffer(program, "b", -START)
    write_buffer(program, a, b)
    write_buffer(program, b, a)
    assert_matches(program, module_of(swap, a=START.clone(), b=-START), noise(4, calls=3))


def test_programs_that_share_a_state_dict_stay_apart():
    source = functionalize(export(nn.Linear(4, 4), (torch.ones(4),)))
    sibling = functionalize(source)
    sibling._state_dict = source.state_dict
    create_mutable_buffer(sibling, "added", START)
    assert "added" not in source.state_dict


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("", START, "needs a name"),
        ("a..b", START, "needs a name"),
        ("calls", START, "taken"),
        ("linear.weight", START, "taken"),
        ("linear", START, "taken"),
        ("gain.more", START, "taken"),
        ("forward", START, "taken"),
        ("fresh", [1.0], "tensor"),
    ],
)
def test_bad_name_or_data_leaves_the_program_untouched(name, data, message):
    _, program = twins()
    before = str(program), list(program.state_dict)
    with pytest.raises(RushlightError, match=message):
        create_mutable_buffer(program, name, data)
    assert (str(program), list(program.state_dict)) == before


@pytest.mark.parametrize("specs", ["input_specs", "output_specs"])
@pytest.mark.parametrize("damage", [list.pop, list.reverse])
def test_signature_that_disagrees_with_the_graph_is_an_error(specs, damage):
    _, program = twins()
    damage(getattr(program.graph_signature, specs))
    before = str(program)
    with pytest.raises(RushlightError, match="disagrees"):
        create_mutable_buffer(program, "fresh", START)
    assert str(program) == before


def test_write_buffer_checks_its_arguments():
    _, program = twins()
    nodes = {node.name: node for node in program.graph.nodes}
    stranger = next(iter(twins()[1].graph.nodes))
    for buffer, value, message in [
        (nodes["x"], nodes["x"], "not the placeholder of a buffer"),
        (nodes["b_total"], stranger, "top-level graph"),
        (nodes["b_total"], nodes["x"], r"float32\[4\].*float32\[2, 4\]"),
    ]:
        with pytest.raises(RushlightError, match=message):
            write_buffer(program, buffer, value)


def test_read_only_buffer_is_a_weight_until_it_is_written():
    program = export(module_of(lambda self, x: x + x), (START,))
    offset = create_buffer(program, "offset", START)
    add = node_of(program, "add")
    add.args = (add.args[0], offset)
    graph.rebuild_signature(program)
    assert not is_mutable_buffer(program, offset)
    assert_matches(reloaded(program), module_of(lambda self, x: x + START), noise(4))
    assert rushlight.compile(program).state_dict() == {}

    write_buffer(program, offset, add)
    assert is_mutable_buffer(program, offset)
    assert_matches(program, module_of(lambda s, x: s.offset.add_(x), offset=START * 1), noise(4))


@pytest.mark.parametrize(
    "form", [lambda program: program, functionalize], ids=["raw", "functional"]
)
def test_state_is_whatever_is_stored_and_written(form):
    def forward(self, x):
        def step(x):
            self.in_branch.add_(self.only_read)
            return x + 1

        self.by_view[1:].add_(1)
        x.add_(self.tied)
        return torch.cond(x.sum() > 0, step, lambda x: x - 1, (x,))

    names = ("by_view", "in_branch", "only_read")
    module = module_of(forward, **{name: torch.ones(4) for name in names})
    module.register_buffer("tied", module.by_view)
    with torch.no_grad():
        program = form(export(module, (START,)))
    state = {node.name for node in program.graph.nodes if is_mutable_buffer(program, node)}
    assert state == {"b_by_view", "b_tied", "b_in_branch"}


@pytest.mark.parametrize("name", graph.__all__)
def test_first_argument_must_be_a_program(name):
    for wrong in (nn.ReLU(), "model.pt2", export(nn.ReLU(), (START,)).graph_module):
        with pytest.raises(RushlightError, match=f"{name} takes an ExportedProgram"):
            getattr(graph, name)(wrong)
