"""Projects all the inputs of a scan at once before its loop, which reads the weights only once.

while:                                     %1 = mat_mul %sequence, weights
  %2 = gather %sequence, %trip      ->     while:
  %3 = mat_mul %2, weights                   %3 = gather %1, %trip
"""

from collections.abc import Iterator, Sequence

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import Rewriter
from rushlight.ir.simplify import uniform
from rushlight.ir.types import FLOAT32


def hoist_projections(program: Program) -> Program:
    return _Hoister().program(program)


class _Hoister(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.hoisted: dict[Operation, tuple[Value, Value]] = {}
        """For each product in a loop, its results for all trips and the index that picks one."""

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        b = self.b
        if operation in self.hoisted:
            projected, index = self.hoisted[operation]
            return [b.reshape(b.gather(projected, 0, self.value(index)), operation.result.shape)]
        for product, row in _projections(operation):
            assert isinstance(row.kind, kinds.Gather)
            b.origin, weights = product.origin, self.value(product.operands[1])
            sequence = b.move_axis(self.value(row.operands[0]), row.kind.axis, 0)
            rows = b.reshape(sequence, (sequence.shape[0], *product.operands[0].shape))
            self.hoisted[product] = b.matmul(rows, weights), row.operands[1]
        b.origin = operation.origin
        return super().copy(operation, operands)


def _projections(loop: Operation) -> Iterator[tuple[Operation, Value]]:
    """Finds each `row @ weights` in a loop that visits every row of an outer sequence."""
    if not isinstance(loop.kind, kinds.While):
        return
    test, body = loop.regions
    limit = test.results[0]
    trips = uniform(limit.operands[1]) if limit.kind == kinds.Elementwise("less") else None
    for operation in body.operations:
        if operation.kind != kinds.MatMul() or operation.result.dtype != FLOAT32:
            continue
        x, weights = operation.operands
        row = x.operands[0] if isinstance(x.kind, kinds.Reshape) else x
        if isinstance(row.kind, kinds.Gather) and weights.is_constant and weights.rank == 2:
            sequence, index = row.operands
            once_each = index.size == 1 and sequence.shape[row.kind.axis] == trips
            if once_each and sequence in body.captures:
                yield operation, row
