"""Each pass keeps the meaning of a program, and leaves the structure that it promises."""

from collections import Counter

import numpy as np
import pytest

from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.kinds import Window
from rushlight.ir.passes.channels_last import choose_layouts
from rushlight.ir.passes.encode_weights import encode_weights
from rushlight.ir.passes.fold_scales import fold_scales
from rushlight.ir.passes.fuse_attention import fuse_attention
from rushlight.ir.passes.hoist_projections import hoist_projections
from rushlight.ir.passes.prune_regions import prune_regions
from rushlight.ir.passes.rings import make_rings
from rushlight.ir.passes.trim_windows import trim_windows
from rushlight.ir.printer import kind_name
from rushlight.ir.rewrite import run_passes
from rushlight.ir.types import BOOL, FLOAT32, TensorType
from tests.harness import floats, same_arrays, single_method


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def transformed(program, transform, **tolerances):
    """The new program and its count of each operation, after comparing it over several calls."""
    new, rng = run_passes(program, [transform]), np.random.default_rng(0)
    states = [[state.initial for state in each.states] for each in (program, new)]
    for _ in range(12):
        drawn = (rng.standard_normal(x.shape) for x in program.methods[0].inputs)
        inputs = [
            np.asarray(data > 0 if x.dtype == BOOL else data, x.dtype)
            for x, data in zip(program.methods[0].inputs, drawn, strict=True)
        ]
        expected, _, states[0] = evaluate_method(program.methods[0], inputs, states[0])
        actual, _, states[1] = evaluate_method(new.methods[0], inputs, states[1])
        same_arrays(actual, expected, **tolerances)
        named = (pair for pair in zip(new.states, states[1], strict=True) if pair[0].format.names)
        same_arrays([s.format.to_buffer(held, states[1]) for s, held in named], states[0])
    return new, Counter(kind_name(op.kind) for op in new.methods[0].body.walk())


def convolve(b, x, outputs, size=1):
    """As the frontend gives it: PyTorch's layout on both sides."""
    weights = b.constant(noise(size, x.shape[1], outputs))
    y = b.emit(kinds.Convolution((Window(size),)), b.move_axis(x, 1, -1), weights)
    return b.move_axis(y, -1, 1)


def test_transposes_between_layers_cancel():
    def body(b, x):
        y = b.apply("tanh", convolve(b, x, 6))
        y = b.concat([b.slice(y, 1, 3, 3), b.pad(b.slice(y, 2, 1, 4), 2, 1, 0)], 1)
        y = b.reshape(b.reduce("maximum", b.reshape(y, (1, 3, 3, 5)), [2]), (1, 3, 5))
        return convolve(b, y, 2)

    _, counts = transformed(single_method([floats(1, 4, 5)], body), choose_layouts)
    assert counts["transpose"] == 2


def test_state_is_stored_as_its_convolution_reads_it():
    def body(b, x, history):
        window = b.concat([history, x], 2)
        return convolve(b, window, 2, size=3), b.slice(window, 2, 2, 6)

    program, _ = transformed(
        single_method([floats(1, 4, 2)], body, [noise(1, 4, 6)]), choose_layouts
    )
    assert program.states[0].initial.shape == (1, 6, 4)


def test_batch_norm_folds_into_the_product_unless_that_is_needed_too():
    def body(b, x):
        biased = b.apply("add", b.matmul(x, b.constant(noise(4, 3))), b.constant(noise(3)))
        scaled = b.apply("multiply", biased, b.constant(noise(1, 3)))
        return biased, b.apply("add", scaled, b.constant(noise(3) * 2))

    alone = single_method([floats(2, 4)], lambda b, x: body(b, x)[1])
    assert transformed(alone, fold_scales)[1] == {"mat_mul": 1, "add": 1}
    assert transformed(single_method([floats(2, 4)], body), fold_scales)[1]["multiply"] == 1


@pytest.mark.parametrize(
    ("length", "window", "kept"),
    [
        (1, Window(3, before=1, after=1), 1),
        (2, Window(3, stride=2, before=1, after=1), 2),
        (3, Window(5, dilation=2, before=8), 2),
        (9, Window(3, before=1, after=1), 3),
    ],
)
def test_taps_that_only_see_padding_are_dropped(length, window, kept):
    def body(b, x):
        return b.emit(kinds.Convolution((window,)), x, b.constant(noise(window.size, 2, 3)))

    program, _ = transformed(single_method([floats(1, length, 2)], body), trim_windows)
    assert program.methods[0].outputs[0].kind.windows[0].size == kept


def test_a_loop_loses_the_carries_that_are_unchanged_or_unused():
    def body(b, x):
        def trip(_, total, same, unused):
            return b.apply("add", total, same), same, b.apply("exp", unused)

        return b.repeat(3, [x, x, x], trip)[:2]

    program, counts = transformed(single_method([floats(4)], body), prune_regions)
    assert len(program.methods[0].outputs[0].operands) == 2
    assert "exp" not in counts


SHIFTS = {
    "keep the tail": lambda b, x, s: b.slice(b.concat([s, x], 0), 0, 3, 10),
    "newest first": lambda b, x, s: b.concat([x, b.slice(s, 0, 0, 7)], 0),
    "two slices": lambda b, x, s: b.update_slice(
        b.update_slice(s, 0, 0, b.slice(s, 0, 3, 7)), 0, 7, x
    ),
    "roll": lambda b, x, s: b.update_slice(
        b.concat([b.slice(s, 0, 3, 7), b.slice(s, 0, 0, 3)], 0), 0, 7, x
    ),
}


@pytest.mark.parametrize("shift", SHIFTS)
def test_shifted_state_becomes_a_ring(shift):
    def body(b, x, state):
        following = SHIFTS[shift](b, x, state)
        return b.apply("subtract", following, state), following

    program, counts = transformed(single_method([floats(3, 8)], body, [noise(10, 8)]), make_rings)
    assert program.states[0].format.ring.axis == 0
    assert (counts["scatter"], counts["update_slice"]) == (1, 0)


@pytest.mark.parametrize("mask", ["seen", "hidden", "added"])
def test_written_out_attention_is_fused_and_keeps_its_nan_for_a_blind_query(mask):
    def body(b, query, keys, values, seen):
        scores = b.apply("divide", b.matmul(query, b.move_axis(keys, -1, -2)), 3.0)
        if mask == "added":
            scores = b.apply(
                "add", scores, b.apply("select", seen, b.constant(0.5, FLOAT32), -np.inf)
            )
        else:
            scores = b.apply(
                "select", seen, *((scores, -np.inf) if mask == "seen" else (-np.inf, scores))
            )
        return b.matmul(b.emit(kinds.Softmax(2), scores), values)

    types = [floats(2, 4, 5), floats(2, 3, 5), floats(2, 3, 6), TensorType(BOOL, (4, 3))]
    _, counts = transformed(single_method(types, body), fuse_attention)
    assert (counts["attention"], counts["mat_mul"], counts["softmax"]) == (1, 0, 0)


@pytest.mark.parametrize(("length", "fused"), [(20, 0), (256, 1)])
def test_attention_without_a_mask_is_fused_if_it_is_long(length, fused):
    def body(b, query, keys, values):
        scores = b.apply("multiply", b.matmul(query, b.move_axis(keys, 1, 2)), 0.5)
        return b.matmul(b.emit(kinds.Softmax(2), scores), values)

    program = single_method([floats(2, length, 4)] * 3, body)
    _, counts = transformed(program, fuse_attention)
    assert (counts["attention"], counts["softmax"]) == (fused, 1 - fused)


def test_the_projection_of_a_sequence_leaves_its_loop():
    def body(b, xs, h):
        def step(trip, h):
            row = b.matmul(b.gather(xs, 1, trip), b.constant(noise(3, 4)))
            return [b.apply("tanh", b.apply("add", row, b.matmul(h, b.constant(noise(4, 4)))))]

        return b.repeat(5, [h], step)

    program, _ = transformed(
        single_method([floats(2, 5, 3), floats(2, 4)], body), hoist_projections
    )
    (loop,) = (op for op in program.methods[0].body.operations if op.regions)
    assert [op.kind for op in loop.regions[1].operations].count(kinds.MatMul()) == 1


def test_int8_weights_stay_within_their_rounding():
    program = single_method(
        [floats(2, 64)], lambda b, x: b.matmul(x, b.constant(noise(64, 32), learned=True))
    )
    # Each of 64 terms is off by up to half a step of about 3 / 127, at random.
    rounded, _ = transformed(program, lambda p: encode_weights(p, "int8"), atol=0.3)
    assert rounded.methods[0].body.operations[0].operands[1].encoded.codes.dtype == np.int8
