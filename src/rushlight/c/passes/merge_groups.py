"""Merges the groups of an integer convolution that each fill only part of a panel of columns.

    %1 = convolution %x, i8[3,8,4] groups=2     ->     %1 = convolution %x, i8[3,16,4]

The new weights are zero between channels of different groups. They take the place of padding.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import INT32
from rushlight.targets import Target


def merge_groups(program: Program, target: Target) -> Program:
    panel = target.int8_microkernels[0].panel
    gains = any(_merged(each, panel) > 1 for each in program.walk())
    return rewrite(program, partial(_rule, panel)) if gains else program


def _merged(operation: Operation, panel: int) -> int:
    """How many groups become one."""
    kind = operation.kind
    if not isinstance(kind, kinds.Convolution) or operation.result.dtype != INT32:
        return 1
    depth, columns = operation.operands[1].shape[-2:]
    if depth == 1 and columns == kind.groups:
        return 1  # a depthwise layer has a microkernel of its own
    fitting = range(1, max(panel * kind.groups // columns, 1) + 1)
    return max(count for count in fitting if not kind.groups % count)


def _rule(panel: int, b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if (count := _merged(operation, panel)) == 1:
        return None
    kind, (x, weights) = operation.kind, operands
    assert isinstance(kind, kinds.Convolution) and weights.data is not None
    columns = weights.shape[-1]
    place = np.arange(columns) // (columns // kind.groups) % count
    blocks = np.concatenate([weights.data * (place == n) for n in range(count)], -2)
    return b.emit(replace(kind, groups=kind.groups // count), x, b.constant(blocks))
