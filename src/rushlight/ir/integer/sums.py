"""Reals as sums of scaled int32 tensors, with proved bounds, and their rounding back to codes.

A function here returns None when it cannot prove that int32 is enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import ceil, log2

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate
from rushlight.ir.program import Operation, Value
from rushlight.ir.quantization import Quantization
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INT32, Array, TensorType, compact

INT32_LIMIT = 2**31
_RESCALED_LIMIT = 2**29
"""TOSA defines a rescale only where its result is about this small."""
_LEAST_RATIO = 2.0**-32
"""The least ratio that has a multiplier of 31 bits. It rescales any int32 to zero."""
_TOLERANCES = {8: 1 / 16, 16: 1 / 2}
"""The error that a sum may have before rounding, in steps of the result, keyed by its bits."""
_MOST_ADDED = 2**16
"""With more terms in a total, too few bits of each would be left."""
_FACTOR_BITS = (14, 22)
"""The widths of integer factors to try in turn. The first suits 16-bit multipliers."""


@dataclass(frozen=True)
class ScaledTerm:
    """The real tensor `integers * scale`."""

    integers: Value
    scale: Array
    """Broadcasts against the integers."""
    bound: float
    """No integer has a larger magnitude."""


@dataclass(frozen=True)
class Sum:
    """The real tensor that is the sum of the terms and a constant offset."""

    terms: tuple[ScaledTerm, ...]
    offset: Array

    @staticmethod
    def of(integers: Value, scale: Array | float, bound: float) -> "Sum":
        return Sum((ScaledTerm(integers, np.asarray(scale, np.float64), bound),), np.zeros(()))

    @property
    def reach(self) -> float:
        """No element has a larger magnitude."""
        return _largest(self.offset) + sum(t.bound * _largest(t.scale) for t in self.terms)

    def plus(self, other: "Sum") -> "Sum":
        return Sum(self.terms + other.terms, self.offset + other.offset)

    def times(self, factor: Array | float) -> "Sum":
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        return Sum(terms, self.offset * factor)


def minimal(array: Array) -> Array:
    """The array with each axis along which it does not vary cut to length one."""
    array = compact(array)
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def of_integers(b: Builder, x: Value, largest: float) -> Sum | None:
    """Integers or bools as reals, where they are up to about `largest` in magnitude."""
    if (bound := ceil(largest) + 1) >= _RESCALED_LIMIT:
        return None
    x = x if x.dtype.itemsize > INT32.itemsize else b.cast(x, INT32)
    return Sum.of(b.cast(b.clamp(x, -bound, bound), INT32), 1, bound)


def product(b: Builder, first: Sum, second: Sum) -> Sum | None:
    if not first.terms or not second.terms:
        return second.times(first.offset) if second.terms else first.times(second.offset)
    if len(first.terms) + len(second.terms) > 2 or first.offset.any() or second.offset.any():
        return None
    (x,), (y,) = first.terms, second.terms
    if x.bound * y.bound >= INT32_LIMIT:
        return None
    return Sum.of(b.apply("multiply", x.integers, y.integers), x.scale * y.scale, x.bound * y.bound)


def rearranged(b: Builder, x: Sum, operation: Operation) -> Sum:
    """The sum after a view: a reshape, transpose, broadcast or slice."""

    def constant(array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        whole = np.broadcast_to(array, operation.operands[0].shape)
        result = TensorType(array.dtype, operation.result.shape)
        return minimal(evaluate(operation.kind, [whole], result))

    terms = (
        ScaledTerm(b.emit(operation.kind, t.integers), constant(t.scale), t.bound) for t in x.terms
    )
    return Sum(tuple(terms), constant(x.offset))


def totalled(b: Builder, x: Sum, operation: Operation) -> Sum | None:
    """The sum after a reduction or a pool that adds."""
    kind, shape = operation.kind, operation.operands[0].shape
    if isinstance(kind, kinds.Pool):
        axes, sizes = tuple(range(1, len(shape) - 1)), [window.size for window in kind.windows]
        if x.offset.any():  # padding would take no part of it
            return None
    else:
        assert isinstance(kind, kinds.Reduce)
        axes, sizes = kind.axes, [shape[axis] for axis in kind.axes]
    count = float(np.prod(sizes))

    def varies(array: Array) -> bool:
        return any(minimal(np.broadcast_to(array, shape)).shape[axis] > 1 for axis in axes)

    if varies(x.offset) or any(varies(t.scale) for t in x.terms):
        return None
    if count > _MOST_ADDED and any(t.bound * count >= INT32_LIMIT for t in x.terms):
        return None
    fitted = (_below(b, t, INT32_LIMIT / count) for t in x.terms)
    terms = (
        ScaledTerm(b.emit(kind, t.integers), minimal(t.scale), t.bound * count) for t in fitted
    )
    return Sum(tuple(terms), minimal(x.offset) * count)


def _below(b: Builder, term: ScaledTerm, limit: float) -> ScaledTerm:
    """The term without as many low bits as it takes to bring its bound under the limit."""
    if term.bound < limit:
        return term
    dropped = ceil(log2(term.bound / (limit - 2)))
    integers = b.apply("shift_round", term.integers, dropped)
    return ScaledTerm(integers, term.scale * 2**dropped, term.bound / 2**dropped + 1)


def by_sign(b: Builder, above: Sum, below: Sum) -> Sum | None:
    """The first where it is positive and else the second, if both scale the same integers."""
    if len(above.terms + below.terms) != 2 or above.offset.any() or below.offset.any():
        return None
    x, y = (*above.terms, *below.terms)
    if x.integers is not y.integers or x.scale.min() <= 0:
        return None
    positive, negative = (b.apply(end, x.integers, 0) for end in ("maximum", "minimum"))
    return Sum((replace(x, integers=positive), replace(y, integers=negative)), above.offset)


def requantize(
    b: Builder, x: Sum, quantization: Quantization, rounds_twice: bool = False
) -> Value | None:
    """The nearest code of each element. `rounds_twice` is as in `Method`."""
    rounds_twice &= quantization.bits == 8
    step, limits = quantization.scale, (quantization.low, quantization.high)
    kind = kinds.Requantize(quantization.zero_point, *limits, quantization.dtype)
    # An offset that saturates every element, as a mask's does, need be no larger than that takes.
    saturating = Sum(x.terms, np.zeros(())).reach + (quantization.reach + 1) * step
    x = Sum(x.terms, np.clip(x.offset, -saturating, saturating))
    if x.terms and x.reach >= step * _RESCALED_LIMIT:
        x = _with_mask_capped(b, x, (quantization.reach + 1) * step)
    if not x.terms or not 0 < x.reach < step * _RESCALED_LIMIT:
        return None
    ways: list[Callable[[Builder, Sum, float], ScaledTerm | None]] = [_with_bias]
    ways += [*(partial(_by_factors, bits) for bits in _FACTOR_BITS), _by_rescaling]
    for way in ways:
        if total := way(b, x, step * _TOLERANCES[quantization.bits]):
            ratio = total.scale / step
            if rounds_twice and way is _with_bias and _is_convolved(total.integers):
                kind, ratio = replace(kind, function="rescale_twice"), ratio.clip(_LEAST_RATIO)
            return b.emit(kind, *_rescaling(b, total.integers, ratio))
    return None


def _is_convolved(x: Value) -> bool:
    """Whether these are the sums of a convolution, which may have moved or got a bias."""
    offsets = kinds.Elementwise("add"), kinds.Elementwise("subtract")
    while x.kind is not None and (x.kind in offsets or has_trait(x.kind, Trait.VIEW)):
        x = x.operands[0]
    return isinstance(x.kind, kinds.Convolution)


def _with_mask_capped(b: Builder, x: Sum, span: float) -> Sum:
    """Shrinks a mask: a term so large that the sum passes `span` wherever it is not zero."""
    *others, mask = sorted(x.terms, key=lambda term: _largest(term.scale))
    rest = Sum(tuple(others), x.offset)
    if not np.abs(mask.scale).min() > (enough := rest.reach + span):
        return x
    signs = b.clamp(mask.integers, -1, 1)
    return rest.plus(Sum.of(signs, np.sign(mask.scale) * enough, 1))


def compare_with_zero(b: Builder, function: str, x: Sum) -> Value | None:
    """Compares each element with zero, by the function `less`, `less_equal` or `equal`."""
    if not x.terms or not 0 < x.reach < np.inf:
        return None
    term = x.terms[0]
    if len(x.terms) > 1 or not term.scale.all():
        term = _rescaled_terms(b, x)
    integers = b.apply("multiply", term.integers, _integers(b, np.sign(term.scale)))
    threshold = np.clip(-x.offset / np.abs(term.scale), -term.bound - 1, term.bound + 1)
    if _largest(threshold) >= INT32_LIMIT:
        return None
    below, above = (_integers(b, whole(threshold)) for whole in (np.floor, np.ceil))
    if function == "less":
        return b.apply("less", integers, above)
    at_most = b.apply("less_equal", integers, below)
    if function == "less_equal":
        return at_most
    return b.apply("and", at_most, b.apply("less_equal", above, integers))


# ---- Three ways to collapse a sum into a single term, cheapest first ----


def _with_bias(b: Builder, x: Sum, tolerance: float) -> ScaledTerm | None:
    term = x.terms[0]
    if len(x.terms) > 1 or term.scale.min() <= 0:
        return None
    bias = np.rint(x.offset / term.scale)
    bound = term.bound + _largest(bias)
    if bound >= INT32_LIMIT or _largest(bias * term.scale - x.offset) > tolerance:
        return None
    return ScaledTerm(b.apply("add", term.integers, _integers(b, bias)), term.scale, bound)


def _by_factors(bits: int, b: Builder, x: Sum, tolerance: float) -> ScaledTerm | None:
    unit = max(max(_largest(term.scale) for term in x.terms) / 2**bits, x.reach / 2**30)
    pairs = [(term, np.rint(term.scale / unit)) for term in x.terms]
    bias = np.rint(x.offset / unit)
    error = _largest(x.offset - bias * unit)
    error += sum(t.bound * _largest(t.scale - factor * unit) for t, factor in pairs)
    bound = _largest(bias) + sum(term.bound * _largest(factor) for term, factor in pairs)
    if error > tolerance or bound >= INT32_LIMIT:
        return None
    parts = [b.apply("multiply", term.integers, _integers(b, factor)) for term, factor in pairs]
    return ScaledTerm(_total(b, [*parts, _integers(b, bias)]), np.asarray(unit), bound)


def _by_rescaling(b: Builder, x: Sum, tolerance: float) -> ScaledTerm | None:
    term = _rescaled_terms(b, x, tolerance / (len(x.terms) + 1))
    if term.scale * (len(x.terms) + 1) / 2 > tolerance:
        return None
    return _with_bias(b, Sum((term,), x.offset), tolerance)


def _rescaled_terms(b: Builder, x: Sum, enough: float = 0) -> ScaledTerm:
    """Adds the terms on one scale, of about `enough` or else the finest that cannot overflow."""
    # As a power of two, it makes mere shifts of the scales of int16, which are such powers too.
    unit, parts = 2.0 ** ceil(log2(max(x.reach / _RESCALED_LIMIT, enough / 2))), []
    for term in x.terms:
        magnitude = b.apply("rescale", *_rescaling(b, term.integers, np.abs(term.scale) / unit))
        parts.append(b.apply("multiply", magnitude, _integers(b, np.sign(term.scale))))
    return ScaledTerm(_total(b, parts), np.asarray(unit), _RESCALED_LIMIT + len(parts))


def _rescaling(b: Builder, x: Value, ratio: Array) -> list[Value]:
    """The operands that multiply `x` by a real ratio: itself, a multiplier and a shift."""
    shift = np.clip(31 - np.frexp(ratio)[1], 2, 62)
    multiplier = np.minimum(np.rint(np.ldexp(ratio, shift)), INT32_LIMIT - 1)
    return [x, *(b.broadcast(_integers(b, each), x.shape) for each in (multiplier, shift))]


def _total(b: Builder, parts: list[Value]) -> Value:
    return reduce(partial(b.apply, "add"), parts)


def _integers(b: Builder, array: Array) -> Value:
    return b.constant(minimal(np.asarray(array)).astype(INT32))


def _largest(array: Array) -> float:
    return float(np.abs(array).max())
