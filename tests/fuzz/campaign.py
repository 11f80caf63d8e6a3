"""Checks many random programs, and shrinks the first that fails.

python -m tests.fuzz.campaign [--programs 2000] [--seed 0]
"""

import argparse
import difflib
import itertools
from collections import Counter

import torch
from hypothesis import HealthCheck, given, seed, settings

from tests.fuzz.generator import programs
from tests.fuzz.oracle import stays_exact
from tests.fuzz.stages import check

BATCH = 100
MOST_ALIKE = 0.6


def campaign(count, first_seed=0, check=check):
    """Checks `count` programs that are unlike each other. Gives how many reached each stage."""
    seen, reached, failed = [], Counter(), []

    @settings(max_examples=BATCH, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(programs())
    def batch(source):
        # Hypothesis follows each program with variations of it. Only shrinking needs those.
        if not failed and (reached["c"] >= count or source in seen or _alike(source, seen[-5:])):
            return
        if stays_exact(source):
            seen.append(source)
            try:
                reached.update(check(source))
            except Exception as error:
                failed.append(source)
                error.add_note(f"Keep this program in tests/fuzz/found:\n\n{source}")
                raise

    for number in itertools.count(first_seed * 1_000_000):
        seed(number)(batch)()
        if reached["c"] >= count:
            return reached


def _alike(source, others):
    matchers = (difflib.SequenceMatcher(None, source.split(), other.split()) for other in others)
    return any(matcher.ratio() > MOST_ALIKE for matcher in matchers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for stage, number in campaign(options.programs, options.seed).items():
        print(f"{stage}: {number} programs agree with eager PyTorch")
