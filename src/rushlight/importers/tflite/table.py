"""The table of TensorFlow Lite's rules, and what every one of them does besides its own work."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import torch

from rushlight.graph.torch_internals import outside_the_trace
from rushlight.importers.rules import Function, Rules
from rushlight.importers.shape_arithmetic import rearranging
from rushlight.importers.values import Refused, Sizes, Tensor, Value, is_constant, torch_type
from rushlight.ir.types import DType

RULES = Rules()


@dataclass(frozen=True)
class Scaling:
    """How an operator treats quantised tensors. By default, each counts in its own scale."""

    is_kept: bool = False
    """Whether the inputs are read in the output's scale, so that their codes pass unchanged."""
    rescales_uint8: bool = False
    """Whether uint8 tensors are an exception to `is_kept`."""
    indices: Collection[int] = ()
    """The inputs that hold indices, which are never codes even if they have the same type."""
    is_ignored: bool = False
    """Whether the rule takes and gives codes as plain integers."""
    biases: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    """For each input that is a bias, the two inputs whose product it is added to."""


OWN_SCALES, SAME_SCALE, NO_SCALES = Scaling(), Scaling(is_kept=True), Scaling(is_ignored=True)
SCALINGS: dict[str, Scaling] = {}
"""What each operator's rule declares."""


NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
"""The schema's `ActivationFunctionType`."""
CLAMPS: dict[int, Callable[[Tensor], Tensor]] = {
    NONE: lambda x: x,
    RELU: torch.relu,
    RELU_N1_TO_1: lambda x: x.clamp(-1, 1),
    RELU6: lambda x: x.clamp(0, 6),
}
_ACTIVATION = "fused_activation_function"
_REDUNDANT = {
    *("depth_multiplier", "in_data_type", "out_data_type", "out_type", "output_type"),
    *("num", "num_splits", "values_count"),
    *("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"),
}
"""Options that repeat what the tensors say, or that choose how a runtime rounds."""


def rule(
    *operators: str,
    scaling: Scaling = OWN_SCALES,
    on_sizes: Callable[..., Any] | None = None,
    **settings: Any,
) -> Callable[[Function], Function]:
    """A rule's keywords are the operator's options, with the schema's defaults.

    It may also name `types`, those of its outputs, and `scales`, those of its inputs.
    """

    def register(function: Function) -> Function:
        SCALINGS.update(dict.fromkeys(operators, scaling))
        on_sizes_too = on_sizes and _completed(on_sizes, function)
        RULES(*operators, on_sizes=on_sizes_too, **settings)(_completed(function, function))
        return function

    return register


def moving(
    *operators: str, count: int | None = 1, scaling: Scaling = SAME_SCALE, **settings: Any
) -> Callable[[Function], Function]:
    """As `rule`, for an operator that only rearranges its first `count` inputs, or all of them."""
    return lambda function: rule(
        *operators, scaling=scaling, on_sizes=rearranging(function, count), **settings
    )(function)


def _completed(compute: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Checks a node against the rule's function, and applies its fused activation.

    An option that the function does not name is refused, so none is ever ignored.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def completed(*inputs: Any, types: Sequence[DType], **given: Any) -> list[Value] | None:
        options = {key: value for key, value in given.items() if key not in _REDUNDANT}
        activation = NONE if _ACTIVATION in signature.parameters else options.pop(_ACTIVATION, NONE)
        if unknown := options.keys() - signature.parameters.keys():
            raise Refused(f"has the option {min(unknown)}, which is not supported")
        if "types" in signature.parameters:
            options["types"] = types
        try:
            signature.bind(*inputs, **options)
        except TypeError:
            raise Refused(f"cannot take {len(inputs)} inputs") from None
        if (made := compute(*inputs, **options)) is None:
            return None
        results = [made] if isinstance(made, Tensor | Sizes) else list(made)
        if len(results) != len(types):
            raise Refused(f"gives {len(results)} outputs, and the file expects {len(types)}")
        pairs = zip(results, map(torch_type, types), strict=True)
        return [_finished(y, dtype, activation) for y, dtype in pairs]

    return completed


def _finished(y: Value, dtype: torch.dtype, activation: int) -> Value:
    """PyTorch counts and indexes in int64, where the file may have int32."""
    if y.dtype != dtype and (y.dtype, dtype) != (torch.int64, torch.int32):
        raise Refused(f"gives {y.dtype}, and the file expects {dtype}")
    if isinstance(y, Sizes):
        y = replace(y, dtype=dtype)
        return activated(y.as_tensor(), activation) if activation else y
    with outside_the_trace() if is_constant(y) else nullcontext():
        return activated(y if y.dtype == dtype else y.to(dtype), activation)


def activated(y: Tensor, activation: int) -> Tensor:
    if activation not in CLAMPS:
        raise Refused(f"has the fused activation {activation}, which is not supported")
    return CLAMPS[activation](y)


def alike(*operands: Tensor) -> tuple[Tensor, ...]:
    """PyTorch would promote operands of different types, where TensorFlow Lite rejects them."""
    if len({each.dtype for each in operands}) > 1:
        raise Refused("has inputs of different types")
    return operands
