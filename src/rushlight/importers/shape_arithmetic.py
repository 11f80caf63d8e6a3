"""What stands in for a rule when its inputs are sizes that vary, so that they stay sizes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rushlight.graph.torch_internals import outside_the_trace
from rushlight.importers.values import Sizes, Value, array_of, constant, sizes


def by_element(function: Callable[..., Any]) -> Callable[..., Value | None]:
    """Arithmetic on shapes, one size at a time. It gives up on what is not known to be whole."""

    def apply(*inputs: Value, **_: Any) -> Value | None:
        arrays = [array_of(each, "sizes") for each in inputs]
        if any(array.dtype.kind == "f" for array in arrays):
            return None
        spread = np.broadcast_arrays(*(array.astype(object) for array in arrays))
        made = [function(*each) for each in zip(*(array.flat for array in spread), strict=True)]
        if any(each is None for each in made):
            return None
        if made and all(isinstance(each, bool) for each in made):
            return constant(np.reshape(made, spread[0].shape))
        return sizes(made, spread[0].shape, inputs[-1].dtype)

    return apply


def decided(comparison: Callable[[Any, Any], Any]) -> Callable[..., Value | None]:
    """A comparison of sizes, if it comes out the same for all of them."""

    def compare(first: Any, second: Any) -> bool | None:
        answer = comparison(first, second)
        is_false = statically_known_true(torch.sym_not(answer))
        return True if statically_known_true(answer) else False if is_false else None

    return by_element(compare)


def truncated(dividend: Any, divisor: Any) -> Any:
    is_plain = statically_known_true(dividend >= 0) and statically_known_true(divisor > 0)
    return operator.floordiv(dividend, divisor) if is_plain else None


def rearranging(function: Callable[..., Any], count: int | None) -> Callable[..., Any]:
    """Makes a rule that rearranges its first `count` inputs, or all of them, work on `Sizes`.

    The rule runs on the indices of the elements, which shows where each size goes.
    """

    def on_sizes(*inputs: Any, **attributes: Any) -> Any:
        moved, elements, places = inputs[:count], list[Any](), []
        if any(isinstance(each, Sizes) for each in inputs[len(moved) :]):
            return None
        for array in (array_of(each, "sizes") for each in moved):
            places.append(constant(len(elements) + np.arange(array.size).reshape(array.shape)))
            elements += array.reshape(-1).tolist()
        with outside_the_trace():
            made = function(*places, *inputs[len(moved) :], **attributes)
            chosen = [x.numpy() for x in (made if isinstance(made, tuple) else [made])]
        return [
            sizes((elements[n] for n in each.flat), each.shape, moved[0].dtype) for each in chosen
        ]

    return on_sizes
