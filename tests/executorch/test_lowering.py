"""Programs from `to_executorch`, run on ExecuTorch's own runtime."""

import copy

import pytest
import torch
from executorch import exir
from executorch.exir.pass_base import ExportPass
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch import nn
from torch.utils._pytree import tree_leaves

from rushlight import RushlightError
from rushlight.executorch import to_executorch
from rushlight.graph import create_mutable_buffer, functionalize, write_buffer
from tests.corpus import awkward, cases
from tests.corpus.cases import indexed, noise
from tests.graph.harness import (
    agree,
    build,
    export,
    export_case,
    module_of,
    node_of,
    operators,
    to_edge,
)

PROGRAMS = cases.CASES | {
    name: awkward.CASES[name]
    for name in ("cond_mutates_buffer", "plain_attribute_in_place", "two_tap_delay", "tied_buffers")
}
REFUSED = {
    "bits_read_before_write": "__rshift__",
    "while_varying_trips": "while_loop",
    "while_with_cond_inside": "while_loop",
    "while_fills_state": "while_loop",
}
WRITTEN_IN_PLACE = ("kv_cache_attention", "put_negative_indices", "ring_buffer")
DROPS_NAN = "nan_and_inf_propagate"
ONE = torch.ones(1)


def leaves(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


@torch.no_grad()
def assert_runs_like(manager, module, calls):
    loaded = portable_lib._load_for_executorch_from_buffer(manager.buffer)
    reference = copy.deepcopy(module)
    for args in calls:
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        actual, expected = leaves(loaded.forward(leaves(mine))), leaves(reference(*theirs))
        agree(actual[len(actual) - len(expected) :], expected)  # mutated inputs come back first
        agree(mine, theirs)


def lowered(module, calls, *partitioner, **options):
    manager = to_executorch(export(module, calls[0]), *partitioner, **options)
    assert_runs_like(manager, module, calls)
    return manager


@pytest.mark.parametrize("name", PROGRAMS)
def test_case_is_right_or_refused_by_name(name):
    module, calls = build(PROGRAMS[name])
    if name in REFUSED:
        with pytest.raises(RushlightError, match=REFUSED[name]):
            lowered(module, calls)
    else:
        manager = to_executorch(export_case(name, module, calls[0]))
        assert_runs_like(manager, module, calls[:1] if name == DROPS_NAN else calls)
        if name in WRITTEN_IN_PLACE:
            called = operators(manager.exported_program())
            assert "index_put_" in called
            assert "index_put" not in called


def test_broadcast_chained_and_copied_writes_together():
    def forward(self, index, x):
        self.cache[index] = 0.5
        self.cache[:, index] = x[:2]
        self.count.add_(1)
        self.last.copy_(self.start)
        x.mul_(self.count)
        return self.cache.view(-1) + self.last.add_(1)

    buffers = {"cache": torch.ones(4, 4), "count": torch.ones(1), "last": ONE * 3, "start": ONE * 2}
    manager = lowered(module_of(forward, **buffers), indexed([[0, 1], [-1, 2], [1, 3]], 4))
    assert operators(manager.exported_program()).count("index_put_") == 2


def test_writes_that_a_folded_slice_would_merge():
    def forward(self, x):
        y = self.a - 2 * self.b
        self.a.copy_(x)
        self.b.copy_(x[0:1])
        return y

    lowered(module_of(forward, a=ONE * 3, b=ONE * 5), noise(1))


def test_next_value_that_is_a_view_or_a_copy_of_another_buffer():
    def forward(self, x):
        y = self.old.view(4) + self.new + self.mark
        self.old.copy_(self.new.view(2, 2))
        self.new.copy_(x)
        self.mark.copy_(self.start)
        return y

    buffers = {"new": torch.ones(4), "old": torch.zeros(2, 2), "mark": ONE * 3, "start": ONE * 7}
    lowered(module_of(forward, **buffers), noise(4))


def test_integer_remainder_by_a_scalar_and_of_one():
    calls = [(torch.tensor([7, -7, 6, -1, 0]), torch.tensor([3, -3, 7, -1, 9]))]
    lowered(module_of(lambda self, x, y: (x % 3, x % -3, 7 % y, -7 % y)), calls)


def test_callers_passes_run_on_the_edge_program():
    seen = []

    class Observe(ExportPass):
        def call_operator(self, op, *arguments):
            seen.append(op.__name__)
            return super().call_operator(op, *arguments)

    def add_previous_result(program):
        add = node_of(program, "add")
        previous = create_mutable_buffer(program, "previous", torch.ones(4))
        add.args = (add.args[0], previous)
        write_buffer(program, previous, add)

    source = export(module_of(lambda self, x: x + x), (torch.ones(4),))
    expected = module_of(lambda self, x: self.previous.add_(x), previous=torch.ones(4))
    for program in (source, to_edge(source)):
        text = str(program)
        manager = to_executorch(program, passes=[add_previous_result, Observe()])
        assert_runs_like(manager, expected, noise(4))
        assert str(program) == text
    assert seen == ["aten.add.Tensor"] * 2


def test_error_in_a_callers_pass_keeps_its_message():
    def unnamed(program):
        create_mutable_buffer(program, "", ONE)

    with pytest.raises(RushlightError, match="a buffer needs a name"):
        to_executorch(export(nn.ReLU(), (ONE,)), passes=[unnamed])


def test_state_stays_outside_a_delegate():
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    def forward(self, index, x):
        self.h.copy_(self.linear(x + self.h).sigmoid())
        self.cache[index] = self.h
        return self.linear(self.cache)

    module = module_of(forward, h=torch.ones(1, 4), cache=torch.ones(3, 4), linear=nn.Linear(4, 4))
    manager = lowered(module, indexed([[0], [2], [1]], 1, 4), XnnpackPartitioner())
    plan = manager.executorch_program.execution_plan[0]
    assert plan.delegates
    assert "aten::index_put_" in [operator.name for operator in plan.operators]


def test_missing_kernel_is_refused_before_the_program_runs():
    def forward(self, x):
        return x.sort().values

    with pytest.raises(RushlightError, match=r"test_lowering.py:\d+.*no kernel for `aten::sort"):
        to_executorch(export(module_of(forward), (torch.ones(4),)))


def test_mutating_custom_operator_spares_a_value_that_is_still_needed():
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(self, x):
        old, trial = self.cache.clone(), self.spare.clone()
        torch.ops.llama.update_cache(x, self.cache, 1)
        torch.ops.llama.update_cache(x, trial, 0)
        return self.cache - old, trial + self.spare

    module = module_of(forward, cache=torch.ones(1, 3, 1, 2), spare=torch.ones(1, 3, 1, 2))
    lowered(module, noise(1, 1, 1, 2))


def test_layer_result_in_a_buffer_with_autograd_on():
    def forward(self, x):
        return self.h.copy_(self.cell(x, self.h)).mean()

    assert torch.is_grad_enabled()
    lowered(module_of(forward, cell=nn.GRUCell(8, 16), h=torch.zeros(1, 16)), noise(1, 8))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("size", [4, 40])
def test_resize_by_a_scale_that_nearly_keeps_or_doubles_the_size(mode, size):
    def forward(self, x):
        scales = (2 + 0.9 / size, 1 + 0.9 / size), (1.6, 2 + 0.9 / size)
        return [nn.functional.interpolate(x, scale_factor=each, mode=mode) for each in scales]

    lowered(module_of(forward), noise(1, 2, size, size, calls=1))


def methods_over_one_state():
    def write(self, index, x):
        self.cache[index] = x
        return self.count.add_(x.sum()) * 1

    def read(self):
        return self.linear(self.cache) * self.count

    def clear(self):
        return self.cache.zero_().sum()

    module = module_of(write, cache=torch.ones(3, 4), linear=nn.Linear(4, 4))
    module.count = torch.full((1,), 5.0)  # a plain attribute, which `read` sees as a constant
    views = {}
    for function in (write, read, clear):
        views[function.__name__] = view = module_of(function)
        vars(view).update(vars(module))
    row = torch.tensor([1]), torch.randn(1, 4)
    return views, {name: export(view, row * (name == "write")) for name, view in views.items()}, row


@pytest.mark.parametrize("route", ["ATen", "edge", "delegated"])
def test_methods_share_their_state(route):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    views, programs, row = methods_over_one_state()
    if route == "edge":
        programs = {name: to_edge(functionalize(each)) for name, each in programs.items()}
    manager = to_executorch(
        programs, {"read": XnnpackPartitioner()} if route == "delegated" else ()
    )
    loaded = Runtime.get().load_program(manager.buffer)
    methods = {name: loaded.load_method(name) for name in views}
    for name in ("read", "write", "read", "clear", "read", "write", "read"):
        args = row * (name == "write")
        agree(methods[name].execute(args)[-1], views[name](*args))


def test_methods_must_agree_on_their_state():
    def program(start):
        return export(module_of(lambda self, x: self.total.add_(x) * 1, total=start), (ONE,))

    for other, message in [(ONE * 2, "initial values"), (torch.ones(2), r"float32\[2\]")]:
        with pytest.raises(RushlightError, match=f"`total` differs.*{message}"):
            to_executorch({"a": program(ONE), "b": program(other)})


def test_config_is_honoured_and_left_unchanged():
    module = module_of(lambda self, x: self.total.add_(x.mul_(2)).clone(), total=torch.ones(4))
    planner = MemoryPlanningPass(alignment=256)
    config = (
        exir.EdgeCompileConfig(_skip_dim_order=True),
        exir.ExecutorchBackendConfig(memory_planning_pass=planner, run_reinplace_pass=True),
    )
    plan = lowered(module, noise(4), config=config).executorch_program.execution_plan[0]
    assert not [operator for operator in plan.operators if "dim_order" in operator.name]
    assert plan.non_const_buffer_sizes[1] % 256 == 0
    assert planner.alloc_graph_input


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partitioner": (torch.ones(4),)}, "is a partitioner"),
        ({"partitioner": {"other": None}}, "the methods are"),
        ({"passes": functionalize}, "passes must be a list"),
        ({"config": "fast"}, "config must be"),
    ],
)
def test_arguments_in_the_wrong_place(options, message):
    with pytest.raises(RushlightError, match=message):
        to_executorch(export(nn.ReLU(), (ONE,)), **options)
