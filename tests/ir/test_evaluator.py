"""The corners of each kind's meaning, which the back ends are held to."""

from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rushlight.errors import Origin, RushlightError
from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate, evaluate_region
from rushlight.ir.inference import infer
from rushlight.ir.kinds import Elementwise, Window
from rushlight.ir.types import BOOL, INDEX, INT64, UINT8, TensorType

f32, i8, i32 = np.float32, np.int8, np.int32


def run(kind, *operands):
    arrays = [np.asarray(operand) for operand in operands]
    (result,) = infer(kind, [TensorType(array.dtype, array.shape) for array in arrays])
    return evaluate(kind, arrays, result)


@pytest.mark.parametrize(
    ("kind", "operands", "expected"),
    [
        (Elementwise("add"), [i8([127]), i8([1])], i8([-128])),
        (
            Elementwise("quotient"),
            [i8([-7, 7, 5, -128]), i8([2, -2, 0, -1])],
            i8([-3, -3, 0, -128]),
        ),
        (Elementwise("fmod"), [i8([-7, 7, 5]), i8([2, -2, 0])], i8([-1, 1, 0])),
        (Elementwise("wrap"), [i32([2, 3, 5]), i32([3, 3, 3])], i32([2, 0, 2])),
        (Elementwise("maximum"), [f32([nan, 1]), f32([1, nan])], f32([nan, nan])),
        (Elementwise("shift_left"), [i8([1, 1, 1]), i8([7, 8, -1])], i8([-128, 0, 0])),
        (Elementwise("shift_right"), [i8([-8, -8, 8]), i8([1, 9, 9])], i8([-4, -1, 0])),
        (Elementwise("rint"), [f32([0.5, 1.5, -2.5])], f32([0, 2, -2])),
        (Elementwise("lgamma"), [f32([0, -1, 1, inf])], f32([inf, inf, 0, inf])),
        (kinds.Cast(UINT8), [f32([-1.9, 257.5])], np.uint8([255, 1])),
        (kinds.Cast(INT64), [f32([nan, inf])], np.int64([-(2**63)] * 2)),
        (kinds.Cast(BOOL), [f32([nan, -0.0, 0.1])], np.array([True, False, True])),
        (kinds.Bitcast(INDEX), [f32([1])], i32([0x3F800000])),
        (kinds.Slice(0, 2, 2, -2), [i32([5, 6, 7])], i32([7, 5])),
        (kinds.UpdateSlice(0, 2, -2), [i32([5, 6, 7]), i32([1, 2])], i32([2, 6, 1])),
        (kinds.Pad(0, 1, 2, 9), [i32([5])], i32([9, 5, 9, 9])),
        (kinds.Gather(1), [i32([[5, 6]]), i32([[1], [0]])], i32([[[6], [5]]])),
        (kinds.Scatter(0), [i32([5, 6]), i32([1, 1]), i32([1, 2])], i32([5, 2])),
        (kinds.Scatter(0, "add"), [i32([5, 6]), i32([1, 1]), i32([1, 2])], i32([5, 9])),
        (kinds.Reduce("maximum", (0,)), [f32([])], f32([-inf])),
        (kinds.Reduce("add", (0,)), [i8([100, 100])], i8([-56])),
        (kinds.ArgReduce("maximum", 1), [f32([[1, 2, 2], [9, nan, nan]])], i32([[1], [1]])),
        (kinds.Cumulate("minimum", 0), [f32([2, 3, nan, 1])], f32([2, 2, nan, nan])),
        (kinds.ArgSort(0, False), [f32([nan, 1, 0, 1])], i32([2, 1, 3, 0])),
        (kinds.ArgSort(0, True), [f32([0, 1, nan, 1])], i32([2, 1, 3, 0])),
        (kinds.Softmax(1), [f32([[1e4, 1e4], [-inf, -inf]])], f32([[0.5, 0.5], [nan, nan]])),
        (
            kinds.Pool("maximum", (Window(2, 2, 1, 1),)),
            [f32([[[-5], [-3], [-4]]])],
            f32([[[-5], [-3]]]),
        ),
    ],
    ids=lambda item: "" if isinstance(item, list | np.ndarray) else str(item),
)
def test_a_kind_at_its_corners(kind, operands, expected):
    before = [operand.copy() for operand in operands]
    np.testing.assert_array_equal(run(kind, *operands), expected, strict=True)
    np.testing.assert_equal(operands, before)


def test_convolution_is_pytorchs_with_channels_last():
    x, weight = torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2)
    kind = kinds.Convolution((Window(3, 2, 1, 1, 0), Window(2, 1, 3, 0, 2)), groups=2)
    found = run(kind, x.permute(0, 2, 3, 1).numpy(), weight.permute(2, 3, 1, 0).numpy())
    expected = F.conv2d(F.pad(x, (0, 2, 1, 0)), weight, None, (2, 1), 0, (1, 3), 2)
    np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=1e-5)


def test_attention_groups_heads_and_never_reads_a_hidden_slot():
    query, cache = torch.randn(1, 4, 2, 3), torch.randn(1, 2, 3, 3)
    mask = torch.tensor([[True, True, False], [False] * 3]).expand(1, 4, 2, 3)
    expected = F.scaled_dot_product_attention(query, cache, cache, mask, scale=0.7, enable_gqa=True)
    cache[:, :, 2] = nan
    for form in (mask, torch.where(mask, 0.0, -inf)):
        found = run(kinds.Attention(0.7), *(x.numpy() for x in (query, cache, cache, form)))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_guard_fails_only_in_the_arm_that_runs():
    b = Builder()
    b.origin = Origin("model.py", 7, "forward")

    def body(flag, n):
        def checked():
            return [b.guard(n, b.apply("less", n, 3), "index", "too large")]

        return b.branch(flag, checked, lambda: [n])

    region = b.region([TensorType(BOOL, ()), TensorType(INDEX, ())], body)
    assert evaluate_region(region, [np.array(False), i32(5)], {}) == [5]
    with pytest.raises(RushlightError, match=r"model\.py:7 in forward: too large"):
        evaluate_region(region, [np.array(True), i32(5)], {})


def test_a_loop_tests_first_and_moves_its_carries_in_parallel():
    b = Builder()

    def body(*starts):
        return b.loop(
            starts, lambda _, y: b.apply("less", y, 20), lambda x, y: [y, b.apply("add", x, y)]
        )

    region = b.region([TensorType(INDEX, ())] * 2, body)
    assert evaluate_region(region, [i32(0), i32(1)], {}) == [13, 21]
    assert evaluate_region(region, [i32(0), i32(20)], {}) == [0, 20]
