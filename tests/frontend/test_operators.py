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


BETWEEN_COMPLEX_AND_REAL = {
    "floats viewed as complex": lambda z: torch.view_as_real(z).view(z.dtype),
    "viewed as floats": lambda z: z.view(torch.float32),
    "viewed as bytes": lambda z: z.view(torch.uint8),
    "viewed as int64 and back": lambda z: z.view(torch.int64).view(z.dtype),
    "real zeros": lambda z: torch.zeros_like(z, dtype=torch.float32) + z.real,
    "real ones": lambda z: torch.ones_like(z, dtype=torch.float32) + z.real,
    "real sum": lambda z: z.sum(dtype=torch.float32),
    "copied into floats": lambda z: z.abs().copy_(z),
    "copied into bools": lambda z: (z.real > 0).copy_(z),
}


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("name", BETWEEN_COMPLEX_AND_REAL)
def test_a_change_between_complex_and_real_types_matches_eager(name):
    function, z = BETWEEN_COMPLEX_AND_REAL[name], torch.tensor([0, 2j, -1.5, 3 + 4j])
    assert_same(run_evaluated(Function(function), (z,)), [function(z)])
