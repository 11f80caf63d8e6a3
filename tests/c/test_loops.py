"""The trips of a loop that is marked parallel are independent, so their order does not matter."""

from dataclasses import replace

import numpy as np
import pytest

from rushlight.c.emit import kernel_set
from rushlight.c.kernels import tiling
from rushlight.c.kernels.loop_ir import For, IfThenElse, Let
from rushlight.ir import kinds
from rushlight.ir.types import INDEX
from tests.c import int8_layers, test_int8, test_kernels
from tests.harness import agrees_with_evaluator, single_method


def run_backwards(monkeypatch, chooses):
    """Reverses the chosen loops of every kernel. Gives a list that counts them."""
    build, reversed_loops = kernel_set.build_kernel, []

    def statement(b, each):
        if isinstance(each, IfThenElse):
            return replace(each, then=block(b, each.then), otherwise=block(b, each.otherwise))
        if not isinstance(each, For):
            return each
        each = replace(each, body=block(b, each.body))
        if each.trips == 1 or not chooses(each):
            return each
        reversed_loops.append(each)
        forwards = b.variable(each.variable.start, each.variable.stop)
        last = each.start + (each.stop - each.start - 1) // each.step * each.step
        body = [Let(each.variable, last + each.start - forwards.index), *each.body]
        return replace(each, variable=forwards, body=body)

    def block(b, statements):
        return [statement(b, each) for each in statements]

    def build_backwards(*arguments):
        b = build(*arguments)
        b.body = block(b, b.body)
        return b

    monkeypatch.setattr(kernel_set, "build_kernel", build_backwards)
    monkeypatch.setattr(tiling, "CACHED_INPUT_BYTES", 0)  # so that small layers have cache blocks
    return reversed_loops


def scatter(rng):
    """The last of several updates to one row must win."""
    x, updates = (rng.standard_normal((n, 9), np.float32) for n in (3, 8))
    rows = rng.integers(3, size=8).astype(INDEX)
    return (x, rows, updates), lambda b, *operands: b.emit(kinds.Scatter(0), *operands)


def running_sum(rng):
    x = rng.standard_normal((3, 70, 9), np.float32)
    return (x,), lambda b, x: b.emit(kinds.Cumulate("add", 1), x)


FAMILIES = [scatter, running_sum, test_kernels.convolution, test_kernels.product]
FAMILIES += [test_kernels.attention, test_kernels.prefill_attention]
FAMILIES += [test_kernels.along_axes, test_kernels.views]


def test_float_kernels_give_the_same_with_parallel_loops_reversed(monkeypatch):
    loops, rng = run_backwards(monkeypatch, lambda loop: loop.parallel), np.random.default_rng(7)
    test_kernels.check_together("host", [family(rng) for family in FAMILIES for _ in range(3)])
    assert len(loops) > 30


def test_int8_kernels_give_the_same_with_parallel_loops_reversed(monkeypatch):
    loops, rng = run_backwards(monkeypatch, lambda loop: loop.parallel), np.random.default_rng(7)
    types, body = test_int8.side_by_side([layer(rng) for layer in int8_layers.LAYERS * 2])
    call = [int8_layers.inputs(rng, each, extreme=False) for each in types]
    agrees_with_evaluator(single_method(types, body), [call], rtol=0, atol=0)
    assert len(loops) > 20


@pytest.mark.parametrize("family", [scatter, running_sum])
def test_the_order_of_a_serial_loop_does_matter(family, monkeypatch):
    run_backwards(monkeypatch, lambda loop: not loop.parallel)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        test_kernels.check_together("host", [family(np.random.default_rng(7))])
