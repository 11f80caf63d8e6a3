"""Seeded random integer layers, as the IR holds them. Each gives its input types and its body."""

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.kinds import Window
from rushlight.ir.types import FLOAT32, INT8, INT16, INT32, TensorType


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def zero_point(rng):
    return pick(rng, 0, -128, 127, int(rng.integers(-128, 128)))


def weights(rng, *shape):
    """Usually spread over the whole range, and sometimes all at one end of it."""
    low, high = pick(rng, (-127, 127), (-128, 127), (-128, 127), (-128, -126), (126, 127))
    return rng.integers(low, high + 1, shape).astype(np.int8)


def tail(b, rng, sums, spread):
    """Requantises sums of about this size, so that few of them saturate."""
    channels = pick(rng, sums.shape[-1], sums.shape[-1], 1)
    scales = rng.uniform(20, 90, channels) / spread * pick(rng, 1, 1, 1, 1, 30, 1e-4)
    fractions, exponents = np.frexp(scales)
    multiplier = b.constant(np.minimum(fractions * 2**31, 2**31 - 1).astype(np.int32))
    shift = b.constant(np.clip(31 - exponents, 2, 62), INT32)
    zero = zero_point(rng)
    low, high = pick(rng, (-128, 127), (-128, 127), (zero, 127), (zero, min(zero + 60, 127)))
    moved = b.apply("add", b.apply("rescale", sums, multiplier, shift), zero)
    return b.cast(b.apply("minimum", b.apply("maximum", moved, low), high), INT8)


def finish(b, rng, sums, steps):
    """What may follow a product: requantising, dequantising, or nothing."""
    spread = 8000 * steps**0.5
    if rng.random() < 0.8:
        bias = rng.integers(-spread, spread, pick(rng, sums.shape[-1], sums.shape[-1], 1))
        sums = b.apply("add", sums, b.constant(bias, INT32))
    ending = pick(rng, "int8", "int8", "int8", "float", "int32")
    if ending == "float":
        return b.apply("multiply", b.cast(sums, FLOAT32), 0.37)
    return tail(b, rng, sums, spread) if ending == "int8" else sums


def centred(b, rng, x):
    return b.apply("subtract", b.cast(x, INT32), zero_point(rng))


def window(rng, length):
    size = pick(rng, 1, 2, 3, 3, 3, 4, 5, 9)
    dilation = pick(rng, 1, 1, 1, 2, 3)
    reach = (size - 1) * dilation + 1
    before, after = (int(pick(rng, 0, reach // 2, rng.integers(reach + 1))) for _ in "ab")
    return Window(
        size, pick(rng, 1, 1, 2, 3), dilation, before, max(after, reach - length - before)
    )


def space(rng):
    lengths = [int(rng.integers(1, 13)) for _ in range(pick(rng, 1, 2, 2))]
    return lengths, tuple(window(rng, length) for length in lengths)


def linear(rng):
    rows, columns = pick(rng, 1, 1, 2, 5, 13), pick(rng, 1, 3, 8, 12, 22, 64, 131)
    depth = pick(rng, 1, 7, 16, 42, 64, 90, 128, 333, 1100)
    batch = pick(rng, (), (), (), (2,))
    kind = kinds.MatMul((zero_point(rng), pick(rng, 0, 0, 0, zero_point(rng))))

    def body(b, x):
        matrix = b.constant(weights(rng, *batch, depth, columns))
        return finish(b, rng, b.emit(kind, x, matrix), depth)

    return [TensorType(INT8, (*batch, rows, depth))], body


def matmul(rng):
    batch, rows, depth, columns = (int(rng.integers(1, most)) for most in (4, 7, 40, 21))
    kind, transposed = kinds.MatMul((zero_point(rng), zero_point(rng))), rng.random() < 0.5

    def body(b, x, y):
        return finish(b, rng, b.emit(kind, x, b.move_axis(y, 1, 2) if transposed else y), depth)

    shape = (batch, columns, depth) if transposed else (batch, depth, columns)
    return [TensorType(INT8, (batch, rows, depth)), TensorType(INT8, shape)], body


def _convolution(rng, groups, depth, columns):
    lengths, windows = space(rng)
    kind = kinds.Convolution(windows, groups, zero_point(rng))
    shape = (pick(rng, 1, 1, 1, 2), *lengths, groups * depth)
    source = pick(rng, "plain", "plain", "joined", "rolled")

    def body(b, x, head):
        if source == "joined" and lengths[0] > 1:
            x = b.concat([b.slice(x, 1, 1, lengths[0] - 1), b.slice(x, 1, 0, 1)], 1)
        elif source == "rolled":
            start = b.cast(b.apply("less", head, 0), INT32)
            x = b.gather(x, 1, b.apply("wrap", b.apply("add", start, b.arange(shape[1])), shape[1]))
        matrix = weights(rng, *(w.size for w in windows), depth, groups * columns)
        return finish(b, rng, b.emit(kind, x, b.constant(matrix)), matrix[..., 0].size)

    return [TensorType(INT8, shape), TensorType(INT8, ())], body


def convolution(rng):
    depth, columns = pick(rng, 1, 3, 4, 8, 16, 21, 48), pick(rng, 1, 2, 5, 16, 19, 40)
    return _convolution(rng, pick(rng, 1, 1, 1, 2, 3), depth, columns)


def depthwise(rng):
    return _convolution(rng, pick(rng, 2, 4, 7, 16, 18, 37, 64), 1, 1)


def separable(rng):
    """A depthwise layer over an image that a product has just requantised."""
    channels, windows = pick(rng, 5, 16, 40), (window(rng, 9), window(rng, 11))
    given, zero = zero_point(rng), zero_point(rng)

    def body(b, x):
        sums = b.emit(kinds.MatMul(), x, b.constant(weights(rng, 8, channels)))
        factors = (b.full(sums.shape, number, INT32) for number in (1_500_000_000, 39))
        kind = kinds.Requantize(given, pick(rng, -128, given), 127)
        matrix = weights(rng, *(w.size for w in windows), 1, channels)
        spatial = kinds.Convolution(windows, channels, pick(rng, given, given, zero))
        sums = b.emit(spatial, b.emit(kind, sums, *factors), b.constant(matrix))
        return finish(b, rng, sums, matrix[..., 0].size)

    return [TensorType(INT8, (1, 9, 11, 8))], body


def rounded_twice(rng):
    """TensorFlow Lite's rounding. Small sums and small shifts make ties of both roundings."""
    columns = pick(rng, 5, 16, 35)

    def body(b, x):
        matrix = b.constant(rng.integers(-1, 2, (3, columns), np.int8))
        sums = b.emit(kinds.MatMul((zero_point(rng), 0)), x, matrix)
        multipliers = rng.choice([2**30, 3 * 2**29, 1_234_567_891, 2**31 - 1], columns)
        results = []
        for least, most in ((32, 35), (30, 34), (40, 63)):
            shifts = rng.integers(least, most, columns)
            factors = (b.broadcast(b.constant(n, INT32), sums.shape) for n in (multipliers, shifts))
            kind = kinds.Requantize(zero_point(rng), function="rescale_twice")
            results.append(b.emit(kind, sums, *factors))
        return tuple(results)

    return [TensorType(INT8, (pick(rng, 4, 9), 3))], body


def table(rng):
    """A product whose requantised result is looked up."""
    columns = pick(rng, 3, 16, 45)

    def body(b, x):
        sums = b.emit(kinds.MatMul(), x, b.constant(weights(rng, 16, columns)))
        return b.emit(kinds.Table(rng.bytes(256), INT8), tail(b, rng, sums, 30000))

    return [TensorType(INT8, (pick(rng, 1, 9), 16))], body


def add(rng):
    def body(b, x, y):
        a, c = (
            b.apply("multiply", centred(b, rng, each), int(rng.integers(1, 1 << 20)))
            for each in (x, y)
        )
        return tail(b, rng, b.apply("add", a, c), 1 << 26)

    return [TensorType(INT8, (pick(rng, 1, 6), pick(rng, 1, 3, 16, 35)))] * 2, body


def multiply(rng):
    def body(b, x, y):
        return tail(b, rng, b.apply("multiply", centred(b, rng, x), centred(b, rng, y)), 8000)

    return [TensorType(INT8, (pick(rng, 1, 6), pick(rng, 1, 3, 16, 35)))] * 2, body


def residual(rng):
    """A product whose requantised result is added to its input."""
    channels = pick(rng, 6, 16, 32)

    def body(b, x):
        matrix = b.constant(weights(rng, channels, channels))
        y = tail(b, rng, b.emit(kinds.MatMul((zero_point(rng), 0)), x, matrix), 40000)
        terms = (b.apply("multiply", centred(b, rng, v), k) for v, k in ((x, 70001), (y, 1 << 17)))
        return tail(b, rng, b.apply("add", *terms), 1 << 24)

    return [TensorType(INT8, (pick(rng, 1, 9), channels))], body


def pool(rng):
    lengths, windows = space(rng)
    function = pick(rng, "add", "maximum", "mean")

    def body(b, x):
        if function == "maximum":
            return b.emit(kinds.Pool("maximum", windows), x)
        if function == "mean":
            return tail(b, rng, b.reduce("add", centred(b, rng, x), [1]), 400)
        return tail(b, rng, b.emit(kinds.Pool("add", windows), centred(b, rng, x)), 400)

    return [TensorType(INT8, (1, *lengths, pick(rng, 1, 4, 10, 32)))], body


def conversions(rng):
    """From float to int8 and back."""

    def body(b, x):
        zero, scale = zero_point(rng), pick(rng, 2.0, 0.5, 37.3, 1e12)
        moved = b.apply("add", b.apply("rint", b.apply("multiply", x, scale)), zero)
        low = pick(rng, -128, -127, zero)
        q = b.cast(b.apply("minimum", b.apply("maximum", moved, low), 127), INT8)
        return q, b.apply("multiply", b.cast(centred(b, rng, q), FLOAT32), 1 / scale)

    return [TensorType(FLOAT32, (pick(rng, 1, 3), pick(rng, 2, 16, 45)))], body


def int16(rng):
    """A dense, depthwise or plain product of int16 by int8. Its sums stay within int32."""
    form, (lengths, windows) = pick(rng, "linear", "dense", "depthwise"), space(rng)
    groups, depth, columns = pick(rng, 1, 1, 2), pick(rng, 1, 5, 16, 48), pick(rng, 2, 16, 19, 70)
    if form == "depthwise":
        groups, depth, columns = pick(rng, 3, 16, 37, 64, 75), 1, 1
    kind, taps = kinds.Convolution(windows, groups), [window.size for window in windows]
    if form == "linear":
        kind, taps, groups, depth = kinds.MatMul(), [], 1, pick(rng, 7, 64, 333)
        lengths = [pick(rng, 1, 1, 5, 13)]
    matrix = weights(rng, *taps, depth, groups * columns)
    matrix >>= (matrix[..., 0].size // 256).bit_length()

    def body(b, x):
        sums = b.emit(kind, x, b.constant(matrix))
        factors = (b.full(sums.shape, n, INT32) for n in (1_500_000_000, pick(rng, 31, 38, 41)))
        codes = b.emit(kinds.Requantize(0, pick(rng, -32768, 0), 32767, INT16), sums, *factors)
        table = kinds.Interpolate(rng.integers(-16000, 16000, 513, np.int16).tobytes())
        return codes, b.apply("shift_round", b.emit(table, codes), pick(rng, 0, 1, 7))

    return [TensorType(INT16, (1, *lengths, groups * depth))], body


LAYERS = (linear, matmul, convolution, depthwise, add, multiply, residual, pool, conversions)
LAYERS += (separable, table, int16, rounded_twice)


def inputs(rng, type_, extreme):
    if type_.dtype == FLOAT32:
        x = np.round(rng.normal(0, 30, type_.shape) * 4) / 4  # so that some are ties
        odd = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e10, 0.0], type_.shape)
        return np.where(extreme & (rng.random(type_.shape) < 0.5), odd, x).astype(np.float32)
    low, high = np.iinfo(type_.dtype).min, np.iinfo(type_.dtype).max
    if extreme:
        return np.full(type_.shape, pick(rng, low, high), type_.dtype)
    return rng.integers(low, high + 1, type_.shape).astype(type_.dtype)
