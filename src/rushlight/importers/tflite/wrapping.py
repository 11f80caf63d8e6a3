"""Says with which scales an operator's inputs are dequantised and its outputs quantised.

So each rule is written once, in float, and the compiler makes integer arithmetic of the whole.
"""

from collections.abc import Collection

from rushlight.importers.graph import BadFile
from rushlight.importers.tflite.flatbuffer import OperatorRecord, TensorRecord
from rushlight.importers.tflite.scales import Scale
from rushlight.importers.tflite.table import SCALINGS
from rushlight.ir.types import UINT8

Scales = list[Scale | None]


def scales_of(operator: OperatorRecord) -> tuple[Scales, Scales]:
    """The scales of the inputs and of the outputs, with None for each that stays as it is."""
    kind, inputs, outputs = operator.kind, operator.inputs, operator.outputs
    scaling = SCALINGS[kind]
    if scaling.is_ignored:
        return [None] * len(inputs), [None] * len(outputs)
    if kind in ("QUANTIZE", "DEQUANTIZE"):
        return [x.scale if x else None for x in inputs], [y.scale for y in outputs]
    rescales = scaling.rescales_uint8 and any(y.dtype == UINT8 and y.scale for y in outputs)
    gives_integers = outputs and all(y.dtype.kind != "f" for y in outputs)
    if scaling.is_kept and gives_integers and not rescales:
        return _kept(operator, scaling.indices)
    taken = list(map(_own, inputs))
    given = [y.scale if any(taken) and scaling.biases else _own(y) for y in outputs]
    _check_types(operator, taken, given)
    for place, factors in scaling.biases.items():
        if place < len(inputs) and (bias := inputs[place]) and bias.dtype.kind != "f":
            x, weights = (taken[n] if n < len(taken) else None for n in factors)
            if not x or not weights:
                raise inconsistent(operator, "has an integer bias, and a factor with no scale")
            taken[place] = Scale.symmetric(bias.dtype, x.steps[0] * weights.steps)
    return taken, given


def _own(tensor: TensorRecord | None) -> Scale | None:
    """Arithmetic ignores the scale of a type that is wider than 16 bits."""
    return tensor.scale if tensor and tensor.dtype.itemsize <= 2 else None


def _kept(operator: OperatorRecord, indices: Collection[int]) -> tuple[Scales, Scales]:
    """TensorFlow Lite works on the codes here, so all of them count in the output's scale."""
    scale = _own(operator.outputs[0])
    scale = scale if scale and len(scale.steps) == 1 else None
    taken, given = (
        [scale if scale and x and x.dtype == scale.dtype else None for x in tensors]
        for tensors in (operator.inputs, operator.outputs)
    )
    return [None if place in indices else each for place, each in enumerate(taken)], given


def _check_types(operator: OperatorRecord, taken: Scales, given: Scales) -> None:
    pairs = [(x, scale) for x, scale in zip(operator.inputs, taken, strict=True) if x]
    if any(given) and not all(scale or x.dtype.itemsize > 2 for x, scale in pairs):
        raise inconsistent(operator, "is quantised, and has an input with no scale")
    has_floats = any(x.dtype.kind == "f" for x, _ in pairs)
    gives_floats = any(y.dtype.kind == "f" for y in operator.outputs)
    has_codes = any(scale and x.data is None for x, scale in pairs)
    if (has_floats and any(given)) or (has_codes and gives_floats):
        raise inconsistent(operator, "mixes float and quantised activations")
    if gives_floats and any(scale and scale.dtype == UINT8 for scale in taken):
        raise BadFile(  # early converters wrote int8 codes under this type
            f"cannot be imported: the node `{operator.name}` ({operator.kind}) has float "
            "activations and uint8 weights. Convert the model again, which gives int8 weights."
        )


def inconsistent(operator: OperatorRecord, problem: str) -> BadFile:
    return BadFile(f"is inconsistent: the node `{operator.name}` ({operator.kind}) {problem}.")
