"""Every hard case stays right through every pass."""

import pytest

from rushlight.graph import eliminate_common_subexpressions, fold_noops, functionalize, reinplace
from tests.corpus import awkward, cases
from tests.graph.harness import (
    assert_matches,
    build,
    export,
    export_case,
    operators,
    reloaded,
    to_edge,
)

PROGRAMS = cases.CASES | {name: awkward.CASES[name] for name in sorted(awkward.MUST_WORK)}
EDITS = (fold_noops, eliminate_common_subexpressions, reinplace)


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager_after_each_pass(name):
    module, calls = build(PROGRAMS[name])
    program = functionalize(export_case(name, module, calls[0]))
    assert program.dialect == "ATEN"
    assert_matches(program, module, calls)
    for edit in EDITS:
        assert edit(program) is program
        assert_matches(program, module, calls)
    assert_matches(reloaded(program), module, calls)

    # The graph now writes in place, which the other passes must respect or undo.
    assert_matches(eliminate_common_subexpressions(fold_noops(program)), module, calls)
    assert_matches(functionalize(program), module, calls)


@pytest.mark.parametrize(
    "name",
    [
        "equal_expressions_two_buffers",
        "buffer_swap",
        "kv_cache_attention",
        "put_on_view_of_input",
        "state_passed_as_input",
        "cond_updates_or_keeps_state",
        "cond_mutates_buffer",
    ],
)
def test_edge_program_matches_eager_after_each_pass(name):
    module, calls = build(PROGRAMS[name])
    program = functionalize(to_edge(functionalize(export_case(name, module, calls[0]))))
    for edit in (*EDITS, functionalize):
        program = edit(program)
        assert program.dialect == "EDGE"
        assert_matches(program, module, calls)


def test_kv_cache_ends_with_no_whole_cache_copy():
    module, calls = build(cases.kv_cache_attention)
    program = reinplace(functionalize(export(module, calls[0])))
    whole = [
        node.target.__name__
        for node in program.graph.nodes
        if node.op == "call_function" and node.meta["val"].shape == module.keys.shape
    ]
    assert whole == ["index_put_.default", "index_copy_.default"]
    assert "scaled_dot_product_attention" in operators(program)
