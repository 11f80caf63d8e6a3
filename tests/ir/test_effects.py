"""Each call of a custom operator runs once, in the model's order."""

from typing import get_args

import pytest
import torch
from functorch.experimental import control_flow
from torch._library.effects import EffectType

import rushlight
from rushlight.ir import kinds
from rushlight.ir.traits import TRAITS
from tests.frontend.harness import Function

SOURCE = """
static float history;
int tick(const float *x, float *y) { y[0] = history = history * 10 + x[0]; return 0; }
int note(const float *x) { history = history * 10 + x[0]; return 0; }
int fill(float *x) { x[0] = history = history * 10 + x[0]; return 0; }
int take(const float *x, float *y) { y[0] = history + 0 * x[0]; history = 0; return 0; }
"""


def define(name, returns, body):
    op = torch.library.custom_op(
        f"effects::{name}", body, mutates_args=(), schema=f"(Tensor x) -> {returns}"
    )
    op.register_fake(lambda x: x.new_empty(1) if returns == "Tensor" else None)
    return op


counter = iter(range(10**6))
tick = define("tick", "Tensor", lambda x: x + next(counter))
take = define("take", "Tensor", lambda x: x.clone())
note = define("note", "()", lambda x: None)
note.register_effect(EffectType.ORDERED)
fill = torch.library.custom_op(
    "effects::fill", lambda x: None, mutates_args=("x",), schema="(Tensor(a!) x) -> ()"
)


@pytest.fixture
def compile_(tmp_path):
    source = tmp_path / "effects.c"
    source.write_text(f"/* {tmp_path} */{SOURCE}")
    ops = {"tick": tick, "note": note, "take": take, "fill": fill}
    kernels = [rushlight.CKernel(op, name, [source]) for name, op in ops.items()]

    def compile_(function, **options):
        return rushlight.compile(Function(function), (torch.ones(1),), kernels=kernels, **options)

    return compile_


def in_a_branch(x):
    y = torch.cond(x.sum() > 0, lambda x: tick(x) + tick(x), lambda x: x + 1, (x,))
    return take(x) + 0 * y


def unread_in_a_branch(x):
    def calls(x):
        tick(x * 2)
        torch.ops.effects.tick(x * 4)
        note(x * 3)
        return tick(x)

    y = torch.cond(x.sum() > 0, calls, torch.neg, (x,))
    return take(x) + 0 * y


def unread_in_a_loop(x):
    def body(n):
        tick(x * 2)
        return (n + 1,)

    (n,) = torch.while_loop(lambda n: n < 3, body, (torch.zeros((), dtype=torch.int64),))
    return take(x) + 0 * n


def in_an_unread_loop(x):
    start = torch.zeros((), dtype=torch.int64)
    torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, tick(x)), (start, x))
    return take(x)


def the_first_has_more_to_wait_for(x):
    first = tick((x.expand(64).cumsum(0).sort()[0] * 2)[:1].tanh().ceil() * 2)
    second = tick(x)
    return take(x) + 0 * second + 0 * first


# Each gives the digits that the operators were called with, in order.
PROGRAMS = {
    "twice": (lambda x: (tick(x) + tick(x)) * 0 + take(x), 11),
    "unread": (lambda x: (tick(x * 3), tick(x), take(x))[2], 31),
    "without a result": (lambda x: (note(x * 2), note(x), note(x), take(x))[3], 211),
    "writing to a temporary": (lambda x: (fill(x * 4), fill(x * 4), take(x))[2], 44),
    "on a constant": (lambda x: (note(torch.full((1,), 7.0)), take(x))[1], 7),
    "in a branch": (in_a_branch, 11),
    "unread in a branch": (unread_in_a_branch, 2431),
    "unread in a loop": (unread_in_a_loop, 222),
    "in a map": (
        lambda x: (control_flow.map(lambda _, x: tick(x), x.repeat(3), x), take(x))[1],
        111,
    ),
    "in an unread loop": (in_an_unread_loop, 111),
    "in order": (the_first_has_more_to_wait_for, 21),
}


@pytest.mark.parametrize("delegate", [None, "tosa"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_call_runs_once_and_in_order(name, delegate, compile_):
    function, digits = PROGRAMS[name]
    model = compile_(function, delegate=delegate)
    assert [model(torch.ones(1)).item() for _ in range(2)] == [digits] * 2


@pytest.mark.parametrize("delegate", [None, "tosa"])
def test_a_call_does_not_run_after_a_check_has_failed(delegate, compile_):
    def checked(x):
        before = take(x)
        torch._assert_async((before + x).tanh().sum() > 0)
        note(x)
        return before

    model = compile_(checked, delegate=delegate)
    with pytest.raises(rushlight.RushlightError):
        model(-torch.ones(1))
    assert model(torch.ones(1) * 5).item() == 0


@pytest.mark.parametrize("op", [tick, note])
def test_without_a_kernel_a_call_with_effects_is_not_folded_away(op):
    module = Function(lambda x: (op(torch.ones(1)), x + 1)[:: 1 if op is tick else -1][0])
    with pytest.raises(rushlight.RushlightError, match="no C kernel"):
        rushlight.compile(module, (torch.ones(1),))


def test_an_unread_call_needs_no_kernel():
    module = Function(lambda x: (take(x), x + 1)[1])
    assert rushlight.compile(module, (torch.ones(1),))(torch.ones(1)).item() == 2


def test_every_kind_has_its_traits():
    assert set(TRAITS) == set(get_args(kinds.Kind))
