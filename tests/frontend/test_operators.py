import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.frontend.harness import Function, assert_same, run_compiled, run_evaluated
from tests.frontend.rows import ROWS


def assert_rows_match_eager(rows, run, prepare=lambda module, inputs: module):
    def model(*tensors):
        rest = iter(tensors)
        return [pytree.tree_leaves(row[0](*(next(rest) for _ in row[1:]))) for row in rows]

    inputs = [tensor.clone() for _, *own in rows for tensor in own]
    found = iter(run(prepare(Function(model), tuple(inputs)), inputs))
    for (function, *_), expected in zip(rows, model(*inputs), strict=True):
        try:
            assert_same([next(found) for _ in expected], expected)
        except AssertionError as error:
            error.add_note(f"in the row at rows.py:{function.__code__.co_firstlineno}")
            raise


@pytest.mark.parametrize("family", ROWS)
def test_compiled_operators_match_eager(family):
    assert_rows_match_eager(ROWS[family], run_compiled)


@pytest.mark.parametrize("family", ROWS)
def test_the_same_calls_match_once_decomposed_to_core_aten(family):
    def decomposed(module, inputs):
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(module, inputs).run_decompositions()

    assert_rows_match_eager(ROWS[family], run_evaluated, decomposed)
