"""What capture says when a model cannot be compiled, and the advice that goes with each cause."""

import re
import traceback
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rushlight.capture.containers import GENERATORS
from rushlight.capture.model_code import is_model_code
from rushlight.errors import Origin, RushlightError, describe, refusal
from rushlight.graph.origins import innermost, parse_frames
from rushlight.graph.quiet import first_line
from rushlight.graph.values import describe_value

_DATA_DEPENDENT = (
    "Python needs the value of a tensor here, and that value depends on data.",
    "Use torch.cond or torch.where for an `if`, and torch.while_loop for a loop. For a size or an "
    "offset, state its range with torch._check.",
)
VARYING_NUMBER = (
    "this shape or text depends on data, and is kept for the next call.",
    "Keep shapes fixed: choose with torch.where in place of a mask.",
)
# Torch has few classes of exception for all of these, and only their words tell them apart.
_KNOWN_FAULTS = {
    "Input-to-input aliasing": (
        "the body of this loop reads two tensors that share memory, which torch does not allow.",
        "Take the views inside the body, or .clone() one of them before the loop.",
    ),
    "Encountered aliasing": (
        "the body of this branch or loop returns one of its inputs, or one tensor twice.",
        "Return a .clone() of it.",
    ),
    "Encountered input mutation": (
        "the body of this loop writes to a tensor from outside it.",
        "Carry the tensor through the loop and return its new value, or use torch.while_loop.",
    ),
    "Data-dependent branching": _DATA_DEPENDENT,
    "cond's output stride": (
        "torch cannot work out the strides of what this branch returns.",
        "Return .flatten() of it from both arms, and .view() the result after torch.cond.",
    ),
    "int too big to convert": (
        "a Python integer outgrows 64 bits here.",
        "Keep a float that each call updates, as in self.scale *= 2.0.",
    ),
}
_DRAW_WITH_TORCH = (
    "Draw with torch.rand or torch.randn and compile with seed=0, or take the numbers as an input."
)
MANY_TESTS = (
    "Python tests the state too many times in one call for each way to be compiled.",
    "Compute in place of testing: wrap a position with `% length`, and choose with min, max or "
    "torch.where.",
)
VALUE_NEEDED = (
    "this needs it at compile time.",
    "Use the counter only in arithmetic, in an `if`, and as the index of a tensor or the start of "
    "a slice of fixed length. To read the rows so far, mask them: torch.arange(size) < counter.",
)


def line_of(error: BaseException) -> Origin:
    """The model's line at which an error was raised."""
    frames = list(traceback.extract_tb(error.__traceback__))
    frames += parse_frames(str(error).partition("from user code:")[2])  # inside a branch or loop
    return innermost(frame for frame in frames if is_model_code(frame.filename))


def export_failure(error: Exception) -> RushlightError:
    """Says what export could not do, at the model's line."""
    if isinstance(error, RushlightError):
        return error
    text, origin = str(error), line_of(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return refusal(origin, *_DATA_DEPENDENT)
    for sign, (problem, fix) in _KNOWN_FAULTS.items():
        if sign in text:
            return refusal(origin, problem, fix)
    if returned := re.search(r"Found <class '(?:[\w.]+\.)?([^']+)'> in output", text):
        return refusal(
            origin,
            f"the results include a {returned[1]}, and compiled code returns only tensors.",
            "Return only the tensors that you need. If this is a cache of transformers, add "
            "use_cache=False to the arguments, or keep a StaticCache in your module as its state.",
        )
    detail = re.search(r"(?s)with fake tensors: .*?: got ([^\n]*)", text)
    detail = detail or re.search(r"Explanation: (.*)", text)
    return refusal(
        origin,
        f"torch.export failed: {detail[1][:400] if detail else first_line(error)[:400]}",
        "Check that the module runs on the example arguments, and uses only tensor operations.",
    )


def never_settles(origin: Origin, path: str, before: Any, after: Any) -> RushlightError:
    """For a value that is still changing, from `before` to `after`, when capture gives up."""
    problem = f"`{path}` changes on every call, and cannot be compiled into state."
    if isinstance(after, torch.Tensor) and isinstance(before, torch.Tensor):
        problem = (
            f"`{path}` grows on every call, from {describe_value(before)} to "
            f"{describe_value(after)}, and compiled state has a fixed size."
        )
        fix = (
            "Use a static cache: allocate it whole with torch.zeros, write each call's rows at a "
            "counter, and mask the rest."
        )
    elif isinstance(after, deque) and after.maxlen:
        problem = f"`{path}` takes {after.maxlen} calls to fill, and each would need its own code."
        fix = f"Start it full: collections.deque([torch.zeros(...)] * {after.maxlen}, maxlen=...)"
    elif isinstance(after, list | tuple | deque | dict | set):
        problem = f"`{path}` grows on every call, and compiled state has a fixed size."
        fix = f"Keep a fixed number: {path} = collections.deque([torch.zeros(...)] * 8, maxlen=8)"
    elif isinstance(after, GENERATORS):
        problem, fix = "this draws a random number outside PyTorch.", _DRAW_WITH_TORCH
    elif isinstance(after, np.ndarray | np.generic):
        fix = "Keep it in a tensor, and compute with torch in place of NumPy."
    else:
        fix = "Keep what the model needs of it in a tensor or a Python number."
    return refusal(origin, problem, fix)


def untraceable_counter(origin: Origin, path: str, reason: str) -> RushlightError:
    problem = f"`{path}` changes from call to call, so it is known only at run time."
    return RushlightError(f"{describe(origin, problem)}\n{reason}")


def packed_sequence(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "a packed sequence changes its batch size from step to step.",
        "Run the layer on each sequence alone: n = lengths[i].item(), then torch._check(n >= 1), "
        "torch._check(n <= x.shape[1]) and layer(x[i : i + 1, :n]).",
    )


def memoised_state(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "calls change what this memoised function returned, where it cannot become state.",
        "Keep that object in an attribute of the module.",
    )


def torchscript(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "the model calls a TorchScript layer, which cannot be exported.",
        "Use the Python module that it came from.",
    )


def own_generator(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "this draws from a generator of its own, whose values compiled code cannot give.",
        "Leave out `generator=` and compile with seed=0, or draw once in __init__.",
    )


def gradient_as_state(origin: Origin) -> RushlightError:
    return refusal(
        origin, "this assigns `.grad`, which cannot be state.", "Keep it in an attribute instead."
    )


def advancing_iterator(origin: Origin, path: str) -> RushlightError:
    return refusal(
        origin,
        f"`{path}` is an iterator, whose position cannot be compiled into state.",
        "Count with an int attribute, as in self.step += 1, and index a tensor with it.",
    )


def changed_argument(origin: Origin, path: str) -> RushlightError:
    return refusal(
        origin,
        f"`{path}` belongs to the caller, and compiled code cannot change a Python container.",
        "Write into the tensor with .copy_(value), or change and return a copy of the container.",
    )


def unreachable_tensor(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "this writes to a tensor that lives in a NumPy array, a memoising cache or another "
        "place where it cannot become state.",
        "Keep the tensor in an attribute of the module.",
    )


def unrepeatable(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "two calls from the same state differ here, so this reads something that changes, such "
        "as a clock, a file or random numbers.",
        "Take that value as an input of the model.",
    )


def reseeded(origin: Origin) -> RushlightError:
    return refusal(
        origin,
        "this draws random numbers after the call has set PyTorch's seed, and compiled code "
        "cannot give PyTorch's own values.",
        "Draw them once in __init__, and keep them in a buffer.",
    )


def shared_memory(origin: Origin, written: str, other: str) -> RushlightError:
    return refusal(
        origin,
        f"`{written}` is written, and shares part of its memory with `{other}`.",
        "Keep one tensor and take the view inside the call, or assign a .clone().",
    )


def depends_on_strides(origin: Origin, path: str) -> RushlightError:
    return refusal(
        origin,
        f"whether this writes to `{path}` or to a copy depends on its strides, which change.",
        f"Assign only contiguous tensors to `{path}`, with .contiguous().",
    )


def changing_results(origin: Origin, first: str, second: str) -> RushlightError:
    return refusal(
        origin,
        f"some calls return {first} and others {second}, and a method has one type of result.",
        "Return the same shapes from every call, with zeros where there is no value yet.",
    )
