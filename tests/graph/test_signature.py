import pytest
import torch

from rushlight.graph import (
    eliminate_common_subexpressions,
    fold_noops,
    functionalize,
    rebuild_signature,
)
from rushlight.graph.operators import name_of
from tests.corpus.cases import noise
from tests.graph.harness import assert_matches, export, module_of, operators, to_edge


def merge_products(program):
    """What a pass that knows nothing of signatures would do."""
    first, *others = (node for node in program.graph.nodes if name_of(node) == "aten::mul")
    for node in others:
        node.replace_all_uses_with(first)
        program.graph.erase_node(node)
    return first


@pytest.mark.parametrize(
    ("dialect", "clone"),
    [
        (lambda program: program, "aten::clone"),
        (to_edge, "dim_order_ops::_clone_dim_order"),
        (lambda program: to_edge(program, _skip_dim_order=True), "aten::clone"),
    ],
    ids=["ATen", "dim order", "edge"],
)
def test_colliding_writes_get_one_lasting_copy(dialect, clone):
    def forward(self, x):
        self.a.copy_(x * x)
        self.b.copy_(x * x)
        return x * x

    module, calls = module_of(forward, a=torch.zeros(4), b=torch.zeros(4)), noise(4)
    program = dialect(functionalize(export(module, calls[0])))
    product = merge_products(program)
    product.meta |= {"debug_handle": 7, "spec": object(), "mem_id": 2, "delegation_tag": "npu"}
    debugging = {"numeric_debug_handle": 3, "vendor.provenance": "pass A"}
    placement = {"mem_id": 2, "delegate_constant_tag": "flash", "resource": "SRAM"}
    product.meta["custom"] = debugging | placement
    assert rebuild_signature(program) is program

    a, b, returned = program.graph.output_node().args[0]
    assert a is returned is product
    assert name_of(b) == clone
    assert type(b.target) is type(product.target)
    assert (b.meta["debug_handle"], b.meta["stack_trace"]) == (7, product.meta["stack_trace"])
    assert not {"spec", "mem_id", "delegation_tag"} & b.meta.keys()
    assert (b.meta["custom"], a.meta["custom"]) == (debugging, debugging | placement)
    assert not torch._C._is_alias_of(b.meta["val"], product.meta["val"])
    for edit in (rebuild_signature, fold_noops, eliminate_common_subexpressions):
        assert edit(program).graph.output_node().args[0] == (a, b, returned)
    assert_matches(program, module, calls)


def test_writes_in_different_maps_stay_shared():
    def forward(self, x, y):
        self.a.copy_(x * x)
        y.copy_(x * x)

    module = module_of(forward, a=torch.zeros(4))
    calls = [(torch.randn(4), torch.randn(4)) for _ in range(2)]
    program = functionalize(export(module, calls[0]))
    merge_products(program)
    assert operators(rebuild_signature(program)) == ["mul"]
    assert_matches(program, module, calls)
