"""Removes results of branches and carries of loops that nothing needs, or that never change.

%2, %3 = while %0, %1                      %2 = while %0
  body(%i, %v):                     ->       body(%i):
    yield (add %i, %v), %v                     yield (add %i, %1)
"""

from collections.abc import Collection, Sequence

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Program, Region, Value
from rushlight.ir.rewrite import Rewriter, users_in


def prune_regions(program: Program) -> Program:
    return _Pruner(users_in(program).keys()).program(program)


class _Pruner(Rewriter):
    def __init__(self, used: Collection[Value]) -> None:
        super().__init__()
        self.used = used

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if not operation.regions:
            return super().copy(operation, operands)
        first, second = operation.regions
        wanted = {n for n, result in enumerate(operation.results) if result in self.used}
        if isinstance(operation.kind, kinds.If):
            fixed = {n for n in wanted if first.results[n] is second.results[n]}
            defaults = [
                self.value(value) if n in fixed else self.b.full(value.shape, 0, value.dtype)
                for n, value in enumerate(first.results)
            ]
        else:
            wanted |= _parameters_behind(first, first.results)
            while more := _parameters_behind(second, [second.results[n] for n in wanted]) - wanted:
                wanted |= more
            fixed = {n for n in wanted if second.results[n] is second.parameters[n]}
            defaults = operands
        kept = [n for n in sorted(wanted - fixed) if defaults[n].size]

        def unpack(values: Sequence[Value]) -> list[Value]:
            carried = dict(zip(kept, values, strict=True))
            return [carried.get(n, default) for n, default in enumerate(defaults)]

        return self.control_flow(operation, operands, lambda each: [each[n] for n in kept], unpack)


def _parameters_behind(region: Region, values: Sequence[Value]) -> set[int]:
    """The numbers of the parameters that these values, or the region's checks and effects, need."""
    needed = set(values)
    for operation in reversed(region.operations):
        if operation.must_run or not needed.isdisjoint(operation.results):
            needed.update(operation.uses)
    return {number for number, parameter in enumerate(region.parameters) if parameter in needed}
