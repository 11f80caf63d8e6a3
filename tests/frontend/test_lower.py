"""Signatures, state and weights of lowered programs."""

import collections
import dataclasses
import typing

import numpy as np
import pytest
import torch
from torch import nn

from rushlight.capture import capture
from rushlight.errors import RushlightError
from rushlight.frontend.lower import lower
from rushlight.ir import kinds
from rushlight.ir.evaluator import evaluate_method
from rushlight.ir.interface import Port
from rushlight.ir.verifier import verify_program
from tests.corpus.cases import CASES, Stateful, noise
from tests.frontend.harness import Function, assert_evaluates_like_eager, kinds_in, lowered


class Pair(typing.NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Verdict:
    score: torch.Tensor
    reason: torch.Tensor | None = None


torch.export.register_dataclass(Verdict)


def constants_in(program):
    return {value for op in program.walk() for value in op.operands if value.data is not None}


def test_ports_are_named_after_the_models_own_arguments_and_keys():
    module, calls = CASES["structured_inputs_and_outputs"]()
    signature = lowered(module, *calls[0]).methods[0].signature
    assert [port.name for port in signature.inputs] == ["frame_z", "frame_a_0", "frame_a_1"]
    assert [port.name for port in signature.outputs] == ["z", "a_0", "a_1_1"]


def test_keywords_follow_positional_arguments_and_names_stay_unique():
    class M(nn.Module):
        def forward(self, x, gain=1, *, output, flag=None):
            return x * gain + output

    x = torch.ones(2)
    signature = lowered(M(), x, output=x + 1, gain=3, flag=None).methods[0].signature
    assert signature.arguments.keys == ("x", "output", "gain", "flag")
    assert [(child.kind, child.value) for child in signature.arguments.children] == [
        *[("tensor", None)] * 2,
        ("constant", 3),
        ("constant", None),
    ]
    assert [port.name for port in signature.inputs + signature.outputs] == [
        "x",
        "output",
        "output_2",
    ]


def test_records_can_be_rebuilt():
    def function(x):
        return Pair(x, -x), Verdict(x), collections.OrderedDict(a=x), x.max(0)

    results = lowered(function, torch.ones(2)).methods[0].signature.results
    pair, verdict, mapping, extreme = results.children
    assert (pair.kind, pair.keys, pair.rebuild([1, 2])) == ("record", ("low", "high"), Pair(1, 2))
    assert pair.value.endswith("test_lower.Pair")
    assert (verdict.keys, verdict.rebuild([1])) == (("score",), Verdict(1))
    assert (mapping.keys, mapping.rebuild([1])) == (("a",), {"a": 1})
    assert (extreme.keys, extreme.rebuild([1, 2]).indices) == (("values", "indices"), 2)


def test_the_results_of_item_are_numbers():
    module = Function(lambda n, x: (n.item() + 1, n.item() > 2, x.item() * 2))
    calls = [(torch.tensor(n), torch.tensor(0.5)) for n in (1, 5)]
    signature = assert_evaluates_like_eager(module, calls).methods[0].signature
    assert {child.kind for child in signature.results.children} == {"number"}
    assert [port.dtype for port in signature.outputs] == ["int64", "bool", "float32"]


def test_weights_are_views_and_initial_state_is_a_copy():
    class M(Stateful):
        def forward(self, x):
            return self.total.add_(self.layer(x))

    module = M(layer=nn.Linear(40, 30, bias=False), total=torch.rand(1, 30))
    program = lowered(module, torch.ones(1, 40))
    (weight,) = constants_in(program)
    assert weight.shape == (40, 30)
    assert np.shares_memory(weight.data, module.layer.weight.detach().numpy())
    assert not np.shares_memory(program.states[0].initial, module.total.numpy())


def test_constants_fold_even_without_a_rule_and_in_float64():
    class M(Stateful):
        def forward(self, x):
            return x * torch.linalg.eigvalsh(self.matrix).erfinv().float()

    module = M(matrix=torch.tensor([[0.5, 0.1], [0.1, 0.2]], dtype=torch.float64))
    assert kinds_in(assert_evaluates_like_eager(module, noise(2))) == [kinds.Elementwise]


def test_a_shape_may_depend_on_the_data_of_a_constant():
    class M(Stateful):
        def forward(self, x):
            kept = x[:, self.keep]
            return kept.sum(1), kept * kept.shape[1], x.repeat_interleave(self.keep.long() * 2, 1)

    assert_evaluates_like_eager(M(keep=torch.tensor([True, False, True])), noise(2, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_models_compute_in_float32(dtype):
    class M(Stateful):
        def forward(self, x):
            return self.total.add_(self.layer(x) @ self.layer.weight)

    module = M(layer=nn.Linear(40, 40), total=torch.zeros(1, 40)).to(dtype)
    calls = [(x.to(dtype),) for (x,) in noise(1, 40)]
    program = lowered(module, *calls[0])
    name = str(dtype).removeprefix("torch.")
    assert program.methods[0].signature.inputs == (Port("x", "float32", (1, 40), False, name),)
    assert program.states[0].format.torch_dtype == name
    first, second = (value.data for value in constants_in(program) if value.size == 1600)
    assert np.shares_memory(first, second)
    assert_evaluates_like_eager(module.float(), [(x.float(),) for (x,) in calls], program)


def test_edge_programs_lower():
    exir = pytest.importorskip("executorch.exir")
    for name in ("streaming_convolution", "kv_cache_attention", "cond_captures_weights"):
        module, calls = CASES[name]()
        edge = exir.to_edge(torch.export.export(module.eval(), calls[0])).exported_program()
        assert_evaluates_like_eager(module, calls, lowered(edge))


class Writer(Stateful):
    def forward(self, x):
        return self.total.add_(self.layer(x)) * 1


class Reader(Stateful):
    def forward(self, x):
        return self.layer(x) - self.total


def two_methods(total):
    programs, x = {}, torch.ones(1, 20)
    for name, kind, start in (("read", Reader, total), ("write", Writer, torch.ones(1, 20))):
        torch.manual_seed(0)
        programs[name] = capture(kind(layer=nn.Linear(20, 20), total=start), (x,))
    return lower(programs)


def test_a_buffer_that_one_method_writes_is_state_for_all():
    program = two_methods(torch.ones(1, 20))
    verify_program(program)
    (read, write), x = program.methods, [np.ones((1, 20), np.float32)]
    _, _, states = evaluate_method(write, x, [state.initial for state in program.states])
    (result,), _, after = evaluate_method(read, x, states)
    np.testing.assert_allclose(result, -1, atol=1e-6)
    assert after[0] is states[0]


def test_methods_share_one_copy_of_equal_weights():
    assert sum(value.size == 400 for value in constants_in(two_methods(torch.ones(1, 20)))) == 1


@pytest.mark.parametrize(
    ("total", "message"),
    [
        (torch.zeros(1, 20), "different initial values in `read` and `write`"),
        (torch.ones(20), r"float32\[20\] in `read` but float32\[1, 20\] in `write`"),
        (torch.ones(1, 20, dtype=torch.int32), r"int32\[1, 20\] in `read`"),
    ],
)
def test_methods_must_agree_on_their_state(total, message):
    with pytest.raises(RushlightError, match=f"`total` .*{message}"):
        two_methods(total)


def test_a_tied_buffer_is_one_state_with_every_name():
    class M(Stateful):
        def forward(self, x):
            self.left.add_(x)
            return self.right * 2

    shared = torch.zeros(3)
    (state,) = assert_evaluates_like_eager(M(left=shared, right=shared), noise(3)).states
    assert set(state.format.names) == {"left", "right"}
