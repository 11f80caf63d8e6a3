"""What a device must offer to run a graph: TOSA 1.0's profiles, extensions and level."""

from collections.abc import Iterator

from rushlight.errors import Origin
from rushlight.ir.types import BOOL, FLOAT32, INT16, INT32, TensorType
from rushlight.tosa.graph import INT48, LONGEST_LIST, BasicBlock, Operator

_EITHER_PROFILE = {"IDENTITY", "COND_IF", "WHILE_LOOP", "LOGICAL_LEFT_SHIFT"}
_EITHER_PROFILE_IN_INT32 = {"ADD", "SUB", "MUL", "INTDIV"}
_EXTENDED_FOR_INT16 = {"ARGMAX", "CLAMP", "MAX_POOL2D", "TABLE"}
_WIDEST_WINDOW = 8192
_DEEPEST_NESTING = 6
_LARGEST_TENSOR_BYTES = 2**31 - 1


def profiles_of(main: BasicBlock) -> tuple[str, ...]:
    needed = {profile for operator in main.walk() if (profile := _profile(operator))}
    if any(tensor.dtype == FLOAT32 for tensor in (*main.inputs, *main.outputs)):
        needed.add("PRO-FP")
    return tuple(sorted(needed)) or ("PRO-INT",)


def _profile(operator: Operator) -> str | None:
    dtypes = {tensor.dtype for tensor in (*operator.inputs, *operator.outputs)}
    if FLOAT32 in dtypes:
        return "PRO-FP"
    operand, result = operator.inputs[0].dtype, operator.outputs[0].dtype
    in_int32 = operator.name in _EITHER_PROFILE_IN_INT32 and operand == INT32
    if operator.name in _EITHER_PROFILE or in_int32 or operand == result == BOOL:
        return None
    return "PRO-INT"


def extensions_of(main: BasicBlock) -> tuple[str, ...]:
    return tuple(sorted({name for operator in main.walk() for name in _extensions(operator)}))


def _extensions(operator: Operator) -> Iterator[str]:
    if operator.blocks:
        yield "EXT-CONTROLFLOW"
    if operator.attributes.get("rounding_mode") == "DOUBLE_ROUND":
        yield "EXT-DOUBLEROUND"
    sums_in_int48 = any(each.dtype == INT48 for each in (*operator.inputs, *operator.outputs))
    if sums_in_int48 or (
        operator.name in _EXTENDED_FOR_INT16 and operator.inputs[0].dtype == INT16
    ):
        yield "EXT-INT16"


def beyond_level_8k(block: BasicBlock, depth: int = 0) -> Iterator[tuple[Origin, str]]:
    """Each limit of the level that the graph passes, with the place in the model that does."""
    for operator in block.operators:
        for limit, most, figure in _figures(operator, depth):
            if figure > most:
                yield operator.origin, f"{limit} is {most:,}, and {operator.name} has {figure:,}"
        for inner in operator.blocks:
            yield from beyond_level_8k(inner, depth + 1)


def _figures(operator: Operator, depth: int) -> Iterator[tuple[str, int, int]]:
    attributes, tensors = operator.attributes, (*operator.inputs, *operator.outputs)
    kernel = attributes.get("kernel", ())
    if "dilation" in attributes:
        sizes = operator.inputs[1].shape[operator.name == "CONV2D" :]
        kernel = [step * size for step, size in zip(attributes["dilation"], sizes, strict=False)]
    yield "MAX_KERNEL", _WIDEST_WINDOW, max([0, *kernel, *attributes.get("pad", ())])
    yield "MAX_STRIDE", _WIDEST_WINDOW, max(attributes.get("stride", [0]))
    listed = len(operator.inputs) - (operator.name == "COND_IF"), len(operator.outputs)
    yield "MAX_TENSOR_LIST_SIZE", LONGEST_LIST, max(listed)
    yield "MAX_NESTING", _DEEPEST_NESTING, depth + 1 if operator.blocks else 0
    largest = max(TensorType(each.dtype, each.shape).nbytes for each in tensors)
    yield "the size that MAX_LOG2_SIZE allows", _LARGEST_TENSOR_BYTES, largest
