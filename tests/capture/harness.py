"""Compares a compiled model with a second build of its source, which cannot always be copied."""

import copy

import torch

import rushlight
from tests.harness import build, close


@torch.no_grad()
def replay(step, calls):
    """The results of successive calls, each with its arguments as it left them."""
    return [copy.deepcopy((step(*args), args)) for args in copy.deepcopy(calls)]


def compiles_like_eager(case, **options):
    """Neither `compile` nor `verify` may move the source on. Gives the model, reset."""
    expected = replay(*build(case))
    module, calls = build(case)
    model = rushlight.compile(module, calls[0], **options)
    rushlight.verify(model, module, calls)
    close(replay(module, calls), expected)
    close(replay(model, calls), expected)
    model.reset()
    return model
