from textwrap import dedent

import numpy as np

from rushlight.ir.builder import Builder
from rushlight.ir.interface import Signature, Structure
from rushlight.ir.printer import format_program, format_region
from rushlight.ir.program import Method, Program, State
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import BOOL, FLOAT32, TensorType

VECTOR = TensorType(FLOAT32, (4,))


def test_attributes_print_unless_they_are_defaults_and_weights_print_as_types():
    b = Builder()

    def body(x):
        odd = b.apply("multiply", b.slice(x, 0, 1, 2, 2), b.constant([1, 2], FLOAT32))
        return [b.update_slice(x, 0, 2, b.apply("add", odd, 0.5))]

    assert format_region(b.region([VECTOR], body)) == dedent("""\
        region(%0: f32[4]):
          %1: f32[2] = slice %0 axis=0 start=1 size=2 step=2
          %2: f32[2] = multiply %1, constant:f32[2]
          %3: f32[2] = add %2, 0.5
          %4: f32[4] = update_slice %0, %3 axis=0 start=2
          yield %4""")


def test_regions_nest_under_their_operation():
    b = Builder()

    def body(flag, x):
        def step(y):
            return b.branch(flag, lambda: [b.apply("exp", y)], lambda: [x])

        return b.loop([x], lambda _: flag, step)

    assert format_region(b.region([TensorType(BOOL, ()), VECTOR], body)) == dedent("""\
        region(%0: b8[], %1: f32[4]):
          %2: f32[4] = while %1
            test(%3: f32[4]):
              yield %0
            body(%4: f32[4]):
              %5: f32[4] = if %0
                then():
                  %6: f32[4] = exp %4
                  yield %6
                else():
                  yield %1
              yield %5
          yield %2""")


def test_a_program_lists_its_state_under_every_name():
    state = State(StateFormat(("left", "right"), (0,)), np.zeros(4, np.float32))
    signature = Signature("keep", (), (), Structure("dict"), Structure("constant"))
    method = Method(signature, Builder().region([VECTOR], lambda x: [x]))
    assert format_program(Program((state,), (method,))) == dedent("""\
        state left=right: f32[4]
        keep(%0: f32[4]):
          yield %0""")
