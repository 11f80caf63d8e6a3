"""Removes results of branches and carries of loops that nothing needs, or that never change.

%2, %3 = while %0, %1                      %2 = while %0
  body(%i, %v):                     ->       body(%i):
    yield (add %i, %v), %v                     yield (add %i, %1)
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Region, Value
from rushlight.ir.rewrite import Rewriter, users_in


def prune_regions(program: Program) -> Program:
    b, used = Builder(), users_in(program).keys()
    return replace(program, methods=tuple(_Pruner(b, used).method(m) for m in program.methods))


class _Pruner(Rewriter):
    def __init__(self, b: Builder, used: Collection[Value]) -> None:
        super().__init__(b)
        self.used = used

    def copy(self, operation: Operation, operands: list[Value]) -> Sequence[Value]:
        if not operation.regions:
            return super().copy(operation, operands)
        wanted = {n for n, result in enumerate(operation.results) if result in self.used}
        if isinstance(operation.kind, kinds.If):
            return self.branch(operation, operands[0], wanted)
        return self.loop(operation, operands, wanted)

    def branch(self, operation: Operation, predicate: Value, wanted: set[int]) -> list[Value]:
        then, otherwise = operation.regions
        results = [self.b.full(value.shape, 0, value.dtype) for value in operation.results]
        kept = []
        for number in sorted(wanted):
            if then.results[number] is otherwise.results[number]:
                results[number] = self.value(then.results[number])
            elif results[number].size:
                kept.append(number)
        made = self.b.branch(
            predicate,
            lambda: _picked(self.inline(then, ()), kept),
            lambda: _picked(self.inline(otherwise, ()), kept),
        )
        return _placed(results, kept, made)

    def loop(self, operation: Operation, starts: list[Value], wanted: set[int]) -> list[Value]:
        test, body = operation.regions
        needed = wanted | _parameters_behind(test, test.results)
        while not (more := _parameters_behind(body, _picked(body.results, list(needed)))) <= needed:
            needed |= more
        kept = [n for n in sorted(needed) if body.results[n] is not body.parameters[n]]
        kept = [number for number in kept if starts[number].size]
        made = self.b.loop(
            _picked(starts, kept),
            lambda *carries: self.inline(test, _placed(starts, kept, carries))[0],
            lambda *carries: _picked(self.inline(body, _placed(starts, kept, carries)), kept),
        )
        return _placed(starts, kept, made)


def _parameters_behind(region: Region, values: Sequence[Value]) -> set[int]:
    """The numbers of the parameters on which these values, or the region's effects, depend."""
    needed = set(values)
    for operation in reversed(region.operations):
        if operation.must_run or not needed.isdisjoint(operation.results):
            needed.update(operation.uses)
    return {number for number, parameter in enumerate(region.parameters) if parameter in needed}


def _picked(values: Sequence[Value], numbers: list[int]) -> list[Value]:
    return [values[number] for number in numbers]


def _placed(defaults: Sequence[Value], numbers: list[int], values: Sequence[Value]) -> list[Value]:
    chosen = dict(zip(numbers, values, strict=True))
    return [chosen.get(number, default) for number, default in enumerate(defaults)]
