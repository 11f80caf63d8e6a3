"""What the table of roles lets `quantize` put in int8, the IR computes without floats."""

import pytest
import torch
from torch import nn

import rushlight
from rushlight.ir import kinds
from rushlight.ir.integer.roles import MEMBERS, Role
from rushlight.ir.passes.pipeline import optimise
from tests.frontend.harness import Function, lowered

# What each operator takes after its first argument, where `...` is that argument again.
ARGUMENTS = {
    **dict.fromkeys(["add", "rsub", "sub", "mul", "eq", "ge", "gt", "le", "lt", "ne"], (...,)),
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min", "clip"], (0.25,)),
    **dict.fromkeys(["adaptive_avg_pool2d", "_adaptive_avg_pool2d", "avg_pool2d"], ([2, 2],)),
    **dict.fromkeys(["pow", "div", "softmax"], (2,)),
    "_softmax": (2, False),
    "prelu": (torch.tensor([0.1, -0.4, 0.25, 2.0]),),
}
OF_OTHER_RANKS = ("1d", "3d")
ROLES = "CLAMP ADD SCALE MULTIPLY TOTAL TABLE SOFTMAX DECISION"


def call(name, x):
    rest = (x.mT if each is ... else each for each in ARGUMENTS.get(name, ()))
    return getattr(torch.ops.aten, name)(x, *rest)


@pytest.mark.parametrize("role", ROLES.split())
def test_the_operators_of_a_role_leave_no_float(role):
    names = MEMBERS[Role[role]].operators.split()
    names = [name for name in names if not name.endswith(OF_OTHER_RANKS) and "norm" not in name]
    module = nn.Sequential(nn.Linear(4, 4), Function(lambda x: [call(n, x) for n in names]))
    program = rushlight.quantize(module.eval(), [(torch.randn(2, 4, 4),)], int8_io=True)
    types = [type_ for each in optimise(lowered(program)).walk() for type_ in each.types]
    assert {type_.dtype.kind for type_ in types} <= {"i", "b"}


def test_steep_functions_are_tables_where_no_float_may_stay():
    names = MEMBERS[Role.STEEP].operators.split()
    module, x = Function(lambda x: [call(n, x) for n in names]), torch.linspace(0.05, 3, 500)
    program = rushlight.quantize(module, [(x,)], integer_only=True)
    model = rushlight.compile(program)
    signature = model.default_method.signature
    codes = signature.inputs[0].quantization.quantize(x.numpy())
    exact = module(torch.from_numpy(signature.inputs[0].quantization.dequantize(codes)))
    for port, actual, expected in zip(signature.outputs, model(codes), exact, strict=True):
        gaps = port.quantization.dequantize(actual) - expected.numpy()
        assert abs(gaps[10:]).max() <= expected.abs().max() / 200


@pytest.mark.parametrize("activation", [nn.Mish, nn.Softplus, nn.LogSigmoid])
def test_a_function_that_clamps_on_the_way_is_one_table(activation):
    x = torch.linspace(-4, 4, 256)
    program = rushlight.quantize(activation(), [(x,)], int8_io=True)
    assert [type(each.kind) for each in optimise(lowered(program)).walk()] == [kinds.Table]
    codes = torch.arange(-128, 128, dtype=torch.int8)
    assert (rushlight.compile(program)(codes).int() - program.module()(codes)).abs().max() <= 1
