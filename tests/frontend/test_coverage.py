import random

import pytest

from docs import generate_operators
from tests.frontend import opinfo
from tests.frontend.harness import run_compiled, run_evaluated


def test_the_operator_page_is_current():
    assert generate_operators.PAGE.read_text() == generate_operators.page()


def test_no_core_operator_is_missing():
    core = generate_operators.core_operators()
    assert len(core) > 150
    assert [op for op in core if generate_operators.treatment(op) == "Missing"] == []


def test_a_seeded_slice_of_opinfo_is_right_or_refused():
    operators = opinfo.deterministic_operators()
    names = random.Random(0).sample(sorted(operators), 40)
    verdicts = {name: opinfo.check_operator(operators[name], run_compiled, 3) for name in names}
    assert {n: v for n, v in verdicts.items() if v[0] not in ("right", "refused")} == {}
    assert sum(verdict == "right" for verdict, _ in verdicts.values()) >= 0.72 * len(names)


@pytest.mark.parametrize(
    ("verdict", "run"),
    [
        ("wrong", lambda *call: [y + 0.01 for y in run_evaluated(*call)]),
        ("wrong", lambda *call: [y[None] for y in run_evaluated(*call)]),
        ("crashed", lambda *call: 1 / 0),
    ],
)
def test_the_opinfo_check_notices_a_faulty_compiler(verdict, run):
    assert opinfo.check_operator(opinfo.deterministic_operators()["sin"], run, 2)[0] == verdict
