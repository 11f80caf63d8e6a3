import numpy as np
import pytest

from rushlight.ir import kinds
from rushlight.ir.inference import InvalidProgram
from rushlight.ir.interface import Port, Signature, Structure
from rushlight.ir.program import Method, Operation, Program, Region, State, Value
from rushlight.ir.state_format import StateFormat
from rushlight.ir.types import BOOL, FLOAT32, TensorType
from rushlight.ir.verifier import verify_program

VECTOR = TensorType(FLOAT32, (3,))
STATE = State(StateFormat(("total",), (0,)), np.zeros(3, np.float32))
x, total = Value(VECTOR), Value(VECTOR)
flag = Operation(kinds.Constant(np.array(True)), (), (TensorType(BOOL, ()),)).result


def negate(value, result=VECTOR):
    return Operation(kinds.Elementwise("negate"), (value,), (result,))


first = negate(x)
second = negate(first.result)
mistyped = negate(x, TensorType(FLOAT32, (4,)))


def branch(then, otherwise):
    return Operation(kinds.If(), (flag,), (VECTOR,), (then, otherwise))


inner, plain = Region((), (first,), first.results), Region((), (), (x,))


def method(operations, results=(x, x, total), parameters=(x, total), mutated=False):
    ports = (Port("x", "float32", (3,), mutated),), (Port("y", "float32", (3,)),)
    signature = Signature("forward", *ports, Structure("dict"), Structure("tensor"))
    return Method(signature, Region(parameters, tuple(operations), results))


@pytest.mark.parametrize(
    "valid",
    [
        method([first, second], (first.result, x, second.result)),
        method([first], (x, first.result, total), mutated=True),
        method([first, branch(Region((), (second,), second.results), plain)]),
    ],
)
def test_a_valid_program_passes_and_fails_once_its_state_is_gone(valid):
    verify_program(Program((STATE,), (valid,)))
    with pytest.raises(InvalidProgram, match="parameters are the inputs, then the states"):
        verify_program(Program((), (valid,)))


@pytest.mark.parametrize(
    ("methods", "rule"),
    [
        ([method([second, first])], "only after its definition"),
        ([method([], (first.result, x, total))], "only after its definition"),
        ([method([branch(inner, plain), second])], "inside its region"),
        ([method([branch(inner, Region((), (), first.results))])], "inside its region"),
        ([method([first, first])], "defined once"),
        ([method([branch(inner, inner)])], "defined once"),
        ([method([mistyped])], "types that their operation gives"),
        ([method([branch(Region((), (mistyped,), (x,)), plain)])], "types that their operation"),
        ([method([branch(plain, Region((), (), (flag,)))])], "the arms agree"),
        ([method([], (x, x))], "results are the outputs, then the carries"),
        ([method([first], (x, first.result, total))], "only a mutated input"),
        ([method([]), method([])], "different names"),
    ],
)
def test_each_broken_rule_is_named(methods, rule):
    with pytest.raises(InvalidProgram, match=rule):
        verify_program(Program((STATE,), tuple(methods)))
