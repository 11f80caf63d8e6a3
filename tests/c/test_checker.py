"""The checker passes the plans that the compiler makes, and rejects ones that are broken."""

from dataclasses import replace

import numpy as np
import pytest

from rushlight.c import backend
from rushlight.c.memory import bufferization
from rushlight.c.memory.checker import UnsafePlan, check
from rushlight.c.memory.planning import SCRATCH, Place
from rushlight.c.schedule.steps import Moves
from rushlight.storage import liveness
from tests.harness import compile_program, floats, single_method

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8)


def chain(b, x):
    first = b.matmul(x, b.constant(WEIGHTS))
    second = b.matmul(first, b.constant(WEIGHTS + 1))
    third = b.matmul(second, b.constant(WEIGHTS + 2))
    return b.apply("add", b.matmul(third, b.constant(WEIGHTS + 3)), b.reduce("add", first, [1]))


def swap(b, x, first, second):
    return x, second, first


def reads_outer_value_in_loop(b, x):
    outer = b.matmul(x, b.constant(WEIGHTS))

    def trip(_, carry):
        mixed = b.matmul(b.apply("add", carry, outer), b.constant(WEIGHTS + 1))
        return [b.matmul(b.matmul(mixed, b.constant(WEIGHTS + 2)), b.constant(WEIGHTS + 3))]

    return b.repeat(3, [x], trip)


def planned(monkeypatch, body, states=()):
    """The arguments with which the compiler calls the checker for the method."""
    seen = []
    monkeypatch.setattr(backend, "check", lambda *given: (seen.append(given), check(*given)))
    compile_program(single_method([floats(1, 8)], body, states))
    return seen[0]


def in_scratch(plan):
    return [value for value, place in plan.places.items() if place.area == SCRATCH]


def test_it_rejects_two_live_tensors_at_one_offset(monkeypatch):
    plan, *rest = planned(monkeypatch, chain)
    broken = {**plan.places, **dict.fromkeys(in_scratch(plan), Place(SCRATCH, 0))}
    with pytest.raises(UnsafePlan, match="overwrites what it has yet to read"):
        check(replace(plan, places=broken), *rest)


def test_it_rejects_a_partial_overlap(monkeypatch):
    plan, *rest = planned(monkeypatch, chain)
    first, second, *_ = (value for value in in_scratch(plan) if value.size == 8)
    broken = {**plan.places, first: Place(SCRATCH, 0), second: Place(SCRATCH, 28)}
    with pytest.raises(UnsafePlan):
        check(replace(plan, places=broken), *rest)


def test_it_rejects_an_arena_that_is_too_small(monkeypatch):
    plan, *rest = planned(monkeypatch, chain)
    for size in (plan.scratch_bytes - 4, 0):
        with pytest.raises(UnsafePlan, match="outside the arena"):
            check(replace(plan, scratch_bytes=size), *rest)


def test_it_rejects_steps_in_the_wrong_order(monkeypatch):
    plan, *rest = planned(monkeypatch, chain)
    with pytest.raises(UnsafePlan, match="where something else lies"):
        check(replace(plan, steps=[plan.steps[1], plan.steps[0], *plan.steps[2:]]), *rest)


def test_it_rejects_a_swap_that_is_written_back_one_at_a_time(monkeypatch):
    plan, *rest = planned(monkeypatch, swap, [WEIGHTS, WEIGHTS + 1])
    (moves,) = plan.steps
    naive = Moves(moves.moves, moves.origin, tuple((m.destination, m.source) for m in moves.moves))
    with pytest.raises(UnsafePlan, match="the end of the call reads f32"):
        check(replace(plan, steps=[naive]), *rest)


def test_a_compile_fails_if_liveness_forgets_the_second_trip(monkeypatch):
    program = single_method([floats(1, 8)], reads_outer_value_in_loop)
    compile_program(program)

    def one_trip(walk, loop):
        walk.region([*loop.test, *loop.body])

    monkeypatch.setattr(liveness._BackwardWalk, "loop", one_trip)
    with pytest.raises(UnsafePlan):
        compile_program(program)


def test_a_compile_fails_if_a_kernel_that_reverses_runs_in_place(monkeypatch):
    def body(b, x, state):
        return x, b.apply("add", b.slice(state, 1, 7, 8, -1), x)

    monkeypatch.setattr(
        bufferization, "_aligned", lambda kernel: [load.source for load in kernel.elementwise_loads]
    )
    with pytest.raises(UnsafePlan, match="overwrites what it has yet to read"):
        compile_program(single_method([floats(1, 8)], body, [WEIGHTS[:1]]))
