"""The constants of a program, each kept once, in the forms that its kernels read."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rushlight.c.index.expression import ZERO, Expression, Load, when
from rushlight.c.index.indexer import Constants, Indices
from rushlight.c.index.operands import Geometry
from rushlight.c.weights.int8_prepacking import ChannelGroups, Chunks, pack_codes
from rushlight.c.weights.prepacking import Panels, pack
from rushlight.ir import kinds
from rushlight.ir.passes.encode_weights import FEWEST_ELEMENTS
from rushlight.ir.program import Program, Value
from rushlight.ir.types import FLOAT32, Array, Shape
from rushlight.targets import Target


class Library:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.constants = Constants()
        self._panels: dict[tuple[Value, Shape], Panels] = {}
        self._codes: dict[tuple[Value, Geometry], Chunks | ChannelGroups] = {}

    @property
    def size(self) -> int:
        """About how many bytes the weights take."""
        packed = [p.weight for p in self._panels.values()] + [
            c.weight for c in self._codes.values()
        ]
        return self.constants.size + sum(each.data.nbytes for each in packed)

    def panels(self, weights: Value, batch: int, groups: int) -> Panels:
        key = weights, (batch, groups)
        if key not in self._panels:
            self._panels[key] = pack(_matrices(weights, batch, groups), self.target)
        return self._panels[key]

    def codes(self, weights: Value, batch: int, geometry: Geometry) -> Chunks | ChannelGroups:
        key = weights, geometry
        if key not in self._codes:
            matrices = _matrices(weights, batch, geometry.groups)
            self._codes[key] = pack_codes(matrices, geometry, self.target.integers)
        return self._codes[key]

    def share_tables(self, program: Program) -> None:
        """Lets a look-up read its rows from packed panels, where a product has the same weights."""
        matrices = list(_constant_operands(program, kinds.MatMul(), 1))
        for table in _constant_operands(program, kinds.Gather(0), 0):
            if tied := next((m for m in matrices if _is_transpose(m, table)), None):
                self.constants.readers[table] = partial(_table_element, self.panels(tied, 1, 1))


def _stored(constant: Value) -> Array:
    """What goes into the blob. The scales of an encoded constant are applied where it is read."""
    array = constant.encoded.codes if constant.encoded else constant.data
    assert array is not None
    return array


def _matrices(weights: Value, batch: int, groups: int) -> Array:
    """One for each batch or for each group, as `[count, depth, columns]`."""
    split = _stored(weights).reshape(batch, -1, groups, weights.shape[-1] // groups)
    return split.swapaxes(1, 2).reshape(batch * groups, *split.shape[1::2])


def _constant_operands(program: Program, kind: kinds.Kind, number: int) -> Iterator[Value]:
    """The large matrices that are one operand of one kind of operation, integer products aside."""
    operations = (op for m in program.methods for op in m.body.walk() if op.kind == kind)
    found = (op.operands[number] for op in operations if not number or op.result.dtype == FLOAT32)
    for value in dict.fromkeys(found):
        if value.is_constant and value.rank == 2 and value.size >= FEWEST_ELEMENTS:
            yield value


def _is_transpose(weights: Value, rows: Value) -> bool:
    matrix, table = _stored(weights), _stored(rows)
    if (matrix.dtype, matrix.T.shape) != (table.dtype, table.shape):
        return False
    return np.array_equal(matrix.T[0], table[0]) and np.array_equal(matrix.T, table)


def _table_element(panels: Panels, at: Indices) -> Expression:
    (column, step), stored = at, panels.weight.data.dtype
    whole = panels.columns - panels.columns % panels.width

    def in_whole_panel() -> Expression:
        start = panels.start(ZERO, column // panels.width * panels.width)
        return Load(stored, panels.weight, start + step * panels.width + column % panels.width)

    def in_last_panel() -> Expression:
        start = panels.start(ZERO, ZERO + whole) + step * (panels.columns - whole)
        return Load(stored, panels.weight, start + column - whole)

    ragged = whole < panels.columns
    return when(column - whole, in_whole_panel, in_last_panel) if ragged else in_whole_panel()
