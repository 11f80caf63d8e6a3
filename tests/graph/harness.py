"""Builds small programs, and compares them with eager PyTorch over successive calls."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rushlight.graph.operators import modules_in, name_of
from tests.corpus.cases import Stateful


def module_of(forward, **members):
    """A module with `forward(self, ...)`, whose keyword arguments become buffers or submodules."""
    return type("Model", (Stateful,), {"forward": forward})(**members).eval()


def build(case):
    torch.manual_seed(0)
    module, calls = case()
    return module.eval(), calls


def export(module, args, **options):
    """As users do it, with autograd on."""
    return torch.export.export(copy.deepcopy(module), copy.deepcopy(args), **options)


def export_case(name, module, args):
    """With autograd on, export itself refuses a branch or loop that writes or returns an input."""
    with torch.set_grad_enabled(not name.startswith(("cond_mut", "cond_returns_op", "while_mut"))):
        return export(module, args)


def to_edge(program, **options):
    exir = pytest.importorskip("executorch.exir")

    return exir.to_edge(
        program, compile_config=exir.EdgeCompileConfig(**options)
    ).exported_program()


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def operators(program):
    """The name of each operator called, regions included, without its namespace."""
    nodes = (node for module in modules_in(program.graph_module) for node in module.graph.nodes)
    return [name_of(node).partition("::")[2] for node in nodes if name_of(node)]


def node_of(program, name):
    return next(node for node in program.graph.nodes if name_of(node).endswith(f"::{name}"))


def agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@torch.no_grad()
def assert_matches(program, module, calls):
    """The program is valid, and agrees on outputs, inputs and state. Neither one is changed."""
    program.validate()
    stored = {**program.state_dict, **program.constants}
    initial = {name: tensor.clone() for name, tensor in stored.items()}
    running, reference = program.module(), copy.deepcopy(module)
    for args in calls:
        mine, theirs = copy.deepcopy(args), copy.deepcopy(args)
        agree(tree_leaves(running(*mine)), tree_leaves(reference(*theirs)))
        agree(mine, theirs)
        for name, value in reference.named_buffers(remove_duplicate=False):
            agree(running.get_buffer(name), value)
    for name, tensor in stored.items():
        if name not in program.graph_signature.buffers:
            agree(tensor, initial[name])
        if not tensor.is_inference():
            tensor.copy_(initial[name])
