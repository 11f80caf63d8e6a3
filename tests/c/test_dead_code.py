"""Dead code elimination on the loop IR, as statements before and after."""

from rushlight.c.index.expression import ZERO, Load, Variable
from rushlight.c.kernels.dead_code import eliminate_dead_code
from rushlight.c.kernels.loop_ir import For, Form, IfThenElse, Let, Local, Store, call, offset_of
from rushlight.ir.types import FLOAT32

FIRST, SECOND, ARRAY = (Local(FLOAT32, n, Form.SCALAR, 0, "t") for n in range(3))
INDEX = Variable(0, 0, 8)
STORE = Store(Load(FLOAT32, ARRAY, INDEX.index), 0)


def test_a_constant_that_only_dead_code_reads_is_dropped():
    before = [Let(FIRST, 1), For(INDEX, ZERO, ZERO + 8, 1, True, [Let(SECOND, FIRST), STORE])]
    assert eliminate_dead_code(before) == [For(INDEX, ZERO, ZERO + 8, 1, True, [STORE])]


def test_a_constant_that_a_condition_or_an_address_reads_is_kept():
    branch = IfThenElse((FIRST,), [], [call("v_clear", offset_of(SECOND, INDEX.index))])
    before = [Let(FIRST, 1), Let(SECOND, 2), Let(INDEX, 3), branch]
    assert eliminate_dead_code(before) == before


def test_a_loop_of_one_trip_binds_its_variable_only_if_its_own_body_reads_it():
    before = [
        For(INDEX, ZERO, ZERO + 4, 4, True, [call("prefetch")]),
        For(INDEX, ZERO + 4, ZERO + 8, 4, True, [STORE]),
    ]
    assert eliminate_dead_code(before) == [call("prefetch"), Let(INDEX, ZERO + 4), STORE]
