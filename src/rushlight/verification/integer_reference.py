"""Checks a quantised model bit for bit, against the same integer arithmetic in NumPy.

Each call starts from the compiled model's own state, so no difference carries over to the next.
"""

from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from rushlight.frontend.lower import lower
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_region
from rushlight.ir.passes.lower_quantized import ARITHMETIC_VERSION
from rushlight.ir.passes.narrow_carries import is_quantized
from rushlight.ir.passes.pipeline import optimise
from rushlight.ir.program import Method, Program, Value
from rushlight.ir.traits import Trait, has_trait
from rushlight.ir.types import Array
from rushlight.runtime.arguments import BoundCall
from rushlight.runtime.model import Model
from rushlight.tolerances import distances, peak

_FLOAT_NOISE = 2.0**-20
"""How far two correct float computations usually differ, as a share of the largest value."""
_FLOAT_TOLERANCE = 1e-3
_EXACT = [kinds.Elementwise(name) for name in ("multiply", "rint", "maximum", "minimum")]


def integer_program(model: Model, programs: Mapping[str, ExportedProgram]) -> Program | None:
    """What the model must compute, or None if it is not that of these quantised programs."""
    manifest = model.manifest
    if manifest.integer_arithmetic != ARITHMETIC_VERSION or manifest.weight_dtype != "float32":
        return None
    if programs.keys() != model.methods.keys() or not is_quantized(lowered := lower(programs)):
        return None
    program = optimise(lowered)
    same_ports = all(m.signature == model.methods[m.name].signature for m in program.methods)
    names = {name for state in program.states for name in state.format.names}
    return program if same_ports and names == model.state_dict().keys() else None


def first_difference(
    model: Model, program: Program, calls: Sequence[tuple[str, tuple[Any, ...]]]
) -> tuple[tuple[int, str] | None, bool]:
    """The number of the call and what differs in it, and whether most calls agree.

    Where a model rounds what it computed in float, a number near a tie may go either way. So a call
    with such a tie proves nothing, and a difference in the others counts only if most have one.
    """
    model, found, judged, agreeing = model.clone(), [], 0, 0
    model.reset()
    methods = {method.name: method for method in program.methods}
    inexact = _inexact_values(program)
    for number, (name, args) in enumerate(calls):
        ties = _TieFinder(inexact)
        problem = next(_differences(model, program, methods[name], args, ties), None)
        if problem and not inexact:
            return (number, problem), False
        judged, agreeing = judged + (not ties.found), agreeing + (not problem)
        found += [(number, problem)] if problem and not ties.found else []
    return found[0] if len(found) > max(judged / 2, 1) else None, agreeing > len(calls) / 2


def _inexact_values(program: Program) -> set[Value]:
    """Those that follow from float arithmetic, in whose last bits two targets may differ."""
    found: set[Value] = set()
    for operation in program.walk():
        kind, floats = operation.kind, any(t.dtype.kind == "f" for t in operation.types)
        moves = has_trait(kind, Trait.VIEW | Trait.GATHER | Trait.JOIN | Trait.UPDATE)
        is_whole = operation.operands[:1] and operation.operands[0].kind == _EXACT[1]
        is_exact = moves or is_whole or kind in _EXACT or isinstance(kind, kinds.Cast)
        if floats and (not is_exact or found.intersection(operation.operands)):
            found.update(operation.results)
            found.update(value for region in operation.regions for value in region.parameters)
    return found


class _TieFinder(UserDict[Value, Array]):
    """Receives each value as it is computed, and notes an inexact one that is rounded at a tie."""

    def __init__(self, inexact: set[Value]) -> None:
        super().__init__()
        self.inexact, self.found = inexact, False

    def __setitem__(self, value: Value, array: Array) -> None:
        self.data[value] = array
        if value.kind == kinds.Elementwise("rint") and value.operands[0] in self.inexact:
            steps = self.data[value.operands[0]]
            self.found |= bool((np.abs(steps - array) > 0.5 - _FLOAT_NOISE * peak(steps)).any())


def _differences(
    model: Model, program: Program, method: Method, args: tuple[Any, ...], ties: _TieFinder
) -> Iterator[str]:
    before, signature = model.state_dict(), method.signature
    given = BoundCall(signature, args, {}).arrays[: len(method.inputs)]
    inputs = [
        np.resize(array, value.shape) for array, value in zip(given, method.inputs, strict=True)
    ]
    states = [each.format.to_stored(before[each.format.names[0]]) for each in program.states]
    with np.errstate(all="ignore"):
        results = evaluate_region(method.body, [*inputs, *states], ties)
    (call,) = model.methods[method.name].run_flat([args])
    tensors = (n for n, port in enumerate(signature.outputs) if not port.bounds)
    pairs = [
        (signature.outputs[n].name, n, actual, results[n].reshape(-1)[: actual.size])
        for n, actual in zip(tensors, call.outputs, strict=True)
    ]
    after = model.state_dict()
    for n, state in enumerate(program.states, len(results) - len(states)):
        name = state.format.names[0]
        pairs.append((f"state {name}", n, state.format.to_stored(after[name]), results[n]))
    for label, number, actual, expected in pairs:
        is_inexact = method.body.results[number] in ties.inexact
        allowed = _FLOAT_TOLERANCE * peak(expected) * is_inexact
        if (wrong := distances(actual.reshape(-1), expected.reshape(-1)) > allowed).any():
            at = int(wrong.argmax())
            yield (
                f"{label} differs from the integer reference in {wrong.sum()} of {wrong.size} "
                f"elements. Element {at} is {actual.flat[at]!s}, not {expected.flat[at]!s}."
            )
