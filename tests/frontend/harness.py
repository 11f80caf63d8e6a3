"""Lowers modules, and compares what the IR computes with eager PyTorch."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

import rushlight
from rushlight.capture import capture
from rushlight.frontend.lower import lower
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.verifier import verify_program
from rushlight.runtime.arguments import BoundCall, assemble


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def lowered(source, *args, **kwargs):
    """The verified IR of a module, a function or an exported program."""
    if not isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
        source = Function(source)
    program = lower({"forward": capture(source, args, kwargs)})
    verify_program(program)
    return program


def kinds_in(program):
    return [type(op.kind) for op in program.walk()]


def as_array(item):
    if not isinstance(item, torch.Tensor):
        return np.asarray(item, np.float32 if isinstance(item, float) else None)
    half = item.dtype in (torch.float16, torch.bfloat16)
    return (item.float() if half else item).numpy(force=True).copy()


def leaves_of(structure):
    if structure.kind in ("tensor", "number", "complex", "constant"):
        return [structure]
    return [leaf for child in structure.children for leaf in leaves_of(child)]


def port_leaves(structure, item):
    """The parts of an argument or result that have ports, in order."""
    pairs = zip(leaves_of(structure), pytree.tree_leaves(item), strict=True)
    return [part for leaf, part in pairs if leaf.kind != "constant"]


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    for found, wanted in zip(actual, map(as_array, expected), strict=True):
        np.testing.assert_allclose(as_array(found), wanted, rtol=rtol, atol=atol, strict=True)


def assert_evaluates_like_eager(module, calls, program=None, **tolerances):
    """Compares outputs, mutated inputs and buffers after every call."""
    program = program or lowered(module, *calls[0])
    (method,), eager = program.methods, copy.deepcopy(module)
    states = [state.initial for state in program.states]
    for call in copy.deepcopy(calls):
        arguments = port_leaves(method.signature.arguments, call)
        outputs, inputs, states = evaluate_method(method, [as_array(x) for x in arguments], states)
        with torch.no_grad():
            expected = port_leaves(method.signature.results, eager(*call))
        buffers = dict(eager.named_buffers(remove_duplicate=False))
        names = [state.format.names[0] for state in program.states]
        found = [each for name, each in zip(names, states, strict=True) if name in buffers]
        wanted = [buffers[name] for name in names if name in buffers]
        assert_same([*outputs, *inputs, *found], [*expected, *arguments, *wanted], **tolerances)
    return program


def run_evaluated(module, args):
    """The flat results of one call on the IR evaluator."""
    program = lowered(module, *args)
    (method,) = program.methods
    states = [state.initial for state in program.states]
    call = BoundCall(method.signature, args, {})
    outputs, _, _ = evaluate_method(method, call.inputs, states)
    return pytree.tree_leaves(assemble(method.signature.results, map(np.array, outputs)))


def run_compiled(module, args):
    """The flat results of one call of the compiled C."""
    return pytree.tree_leaves(rushlight.compile(module, tuple(args))(*args))
