import pytest
import torch

from benchmarks import workloads
from tests.corpus.cases import CASES
from tests.frontend.harness import assert_evaluates_like_eager


@pytest.mark.parametrize("name", CASES)
def test_hard_case_evaluates_like_eager(name):
    torch.manual_seed(0)
    module, calls = CASES[name]()
    assert_evaluates_like_eager(module.eval(), calls)


@pytest.mark.parametrize("name", workloads.ALL)
def test_workload_evaluates_like_eager(name):
    module, calls = workloads.load(name)
    assert_evaluates_like_eager(module, calls[:6])
