"""A seeded slice of what `make fuzz` runs, and every program that it ever found a fault with."""

import json
from pathlib import Path

import pytest

from tests.fuzz.campaign import campaign
from tests.fuzz.crossed import route
from tests.fuzz.crossed.cases import Case, draw
from tests.fuzz.stages import check

FOUND = sorted(Path(__file__).with_name("found").glob("*.txt"))
CROSSED = Path(__file__).with_name("found").joinpath("crossed.jsonl").read_text().splitlines()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_with_eager_at_every_stage(seed):
    reached = campaign(6, seed)
    assert reached["graph passes"] == reached["evaluator"] == reached["c"] == 6


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_a_program_that_once_failed_agrees(path):
    assert "c" in check(path.read_text())


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_agrees_on_a_random_route(seed):
    assert "agree" in route.check(draw(seed))


@pytest.mark.parametrize("number", range(len(CROSSED)))
def test_a_crossed_case_that_once_failed_agrees(number):
    assert "agree" in route.check(Case(**json.loads(CROSSED[number])))
