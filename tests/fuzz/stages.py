"""Compares one random program with eager PyTorch at every stage of the compiler."""

import copy
from importlib.util import find_spec

import rushlight
from rushlight import graph
from rushlight.capture import capture
from rushlight.frontend.lower import lower
from rushlight.runtime.selection import runs_here
from rushlight.targets import TARGETS
from tests.frontend.harness import assert_evaluates_like_eager
from tests.fuzz.oracle import EAGER, TRACED, build
from tests.graph.harness import assert_matches
from tests.harness import follows

C_TARGETS = [name for name in ("c", "avx2") if runs_here(TARGETS[name])]
TORCHS_FAULTS = ("KeyError(Max(1, u", "cond's output stride is not", "tensors that share memory")
"""Export cannot always merge the strides of the two arms of a nested `cond`, and no loop may read
two names that an assignment has tied."""


def check(source):
    """Gives the stages that ran. Only torch itself and TOSA may refuse a program."""
    eager, calls = build(source, EAGER)
    try:
        exported = capture(build(source, TRACED)[0], copy.deepcopy(calls[0]))
    except rushlight.RushlightError as error:
        if any(sign in str(error) for sign in TORCHS_FAULTS):
            return []
        raise
    program = graph.functionalize(exported)
    for step in (graph.fold_noops, graph.eliminate_common_subexpressions):
        assert_matches(program, eager, calls)
        step(program)
    assert_matches(program, eager, calls)
    assert_evaluates_like_eager(eager, calls, lower({"forward": program}))
    assert_matches(graph.reinplace(program), eager, calls)
    for target in C_TARGETS:
        follows(model := rushlight.compile(exported, target=target), eager, calls)
    rushlight.verify(model, eager, calls)  # which also compares the state that is no buffer
    return ["graph passes", "evaluator", *C_TARGETS, *_on_tosa(exported, eager, calls)]


def _on_tosa(exported, eager, calls):
    if not find_spec("tosa_tools"):
        return []
    try:
        model = rushlight.compile(exported, target="tosa")
    except rushlight.RushlightError:
        return []
    follows(model, eager, calls)
    return ["tosa"]
