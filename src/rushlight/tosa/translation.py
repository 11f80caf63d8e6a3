"""From a region that is expanded, narrowed and free of guards to a TOSA graph."""

from collections.abc import Sequence

from rushlight.ir import kinds
from rushlight.ir.program import Operation, Region, Value
from rushlight.tosa.bounds import Bounds
from rushlight.tosa.graph import Block, Graph, Problems, Tensor, Unsupported, fresh
from rushlight.tosa.rules import RULES


def translate(region: Region, problems: Problems) -> Block:
    """TOSA has no empty tensors, so the block lacks the parameters and results that are empty."""
    return _Translator(region, problems).region(region).closed(())


def _filled(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.size]


class _Translator(Graph):
    def __init__(self, region: Region, problems: Problems) -> None:
        super().__init__(Bounds(region))
        self.problems = problems

    def region(self, region: Region) -> Block:
        inputs = {value: fresh(value) for value in _filled(region.parameters)}
        self.tensors |= inputs

        def body() -> list[Tensor]:
            for operation in region.operations:
                self.origin, results = operation.origin, _filled(operation.results)
                try:
                    made = self.operation(operation)
                except Unsupported as problem:
                    self.problems.append((operation.origin, str(problem)))
                    made = [fresh(value) for value in results]
                self.tensors.update(zip(results, made, strict=True))
            return [self.tensor(value) for value in _filled(region.results)]

        return self.block(list(inputs.values()), body)

    def operation(self, operation: Operation) -> Sequence[Tensor]:
        if not operation.regions:
            return [RULES[type(operation.kind)](self, operation.kind, operation)]
        blocks = [self.region(region) for region in operation.regions]
        operands = [self.tensor(value) for value in _filled(operation.operands)]
        if isinstance(operation.kind, kinds.If):
            return self.branch(operands[0], *blocks)
        return self.loop(operands, *blocks)
