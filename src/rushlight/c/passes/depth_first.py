"""Runs a chain of layers a band of rows at a time, so that its wide tensors stay in the cache.

    %1 = convolution %x, a                for each band of the result:
    %2 = convolution %1, b       ->           %1 = convolution (the rows of %x that it needs), a
                                              band = convolution %1, b

Neighbouring bands each compute the rows that both their windows cover. Bands that meet the padding
or are shorter stand outside the loop.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod

from rushlight.ir import kinds
from rushlight.ir.kinds import Window
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import Rewriter, Users, users_in
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import Array, compact

_ROWS = 1
"""The axis that is cut, after the batch."""
_BYTES_PER_CYCLE = 4
"""From beyond the cache, and to there."""
_MULTIPLY_ADDS_PER_CYCLE = 16
_MOST_LAYERS = 3


@dataclass(frozen=True)
class _Layer:
    """A convolution or a pool, and the pointwise operations after it that nothing else reads."""

    operations: tuple[Operation, ...]

    @property
    def kind(self) -> kinds.Convolution | kinds.Pool:
        kind = self.operations[0].kind
        assert isinstance(kind, kinds.Convolution | kinds.Pool)
        return kind

    @property
    def input(self) -> Value:
        return self.operations[0].operands[0]

    @property
    def result(self) -> Value:
        return self.operations[-1].result

    @property
    def row_cycles(self) -> float:
        weights = self.operations[0].operands[1:]
        terms = prod(weights[0].shape[:-1] if weights else (w.size for w in self.kind.windows))
        return terms * self.result.size / self.result.shape[_ROWS] / _MULTIPLY_ADDS_PER_CYCLE

    def reading(self, rows: range) -> tuple[range, Window]:
        """The rows of the input that these rows of the result need, and the window over them."""
        window = self.kind.windows[0]
        first = rows.start * window.stride - window.before
        stop = first + (len(rows) - 1) * window.stride + (window.size - 1) * window.dilation + 1
        inside = range(max(first, 0), min(stop, self.input.shape[_ROWS]))
        return inside, replace(window, before=inside.start - first, after=stop - inside.stop)


@dataclass(frozen=True)
class _Band:
    rows: tuple[range, ...]
    """Of the chain's input, and then of each layer's result."""
    windows: tuple[Window, ...]

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for bands that the same code computes."""
        return *map(len, self.rows), *self.windows


_Chain = tuple[Sequence[_Layer], Sequence[_Band]]


def run_depth_first(program: Program, cache_bytes: int) -> Program:
    if any(isinstance(each.kind, kinds.Unpack) for each in program.walk()):
        return program  # every band would run, whatever the actual size
    users = users_in(program)
    layers = (_layer(each, users) for each in program.walk() if _has_rows(each))
    following = {layer.input: layer for layer in layers if len(users.get(layer.input, ())) == 1}
    chains: dict[Operation, _Chain] = {}
    taken: set[Operation] = set()
    for operation in filter(_has_rows, program.walk()):
        if operation not in taken:
            chain = [_layer(operation, users)]
            while len(chain) < _MOST_LAYERS and chain[-1].result.type.nbytes > 2 * cache_bytes:
                if not (layer := following.get(chain[-1].result)):
                    break
                chain.append(layer)
            if (bands := _cut(chain, cache_bytes)) and _share_a_region(chain, program):
                chains[chain[-1].operations[-1]] = chain, bands
                taken.update(layer.operations[0] for layer in chain)
    return _Bander(chains).program(program) if chains else program


def _has_rows(operation: Operation) -> bool:
    """Whether it slides over one image or sequence, and every window meets the input."""
    kind = operation.kind
    if not isinstance(kind, kinds.Convolution | kinds.Pool) or operation.result.shape[0] > 1:
        return False
    window, others = kind.windows[0], operation.operands[1:]
    meets = window.dilation == 1 and max(window.before, window.after) < window.size
    return meets and all(value.is_constant for value in others)


def _layer(operation: Operation, users: Users) -> _Layer:
    """It ends at the last pointwise result through which alone the earlier ones are read."""
    members, length = [operation], 1
    readers = list(users.get(operation.result, ()))
    while ready := next((each for each in readers if _follows(each, members)), None):
        members.append(ready)
        readers = [each for each in readers if each is not ready]
        length = length if readers else len(members)
        readers += users.get(ready.result, ())
    return _Layer(tuple(members[:length]))


def _follows(operation: Operation | None, earlier: Sequence[Operation]) -> bool:
    if operation is None or not has_trait(operation.kind, Trait.POINTWISE):
        return False
    return all(
        value.operation in earlier or (value.data is not None and _is_same_in_each_row(value.data))
        for value in operation.operands
    )


def _is_same_in_each_row(constant: Array) -> bool:
    return bool(compact(constant).shape[_ROWS] == 1)


def _share_a_region(chain: Sequence[_Layer], program: Program) -> bool:
    regions = [method.body for method in program.methods]
    regions += (inner for operation in program.walk() for inner in operation.regions)
    members = {operation for layer in chain for operation in layer.operations}
    return any(members.issubset(region.operations) for region in regions)


def _cut(chain: Sequence[_Layer], cache_bytes: int) -> list[_Band]:
    """The tallest bands whose inner tensors fit the cache, or none if they would not pay."""
    *inner, last = chain
    height = last.result.shape[_ROWS]

    def band(rows: range) -> _Band:
        needed, windows = [rows], list[Window]()
        for layer in reversed(chain):
            read, window = layer.reading(needed[0])
            needed, windows = [read, *needed], [window, *windows]
        return _Band(tuple(needed), tuple(windows))

    def held_bytes(band: _Band) -> int:
        pairs = zip(inner, band.rows[1:], strict=False)
        return sum(n.result.type.nbytes // n.result.shape[_ROWS] * len(rows) for n, rows in pairs)

    wide = sum(layer.result.type.nbytes for layer in inner)
    for count in range(max(wide // cache_bytes, 2), height + 1 if inner else 0):
        size = -(-height // count)
        bands = [band(range(top, min(top + size, height))) for top in range(0, height, size)]
        if max(map(held_bytes, bands)) <= cache_bytes:
            repeated = sum(
                (sum(len(each.rows[n]) for each in bands) - layer.result.shape[_ROWS])
                * layer.row_cycles
                for n, layer in enumerate(inner, 1)
            )
            weights = (v for layer in chain for v in layer.operations[0].operands[1:])
            reread = sum(v.type.nbytes for v in weights) * (len(bands) - 1)
            return bands if repeated * _BYTES_PER_CYCLE + reread < 2 * wide else []
    return []


class _Bander(Rewriter):
    """Builds a chain in place of its last operation. The copies of the others go unread."""

    def __init__(self, chains: dict[Operation, _Chain]) -> None:
        super().__init__()
        self.chains = chains

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if operation not in self.chains:
            return super().copy(operation, operands)
        chain, bands = self.chains[operation]
        result = self.b.full(operation.result.shape, 0, operation.result.dtype)
        for _, alike in groupby(bands, lambda band: band.form):
            result = self.repeat(chain, list(alike), result)
        return [result]

    def repeat(self, chain: Sequence[_Layer], bands: Sequence[_Band], result: Value) -> Value:
        b, first, second = self.b, bands[0], bands[min(len(bands) - 1, 1)]

        def body(trip: Value, whole: Value) -> list[Value]:
            def rows(number: int) -> Value:
                start = first.rows[number].start
                offset = b.apply("multiply", trip, second.rows[number].start - start)
                return b.apply("add", offset, b.constant(first.rows[number], trip.dtype))

            x = b.gather(self.value(chain[0].input), _ROWS, rows(0))
            for layer, window in zip(chain, first.windows, strict=True):
                x = self.layer(layer, x, window)
            return [b.scatter(whole, _ROWS, rows(-1), x, unique=True)]

        return b.repeat(len(bands), [result], body)[0]

    def layer(self, layer: _Layer, x: Value, window: Window) -> Value:
        b, (head, *rest) = self.b, layer.operations
        kind = replace(layer.kind, windows=(window, *layer.kind.windows[1:]))
        b.origin = head.origin
        made = {head.result: b.emit(kind, x, *map(self.value, head.operands[1:]))}
        height = made[head.result].shape[_ROWS]
        for operation in rest:
            b.origin = operation.origin
            operands = (
                made.get(v) or b.slice(self.value(v), _ROWS, 0, height) for v in operation.operands
            )
            made[operation.result] = b.emit(operation.kind, *operands)
        return made[layer.result]
