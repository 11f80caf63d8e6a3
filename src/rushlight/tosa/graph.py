"""A TOSA graph as plain data. Its tensors have no names until it is serialised.

Every tensor has at least one axis, so a scalar has the shape `(1,)`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from rushlight.errors import Origin
from rushlight.ir.builder import Builder
from rushlight.ir.program import Value
from rushlight.ir.types import (
    FLOAT32,
    INT8,
    INT64,
    Array,
    DType,
    Shape,
    compact,
    diagonals,
    reorders,
    resized,
)
from rushlight.tosa.bounds import Bounds

INT48: DType = np.dtype(np.uint64)
"""Stands for the type in which TOSA sums products of int16, which NumPy lacks."""
LARGEST_RANK = 6
LONGEST_LIST = 64
_LARGEST_REPETITIVE_CONSTANT = 4096

Problems = list[tuple[Origin, str]]
"""The reasons why a graph cannot be written, gathered so that one error can list them all."""


class NotInTosa(Exception):
    """An operation has no form in TOSA. The message says why."""


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: DType
    """int64 stands for TOSA's type of shapes."""
    shape: Shape
    data: Array | None = None
    is_weight: bool = False
    """A weight is defined in the main block and passed to regions as an input, where
    they have room. Any other constant is defined in each block that uses it."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origin: Origin
    attributes: Mapping[str, Any] = field(default_factory=dict)
    blocks: tuple["BasicBlock", ...] = ()


@dataclass(frozen=True, eq=False)
class BasicBlock:
    inputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    outputs: tuple[Tensor, ...]

    def walk(self) -> Iterator[Operator]:
        for operator in self.operators:
            yield operator
            for block in operator.blocks:
                yield from block.walk()

    def captures(self) -> list[Tensor]:
        own = {*self.inputs, *(t for operator in self.operators for t in operator.outputs)}
        used = (*(t for operator in self.operators for t in operator.inputs), *self.outputs)
        return [t for t in used if t not in own and (t.data is None or t.is_weight)]

    def closed(self, captures: Sequence[Tensor], passed_on: Sequence[Tensor] = ()) -> "BasicBlock":
        """The block with its captures as inputs, and `passed_on` as further outputs.

        TOSA needs each output to come from its own operator, so this adds IDENTITY where needed.
        """
        operators, outputs = list(self.operators), []
        unclaimed = {tensor for operator in operators for tensor in operator.outputs}
        for tensor in (*self.outputs, *passed_on):
            outputs.append(tensor if tensor in unclaimed else fresh(tensor))
            if tensor not in unclaimed:
                operators.append(Operator("IDENTITY", (tensor,), (outputs[-1],), Origin()))
            unclaimed.discard(tensor)
        return BasicBlock((*self.inputs, *captures), tuple(operators), tuple(outputs))


def _passed_in(blocks: Sequence[BasicBlock], room: int) -> list[Tensor]:
    """The captures of the blocks. Beyond the room, the smallest weights are defined inside."""
    captures = list(dict.fromkeys(tensor for block in blocks for tensor in block.captures()))
    weights = sorted((t for t in captures if t.is_weight), key=lambda tensor: prod(tensor.shape))
    inside = set(weights[: max(len(captures) - room, 0)])
    return [tensor for tensor in captures if tensor not in inside]


def fresh(like: Tensor | Value) -> Tensor:
    return Tensor(like.dtype, like.shape or (1,))


class Graph:
    """Builds blocks. Each new operator gets `origin` as its source location."""

    def __init__(self, bounds: Bounds) -> None:
        self.origin, self.bounds = Origin(), bounds
        self.tensors: dict[Value, Tensor] = {}
        self._open: list[list[Operator]] = []
        self._equal_arrays = Builder()
        self._constants: dict[tuple[Value, DType, bool], Tensor] = {}

    def block(self, inputs: Sequence[Tensor], body: Callable[[], Sequence[Tensor]]) -> BasicBlock:
        """The block that `body` builds, without the operators that nothing needs."""
        origin = self.origin
        self._open.append([])
        outputs = tuple(body())
        needed, kept, self.origin = set(outputs), [], origin
        for operator in reversed(self._open.pop()):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        return BasicBlock(tuple(inputs), tuple(reversed(kept)), outputs)

    def branch(
        self, predicate: Tensor, then: BasicBlock, otherwise: BasicBlock
    ) -> tuple[Tensor, ...]:
        captures = _passed_in([then, otherwise], LONGEST_LIST - 1) or [predicate]
        blocks = (then.closed(captures), otherwise.closed(captures))
        return self._control("COND_IF", (predicate, *captures), blocks)

    def loop(
        self, starts: Sequence[Tensor], test: BasicBlock, body: BasicBlock
    ) -> tuple[Tensor, ...]:
        captures = _passed_in([test, body], LONGEST_LIST - len(starts))
        blocks = (test.closed(captures), body.closed(captures, passed_on=captures))
        return self._control("WHILE_LOOP", (*starts, *captures), blocks)[: len(starts)]

    def _control(
        self, name: str, inputs: tuple[Tensor, ...], blocks: tuple[BasicBlock, BasicBlock]
    ) -> tuple[Tensor, ...]:
        outputs = tuple(map(fresh, blocks[1].outputs))
        self._open[-1].append(Operator(name, inputs, outputs, self.origin, blocks=blocks))
        return outputs

    def emit(
        self, name: str, inputs: Sequence[Tensor], dtype: DType, shape: Shape, **attributes: Any
    ) -> Tensor:
        output = Tensor(dtype, shape or (1,))
        if max(len(tensor.shape) for tensor in (*inputs, output)) > LARGEST_RANK:
            raise NotInTosa(f"TOSA has no tensors of more than {LARGEST_RANK} axes")
        self._open[-1].append(Operator(name, tuple(inputs), (output,), self.origin, attributes))
        return output

    def tensor(self, value: Value) -> Tensor:
        encoded = value.encoded
        if encoded and encoded.zero_points is None and encoded.scales.size <= max(value.shape):
            codes = self.emit("CAST", [self.weight(encoded.codes)], FLOAT32, value.shape)
            scales = self.weight(compact(encoded.spread(encoded.scales)))
            return self.emit("MUL", [codes, scales, self.constant(0, INT8)], FLOAT32, value.shape)
        if value.data is None:
            return self.tensors[value]
        if value.size <= _LARGEST_REPETITIVE_CONSTANT:
            return self.weight(value.data)
        return self.tile(self.unrepeated(value.data), value.shape)

    def unrepeated(self, data: Array) -> Tensor:
        """A constant, with each axis along which it only repeats cut to length one."""
        small = compact(data)
        lines = diagonals(small) if small.size > _LARGEST_REPETITIVE_CONSTANT else None
        if lines is None:
            return self.weight(small)
        # Rows that are one element shorter than the tiled diagonals each start one further left.
        (rows, columns), count = small.shape[-2:], prod(small.shape[:-2])
        period = rows + columns
        line = np.roll(np.pad(lines.reshape(count, -1), [(0, 0), (0, 1)]), 1 - rows, 1)
        tiled = self.tile(self.weight(line), (count, rows * period))
        skewed = self.reshape(
            self.slice(tiled, 1, 0, rows * (period - 1)), (count, rows, period - 1)
        )
        return self.reshape(self.slice(skewed, 2, 0, columns), small.shape)

    # ---- Constants ----

    def constant(self, data: Any, dtype: DType | None = None) -> Tensor:
        """A constant in the block that uses it, where TOSA needs its compile-time operands."""
        return self._constant(np.atleast_1d(np.asarray(data, dtype)), False)

    def weight(self, data: Array) -> Tensor:
        return self._constant(np.atleast_1d(data), data.size > 1)

    def _constant(self, data: Array, is_weight: bool) -> Tensor:
        held = data.view(INT64) if data.dtype == INT48 else data
        key = self._equal_arrays.constant(held), data.dtype, is_weight
        return self._constants.setdefault(key, Tensor(data.dtype, data.shape, data, is_weight))

    def _with_data(self, x: Tensor, change: Callable[[Array], Array]) -> Tensor | None:
        return None if x.data is None else self._constant(change(x.data), x.is_weight)

    # ---- Data movement, which is folded on constants ----

    def _move(self, name: str, x: Tensor, shape: Shape, *arguments: Sequence[int]) -> Tensor:
        if shape == x.shape:
            return x
        shapes = (self.constant(argument, INT64) for argument in arguments)
        return self.emit(name, [x, *shapes], x.dtype, shape)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        shape, last = shape or (1,), self._open[-1][-1:]
        if last and last[0].name == "RESHAPE" and last[0].outputs == (x,):
            x = last[0].inputs[0]
        folded = self._with_data(x, lambda data: data.reshape(shape))
        return folded or self._move("RESHAPE", x, shape, shape)

    def transpose(self, x: Tensor, permutation: Shape) -> Tensor:
        shape = tuple(x.shape[axis] for axis in permutation)
        if not reorders(permutation, x.shape):
            return self.reshape(x, shape)
        folded = self._with_data(x, lambda data: data.transpose(permutation))
        return folded or self.emit("TRANSPOSE", [x], x.dtype, shape, perms=permutation)

    def slice(self, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        shape, starts = resized(x.shape, axis, size), resized((0,) * len(x.shape), axis, start)
        folded = self._with_data(x, lambda data: data.take(range(start, start + size), axis))
        return folded or self._move("SLICE", x, shape, starts, shape)

    def tile(self, x: Tensor, shape: Shape) -> Tensor:
        shape = shape or (1,)
        return self._move("TILE", x, shape, [a // b for a, b in zip(shape, x.shape, strict=True)])

    def pad(self, x: Tensor, axis: int, before: int, after: int, value: Any = 0) -> Tensor:
        if not before and not after:
            return x
        widths = [0, 0] * axis + [before, after] + [0, 0] * (len(x.shape) - axis - 1)
        inputs = [x, self.constant(widths, INT64), self.constant(value, x.dtype)]
        shape = resized(x.shape, axis, before + x.shape[axis] + after)
        return self.emit("PAD", inputs, x.dtype, shape)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        while len(parts) > LONGEST_LIST:
            parts = [self.concat(parts[:LONGEST_LIST], axis), *parts[LONGEST_LIST:]]
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.emit("CONCAT", parts, parts[0].dtype, shape, axis=axis)
