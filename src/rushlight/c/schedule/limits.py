"""Finds how far along each axis a value is needed, so that time follows the actual sizes.

    %1: f32[64] = exp %x                 %1 is needed below %n, and so is %x
    %2 = truncate %1, %n fill=0

The walk goes backwards from each `Truncate` and `Pack`. A value without a limit is computed whole,
and a kernel may compute more than its limit, so a missed case costs only time.
"""

from collections.abc import Iterator, Mapping
from math import prod

from rushlight.c.index.expression import ZERO, Apply, Expression, Load, literal
from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.simplify import uniform
from rushlight.ir.sizes import ARITHMETIC, Named, Size, Undecided, fold, larger, names_in
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import INDEX, Scalar, Shape

Limits = Mapping[int, int]
"""By axis, the size below which elements are needed."""
_MOST_TERMS = 6
_HIGHEST = 2**31 - 1


class Needs:
    """The limits of each value of a method, as expressions of the counts that guards check."""

    def __init__(self, body: Region) -> None:
        self._limits: dict[Value, Limits] = {}
        self._counts: dict[Named, Value] = {}
        self._order = {operation: number for number, operation in enumerate(body.walk())}
        if any(isinstance(each.kind, kinds.Truncate | kinds.Pack) for each in self._order):
            self._region(body, [{}] * len(body.results))

    def of(self, value: Value) -> Limits:
        """Only those limits that are known before the value is computed."""
        made = self._order.get(value.operation, 0) if value.operation else 0
        limits = self._limits.get(value, {}).items()
        return {axis: size for axis, size in limits if self._known_by(size) < made}

    def filled(self, value: Value, fill: Scalar | None) -> Limits:
        """The limits beyond which the value holds only this number, or is unspecified."""
        if isinstance(kind := value.kind, kinds.Transpose):
            inner = self.filled(value.operands[0], fill)
            return {kind.permutation.index(axis): size for axis, size in inner.items()}
        if not isinstance(kind, kinds.Truncate) or kind.fill != fill:
            return {}
        return {**self.filled(value.operands[0], fill), **self._cut(kind.axis, value.operands[1])}

    def expression(self, size: int) -> Expression:
        return fold(
            size,
            lambda named: Load(INDEX, self._counts[named], ZERO),
            lambda function, *operands: Apply(INDEX, function, operands),
            lambda number: literal(number, INDEX),
        )

    def _known_by(self, size: int) -> int:
        operations = (self._counts[name].operation for name in names_in([size]))
        return max((self._order[each] for each in operations if each), default=-1)

    def _size(self, count: Value) -> int:
        match count.kind:
            case kinds.Constant():
                return int(uniform(count) or 0)
            case kinds.Reshape() | kinds.Transpose():
                return self._size(count.operands[0])
            case kinds.Elementwise(function) if function in ARITHMETIC:
                return ARITHMETIC[function](*map(self._size, count.operands))
            case kinds.Guard() if count.operation:
                named = Named(f"count{self._order[count.operation]}", 0, _HIGHEST)
                self._counts[named] = count
                return named.size
        raise Undecided

    def _cut(self, axis: int, count: Value) -> Limits:
        try:
            return {axis: self._size(count)}
        except Undecided:
            return {}

    def _need(self, value: Value, limits: Limits) -> None:
        limits = {**limits, **self.filled(value, None)}
        known = self._limits.get(value, limits)
        both = ((axis, larger(known[axis], limits[axis])) for axis in known.keys() & limits.keys())
        self._limits[value] = {
            axis: size
            for axis, size in sorted(both)
            if (
                len(size.terms) <= _MOST_TERMS
                if isinstance(size, Size)
                else size < value.shape[axis]
            )
        }

    def _region(self, region: Region, results: list[Limits]) -> None:
        for value, limits in zip(region.results, results, strict=True):
            self._need(value, limits)
        for operation in reversed(region.operations):
            is_branch = isinstance(operation.kind, kinds.If)
            for inner in operation.regions:
                needed = (
                    map(self.of, operation.results) if is_branch else ({} for _ in inner.results)
                )
                self._region(inner, list(needed))
            given = self._of_operands(operation) if not operation.regions else iter(())
            for operand in operation.operands:
                self._need(operand, next(given, {}))

    def _of_operands(self, operation: Operation) -> Iterator[Limits]:
        """Yields the limits of each operand in turn. Any that are left over are needed whole."""
        if len(operation.results) != 1:
            return
        kind, operands, result = operation.kind, operation.operands, operation.result
        limits = self.of(result)

        def without(*axes: int) -> dict[int, int]:
            return {axis: size for axis, size in limits.items() if axis not in axes}

        def moved(axis: int, by: int) -> Limits:
            return {a: size - by * (a == axis) for a, size in limits.items()}

        def before_gather(axis: int) -> dict[int, int]:
            rank = operands[1].rank
            others = without(*range(axis, axis + rank)).items()
            return {a if a < axis else a + 1 - rank: size for a, size in others}

        match kind:
            case kinds.Truncate(axis):
                yield {**limits, **self._cut(axis, operands[1])}
            case kinds.Pack():
                cuts = (self._cut(axis, count) for axis, count in enumerate(operands[1:]))
                yield {axis: size for cut in cuts for axis, size in cut.items()}
            case kinds.Guard() | kinds.Cumulate():
                yield limits
            case kinds.Reshape():
                yield _reshaped(limits, result.shape, operands[0].shape)
            case kinds.Transpose(permutation):
                yield {permutation[axis]: size for axis, size in limits.items()}
            case kinds.Broadcast():
                yield without(*(axis for axis, size in enumerate(operands[0].shape) if size == 1))
            case kinds.Slice(axis, start, size, step):
                stop = start + (limits.get(axis, size) - 1) * step + 1 if step > 0 else start + 1
                yield {**limits, axis: stop}
            case kinds.Pad(axis, before):
                yield moved(axis, before)
            case kinds.Concat(axis):
                lengths = [part.shape[axis] for part in operands]
                yield from (moved(axis, sum(lengths[:number])) for number in range(len(lengths)))
            case kinds.Gather(axis):
                yield before_gather(axis)
            case kinds.UpdateSlice(axis, start):
                yield from (limits, moved(axis, start))
            case kinds.Scatter(axis) if operands[1].rank == 1:
                taken = {axis + at: size for at, size in self.filled(operands[1], -1).items()}
                yield from (limits, {}, without(axis) | taken)
            case kinds.Reduce(_, axes):
                yield without(*axes)
            case kinds.ArgReduce(axis=axis) | kinds.ArgSort(axis):
                yield without(axis)
            case kinds.Fourier():
                yield without(1, 2)
            case kinds.SparseMatMul(axis):
                yield from (without(axis), {}, {}, {}, without(axis))
            case kinds.MatMul():
                rows, has_batch = without(result.rank - 1), operands[1].rank == result.rank
                yield from (rows, without(result.rank - 2) if has_batch else {}, rows, rows)
            case kinds.Convolution(windows) | kinds.Pool(_, windows):
                seen = without(result.rank - 1)
                for axis, w in enumerate(windows, start=1):
                    if axis in seen:
                        reach = (w.size - 1) * w.dilation + 1
                        seen[axis] = (seen[axis] - 1) * w.stride + reach - w.before
                yield from (seen, {}, seen, seen)
            case kinds.Attention():
                yield from (without(3), without(1, 2, 3), without(1, 2, 3), without(3))
            case _ if has_trait(kind, Trait.POINTWISE):
                yield from [limits] * len(operands)


def _reshaped(limits: Limits, old: Shape, new: Shape) -> Limits:
    """Carries limits through a reshape. Of axes that merge or split, the outermost keeps one."""
    firsts = {prod(new[:axis]): axis for axis, length in enumerate(new) if length > 1}
    found = {}
    for axis, size in limits.items():
        if old[axis] > 1 and (other := firsts.get(prod(old[:axis]))) is not None:
            inner, step = prod(old[axis + 1 :]), prod(new[other + 1 :])
            found[other] = (size * inner + step - 1) // step
    return found
