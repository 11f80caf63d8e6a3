"""Holds `integer_only` to its word, on the very IR that the back ends get."""

from torch.export import ExportedProgram

from rushlight.errors import Origin, refusals
from rushlight.frontend.lower import lower
from rushlight.graph.origins import origin_of
from rushlight.ir.passes.pipeline import optimise
from rushlight.ir.program import Operation
from rushlight.quantization.subject import Subject

_FIX = (
    "Compute that part outside the model, or leave integer_only out, so that it stays float. "
    "An NPU can then take the rest with delegate='tosa'."
)


def refuse_floats(program: ExportedProgram, subject: Subject) -> None:
    lowered = optimise(lower({"forward": program}, seed=0))
    floats = list(filter(_uses_floats, lowered.walk()))
    # Conversions take the place of the operator that they follow, which is not at fault.
    computing = [each for each in floats if not _converts(each)] or floats
    problems = [(each.origin, f"`{each.origin.operator}` has no integer form.") for each in computing]
    for node in subject.flow.mutated_inputs:
        if node.meta["val"].is_floating_point():
            problems.append((origin_of(node), f"the input `{node.name}` is written in place."))
    (method,) = lowered.methods
    ports = (*method.signature.inputs, *method.signature.outputs)
    held = [port.name for port in ports if port.type.dtype.kind == "f"]
    held += [state.format.names[0] for state in lowered.states if state.initial.dtype.kind == "f"]
    problems = problems or [(Origin(), f"`{name}` stays float.") for name in held]
    if problems:
        raise refusals(problems, _FIX)


def _uses_floats(operation: Operation) -> bool:
    values = (*operation.operands, *operation.results)
    return not operation.regions and any(value.dtype.kind == "f" for value in values)


def _converts(operation: Operation) -> bool:
    return operation.origin.operator.startswith("quantized_decomposed")
