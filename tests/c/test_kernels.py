"""Float kernels on seeded random shapes, against the IR evaluator."""

import numpy as np
import pytest

from rushlight.ir import kinds
from rushlight.ir.elementwise import FUNCTIONS
from rushlight.ir.kinds import Window
from rushlight.ir.types import BOOL, FLOAT32, FLOAT64, INDEX, INT64, SHORT_NAMES, TensorType
from tests.harness import agrees_with_evaluator, compile_program, floats, single_method

pytestmark = pytest.mark.parametrize("target", ["host", "c"])
SEEDS = range(4)
PER_PROGRAM = 8


def check_together(target, cases, atol=1e-4):
    """Each case is its operands and a function of them. One program holds all, to build once."""
    arrays = [array for operands, _ in cases for array in operands]

    def body(b, *values):
        given = iter(values)
        return [make(b, *(next(given) for _ in operands)) for operands, make in cases]

    program = single_method([TensorType(a.dtype, a.shape) for a in arrays], body)
    agrees_with_evaluator(program, [arrays], target, atol=atol)


def random_window(rng, length):
    size, stride, dilation = (
        int(rng.choice(c)) for c in ([1, 2, 3, 3, 5, 9], [1, 1, 2, 3], [1, 1, 2])
    )
    before, after = map(int, rng.integers(0, size + 1, 2))
    missing = max((size - 1) * dilation + 1 - length - before - after, 0)
    return Window(size, stride, dilation, before, after + missing)


def convolution(rng):
    space = [int(n) for n in rng.integers(1, 20, rng.integers(1, 3))]
    windows = tuple(random_window(rng, length) for length in space)
    groups, inputs, outputs = [
        (1, *rng.integers(1, 40, 2)),
        (rng.integers(2, 40), 1, 1),
        (rng.integers(2, 4), *rng.integers(1, 12, 2)),
    ][rng.integers(3)]
    x = rng.standard_normal((rng.integers(1, 3), *space, groups * inputs), np.float32)
    w = rng.standard_normal(
        (*(each.size for each in windows), inputs, groups * outputs), np.float32
    )
    kind, bias, fixed = (
        kinds.Convolution(windows, int(groups)),
        w[(0,) * (w.ndim - 1)],
        rng.random() < 0.8,
    )

    def make(b, x, weights):
        y = b.emit(kind, x, b.constant(w) if fixed else weights)
        return b.apply("maximum", b.apply("add", y, b.constant(bias)), -1.0)

    return (x, w), make


def product(rng):
    rows, depth, columns = (int(rng.choice([1, 2, 3, 7, 16, 33, 100])) for _ in range(3))
    batch = [(), (2,), (2, 3)][rng.integers(3)]
    x = rng.standard_normal((*batch, rows, depth), np.float32)
    w = rng.standard_normal((*batch[: 2 * rng.integers(2)], columns, depth), np.float32)
    fixed = rng.integers(3)

    def make(b, rows, weights):
        rows, weights = (
            b.constant(x) if fixed == 1 else rows,
            b.constant(w) if fixed == 2 else weights,
        )
        return b.matmul(rows, b.move_axis(weights, -1, -2))

    return (x, w), make


def attention(rng, one_mask=False, many=False):
    groups, share, queries = map(int, rng.integers(1, 4, 3))
    queries = int(rng.integers(13, 100)) if one_mask or many else queries
    slots, depth, width = (int(rng.choice([1, 5, 8, 20, 64, 70, 150])) for _ in range(3))
    query = rng.standard_normal((2, groups * share, queries, depth), np.float32)
    keys, values = (rng.standard_normal((2, groups, slots, n), np.float32) for n in (depth, width))
    first, stop = sorted(rng.integers(0, slots + 1, 2))
    seen = rng.random((2, 1, 1 if one_mask else queries, slots)) < rng.choice([0.5, 1])
    seen[..., :first] = seen[..., stop:] = False
    if many and rng.random() < 0.7:  # causal, with a window
        behind = np.arange(queries)[:, None] + rng.integers(slots) - np.arange(slots)
        seen &= (behind >= 0) & (behind < rng.choice([9, 100, 1000]))
    unread = ~seen.any((0, 1, 2))
    keys[:, :, unread] = values[:, :, unread] = np.nan
    if many:  # a NaN must reach only the queries that see its slot
        keys[0, 0, slots // 2, 0] = values[1, 0, slots // 3, -1] = np.nan
    noise = rng.standard_normal(seen.shape) * (rng.integers(2) if many else 1)
    bias = np.where(seen, noise, -np.inf).astype(np.float32)

    def make(b, query, keys, values, mask):
        mask = b.broadcast(mask, (*query.shape[:3], slots))
        return b.emit(kinds.Attention(depth**-0.5), query, keys, values, mask)

    return (query, keys, values, seen if rng.random() < 0.5 else bias), make


def encoder_attention(rng):
    return attention(rng, one_mask=True)


def prefill_attention(rng):
    return attention(rng, many=True)


def along_axes(rng):
    shape = tuple(int(rng.choice([1, 3, 8, 21])) for _ in range(3))
    x, axis = rng.integers(-3, 4, shape).astype(np.float32) / 2, int(rng.integers(3))
    x[rng.random(shape) < 0.01] = np.nan
    function = str(rng.choice(["add", "maximum", "minimum", "multiply"]))
    kind = [
        kinds.Reduce(function, tuple(sorted({axis, int(rng.integers(3))}))),
        kinds.ArgReduce(str(rng.choice(["maximum", "minimum"])), axis),
        kinds.Cumulate(function, axis),
        kinds.ArgSort(axis, bool(rng.integers(2))),
        kinds.Softmax(axis),
        kinds.Pool(str(rng.choice(["add", "maximum"])), (random_window(rng, shape[1]),)),
    ][rng.integers(6)]
    return (x,), lambda b, x: b.emit(kind, x)


def views(rng):
    x = rng.standard_normal((4, 6, 10), np.float32)
    seed = rng.integers(1 << 30)

    def make(b, x):
        own = np.random.default_rng(seed)
        for _ in range(6):
            axis = int(own.integers(x.rank))
            length = x.shape[axis]
            match own.integers(7):
                case 0:
                    x = b.transpose(x, [int(n) for n in own.permutation(x.rank)])
                case 1:
                    x = b.reshape(x, [int(n) for n in own.permutation(x.shape)])
                case 2:
                    x = b.slice(x, axis, length - 1, (length + 1) // 2, -2)
                case 3:
                    x = b.concat([b.apply("negate", b.slice(x, axis, 0, 1)), x], axis)
                case 4:
                    x = b.pad(x, axis, 1, 2, 7)
                case 5:
                    x = b.gather(x, axis, b.constant(own.integers(length, size=5), INDEX))
                case 6:
                    x = b.apply("subtract", x, b.reduce("maximum", x, [axis]))
        return x

    return (x,), make


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "family",
    [convolution, product, attention, encoder_attention, prefill_attention, along_axes, views],
)
def test_random_shapes_match_the_evaluator(family, seed, target):
    rng = np.random.default_rng(seed)
    check_together(target, [family(rng) for _ in range(PER_PROGRAM)])


def test_products_larger_than_the_cache_match_the_evaluator(target):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 41, 37, 64), (3, 3, 64, 40)))
    kind = kinds.Convolution((Window(3, before=1, after=1),) * 2)
    cases = [
        ((x,), lambda b, x: b.emit(kind, x, b.constant(w))),
        ((x,), lambda b, x: b.matmul(x, b.constant(w[0, 0]))),
    ]
    check_together(target, cases, atol=1e-3)


def test_a_long_sum_keeps_its_accuracy(target):
    program = single_method([floats(3_000_001)], lambda b, x: b.reduce("add", x, [0]))
    (total,) = compile_program(program, target)(np.full(3_000_001, 0.1, np.float32))
    assert total[0] == pytest.approx(300_000.1, rel=1e-5)


def edge_values(dtype):
    if dtype.kind == "f":
        sizes = [0, 1e-40, 1e-3, 0.5, 1, 1.5, 2.5, 20, 100, 3e9, 1e19, 3e38, np.inf]
        return np.array([*sizes, *(-dtype.type(size) for size in sizes), np.nan], dtype)
    if dtype == BOOL:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, 31, 64, limits.max]).astype(
        dtype
    )


def test_the_arithmetic_of_python_floats_at_its_edges(target):
    pair = tuple(grid.copy() for grid in np.meshgrid(*[edge_values(FLOAT64)] * 2))
    names = "abs add ceil cos divide equal exp floor fmod less less_equal log multiply negate sin"
    cases = [
        (pair[: FUNCTIONS[name].arity], lambda b, *xs, name=name: b.apply(name, *xs))
        for name in (*names.split(), "sqrt", "subtract", "trunc")
    ]
    cases += [(pair[:1], lambda b, x, to=to: b.cast(x, to)) for to in (FLOAT32, INT64)]
    check_together(target, cases, atol=1e-30)


@pytest.mark.parametrize("dtype", [each for each in SHORT_NAMES if each != FLOAT64], ids=str)
def test_every_function_and_cast_at_the_edges_of_its_type(dtype, target):
    pair = tuple(grid.copy() for grid in np.meshgrid(*[edge_values(dtype)] * 2))
    chosen = {n: f for n, f in FUNCTIONS.items() if dtype.kind in f.kinds and f.arity < 3}
    chosen.pop("wrap", None)  # only defined for the indices of a ring
    chosen.pop("shift_round", None)  # and this for the counts of a softmax
    cases = [
        (pair[: f.arity], lambda b, *xs, name=name: b.apply(name, *xs))
        for name, f in chosen.items()
    ]
    cases += [(pair[:1], lambda b, x, to=to: b.cast(x, to)) for to in SHORT_NAMES]
    check_together(target, cases, atol=1e-30)


ERROR_BOUNDS = {"exp": 2e-7, "log": 3e-7, "tanh": 4e-7, "sigmoid": 3e-7, "erf": 5e-7}


@pytest.mark.parametrize("name", ERROR_BOUNDS)
def test_our_own_functions_keep_their_relative_error_bound(name, target):
    bits = np.arange(0, 0x7F800000, 9973, dtype=np.uint32)
    x = np.concatenate([bits, bits | 0x80000000]).view(np.float32)
    model = compile_program(single_method([floats(x.size)], lambda b, x: b.apply(name, x)), target)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name].evaluate(x.astype(np.float64))
        exact[exact > np.finfo(np.float32).max] = np.inf
    (actual,) = model(x)
    np.testing.assert_allclose(
        actual, exact, rtol=ERROR_BOUNDS[name], atol=np.finfo(np.float32).tiny
    )
    if name in ("tanh", "erf"):
        assert set(np.abs(actual[np.abs(x) > 10])) == {1}
