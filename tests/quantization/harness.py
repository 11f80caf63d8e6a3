"""What the tests of quantisation share."""

import copy

import torch

from rushlight.capture import capture
from rushlight.frontend.lower import lower
from rushlight.ir.passes.pipeline import optimise


@torch.no_grad()
def eager(module, calls):
    """The results of successive calls on a copy of the module."""
    module = copy.deepcopy(module)
    return [module(*call) for call in calls]


def optimised_method(program):
    """The IR that the back ends get."""
    (method,) = optimise(lower({"forward": capture(program)})).methods
    return method
