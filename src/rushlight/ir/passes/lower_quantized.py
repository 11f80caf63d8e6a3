"""Replaces whatever lies between dequantising and quantising by integer operations.

    %1 = matmul (dequantize %x), (dequantize weights)        %1 = matmul %x, weights
    %2 = maximum (add %1, bias), 0                     ->    %2 = add %1, bias
    %3 = quantize %2                                         %3 = requantize %2, ... low=0

Each float value is rebuilt as it was, and the pass also tracks its integer form, if it has one: a
`Lookup` of codes, a `Sum` of scaled integers, or constant `QuantizedWeights`. Quantising uses that
form, and the builder then drops the float operations that nothing reads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate
from rushlight.ir.integer import codes, contractions, sums
from rushlight.ir.integer.codes import Lookup
from rushlight.ir.integer.contractions import QuantizedWeights
from rushlight.ir.integer.interpolation import interpolate
from rushlight.ir.integer.roles import Role, role_of_kind
from rushlight.ir.integer.softmax import LONGEST_ROW, softmax
from rushlight.ir.integer.sums import Sum
from rushlight.ir.passes.narrow_carries import is_quantized
from rushlight.ir.program import Method, Operation, Program, Value
from rushlight.ir.quantization import Quantization, all_codes
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.simplify import uniform
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import BOOL, FLOAT32, INT8, Array, TensorType

ARITHMETIC_VERSION = 1
"""Raise it whenever this pass gives other bits, so that `verify` can tell older models."""
_MOST_TERMS = 16
_SEARCH_DEPTH = 12


def lower_quantized(program: Program) -> Program:
    return _QuantizedLowering().program(program) if is_quantized(program) else program


class _QuantizedLowering(Rewriter):
    """Its three tables map values of the old program to their integer forms in the new one."""

    def __init__(self) -> None:
        super().__init__(self.lower)
        self.lookups: dict[Value, Lookup] = {}
        self.sums: dict[Value, Sum] = {}
        self.weights: dict[Value, QuantizedWeights] = {}
        self.rounds_twice = False

    def method(self, method: Method, *args: Any, **kwargs: Any) -> Method:
        self.rounds_twice = method.rounds_twice
        return super().method(method, *args, **kwargs)

    def lower(self, b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        kind, old = operation.kind, operation.operands
        match role_of_kind(kind), kind:
            case _, kinds.Quantize(quantization):
                found = self.in_integers(old[0], quantization, _SEARCH_DEPTH)
                return found or codes.quantize(b, operands[0], quantization)
            case _, kinds.Dequantize(quantization):
                return self.dequantized(operation.result, operands[0], quantization)
            case Role.FLOAT, _:
                return None
            case Role.PRODUCT, kinds.MatMul() | kinds.Convolution() as product:
                return self.product(operation.result, product, *old)
            case Role.ATTENTION, kinds.Attention(scale) if any(map(self.bytes_of, old[1:3])):
                return self.attention(scale, old, operands)
            case Role.DECISION, kinds.ArgReduce() if found_codes := self.codes_of(old[0]):
                return b.emit(kind, found_codes[0])
            case Role.MOVE, kinds.Gather(axis) if old[0] in self.weights:
                return self.embedding(operation.result, self.weights[old[0]], axis, operands[1])
        result = operation.result
        if weights := self.follow_weights(operation, operands):
            self.weights[result] = weights
            return None
        if moved := self.follow_codes(operation, operands):
            return self.dequantized(result, *moved)
        if lookup := self.follow_lookup(operation, operands):
            self.lookups[result] = lookup
            if result.dtype == BOOL:
                answers = codes.look_up_bool(b, lookup.codes, lookup.entries)
                return answers or self.comparison(operation)
        if result.dtype == BOOL:
            return self.comparison(operation)
        if (total := self.follow_sum(operation)) and 0 < len(total.terms) <= _MOST_TERMS:
            self.sums[result] = total
        return None

    def attention(self, scale: float, old: Sequence[Value], operands: list[Value]) -> Value:
        """Attention that reads int8 keys or values directly, without a dequantised copy."""
        (keys, of_keys), (values, of_values) = (
            self.bytes_of(old[n]) or (operands[n], Quantization(1.0, 0)) for n in (1, 2)
        )
        kind = kinds.Attention(scale * of_keys.scale, of_values.zero_point)
        mixed = self.b.emit(kind, operands[0], keys, values, operands[3])
        return self.b.apply("multiply", mixed, of_values.scale)

    # ---- What is known of a value ----

    def codes_of(self, old: Value) -> tuple[Value, Quantization] | None:
        lookup = self.lookups.get(old)
        return (lookup.codes, lookup.quantization) if lookup and lookup.quantization else None

    def bytes_of(self, old: Value) -> tuple[Value, Quantization] | None:
        found = self.codes_of(old)
        return found if found and found[0].dtype == INT8 else None

    def sum_of(self, old: Value) -> Sum | None:
        if found := self.codes_of(old):
            return Sum.of(codes.centred(self.b, *found), found[1].scale, found[1].reach)
        if old.dtype == FLOAT32 and old.size and (data := self.value(old).data) is not None:
            return Sum((), sums.minimal(data).astype(np.float64))
        return self.sums.get(old)

    def dequantized(self, old: Value, x: Value, quantization: Quantization) -> Value:
        if x.data is None:
            reals = quantization.dequantize(all_codes(x.dtype))
            self.lookups[old] = Lookup(x, reals, quantization)
        elif x.dtype == INT8:
            self.weights[old] = QuantizedWeights.of(
                x.data, quantization.zero_point, quantization.scale
            )
        return codes.dequantize(self.b, x, quantization)

    # ---- Carrying that knowledge through one operation ----

    def follow_weights(
        self, operation: Operation, operands: list[Value]
    ) -> QuantizedWeights | None:
        kind, known = operation.kind, [self.weights.get(old) for old in operation.operands]
        if not any(known):
            return None
        if has_trait(kind, Trait.VIEW) or isinstance(kind, kinds.Concat | kinds.UpdateSlice):
            parts = [
                QuantizedWeights.of(np.zeros(x.shape, INT8), 0, np.nan)
                if not w and uniform(x) == 0
                else w
                for w, x in zip(known, operands, strict=True)
            ]
            return (
                contractions.move_weights(operation, [*filter(None, parts)]) if all(parts) else None
            )
        weights, other = known[0], operands[-1].data
        if not weights or other is None or not isinstance(kind, kinds.Elementwise):
            return None
        scales, other = sums.minimal(weights.scales), sums.minimal(other)
        if kind.function == "multiply" and np.isfinite(other).all():
            return QuantizedWeights.of(
                weights.codes, sums.minimal(weights.zero_points), scales * other
            )
        shifted = sums.minimal(weights.zero_points) + other
        subtracts_zero_points = kind.function == "subtract" and (scales == 1).all()
        if subtracts_zero_points and np.isin(shifted, all_codes(INT8)).all():
            return QuantizedWeights.of(weights.codes, shifted, scales)
        return None

    def follow_codes(
        self, operation: Operation, operands: list[Value]
    ) -> tuple[Value, Quantization] | None:
        """Rearranges codes in place of floats, if all operands share one quantisation."""
        places = codes.moved_operands(operation)
        known = {place: self.codes_of(operation.operands[place]) for place in places}
        distinct = {found[1] for found in known.values() if found}
        if len(distinct) != 1:
            return None
        quantization, operands = distinct.pop(), list(operands)
        constants: list[Array | None] = [operands[p].data for p in places if not known[p]]
        if isinstance(operation.kind, kinds.Pad):
            constants.append(np.array(operation.kind.value, FLOAT32))
        if not all(
            data is not None and quantization.holds(sums.minimal(data)) for data in constants
        ):
            return None
        for place, found in known.items():
            operands[place] = (
                found[0] if found else codes.quantize(self.b, operands[place], quantization)
            )
        return codes.move_codes(self.b, operation.kind, operands, quantization), quantization

    def follow_lookup(self, operation: Operation, operands: list[Value]) -> Lookup | None:
        kind, known = operation.kind, [self.lookups.get(old) for old in operation.operands]
        if known[0] and has_trait(kind, Trait.VIEW | Trait.GATHER):
            return Lookup(self.b.emit(kind, known[0].codes, *operands[1:]), known[0].entries)
        if len({lookup.codes for lookup in known if lookup}) > 1:
            known = [lookup and lookup.before_clamps() for lookup in known]
        sources = {lookup.codes for lookup in known if lookup}
        if len(sources) != 1 or not has_trait(kind, Trait.POINTWISE):
            return None
        source = sources.pop()
        columns, shape = [], (256**source.dtype.itemsize,)
        for lookup, operand in zip(known, operands, strict=True):
            if not lookup and uniform(operand) is None:
                return None
            columns.append(
                lookup.entries if lookup else np.full(shape, uniform(operand), operand.dtype)
            )
        entries = evaluate(kind, columns, TensorType(operation.result.dtype, shape))
        return Lookup(source, entries)

    def follow_sum(self, operation: Operation) -> Sum | None:
        old = operation.operands
        if not any(value in self.sums or self.codes_of(value) for value in old):
            return None
        match role_of_kind(operation.kind), [self.sum_of(value) for value in old]:
            case Role.MOVE, [Sum() as x] if has_trait(operation.kind, Trait.VIEW):
                return sums.rearranged(self.b, x, operation)
            case Role.MOVE, [None, Sum() as x, Sum() as y] if _is_positive(*old[:2]):
                return sums.by_sign(self.b, x, y)
            case Role.TOTAL, [Sum() as x]:
                return sums.totalled(self.b, x, operation)
            case Role.ADD, [Sum() as x, Sum() as y]:
                return x.plus(y if operation.kind == kinds.Elementwise("add") else y.times(-1))
            case Role.MULTIPLY, [Sum() as x, Sum() as y] if x.reach + y.reach < np.inf:
                return sums.product(self.b, x, y)
            case Role.SCALE, [Sum() as negated]:
                return negated.times(-1)
            case Role.SCALE, [Sum() as x, Sum((), divisor)] if divisor.all():
                return x.times(1 / divisor)
        return None

    def comparison(self, operation: Operation) -> Value | None:
        match operation.kind, [self.sum_of(value) for value in operation.operands]:
            case kinds.Elementwise(function), [Sum() as x, Sum() as y]:
                return sums.compare_with_zero(self.b, function, x.plus(y.times(-1)))
        return None

    def embedding(
        self, result: Value, weights: QuantizedWeights, axis: int, indices: Value
    ) -> Value:
        zero_points, scales = map(sums.minimal, (weights.zero_points, weights.scales))
        if zero_points.size > 1 or scales.size > 1 or not scales.item() > 0:
            return contractions.gather_weights(self.b, weights, axis, indices)
        rows = self.b.gather(self.b.constant(weights.codes), axis, indices)
        return self.dequantized(result, rows, Quantization(scales.item(), zero_points.item()))

    def product(
        self, result: Value, kind: contractions.Contraction, x: Value, y: Value
    ) -> Value | None:
        b, first, second = self.b, self.codes_of(x), self.codes_of(y)
        floats, weights = self.value(x), self.weights.get(y)
        weights_first = x in self.weights and not weights
        swap = weights_first and isinstance(kind, kinds.MatMul) and x.rank == y.rank
        if swap:  # the weights must come second, so compute the transposed product
            weights = QuantizedWeights(
                *(array.swapaxes(-1, -2) for array in self.weights[x].arrays)
            )
            floats = b.move_axis(self.value(y), -1, -2)
            first = second and (b.move_axis(second[0], -1, -2), second[1])

        def restored(value: Value) -> Value:
            return b.move_axis(value, -1, -2) if swap else value

        if weights:
            total = first and contractions.codes_by_weights(b, kind, *first, weights)
            if not total:
                product = contractions.floats_by_weights(b, kind, floats, weights)
                return product and restored(product)
        elif first and second and isinstance(kind, kinds.MatMul):
            total = contractions.codes_by_codes(b, *first, *second)
        else:
            return None
        terms = [
            sums.ScaledTerm(
                restored(t.integers), t.scale.swapaxes(-1, -2) if swap else t.scale, t.bound
            )
            for t in total.terms
        ]
        self.sums[result] = replace(total, terms=tuple(terms))
        parts = (
            b.apply("multiply", b.cast(t.integers, FLOAT32), b.constant(t.scale, FLOAT32))
            for t in terms
        )
        return reduce(partial(b.apply, "add"), parts)

    # ---- Quantising ----

    def in_integers(self, old: Value, quantization: Quantization, depth: int) -> Value | None:
        """The codes of a value, if integers can give at least part of them."""
        b, lookup, operation = self.b, self.lookups.get(old), old.operation
        if lookup:
            if lookup.quantization == quantization:
                return lookup.codes
            entries = quantization.quantize(lookup.entries)
            if lookup.codes.dtype == INT8 and (quantization.bits == 8 or not self.sum_of(old)):
                return codes.look_up(b, lookup.codes, entries)
            if clamped := codes.clamp_to(b, lookup.codes, entries):
                return clamped
        if not operation or not depth or old.is_constant or len(operation.results) > 1:
            return None
        around, b.origin = b.origin, operation.origin
        found = self.moved(operation, quantization, depth - 1)
        for form in () if found else self.sums_for(operation, quantization):
            if form and (found := sums.requantize(b, form, quantization, self.rounds_twice)):
                break
        b.origin = around
        return found

    def sums_for(self, operation: Operation, quantization: Quantization) -> Iterator[Sum | None]:
        """Ways to write a result as a sum, best first. Each is valid within the codes' range."""
        (x, *_), old = operation.operands, operation.result
        ends = quantization.dequantize(np.array([quantization.low, quantization.high]))
        yield self.sum_of(old)
        yield self.softmax(operation, quantization)
        if isinstance(operation.kind, kinds.Cast) and x.dtype.kind != "f":
            yield sums.of_integers(self.b, self.value(x), float(np.abs(ends).max()))
        if (lookup := self.lookups.get(old)) and lookup.codes.dtype != INT8:
            yield interpolate(self.b, lookup, *ends)

    def moved(self, operation: Operation, quantization: Quantization, depth: int) -> Value | None:
        """Moves quantising back past a rearrangement or a clamp, towards the arithmetic."""
        old, places = operation.operands, codes.moved_operands(operation)
        operands = [self.value(value) for value in old]
        clamps = role_of_kind(operation.kind) is Role.CLAMP
        if clamps and (limit := uniform(operands[1])) is not None:
            code = int(quantization.quantize(np.array(limit, FLOAT32)))
            from_below = operation.kind == kinds.Elementwise("maximum")
            low, high = (code, quantization.high) if from_below else (quantization.low, code)
            return self.in_integers(old[0], replace(quantization, low=low, high=high), depth)
        found = {place: self.in_integers(old[place], quantization, depth) for place in places}
        # Padding goes last in any case, so that it can join the convolution that reads it.
        from_constants = places and all(operands[place].is_constant for place in places)
        if not any(found.values()) and not _is_padded(operation) and not from_constants:
            return None
        for place, part in found.items():
            operands[place] = part or codes.quantize(self.b, operands[place], quantization)
        return codes.move_codes(self.b, operation.kind, operands, quantization)

    def softmax(self, operation: Operation, quantization: Quantization) -> Sum | None:
        kind = operation.kind
        if not isinstance(kind, kinds.Softmax) or operation.result.shape[kind.axis] > LONGEST_ROW:
            return None
        if not (found := self.codes_of(operation.operands[0])):
            return None
        largest = max(quantization.high - quantization.zero_point, 1) * quantization.scale
        return softmax(self.b, found[0], found[1].scale, kind.axis, largest)


def _is_positive(condition: Value, x: Value) -> bool:
    """Whether the condition is `0 < x`."""
    is_less = condition.kind == kinds.Elementwise("less")
    return is_less and uniform(condition.operands[0]) == 0 and condition.operands[1] is x


def _is_padded(operation: Operation) -> bool:
    """Whether it is a pad, or a view of one."""
    source = operation.operands[0].operation if has_trait(operation.kind, Trait.VIEW) else None
    return _is_padded(source) if source else isinstance(operation.kind, kinds.Pad)
