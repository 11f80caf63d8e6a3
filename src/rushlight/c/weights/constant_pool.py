"""The constants of a program, each kept once, in the forms that its kernels read."""

from collections.abc import Hashable
from functools import partial
from math import prod

import numpy as np

from rushlight.c.index.constant_reader import ConstantReader
from rushlight.c.index.expression import ZERO, Expression, Indices, Load, when
from rushlight.c.index.operands import geometry_of
from rushlight.c.weights.grouped_panels import GroupedPanels, prepack_grouped
from rushlight.c.weights.prepacking import Panels, chunks_for, prepack, winograd_weights
from rushlight.ir import kinds
from rushlight.ir.grouped_weights import PANEL, batch_axes, is_grouped, pad_groups, padding_factor
from rushlight.ir.passes.encode_weights import FEWEST_ELEMENTS
from rushlight.ir.program import Program, Value
from rushlight.ir.types import FLOAT32, Array
from rushlight.targets import Target
from rushlight.targets.microkernels import Microkernel, grouped_microkernel, winograd_microkernel


class ConstantPool:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.constants = ConstantReader()
        self._panels: dict[Hashable, Panels] = {}

    @property
    def size(self) -> int:
        """About how many bytes the weights take."""
        distinct = {each.weight.digest: each.weight for each in self._panels.values()}
        return self.constants.size + sum(each.data.nbytes for each in distinct.values())

    def microkernel(self, gemm: Value) -> Microkernel:
        (x, weights, *_), geometry = gemm.operands, geometry_of(gemm)
        if is_grouped(gemm):
            return grouped_microkernel(x.dtype.name, PANEL)
        stored = _stored(weights).dtype if weights.is_constant else weights.dtype
        pixels = prod(geometry.shape[1:3])
        target = self.target
        found = target.microkernel(x.dtype.name, stored.name, geometry.depthwise, pixels)
        if geometry.winograd:
            return winograd_microkernel(found, target.accumulators, target.lanes)
        return found

    def panels(self, gemm: Value) -> Panels:
        """The constant second operand of a GEMM, packed for its microkernel."""
        weights, geometry, microkernel = gemm.operands[1], geometry_of(gemm), self.microkernel(gemm)
        axes = batch_axes(gemm.kind, weights.shape)
        if is_grouped(gemm):
            return self._grouped(weights, axes, geometry.groups)
        batch = prod(weights.shape[:axes])
        groups, chunks = geometry.groups, chunks_for(microkernel, geometry, weights.shape[-2])
        key = weights, batch, groups, microkernel, chunks, geometry.winograd
        if key not in self._panels:
            stored = winograd_weights(_stored(weights)) if geometry.winograd else _stored(weights)
            split = stored.reshape(batch, -1, groups, weights.shape[-1] // groups)
            matrices = split.swapaxes(1, 2).reshape(batch * groups, *split.shape[1::2])
            self._panels[key] = prepack(matrices, microkernel, chunks)
        return self._panels[key]

    def _grouped(self, weights: Value, axes: int, groups: int) -> Panels:
        assert weights.encoded
        if (weights, axes, groups) not in self._panels:
            self._panels[weights, axes, groups] = prepack_grouped(weights.encoded, axes, groups)
        return self._panels[weights, axes, groups]

    def share_tables(self, program: Program) -> None:
        """Lets a look-up read its rows from packed panels, where a GEMM has the same weights.

        A table of 4-bit codes is packed in any case.
        """
        gemms = _with_large_constant(program, kinds.MatMul(), 1)
        for table in _with_large_constant(program, kinds.Gather(0), 0):
            floats = (weights for weights, gemm in gemms.items() if gemm.dtype == FLOAT32)
            tied = next((gemms[each] for each in floats if _is_transpose(each, table)), None)
            panels = self.panels(tied) if tied else None
            if panels and not isinstance(panels, GroupedPanels):
                self.constants.readers[table] = partial(_table_element, panels)
            elif (rows := table.encoded) and (panels or _is_smaller_packed(rows)):
                columns = rows.transposed()
                self._panels[table] = panels = prepack_grouped(pad_groups(columns), 0, 1)
                self.constants.decoders[table] = partial(_decoded, panels, columns.group[0])


def _stored(constant: Value) -> Array:
    """What goes into the blob. The scales of an encoded constant are applied where it is read."""
    array = constant.encoded.codes if constant.encoded else constant.data
    assert array is not None
    return array


def _with_large_constant(program: Program, kind: kinds.Kind, number: int) -> dict[Value, Value]:
    """Each large constant matrix that is that operand of that kind of operation, and the result."""
    operations = (op for m in program.methods for op in m.body.walk() if op.kind == kind)
    found = ((operation.operands[number], operation.result) for operation in operations)
    return {x: y for x, y in found if x.is_constant and x.rank == 2 and x.size >= FEWEST_ELEMENTS}


def _is_transpose(weights: Value, rows: Value) -> bool:
    """The weights may have more rows, which fill up their last block."""
    matrix, table = _stored(weights)[: rows.shape[1]], _stored(rows)
    if (matrix.dtype, matrix.T.shape) != (table.dtype, table.shape):
        return False
    return np.array_equal(matrix.T[0], table[0]) and np.array_equal(matrix.T, table)


def _is_smaller_packed(table: kinds.EncodedConstant) -> bool:
    rows, depth = table.codes.shape
    return table.bits * padding_factor(depth, rows, table.group[1]) < 8


def _decoded(panels: GroupedPanels, group: int, at: Indices) -> Expression:
    """`group` is the length of the table's groups before they were filled up."""
    column, step = at
    return panels.element(ZERO, step // group * panels.group + step % group, column)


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
