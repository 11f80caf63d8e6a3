"""fold_noops and eliminate_common_subexpressions."""

import torch
from torch.nn import functional as F

from rushlight.graph import eliminate_common_subexpressions, fold_noops, functionalize
from tests.corpus.cases import noise, signed
from tests.graph.harness import assert_matches, export, module_of, operators


def simplified(forward, calls, **members):
    module = module_of(forward, **members)
    program = eliminate_common_subexpressions(fold_noops(export(module, calls[0])))
    assert_matches(program, module, calls)
    return program


def test_noops_fold():
    def forward(self, x):
        y = x.clone()[0:3].view(3, 3).expand(3, 3).permute(0, 1).to(torch.float32).detach()
        return F.dropout(F.pad(torch.cat([y]), (0, 0)), training=False).relu()

    assert operators(simplified(forward, noise(3, 3))) == ["relu"]


def test_lookalikes_of_noops_stay():
    def forward(self, x):
        row = x[:1].expand(3, 3)
        return F.pad(x.t(), (1, -1)) + row.t() + x.t().contiguous().view(9)[1] + x.half().float()

    assert {"pad", "t", "contiguous", "to"} <= set(operators(simplified(forward, noise(3, 3))))


def test_returned_copies_of_inputs_stay():
    program = simplified(lambda self, x: (x.clone(), self.s.clone()), noise(4), s=torch.ones(4))
    assert operators(program) == ["clone", "clone"]


def test_equal_looking_scalars_are_not_confused():
    def forward(self, x):
        flags = x > 0
        products = [flags * scalar for scalar in (1, 1.0, True, 1)]
        return *products, 1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)

    program = simplified(forward, noise(4))
    first, *_, repeated = program.graph.output_node().args[0][:4]
    assert first is repeated
    assert operators(program).count("abs") == 1


def test_random_and_effectful_operators_stay():
    def forward(self, x):
        torch.rand(1)
        for _ in range(2):
            torch._assert_async(x.sum() > 0)
        return torch.rand_like(x) - torch.rand_like(x), F.dropout(x), F.dropout(x)

    program = functionalize(export(module_of(forward), (torch.ones(4),)))
    before = operators(program)
    after = operators(eliminate_common_subexpressions(fold_noops(program)))
    assert (before.count("sum"), after.count("sum")) == (2, 1)
    assert [name for name in after if name not in ("sum", "gt")] == [
        name for name in before if name not in ("sum", "gt")
    ]


def test_graph_that_writes_in_place_keeps_its_meaning():
    def forward(self, x):
        old, first, second = self.s.clone(), x + 1, x + 1
        before = self.s * 2
        self.s[1:].add_(x[1:])
        first.mul_(3)
        values, other = x.sort().values, x.sort().values
        values.neg_()
        return old * 1, before, self.s * 2, first, second, values, other

    simplified(forward, noise(4), s=torch.ones(4))


def test_regions_are_simplified_and_torch_still_accepts_them():
    def arm(a, b):
        return (a.clone().sin() + a.sin()).view(4), a * b, a * b, b.clone()

    def forward(self, x):
        return torch.cond(x.sum() > 0, arm, lambda a, b: arm(b, a), (x + 1, x + 1))

    program = simplified(forward, signed(1, -1))
    assert (operators(program).count("sin"), operators(program).count("view")) == (2, 0)
    assert_matches(program.run_decompositions({}), module_of(forward), signed(1, -1))
