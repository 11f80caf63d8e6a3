"""Which rows of its inputs each kernel needs for some rows of its result.

A *stage* is a value that fusion stores, with the operations that are fused into it. Its *rows* run
along one axis: the height of an image, or the time of a sequence.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from rushlight.c.passes.legalize_int8 import FilledConvolution
from rushlight.ir import kinds
from rushlight.ir.elementwise import identity_of
from rushlight.ir.kinds import Kind
from rushlight.ir.program import Operation, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import Scalar, resized

ROWS = 1
"""The first axis over which convolutions and pools slide."""


@dataclass(frozen=True)
class Read:
    """Row `n` of a result needs `reach` rows of `source`, from `n * stride + offset` on."""

    source: Value
    axis: int | None
    """None if every row needs all of the source."""
    stride: int = 1
    offset: int = 0
    reach: int = 1
    fill: Scalar | None = None
    """What lies beyond the ends of the source, if some rows need that."""

    def rows_for(self, count: int) -> int:
        """How many rows of the source so many neighbouring rows of the result need."""
        return (count - 1) * self.stride + self.reach

    def through(self, inner: "Read") -> "Read":
        """The read of an operand of the source, which needs `inner` of it."""
        return replace(
            inner,
            stride=self.stride * inner.stride,
            offset=self.offset * inner.stride + inner.offset,
            reach=inner.rows_for(self.reach),
        )


@dataclass(frozen=True, eq=False)
class Stage:
    value: Value
    axis: int
    fused: dict[Read, Sequence[Read]]
    """Each operation that it computes, by its result, with the reads of its operands. They come
    in an order in which they can run. A stage with none only copies its value."""
    reads: tuple[Read, ...]
    """What it takes from outside."""

    @property
    def height(self) -> int:
        return self.value.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.value.type.nbytes // self.height


class Stages:
    """Finds the stages of one method, given the values that fusion stores."""

    def __init__(self, stored: Collection[Value]) -> None:
        self.stored = stored
        self._stages: dict[tuple[Value, int], Stage | None] = {}
        self._sources: dict[Value, tuple[Value, ...]] = {}

    def sources(self, value: Value) -> tuple[Value, ...]:
        """The stored values and parameters that a kernel loads in order to read this value."""
        if value in self.stored or not value.operation:
            return (value,)
        if value not in self._sources:
            self._sources[value] = self.loaded_by(value.operation)
        return self._sources[value]

    def loaded_by(self, operation: Operation) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(each for v in operation.uses for each in self.sources(v)))

    def along(self, value: Value, axis: int) -> Stage | None:
        """None if some rows along this axis cannot be computed without the others."""
        if (value, axis) not in self._stages:
            self._stages[value, axis] = self._stage(value, axis)
        return self._stages[value, axis]

    def padded(self, value: Value, axis: int) -> Stage:
        """A stage that brings an input to where padding can be put around it."""
        computed = None if value in self.stored else self.along(value, axis)
        return computed or Stage(value, axis, {}, tuple(self._loads(Read(value, axis))))

    def _stage(self, value: Value, axis: int) -> Stage | None:
        fused: dict[Read, Sequence[Read]] = {}
        reads: dict[Read, None] = {}

        def expand(read: Read) -> bool:
            if read.axis is None or (operands := _operand_reads(read.source, read.axis)) is None:
                return False
            operands = [read.through(each) for each in operands]
            if not all(map(visit, operands)):
                return False
            fused[read] = operands
            return True

        def visit(read: Read) -> bool:
            x = read.source
            if x.is_constant or read in fused:
                return read.fill is None
            is_loaded = x in self.stored or not x.operation or read.axis is None
            if not is_loaded and read.fill is None:
                if _operand_reads(x, read.axis or 0) is not None:
                    return expand(read)
                if not has_trait(x.kind, Trait.VIEW | Trait.GATHER | Trait.JOIN):
                    return False
            reads.update(dict.fromkeys(self._loads(read) if read.fill is None else [read]))
            return True

        return Stage(value, axis, fused, tuple(reads)) if expand(Read(value, axis)) else None

    def _loads(self, read: Read) -> Iterator[Read]:
        """The read, and for a view a read of all of each buffer behind it."""
        yield read
        yield from (Read(x, None) for x in self.sources(read.source) if x is not read.source)


def _operand_reads(value: Value, axis: int) -> list[Read] | None:
    """What a row of this value needs of each operand, or None if that is not a stretch of rows."""
    kind, operands = value.kind, value.operands
    if not operands or not value.size:
        return None
    x, weights = operands[0], [Read(each, None) for each in operands[1:]]
    match kind:
        case kinds.Convolution() | kinds.Pool() if axis == ROWS and len(operands) <= 2:
            window = kind.windows[0]
            reach = (window.size - 1) * window.dilation + 1
            read = Read(x, axis, window.stride, -window.before, reach)
            overhangs = read.offset < 0 or read.rows_for(value.shape[axis]) > x.shape[axis]
            return [replace(read, fill=_padding(kind, x)) if overhangs else read, *weights]
        case kinds.Pad(along, before, _, fill) if along == axis:
            return [Read(x, axis, offset=-before, fill=fill)]
        case kinds.Slice(along, start, _, step) if along == axis and step == 1:
            return [Read(x, axis, offset=start)]
        case kinds.MatMul() if axis < x.rank - 1 and [w.source.rank for w in weights] == [2]:
            return [Read(x, axis), *weights]
        case kinds.Transpose(permutation):
            return [Read(x, permutation[axis])]
        case kinds.Broadcast():
            return [Read(x, axis if x.shape[axis] == value.shape[axis] else None)]
        case kinds.Reshape(shape):
            place = prod(shape[:axis]), shape[axis]
            same = (n for n in range(x.rank) if (prod(x.shape[:n]), x.shape[n]) == place)
            return [Read(x, n) for n in same][:1] or None
        case kinds.Reduce(_, axes) if axis not in axes:
            return [Read(x, axis)]
        case kinds.Slice(along) | kinds.Concat(along) | kinds.Pad(along) if along != axis:
            return [Read(each, axis) for each in operands]
    return [Read(each, axis) for each in operands] if has_trait(kind, Trait.POINTWISE) else None


def kind_for_rows(value: Value, axis: int, count: int) -> Kind | None:
    """The operation that computes `count` rows from just their inputs. None for the identity."""
    match kind := value.kind:
        case kinds.Convolution() | kinds.Pool():
            inside = replace(kind.windows[0], before=0, after=0)
            return replace(kind, windows=(inside, *kind.windows[1:]))
        case kinds.Pad(along) | kinds.Slice(along) if along == axis:
            return None
        case kinds.Broadcast(shape) | kinds.Reshape(shape):
            return replace(kind, shape=resized(shape, axis, count))
    return kind


def _padding(kind: kinds.Convolution | kinds.Pool, x: Value) -> Scalar:
    """The padding value that leaves the result of a convolution or pool unchanged."""
    if isinstance(kind, kinds.Pool):
        nothing: Scalar = identity_of(kind.function, x.dtype).item()
        return nothing
    return kind.fill if isinstance(kind, FilledConvolution) else kind.zero_point
