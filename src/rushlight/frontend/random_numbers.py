"""A counter-based generator: each random word is a function of the seed and of where it is drawn.

The function is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy
as 1, 2, 3", 2011). Its counter is the number of the call, of the draw, of each enclosing loop's
trip and of the element. So the state is 16 bytes, and is written once a call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from rushlight.ir.builder import Builder
from rushlight.ir.program import State, Value
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import FLOAT32, INT32, INT64

RANDOM_STATE = "rushlight.random"
"""Four int32: the low and high words of the seed, and then those of the count of calls."""

Words = tuple[Value, Value]
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_SMALL_RANGE = 4096
"""Up to this range, the remainder of 31 bits favours no number by more than two in a million."""


def random_state(seed: int) -> State:
    initial = np.array([seed % 2**64, 0], "<u8").view("<i4").astype(INT32)
    return State(StateFormat((RANDOM_STATE,), (0,)), initial)


def threefry(b: Builder, key: Words, counter: Words) -> Words:
    keys = [*key, b.apply("xor", b.apply("xor", *key), _KEY_PARITY)]
    x, y = (_add(b, word, part) for word, part in zip(counter, key, strict=True))
    for turn in range(20):
        by = _ROTATIONS[turn % 8]
        x = _add(b, x, y)
        y = b.apply("or", b.apply("shift_left", y, by), _high_bits(b, y, by))
        y = b.apply("xor", x, y)
        if turn % 4 == 3:
            step = turn // 4 + 1
            x = _add(b, x, keys[step % 3])
            y = _add(b, y, _add(b, keys[(step + 1) % 3], b.constant(step, INT32)))
    return x, y


def _add(b: Builder, x: Value, y: Value) -> Value:
    """Modulo 2 ** 32, without the overflow that TOSA leaves undefined.

    Numbers of opposite signs cannot overflow, so equal signs are made to differ for the addition.
    """
    sign = b.apply("and", b.apply("not", b.apply("xor", x, y)), -(2**31))
    return b.apply("xor", b.apply("add", b.apply("xor", x, sign), y), sign)


def _high_bits(b: Builder, word: Value, bits: int) -> Value:
    return b.apply("and", b.apply("shift_right", word, 32 - bits), 2**bits - 1)


class Generator:
    """The draws of one method."""

    def __init__(self, b: Builder, state: Value) -> None:
        seed_low, seed_high, low, high = (b.reshape(b.slice(state, 0, n, 1), ()) for n in range(4))
        self._b, self._draws = b, count()
        self._key = threefry(b, (seed_low, seed_high), (low, high))
        carry = b.cast(b.apply("equal", low, -1), INT32)
        words = seed_low, seed_high, _add(b, low, b.constant(1, INT32)), b.apply("add", high, carry)
        self.next_state = b.concat([b.reshape(word, (1,)) for word in words], 0)

    @contextmanager
    def in_trip(self, trip: Value) -> Iterator[None]:
        """Makes the draws within differ from those of the loop's other trips."""
        outer, self._key = self._key, self._words(trip)
        try:
            yield
        finally:
            self._key = outer

    def uniform(self, size: int) -> Value:
        """Multiples of 2 ** -24 from zero up to one, as PyTorch draws them."""
        b = self._b
        word, _ = self._words(b.arange(size))
        return b.apply("multiply", b.cast(_high_bits(b, word, 24), FLOAT32), 2.0**-24)

    def integers(self, size: int, low: int, high: int) -> Value:
        b = self._b
        first, second = self._words(b.arange(size))
        bits = _high_bits(b, first, 31)
        if high - low > _SMALL_RANGE:
            rest = b.apply("and", b.cast(second, INT64), 2**32 - 1)
            bits = b.apply("or", b.apply("shift_left", b.cast(bits, INT64), 32), rest)
        offset = b.apply("fmod", bits, high - low) if high - low < 2**63 else bits
        return b.apply("add", b.cast(offset, INT64), low)

    def _words(self, position: Value) -> Words:
        return threefry(self._b, self._key, (position, self._b.constant(next(self._draws), INT32)))
