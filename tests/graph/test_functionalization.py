import copy

import pytest
import torch
from torch import nn

from rushlight import RushlightError
from rushlight.capture import capture
from rushlight.graph import buffer_aliases, create_mutable_buffer, fold_noops, functionalize
from tests.corpus import awkward
from tests.corpus.cases import indexed, noise, signed
from tests.graph.harness import assert_matches, build, export, module_of, operators, reloaded

WRITES = {
    "split": lambda s, x: s.split([1, 3], 1)[1].add_(1),
    "chunk and unbind": lambda s, x: s.chunk(2, 1)[1].unbind(0)[2].mul_(x[0, :2]),
    "narrow of a transpose": lambda s, x: s.mT.narrow(0, 1, 2).copy_(x.T[:2]),
    "reshape that views": lambda s, x: s.reshape(2, 6)[1].zero_(),
    "reshape that copies": lambda s, x: s.T.reshape(-1).zero_(),
    "cast that aliases": lambda s, x: s.float().contiguous().add_(x),
    "cast that copies": lambda s, x: s.double().add_(x),
    "dropout in eval": lambda s, x: nn.functional.dropout(s, training=False).add_(x),
    "einsum that views": lambda s, x: torch.einsum("ij->ji", s)[0].add_(1),
    "movedim and flatten": lambda s, x: s.unflatten(1, (2, 2)).movedim(2, 0)[0].fill_(3),
    "reinterpreted": lambda s, x: s.view(torch.int32).bitwise_xor_(1 << 22),
    "as_strided": lambda s, x: s.as_strided((2, 2), (5, 1), 1).add_(1),
    "out argument": lambda s, x: torch.add(x[0], s[1], out=s[0]),
    "two out arguments": lambda s, x: torch.aminmax(x, dim=0, out=(s[0], s[2])),
    "list of tensors": lambda s, x: torch._foreach_add_([s[0], s[1]], 2.0),
    "wider operand": lambda s, x: s.add_(x.double()),
    "broadcast copy": lambda s, x: s.copy_(x[0].long()),
    "transposed operand": lambda s, x: s.copy_(x.T.contiguous().T).view(-1)[0].add_(1),
    "shape changed in place": lambda s, x: s[0].unsqueeze_(0).t_().add_(x[0, :, None]),
    "under grad mode": lambda s, x: torch.enable_grad()(s.add_)(x),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_buffer_and_its_earlier_views(name):
    def forward(self, x):
        column = self.s[:, 1]
        WRITES[name](self.s, x)
        return column * 2

    module, calls = module_of(forward, s=torch.randn(3, 4)), noise(3, 4, calls=2)
    program = functionalize(export(module, calls[0]))
    assert_matches(program, module, calls)
    assert_matches(fold_noops(program), module, calls)


def test_source_program_is_untouched_and_weights_are_shared():
    module, calls = build(awkward.gru_state_without_detach)
    source = export(module, calls[0])
    text = str(source)
    program = functionalize(source)
    program.module()(*calls[0])
    assert str(source) == text
    assert not source.state_dict["h"].any()
    assert program.state_dict["gru.weight_hh_l0"] is source.state_dict["gru.weight_hh_l0"]
    assert "gru" in operators(program)


def branch_inside_a_loop():
    def forward(self, trips, x):
        def body(i):
            torch.cond(
                i % 2 == 0,
                lambda v: self.rows[0].add_(v) * 1,
                lambda v: self.total.mul_(0.5).add_(v) * 1,
                (x,),
            )
            return (i + 1,)

        first = self.rows[0]
        torch.while_loop(lambda i: i < trips, body, (torch.tensor(0),))
        return first + self.total

    return module_of(forward, rows=torch.zeros(2, 4), total=torch.ones(4)), indexed([3, 0, 2], 4)


def test_writes_in_a_branch_inside_a_loop():
    module, calls = branch_inside_a_loop()
    program = capture(module, calls[0])
    assert_matches(program, module, calls)
    assert_matches(program.run_decompositions({}), module, calls)


@torch.no_grad()  # or else export itself refuses the model
def test_writing_branch_that_export_deleted_is_refused():
    module, calls = branch_inside_a_loop()
    with pytest.raises(RushlightError, match="export deleted it"):
        functionalize(export(module, calls[0]))


def test_writing_branch_under_a_change_of_grad_mode():
    def forward(self, x):
        with torch.enable_grad(), torch.no_grad():
            y = torch.cond(x.sum() > 0, lambda v: self.s.add_(v) * 1, lambda v: -v, (x,))
        with torch.enable_grad():
            return y + self.s

    module, calls = module_of(forward, s=torch.ones(4)), signed(1, -1, 1)
    assert_matches(functionalize(export(module, calls[0])), module, calls)


@torch.no_grad()  # or else export itself refuses the model
def test_a_branch_may_hand_state_back_to_itself():
    def forward(self, x):
        new = torch.cond(x.sum() > 0, lambda s, v: s + v, lambda s, v: s, (self.s, x))
        self.s.copy_(new)
        return new * 2

    module, calls = module_of(forward, s=torch.ones(4)), signed(1, -1, 1)
    assert_matches(functionalize(export(module, calls[0])), module, calls)


@torch.no_grad()  # or else export itself refuses the model
def test_write_that_reaches_an_input_on_one_path_only_is_refused():
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda v: v, lambda v: -v, (x,)).mul_(2)

    with pytest.raises(RushlightError, match=r"(?s)test_functionalization.py:\d+.*Return a clone"):
        functionalize(export(module_of(forward), (torch.ones(4),)))


def test_assignments_that_export_recorded_happen_together():
    def forward(self, x):
        old = self.a
        self.a, self.b = self.b.view(4), self.a + x
        return old

    module, calls = module_of(forward, a=torch.ones(4), b=torch.zeros(4)), noise(4)
    assert_matches(functionalize(reloaded(export(module, calls[0]))), module, calls)


@torch.no_grad()  # or else export itself refuses the model
def test_written_attributes_and_parameters_become_buffers():
    def forward(self, x):
        return self.plain.add_(x) + self.weight.mul_(x)

    module, calls = module_of(forward), noise(4)
    module.plain, module.weight = torch.zeros(4), nn.Parameter(torch.ones(4))
    program = functionalize(export(module, calls[0]))
    assert sorted(program.graph_signature.buffers_to_mutate.values()) == ["plain", "weight"]
    assert_matches(program, module, calls)


def test_tied_names_survive_saving():
    module, calls = build(awkward.tied_buffers)
    module.register_buffer("hidden", module.writer, persistent=False)
    program = reloaded(functionalize(export(module, calls[0])))
    assert set(buffer_aliases(program)["reader"]) == {"writer", "reader", "hidden"}
    assert_matches(program, module, calls)


def test_interleaved_buffers_are_not_overlapping():
    table = torch.zeros(4, 2)
    module = module_of(
        lambda self, x: self.even.add_(x) + self.odd, even=table[:, 0], odd=table[:, 1]
    )
    calls = noise(4)
    assert_matches(functionalize(export(module, calls[0])), module, calls)


def test_training_batch_norm_keeps_its_statistics():
    module, calls = nn.BatchNorm1d(3), noise(5, 3)
    assert_matches(functionalize(export(module, calls[0])), module, calls)


def test_effects_and_their_tokens_survive(capfd):
    def forward(self, x):
        torch.ops.aten._print("called")
        return self.s.add_(x) * 2

    module, calls = module_of(forward, s=torch.ones(4)), noise(4, calls=1)
    exported = export(module, calls[0])
    for source in (exported, exported.run_decompositions({})):
        program = fold_noops(functionalize(source))
        create_mutable_buffer(program, "added", torch.ones(1))
        assert_matches(program, module, calls)
        assert capfd.readouterr().out.count("called") == 2


@torch.no_grad()  # or else export itself refuses the model
def test_loop_body_that_writes_its_carried_value():
    def body(i, v):
        return i + 1, v.mul_(2).clone()

    def forward(self, x, start):
        return torch.while_loop(lambda i, v: i < 3, body, (torch.tensor(0), start(x)))[1]

    module = module_of(lambda self, x: forward(self, x, torch.clone))
    assert_matches(functionalize(export(module, (torch.ones(4),))), module, noise(4))
    module = module_of(lambda self, x: forward(self, x, lambda x: x))
    with pytest.raises(RushlightError, match="Start the loop from a clone"):
        functionalize(export(module, (torch.ones(4),)))


def test_vmap_and_dynamic_sizes():
    def forward(self, x):
        y = torch.vmap(lambda row: row * self.s)(x)
        y[:, 0] = 1
        self.s.add_(y.reshape(-1, 4).sum(0))
        return y

    module = module_of(forward, s=torch.ones(4))
    assert_matches(functionalize(export(module, (torch.ones(3, 4),))), module, noise(3, 4))

    def forward(self, x):
        y = x * 2
        y.flatten()[1:].add_(self.s.add_(1)[0])
        return y

    module = module_of(forward, s=torch.ones(4))
    dynamic = export(module, (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_matches(fold_noops(functionalize(dynamic)), module, noise(5, 4) + noise(2, 4))


@torch.library.custom_op("rushlight_test::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return total.add_(x) * 2


accumulate.register_fake(lambda total, x: torch.empty_like(x))


def test_mutating_custom_operator_on_a_view():
    module = module_of(lambda self, x: accumulate(self.s[1], x) + self.s, s=torch.ones(2, 4))
    calls = noise(4)
    program = functionalize(export(module, calls[0]))
    assert "auto_functionalized" in program.graph_module.code
    assert_matches(reloaded(program), module, calls)


@pytest.mark.parametrize(
    "name", ["lazily_created_state", "growing_state", "state_written_through_data"]
)
def test_programs_that_export_got_wrong_are_refused(name):
    module, calls = build(awkward.CASES[name])
    with pytest.raises(RushlightError, match=r"awkward.py:\d+"):
        functionalize(export(module, copy.deepcopy(calls[0])))
