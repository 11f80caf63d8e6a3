"""Checks random networks under every feature at once, each in a process of its own.

    python -m tests.fuzz.crossed.campaign [--programs 5000] [--seed 0] [--processes 2]

It goes on after a failure, and prints that case shrunk. Keep those in ../found/crossed.jsonl.
"""

import argparse
import json
import multiprocessing
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.crossed.cases import Case, draw
from tests.fuzz.crossed.route import check

SECONDS = 300
FORKS = multiprocessing.get_context("forkserver")


def _send_outcome(case, pipe):
    try:
        pipe.send((check(case), None))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        pipe.send(([], (f"{type(error).__name__} in {place.name}", str(error)[:600])))


def outcome(case):
    """What it reached, and the kind and the message of any failure. That includes a crash."""
    receiver, sender = FORKS.Pipe(duplex=False)
    child = FORKS.Process(target=_send_outcome, args=(case, sender))
    child.start()
    child.join(SECONDS)
    child.kill()
    return receiver.recv() if receiver.poll() else ([], ("a crash or a hang", child.exitcode))


def shrunk(case, failure):
    for simpler in case.simpler():
        if (found := outcome(simpler)[1]) and found[0] == failure[0]:
            return shrunk(simpler, found)
    return case, failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--no-shrinking", action="store_true")
    parser.add_argument("--cases", type=argparse.FileType(), help="check these, one on each line")
    options = parser.parse_args()
    FORKS.set_forkserver_preload(["tests.fuzz.crossed.warm_up"])

    def run(case):
        reached, failure = outcome(case)
        if failure:
            case, failure = (case, failure) if options.no_shrinking else shrunk(case, failure)
            print(f"{case}\n  {failure[0]}: {' '.join(str(failure[1]).split())}", flush=True)
        return reached or ["FAILED"]

    seeds = range(options.seed * 1_000_000, options.seed * 1_000_000 + options.programs)
    cases = (
        [Case(**json.loads(line)) for line in options.cases] if options.cases else map(draw, seeds)
    )
    with ThreadPoolExecutor(options.processes) as pool:
        counts = Counter(name for reached in pool.map(run, cases) for name in reached)
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
