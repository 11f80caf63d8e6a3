"""Marks the convolutions that are faster by Winograd's method, with weights 16/9 as large.

%1 = convolution %x, weights size=3,3     ->     %1 = winograd_convolution %x, weights size=3,3
"""

from dataclasses import dataclass

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite
from rushlight.ir.types import FLOAT32

CHANNEL_STEP = 16
"""The input's channels fill whole vectors on every target."""
_FEWEST_COLUMNS = 16
_FEWEST_PIXELS = 64
"""With fewer, reading the larger weights takes longer than the products that they save."""
_SHORTEST_SIDE = 4


@dataclass(frozen=True)
class WinogradConvolution(kinds.Convolution):
    """A convolution by Winograd's method. It may give NaN where a direct one gives infinity."""


def choose_winograd(program: Program) -> Program:
    return rewrite(program, _rule) if any(map(_gains, program.walk())) else program


def _rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
    if isinstance(kind := operation.kind, kinds.Convolution) and _gains(operation):
        return b.emit(WinogradConvolution(kind.windows), *operands)
    return None


def _gains(operation: Operation) -> bool:
    if not isinstance(kind := operation.kind, kinds.Convolution) or kind.groups > 1:
        return False
    weights = operation.operands[1]
    if not isinstance(weights.kind, kinds.Constant) or weights.dtype != FLOAT32:
        return False
    if [(w.size, w.stride, w.dilation) for w in kind.windows] != [(3, 1, 1)] * 2:
        return False
    if not weights.kind.data.any((-2, -1)).all():  # a masked tap's input must stay out of the sums
        return False
    _, height, width, columns = operation.result.shape
    large = height * width >= _FEWEST_PIXELS and min(height, width) >= _SHORTEST_SIDE
    return large and columns >= _FEWEST_COLUMNS and not weights.shape[-2] % CHANNEL_STEP
