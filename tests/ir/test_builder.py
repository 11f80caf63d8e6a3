import numpy as np
import pytest

from rushlight.errors import Origin
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate_region
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.printer import kind_name
from rushlight.ir.types import BOOL, FLOAT32, INDEX, TensorType

GRID = TensorType(FLOAT32, (4, 3))
FLAG = TensorType(BOOL, ())


def build(body, *types):
    b = Builder()
    return b.region(types or [GRID], lambda *values: body(b, *values))


def steps(region):
    return [kind_name(operation.kind) for operation in region.walk()]


@pytest.mark.parametrize(
    ("body", "expected", "left"),
    [
        (lambda b, x: b.reshape(b.reshape(x, (12,)), (4, 3)), lambda x: x, []),
        (lambda b, x: b.transpose(b.transpose(x, (1, 0)), (-1, 0)), lambda x: x, []),
        (lambda b, x: b.apply("multiply", 1, b.cast(x, FLOAT32)), lambda x: x, []),
        (lambda b, x: b.apply("select", b.constant(False), 0, x), lambda x: x, []),
        (lambda b, x: b.apply("add", x, 0), lambda x: x + 0, ["add"]),
        (lambda b, x: b.apply("divide", 1, x), lambda x: 1 / x, ["divide"]),
        (lambda b, x: b.slice(x, 0, 3, 4, -1), lambda x: x[::-1], ["slice"]),
        (lambda b, x: b.slice(b.slice(x, 0, 3, 4, -1), 0, 1, 2, 2), lambda x: x[2::-2], ["slice"]),
        (lambda b, x: b.slice(b.concat([x, x], 0), 0, 5, 2), lambda x: x[1:3], ["slice"]),
        (lambda b, x: b.concat([b.slice(x, 0, 0, 0), x], 0), lambda x: x, []),
        (lambda b, x: b.gather(x, 0, b.constant([3, 1], INDEX)), lambda x: x[[3, 1]], ["slice"]),
        (lambda b, x: b.gather(x, 0, b.constant([1, 1], INDEX)), lambda x: x[[1, 1]], ["gather"]),
        (lambda b, x: b.update_slice(x, 0, 1, b.slice(x, 0, 1, 2)), lambda x: x, []),
        (
            lambda b, x: b.scatter(x, 0, b.constant([3, 2, 1, 0], INDEX), x),
            lambda x: x[::-1],
            ["update_slice"],
        ),
        (lambda b, x: b.guard(x, b.constant(True), "index", "never"), lambda x: x, []),
    ],
)
def test_a_simplification_keeps_the_value(body, expected, left):
    region = build(lambda b, x: [body(b, x)])
    x = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
    np.testing.assert_array_equal(evaluate_region(region, [x], {})[0], expected(x), strict=True)
    assert steps(region) == left


def test_constants_fold_without_copying_views():
    b, weight = Builder(), np.random.default_rng(0).random((40, 30), np.float32)
    moved = b.slice(b.transpose(b.cast(b.constant(weight), FLOAT32), (1, 0)), 1, 10, 20)
    assert np.shares_memory(moved.data, weight)
    np.testing.assert_array_equal(b.apply("negate", moved).data, -weight.T[:, 10:30])


def test_a_filled_constant_stays_one_number():
    b = Builder()
    assert b.apply("exp", b.full((1000, 1000), 0, FLOAT32)).data.strides == (0, 0)


def test_equal_operations_are_shared_but_the_two_zeros_differ():
    region = build(lambda b, x: [b.pad(x, 0, 1, 0, zero) for zero in (0.0, 0.0, -0.0)])
    first, second, third = region.results
    assert first is second and first is not third


def test_an_arm_reuses_outer_work_but_never_lends_its_own():
    def body(b, flag, x):
        outer = b.apply("exp", x)
        (y,) = b.branch(flag, lambda: [b.apply("exp", x)], lambda: [b.apply("sin", x)])
        return [outer, y, b.apply("sin", x)]

    assert steps(build(body, FLAG, GRID)) == ["exp", "if", "sin", "sin"]


def test_unused_work_is_dropped_unless_it_can_fail():
    def body(b, flag, x):
        b.apply("exp", x)
        b.branch(flag, lambda: [b.guard(x, b.apply("less", x, 0), "assertion", "")], lambda: [x])
        return [x]

    assert steps(build(body, FLAG, GRID)) == ["if", "less", "guard"]


def test_a_constant_predicate_builds_only_its_arm():
    def body(b, x):
        return b.branch(b.constant(False), pytest.fail, lambda: [b.apply("sin", x)])

    assert steps(build(body)) == ["sin"]


@pytest.mark.parametrize(("trips", "loops"), [(0, 0), (1, 0), (5, 1)])
def test_repeat_counts_its_trips_from_zero(trips, loops):
    def body(b, start):
        return b.repeat(
            trips, [start], lambda trip, n: [b.apply("add", b.apply("add", n, n), trip)]
        )

    region, expected = build(body, TensorType(INDEX, ())), 1
    for trip in range(trips):
        expected = 2 * expected + trip
    assert evaluate_region(region, [np.ones((), INDEX)], {}) == [expected]
    assert steps(region).count("while") == loops


def test_an_empty_result_is_a_constant_and_an_empty_product_is_zero():
    def body(b, x):
        return [
            b.apply("exp", b.slice(x, 1, 0, 0)),
            b.matmul(b.slice(x, 1, 0, 0), b.slice(x, 0, 0, 0)),
        ]

    empty, product = build(body).results
    assert empty.data.shape == (4, 0)
    np.testing.assert_array_equal(product.data, np.zeros((4, 3), np.float32), strict=True)


def test_operations_carry_the_current_origin():
    def body(b, x):
        b.origin = Origin(layer="head")
        return [b.apply("exp", x)]

    assert build(body).operations[0].origin.layer == "head"


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        (lambda b, x: b.apply("add", x, b.cast(x, INDEX)), "one shape and type"),
        (lambda b, x: b.apply("exp", b.cast(x, INDEX)), "takes this type"),
        (lambda b, x: b.reshape(x, (5,)), "size stays the same"),
        (lambda b, x: b.broadcast(x, (8, 3)), "axes of length one"),
        (lambda b, x: b.slice(x, 0, 3, 2), "inside its operand"),
        (lambda b, x: b.slice(x, 0, 0, 2, -1), "inside its operand"),
        (lambda b, x: b.gather(x, 0, b.constant([0], np.dtype(np.int64))), "indices are int32"),
        (lambda b, x: b.scatter(x, 0, b.arange(2), x), "updates fit"),
        (lambda b, x: b.matmul(x, x), "inner lengths agree"),
        (lambda b, x: b.emit(kinds.Softmax(2), x), "axes are in range"),
        (lambda b, x: b.cast(x, np.dtype(np.float16)), "type is supported"),
        (lambda b, x: b.repeat(2, [x], lambda _, y: [b.slice(y, 0, 0, 1)]), "carries keep types"),
    ],
)
def test_an_ill_typed_operation_is_rejected_as_it_is_made(body, rule):
    with pytest.raises(InvalidProgram, match=rule):
        build(lambda b, x: [body(b, x)])
