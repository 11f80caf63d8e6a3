"""A constant matrix that is mostly zeros gives the same answers, and costs only what it keeps."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import rushlight
from rushlight.c.passes.sparse_products import skip_zero_weights
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.types import FLOAT32, INT8, TensorType
from rushlight.runtime.selection import host_target
from rushlight.targets import TARGETS
from tests.graph.harness import module_of
from tests.harness import agrees_with_evaluator, close, floats, same_arrays, single_method
from tests.tools import use_target


def banded(depth, columns, widest, rng):
    """Bands of any width up to `widest`, some empty, which follow the diagonal loosely."""
    first = np.linspace(-2, depth - 2, columns) + rng.integers(-2, 3, columns)
    rows = np.arange(depth)[:, None] - first
    inside = (rows >= 0) & (rows < rng.integers(widest + 1, size=columns))
    return rng.normal(size=inside.shape).astype(np.float32) * inside


def layouts(program, target):
    changed = skip_zero_weights(program, target, "float32")
    found = (op.kind for op in changed.walk() if isinstance(op.kind, kinds.SparseMatMul))
    return changed, [(kind.panel > 1, kind.step > 1, kind.banded) for kind in found]


@pytest.mark.parametrize("target", ["c", "host", "neon", "cortex-m55", "cortex-m0plus"])
def test_every_layout_matches_the_dense_product(target, monkeypatch):
    rng = np.random.default_rng(0)
    wide, narrow = banded(700, 37, 40, rng), banded(90, 301, 3, rng)
    scattered = rng.permutation(banded(700, 37, 6, rng))
    codes = np.rint(30 * wide).astype(np.int8)

    def body(b, x, short, columns, integers):
        left = b.constant(wide.T[None])
        return [
            b.matmul(x, b.constant(wide)),
            b.matmul(short, b.constant(narrow)),
            b.matmul(x, b.constant(scattered)),
            b.matmul(left, columns),
            b.matmul(left, b.reshape(b.move_axis(x, 0, 1), (1, 700, 3))),
            b.emit(kinds.MatMul((7, 0)), integers, b.constant(codes)),
            b.emit(kinds.MatMul((0, -5)), b.constant(codes.T[::-1]), b.move_axis(integers, 0, 1)),
        ]

    types = [floats(3, 700), floats(1, 90), floats(1, 700, 19), TensorType(INT8, (2, 700))]
    program = single_method(types, body)
    record = TARGETS.get(target) or host_target()
    changed, found = layouts(program, record)
    assert len(found) == (7 if record.lanes < 16 else 6)  # wider vectors favour the dense product
    assert {banded for _, _, banded in found} == {True, False}
    assert (False, True, True) in found
    assert ((True, False, True) in found) == (record.lanes > 1)

    plain = [(rng.normal(size=t.shape) * (1 if t.dtype == FLOAT32 else 30)) for t in types]
    plain = [x.astype(t.dtype) for x, t in zip(plain, types, strict=True)]
    odd = [x.copy() for x in plain]
    odd[0][0, 350], odd[0][1, [20, 600]], odd[1][0, 40] = np.inf, np.inf, -np.inf
    odd[2][0, 100, 3], odd[2][0, 699, 17] = np.nan, np.inf
    same_arrays(*(evaluate_method(p.methods[0], odd, [])[0] for p in (changed, program)))
    agrees_with_evaluator(program, [plain, odd], use_target(target, monkeypatch))


def test_a_matrix_with_few_zeros_stays_dense():
    matrix = np.triu(np.ones((64, 64), np.float32))
    program = single_method([floats(1, 64)], lambda b, x: b.matmul(x, b.constant(matrix)))
    assert not layouts(program, TARGETS["cortex-m4"])[1]


PRODUCTS = {
    "right": lambda bank, x: x @ bank,
    "left": lambda bank, x: bank.T @ x.mT,
    "left of a batch": lambda bank, x: bank.T @ x.reshape(2, 256, 2),
    "convolution": lambda bank, x: functional.conv1d(x.mT, bank.T[..., None]),
    "across the bands": lambda bank, x: functional.linear(x[..., :64], bank),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_time_and_flash_follow_the_band(product, monkeypatch):
    bank = torch.from_numpy(banded(256, 64, 20, np.random.default_rng(1)))
    module = module_of(lambda self, x: PRODUCTS[product](self.bank, x), bank=bank)
    x = torch.randn(1, 4, 256)
    model = rushlight.compile(module, x, target=use_target("cortex-m4", monkeypatch))
    close(model(x), module(x))
    assert model.report.weight_bytes < bank.nbytes / 8
    assert model.benchmark([(x,)]).instructions < 0.7 * 4 * bank.numel()  # dense takes about 2


def test_only_the_rows_of_a_call_are_computed(monkeypatch):
    bank = torch.from_numpy(banded(256, 64, 20, np.random.default_rng(1)))
    module = module_of(lambda self, x: (x * x @ self.bank).tanh(), bank=bank)
    shapes, target = ({0: torch.export.Dim("n", max=32)},), use_target("cortex-m4", monkeypatch)
    model = rushlight.compile(module, torch.ones(4, 256), dynamic_shapes=shapes, target=target)
    few, many = torch.randn(2, 256), torch.randn(32, 256)
    close(model(few), module(few))
    assert model.benchmark([(few,)]).instructions < model.benchmark([(many,)]).instructions / 10
