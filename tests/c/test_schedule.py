"""Fusion, scheduling and bufferization, as IR before and steps after."""

from textwrap import dedent

import numpy as np
import pytest

from rushlight.c.backend import Options, compile_to_c
from rushlight.dump import Dump
from rushlight.ir import kinds
from rushlight.ir.types import BOOL, INDEX, TensorType
from rushlight.targets import TARGETS
from tests.harness import floats, single_method

WEIGHTS = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def gives(tmp_path):
    def check(types, body, expected, stage="steps", states=()):
        program = single_method(types, body, states)
        compile_to_c(program, Options("model", TARGETS["c"]), Dump(tmp_path))
        (path,) = tmp_path.glob(f"*-{stage}-forward.txt")
        assert path.read_text() == dedent(expected).lstrip("\n")

    return check


def test_views_and_arithmetic_fuse_into_one_kernel(gives):
    def body(b, x, y):
        return b.apply("add", b.apply("exp", b.transpose(x, [1, 0])), b.slice(y, 1, 2, 3))

    expected = """
        for i0 < 4, i1 < 3:
          b2[3 * i0 + i1] = add(exp(b0[4 * i1 + i0]), b1[8 * i0 + i1 + 2])
        move b3 <- b2
    """
    gives([floats(3, 4), floats(4, 8)], body, expected)


def test_a_value_that_is_read_many_times_is_stored(gives):
    def body(b, x, y):
        return b.apply("multiply", b.apply("exp", x), y)

    expected = """
        for i0 < 4:
          b1[i0] = exp(b0[i0])
        for i0 < 3, i1 < 4:
          b3[4 * i0 + i1] = multiply(b1[i1], b2[4 * i0 + i1])
        move b4 <- b3
    """
    gives([floats(1, 4), floats(3, 4)], body, expected)


def test_gemms_of_one_shape_share_a_kernel_and_its_epilogue(gives):
    def body(b, x, h):
        total = b.apply("add", b.matmul(x, b.constant(WEIGHTS)), b.matmul(h, b.constant(-WEIGHTS)))
        return b.apply("multiply", total, b.apply("sigmoid", total))

    expected = """
        for i0 < 8:
          gemm0 = gemm((b0[i1] for i1 < 8), weights, taps=1)
          gemm1 = gemm((b1[i2] for i2 < 8), weights, taps=1)
          t0 = add(gemm0, gemm1)
          b2[i0] = multiply(t0, sigmoid(t0))
        move b3 <- b2
    """
    gives([floats(1, 8), floats(1, 8)], body, expected)


def test_a_reduction_takes_in_what_it_reads_and_what_reads_it(gives):
    def body(b, x):
        return b.apply("sqrt", b.reduce("add", b.apply("multiply", x, x), [1]))

    expected = """
        for i0 < 3:
          b1[i0] = sqrt(add(multiply(b0[4 * i0 + i1], b0[4 * i0 + i1]) for i1 < 4))
        move b2 <- b1
    """
    gives([floats(3, 4)], body, expected)


def test_the_reader_of_old_state_goes_before_its_writer(gives):
    def body(b, x, state):
        following = b.apply("add", state, x)
        return b.matmul(state, b.constant(WEIGHTS)), following

    expected = """
        for i0 < 8:
          gemm0 = gemm((b0[i1] for i1 < 8), weights, taps=1)
          b1[i0] = gemm0
        for i0 < 8:
          b3[i0] = add(b0[i0], b2[i0])
        move b4 <- b1, b0 <- b3
    """
    gives([floats(1, 8)], body, expected, states=[np.zeros((1, 8), np.float32)])


def test_a_check_goes_before_the_first_write_to_state(gives):
    def body(b, x, ok, state):
        following = b.apply("add", state, x)
        return b.emit(kinds.Guard("assertion", "failed"), x, ok), following

    expected = """
        for i0 < 8:
          assert b0[i0]
        for i0 < 8:
          b2[i0] = b1[i0]
        for i0 < 8:
          b4[i0] = add(b3[i0], b1[i0])
        move b5 <- b2, b3 <- b4
    """
    gives([floats(8), TensorType(BOOL, (8,))], body, expected, states=[np.zeros(8, np.float32)])


def update_a_row(b, row, at, cache):
    return [b.emit(kinds.Scatter(0), cache, at, row)]


ROW = {"types": [floats(1, 8), TensorType(INDEX, (1,))], "states": [np.zeros((4, 8), np.float32)]}


def test_an_update_is_a_move_and_a_kernel(gives):
    expected = """
        move b0 <- b1
        for i0 < 8:
          b0[8 * b3[0] + i0] = b2[i0]
        move b1 <- b0
    """
    gives(body=update_a_row, expected=expected, **ROW)


def test_the_moves_around_an_update_cost_nothing(gives):
    expected = """
        b0: f32[4,8] at state + 0
        b1: f32[4,8] at state + 0
        b2: f32[1,8] at arg_x0 + 0
        b3: i32[1] at arg_x1 + 0
        scratch: 0 bytes
    """
    gives(body=update_a_row, stage="plan", expected=expected, **ROW)


def test_a_swap_of_two_states_takes_one_temporary(gives):
    states = [np.zeros(8, np.float32), np.ones(8, np.float32)]
    expected = """
        b0: f32[8] at state + 0
        b1: f32[8] at state + 32
        b2: f32[8] at scratch + 0
        copies 32 bytes for the state s0: the same value is also another argument or state
        copies 32 bytes for the state s1: the same value is also another argument or state
        scratch: 32 bytes
    """
    gives([], lambda b, first, second: (second, first), expected, "plan", states)


def test_the_steps_of_a_loop_nest_inside_it(gives):
    def body(b, x):
        return b.repeat(3, [x], lambda _, carry: [b.apply("tanh", carry)])

    expected = """
        once:
          b0[0] = 0
        move b1 <- b0, b2 <- b3
        loop:
          once:
            b4[0] = less(b1[0], 3)
          move b5 <- b4
          while b5
          once:
            b6[0] = add(b1[0], 1)
          for i0 < 8:
            b7[i0] = tanh(b2[i0])
          move b1 <- b6, b2 <- b7
        move b8 <- b2
    """
    gives([floats(8)], body, expected)
