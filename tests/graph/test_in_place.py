import sys

import pytest
import torch

from rushlight import RushlightError
from rushlight.graph import fold_noops, functionalize, rebuild_signature, reinplace
from tests.graph.harness import assert_matches, export, module_of, node_of, operators

ONE = torch.ones(1)
CALLS = [(torch.tensor(order), torch.randn(4)) for order in ([1, 2, 3, 0], [3, 0, 2, 1])]


def put(tensor, index):
    return tensor.index_put((index[:1],), ONE)


def update_state(self, i, x):
    self.s.mul_(0.5).add_(x).index_copy_(0, i, x).scatter_add_(0, i, x)


def read_old_state(self, i, x):
    new = put(self.s, i)
    difference = new - self.s.view(2, 2).flatten()
    self.s.copy_(new)
    return difference, new * 1


def return_view_of_state(self, i, x):
    new = put(self.s, i)
    self.s.copy_(new)
    return new.view(2, 2)


def update_other_state(self, i, x):
    self.t.copy_(put(self.s, i))
    self.s.copy_(x)


def in_branch(self, i, x):
    return torch.cond(x.sum() > 0, lambda v: v.exp().neg(), lambda v: v.neg(), (x,))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (update_state, ["mul_", "add_", "index_copy_", "scatter_add_"]),
        (lambda self, i, x: put(put(x * 2, i), i.flip(0)), ["index_put_", "index_put_"]),
        (lambda self, i, x: put((x * 2).view(2, 2), i % 2), ["index_put_"]),
        (lambda self, i, x: torch.add(x * 2, other=x, alpha=3), ["add_"]),
        (lambda self, i, x: (y := x * 2) * y, ["mul_"]),
        (lambda self, i, x: (x * 2).cumsum(0), ["cumsum_"]),
        (lambda self, i, x: torch.addmm(x.outer(x), x[:, None], x[None]), ["addmm_"]),
        (lambda self, i, x: torch.addmm(y := x.outer(x), y, y), []),
        (in_branch, ["neg_"]),
        (lambda self, i, x: put(x, i), []),
        (lambda self, i, x: put(self.s, i), []),
        (lambda self, i, x: (y := x * 2, put(y.view(4), i)), []),
        (lambda self, i, x: (y := x * 2).index_put((i,), values=y), []),
        (lambda self, i, x: (j := i * 1).index_put((j,), i), []),
        (lambda self, i, x: (y := (x * 2).view(2, 2)) + y.t(), []),
        (lambda self, i, x: (x[:1] * 2).expand(4) + x, []),
        (lambda self, i, x: (x[:1] * 2) + x, []),
        (lambda self, i, x: (i * 2) * 0.5, []),
        (read_old_state, []),
        (return_view_of_state, []),
        (update_other_state, []),
    ],
)
def test_only_safe_updates_happen_in_place(forward, expected):
    module = module_of(forward, s=torch.randn(4), t=torch.randn(4))
    program = reinplace(functionalize(export(module, CALLS[0])))
    assert [name for name in operators(program) if name.endswith("_")] == expected
    assert_matches(program, module, CALLS)


def test_slice_write_needs_no_copy_of_the_buffer_and_keeps_metadata():
    def forward(self, i, x):
        self.rows[1] = x
        self.rows[2:, 1:3] = 0.0

    module = module_of(forward, rows=torch.ones(3, 4))
    program = fold_noops(functionalize(export(module, CALLS[0])))
    line = node_of(program, "select_scatter").meta["stack_trace"]
    reinplace(program)
    assert "select_scatter" not in operators(program)
    assert node_of(program, "copy_").meta["stack_trace"] == line
    assert_matches(program, module, CALLS)


def chain(length):
    """A buffer that is updated `length` times in a row."""
    module = module_of(lambda self, i, x: self.s.index_put_((i,), x).sum(), s=torch.zeros(4))
    program = functionalize(export(module, CALLS[0]))
    last = node_of(program, "index_put")
    readers, first = list(last.users), last
    for _ in range(length - 1):
        with program.graph.inserting_after(last):
            last = program.graph.call_function(first.target, (last, *first.args[1:]))
        last.meta = dict(first.meta)
    for reader in readers:
        reader.replace_input_with(first, last)
    return rebuild_signature(program)


def test_work_is_linear_in_the_graph():
    def calls_made(length):
        program, events = chain(length), []
        sys.setprofile(lambda *event: events.append(None))
        try:
            reinplace(program)
        finally:
            sys.setprofile(None)
        assert operators(program).count("index_put_") == length
        return len(events)

    assert calls_made(1000) < 4.4 * calls_made(250)


def test_fifty_thousand_updates():
    assert operators(reinplace(chain(50_000))).count("index_put_") == 50_000


LIBRARY = torch.library.Library("in_place_test", "DEF")
LIBRARY.define("shift(Tensor x, Tensor by) -> Tensor")
LIBRARY.define("shift_(Tensor(a!) x, Tensor by) -> Tensor(a!)")
LIBRARY.define("shift_into(Tensor first, Tensor(a!) second) -> ()")
LIBRARY.impl("shift", lambda x, by: x + by.flip(0), "CompositeExplicitAutograd")
LIBRARY.impl("shift_", lambda x, by: x.add_(by.flip(0)), "CompositeExplicitAutograd")
LIBRARY.impl("shift_into", lambda x, by: (by.copy_(x + by.flip(0)), None)[1], "CPU")
aten, custom = torch.ops.aten, torch.ops.in_place_test


def shift_twice(self, i, x):
    self.s.copy_(custom.shift(self.s, x))
    y = (x * 2).sin().cos()
    return custom.shift(x, custom.shift(y, y)), self.s * 1


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (None, ["sin_", "cos_"]),
        ([], []),
        ([aten.cos.default], ["cos_"]),
        ({aten.sin, custom.shift}, ["shift_", "sin_"]),
        ({custom.shift.default: custom.shift_.default}, ["shift_"]),
        ({custom.shift: custom.shift_into}, ["shift_into"]),
    ],
)
def test_operators_limit_the_conversion_and_give_custom_forms(chosen, expected):
    module = module_of(shift_twice, s=torch.ones(4))
    program = reinplace(fold_noops(functionalize(export(module, CALLS[0]))), chosen)
    assert [name for name in operators(program) if name.endswith(("_", "into"))] == expected
    assert_matches(program, module, CALLS)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        (aten.add, "must be a list"),
        (["add"], "not an operator"),
        ([[aten.sin, aten.sin_]], "is not an operator"),
        ([aten.mm], "No in-place form"),
        ([aten.unsqueeze], "No in-place form"),
        ({aten.sin.default: aten.cos.default}, "not an in-place form"),
    ],
)
def test_operators_without_an_in_place_form_are_an_error(chosen, message):
    with pytest.raises(RushlightError, match=message):
        reinplace(export(torch.nn.ReLU(), (ONE,)), chosen)
