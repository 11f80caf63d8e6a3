import pytest
import torch

import rushlight
from rushlight.capture import capture
from rushlight.errors import RushlightError
from rushlight.frontend.lower import lower
from rushlight.ir import kinds
from rushlight.ir.types import FLOAT32, TensorType
from rushlight.ir.verifier import verify_program
from tests.corpus.cases import Stateful
from tests.frontend.harness import Function


@torch.library.custom_op("lowering::blend", mutates_args=())
def blend(
    x: torch.Tensor,
    gain: float,
    taps: list[int],
    other: torch.Tensor | None = None,
    on: bool = True,
) -> torch.Tensor:
    return x * gain


@torch.library.custom_op("lowering::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total.add_(x) * 2


@torch.library.custom_op("lowering::clipped", mutates_args=())
def clipped(x: torch.Tensor, limit: float | None) -> torch.Tensor:
    return x.clamp(max=limit or 1.0)


clipped.register_fake(lambda x, limit: torch.empty_like(x))
blend.register_fake(lambda x, *_: torch.empty_like(x))
accumulate.register_fake(lambda x, total: torch.empty_like(x))
KERNELS = {
    torch.ops.lowering.blend.default: "blend",
    torch.ops.lowering.accumulate.default: "accumulate",
}


class Accumulator(Stateful):
    def forward(self, x):
        return accumulate(x, self.total)


def only_call(module):
    program = lower({"forward": capture(module, (torch.ones(3),))}, KERNELS)
    verify_program(program)
    (method,) = program.methods
    (call,) = (op for op in method.body.walk() if isinstance(op.kind, kinds.Call))
    return method, call


def test_arguments_come_in_the_schemas_order_with_defaults():
    _, call = only_call(Function(lambda x: blend(x, 2, taps=[1, 2])))
    arguments = (kinds.Operand(0), 2.0, (1, 2), None, True)
    assert call.kind == kinds.Call("blend", arguments, (), (TensorType(FLOAT32, (3,)),))
    assert isinstance(call.kind.arguments[1], float)


def test_a_written_argument_gives_the_next_state():
    method, call = only_call(Accumulator(total=torch.zeros(3)))
    assert call.kind.mutated == (1,)
    assert call.operands == (*method.inputs, *method.states)
    assert call.results == (method.next_values[method.states[0]], *method.outputs)


def test_a_write_through_a_view_reaches_its_base():
    class M(Stateful):
        def forward(self, x):
            return accumulate(x, self.total[2:5])

    method, call = only_call(M(total=torch.zeros(6)))
    written = method.next_values[method.states[0]]
    assert call.operands[1].kind == kinds.Slice(0, 2, 3)
    assert (written.kind, written.operands[1]) == (kinds.UpdateSlice(0, 2), call.results[0])


@pytest.mark.parametrize(
    "module", [Function(lambda x: blend(x, 2.0, [1])), Accumulator(total=torch.zeros(3))]
)
def test_without_a_kernel_the_error_says_how_to_give_one(module):
    with pytest.raises(RushlightError, match=r"(?s)`lowering\.\w+`.*kernels=\[rushlight.CKernel"):
        lower({"forward": capture(module, (torch.ones(3),))})


def test_one_c_function_cannot_take_a_number_in_one_call_and_none_in_another(tmp_path):
    (tmp_path / "clipped.c").write_text("")
    kernels = [rushlight.CKernel(clipped, "clipped", [tmp_path / "clipped.c"])]
    with pytest.raises(RushlightError, match=r"(?s)test_custom_operators.*other types.*never as"):
        rushlight.compile(lambda x: clipped(clipped(x, 2.0), None), torch.ones(3), kernels=kernels)
