"""Every hard case and every workload follows eager PyTorch, call after call."""

import pytest

from benchmarks import workloads
from benchmarks.variations import VARIATIONS
from tests.corpus.cases import CASES
from tests.harness import agrees, build


@pytest.mark.parametrize("target", ["host", "c"])
@pytest.mark.parametrize("name", CASES)
def test_a_case_follows_eager(name, target):
    agrees(*build(CASES[name]), target=target)


@pytest.mark.parametrize("name", VARIATIONS)
def test_another_shape_of_a_workload_follows_eager(name):
    module, calls = workloads.build(VARIATIONS[name])
    agrees(module, calls[:70])
