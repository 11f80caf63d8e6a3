"""Translates a region to a TOSA graph, once it is expanded, narrowed and free of guards."""

from collections.abc import Sequence

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.ir.types import FLOAT64
from rushlight.tosa.bounds import Bounds
from rushlight.tosa.graph import BasicBlock, Graph, NotInTosa, Problems, Tensor, fresh
from rushlight.tosa.rules import RULES


def translate(region: Region, problems: Problems) -> BasicBlock:
    """TOSA has no empty tensors, so the block lacks the parameters and results that are empty."""
    return _Translator(region, problems).region(region).closed(())


def non_empty(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.size)


class _Translator(Graph):
    def __init__(self, region: Region, problems: Problems) -> None:
        super().__init__(Bounds(region))
        self.problems = problems

    def region(self, region: Region) -> BasicBlock:
        inputs = {value: fresh(value) for value in non_empty(region.parameters)}
        self.tensors |= inputs

        def body() -> list[Tensor]:
            for operation in region.operations:
                self.origin, results = operation.origin, non_empty(operation.results)
                try:
                    made = self.operation(operation)
                except NotInTosa as problem:
                    self.problems.append((operation.origin, str(problem)))
                    made = [fresh(value) for value in results]
                self.tensors.update(zip(results, made, strict=True))
            return [self.tensor(value) for value in non_empty(region.results)]

        return self.block(list(inputs.values()), body)

    def operation(self, operation: Operation) -> Sequence[Tensor]:
        if any(value.dtype == FLOAT64 for value in (*operation.operands, *operation.results)):
            raise NotInTosa("a Python float that changes needs float64. Keep it in a tensor")
        if not operation.regions:
            return [RULES[type(operation.kind)](self, operation.kind, operation)]
        blocks = [self.region(region) for region in operation.regions]
        operands = [self.tensor(value) for value in non_empty(operation.operands)]
        if isinstance(operation.kind, kinds.If):
            return self.branch(operands[0], *blocks)
        return self.loop(operands, *blocks)
