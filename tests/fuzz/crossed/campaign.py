"""Checks random networks under every feature at once, in processes that may crash.

    python -m tests.fuzz.crossed.campaign [--programs 5000] [--seed 0] [--processes 2]

It goes on after a failure, and prints that case shrunk. Keep those in ../found/crossed.jsonl.
"""

import argparse
import multiprocessing
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tqdm import tqdm

from tests.fuzz.crossed.cases import draw
from tests.fuzz.crossed.route import check

SECONDS = 300
CASES_PER_PROCESS = 50
FORKS = multiprocessing.get_context("forkserver")


def _send_outcomes(cases, pipe):
    for case in cases:
        try:
            pipe.send((check(case), None))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(([], (f"{type(error).__name__} in {place.name}", str(error)[:600])))


def outcomes(cases):
    """For each, what it reached, and the kind and the message of any failure, such as a crash."""
    receiver, sender = FORKS.Pipe(duplex=False)
    child, found = FORKS.Process(target=_send_outcomes, args=(cases, sender)), []
    with sender:
        child.start()
    with suppress(EOFError):
        while len(found) < len(cases) and receiver.poll(SECONDS):
            found.append(receiver.recv())
    child.kill()
    if len(found) < len(cases):
        found.append(([], ("a crash or a hang", child.exitcode)))
    return found + outcomes(cases[len(found) :]) if len(found) < len(cases) else found


def shrunk(case, failure):
    for simpler in case.simpler():
        if (found := outcomes([simpler])[0][1]) and found[0] == failure[0]:
            return shrunk(simpler, found)
    return case, failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--no-shrinking", action="store_true")
    options = parser.parse_args()
    FORKS.set_forkserver_preload(["tests.fuzz.crossed.warm_up"])

    def run(first):
        seeds = range(first, min(first + CASES_PER_PROCESS, options.programs))
        cases, names = [draw(options.seed * 1_000_000 + seed) for seed in seeds], []
        for case, (reached, failure) in zip(cases, outcomes(cases), strict=True):
            if failure:
                case, failure = (case, failure) if options.no_shrinking else shrunk(case, failure)
                print(f"{case}\n  {failure[0]}: {' '.join(str(failure[1]).split())}", flush=True)
            names += reached or ["FAILED"]
        return names

    counts, firsts = Counter(), range(0, options.programs, CASES_PER_PROCESS)
    with ThreadPoolExecutor(options.processes) as pool:
        for names in tqdm(pool.map(run, firsts), total=len(firsts), unit="process"):
            counts.update(names)
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
