"""The passes that need to see a whole program, and so run before it is partitioned."""

from rushlight.ir import kinds
from rushlight.ir.builder import Builder
from rushlight.ir.program import Operation, Program, Value
from rushlight.ir.rewrite import rewrite, run_passes
from rushlight.ir.types import INT8
from rushlight.tosa.bounds import Bounds
from rushlight.tosa.devices import Npu
from rushlight.tosa.patterns import centred
from rushlight.tosa.rounding import correct_roundings


def prepare(program: Program, npu: Npu | None) -> Program:
    """An NPU computes no floats, so it needs no correction of float rounding."""
    return run_passes(
        program, [_drop_proven_guards, _sum_by_convolution, *[correct_roundings] * (not npu)]
    )


def _drop_proven_guards(program: Program) -> Program:
    proven: set[Operation] = set()
    for method in program.methods:
        bounds = Bounds(method.body)
        guards = (each for each in method.body.walk() if isinstance(each.kind, kinds.Guard))
        proven.update(guard for guard in guards if bounds[guard.operands[1]] == (1, 1))
    return rewrite(program, lambda b, each, operands: operands[0] if each in proven else None)


def _sum_by_convolution(program: Program) -> Program:
    """TOSA's average pool rounds before it can be rescaled. A convolution with ones is exact."""

    def rule(b: Builder, operation: Operation, operands: list[Value]) -> Value | None:
        match operation.kind:
            case kinds.Pool("add", windows) if len(windows) <= 2 and (
                found := centred(operands[0])
            ):
                codes, zero_point = found
                ones = b.full((*(w.size for w in windows), 1, codes.shape[-1]), 1, INT8)
                return b.emit(kinds.Convolution(windows, codes.shape[-1], zero_point), codes, ones)
        return None

    return rewrite(program, rule)
