"""Compares compiled models with eager PyTorch, and hand-built IR with the evaluator."""

import copy

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import rushlight
from rushlight.c.backend import Options, compile_to_c
from rushlight.ir.builder import Builder
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.interface import Port, Signature, Structure
from rushlight.ir.program import Method, Program, State
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import FLOAT32, TensorType
from rushlight.ir.verifier import verify_program
from rushlight.runtime.loading import start
from rushlight.runtime.selection import host_target
from rushlight.runtime.wasm.linking import with_module
from rushlight.targets import TARGETS


def build(case):
    """The module and calls of one case of a corpus."""
    torch.manual_seed(0)
    module, calls = case()
    return module.eval() if isinstance(module, torch.nn.Module) else module, calls


def close(actual, expected, rtol=1e-4, atol=1e-5):
    actual, expected = ([x for x in tree_leaves(t) if x is not None] for t in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@torch.no_grad()
def follows(model, module, calls, **tolerances):
    """After every call, outputs, inputs and buffers agree with a copy of the module."""
    reference = copy.deepcopy(module)
    initial = {name: value.clone() for name, value in reference.named_buffers()}
    for args in calls:
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        close(model(*mine), reference(*theirs), **tolerances)
        close(mine, theirs, **tolerances)
        state = model.state_dict()
        for name, value in reference.named_buffers():
            close(torch.as_tensor(state.get(name, initial.get(name))), value, **tolerances)


def agrees(module, calls, **options):
    """Compiles the module, follows it through the calls twice, and returns the reset model."""
    model = rushlight.compile(module.eval(), copy.deepcopy(calls[0]), **options)
    for _ in range(2):
        follows(model, module, calls)
        model.reset()
    return model


def floats(*shape):
    return TensorType(FLOAT32, shape)


def single_method(types, body, states=()):
    """A program from `body(b, *inputs, *states)`, which gives the outputs, then the next states."""
    b = Builder()
    held = tuple(
        State(StateFormat((f"s{n}",), tuple(range(initial.ndim))), initial)
        for n, initial in enumerate(states)
    )

    def fill(*parameters):
        results = body(b, *parameters)
        results = list(results) if isinstance(results, tuple | list) else [results]
        split = len(results) - len(held)
        return [*results[:split], *parameters[: len(types)], *results[split:]]

    region = b.region([*types, *(state.type for state in held)], fill)
    given = [value.type for value in region.results[: len(region.results) - len(region.parameters)]]
    inputs, outputs = (
        tuple(Port(f"{stem}{n}", t.dtype.name, t.shape) for n, t in enumerate(each))
        for stem, each in (("x", types), ("y", given))
    )
    leaf, names = Structure("tensor"), tuple(port.name for port in inputs)
    arguments = Structure("dict", (leaf,) * len(inputs), names)
    results = Structure("tuple", (leaf,) * len(outputs))
    program = Program(
        held, (Method(Signature("forward", inputs, outputs, arguments, results), region),)
    )
    verify_program(program)
    return program


def compile_program(program, target="host"):
    chosen = host_target() if target == "host" else TARGETS[target]
    bundle = compile_to_c(program, Options("model", chosen))
    return start(with_module(bundle, chosen) if chosen.is_webassembly else bundle)


def same_arrays(actual, expected, rtol=1e-4, atol=1e-5):
    for mine, theirs in zip(actual, expected, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(mine, theirs)


def agrees_with_evaluator(program, calls, target="host", **tolerances):
    """Integers must be equal and floats close, in outputs and state. Returns the model."""
    model = compile_program(program, target)
    states = [state.initial for state in program.states]
    for call, outputs in zip(calls, model.run(calls), strict=True):
        expected, _, states = evaluate_method(program.methods[0], call, states)
        same_arrays(map(np.asarray, outputs), expected, **tolerances)
    same_arrays(model.state_dict().values(), states, **tolerances)
    return model


def relative_error(actual, expected):
    """In the L2 norm, over all the tensors of both."""
    mine, theirs = (
        torch.cat([x.detach().flatten() for x in tree_leaves(t)]) for t in (actual, expected)
    )
    return float((mine - theirs).norm() / theirs.norm())
