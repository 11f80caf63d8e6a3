"""Times workloads on rushlight and on its peers, on one thread, in one run.

    python -m benchmarks.peers [--variations] [--plot FILE] [WORKLOAD ...]

Every tool's answers are compared with eager PyTorch before it is timed. Times are net: what the
same binding takes to call a model that does next to nothing is subtracted. So that noise in this
subtraction cannot favour rushlight, its time is never taken as less than what it measures inside C.
"""

import argparse
import copy
import statistics
import sys
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import workloads
from benchmarks.tools import TOOLS, Runner
from benchmarks.variations import VARIATIONS

TURNS = 5


@dataclass
class Row:
    """One workload. A tool that fails on it is left out."""

    times: dict[str, float] = field(default_factory=dict)
    ram: dict[str, int] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        peers = [us for tool, us in self.times.items() if tool != "rushlight"]
        return min(peers) / self.times["rushlight"]


def check(runner: Runner, module, calls) -> None:
    reference = copy.deepcopy(module)
    for args in calls[:16]:
        got = tree_leaves(runner.step(*map(runner.convert, args)))
        for mine, theirs in zip(got, tree_leaves(reference(*args)), strict=True):
            np.testing.assert_allclose(np.asarray(mine), theirs.numpy(), rtol=1e-3, atol=1e-4)


def microseconds(runner: Runner, calls, seconds: float = 0.2) -> float:
    """Mean time of a call in the fastest pass over all the calls."""
    prepared = [tuple(map(runner.convert, args)) for args in calls]
    best, deadline, passes = float("inf"), time.perf_counter() + seconds, 0
    while passes < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for args in prepared:
            runner.step(*args)
        best, passes = min(best, time.perf_counter() - start), passes + 1
    return best / len(calls) * 1e6


def overheads() -> dict[str, float]:
    calls = [(torch.zeros(1),)] * 64
    runners = {tool: build(torch.nn.ReLU().eval(), calls[0]) for tool, build in TOOLS.items()}
    return take_turns(runners, calls, dict.fromkeys(TOOLS, 0.0))


def measure(name: str, recipe: workloads.Recipe, idle: dict[str, float]) -> Row:
    module, calls = workloads.build(recipe)
    runners, row = {}, Row()
    for tool, build in TOOLS.items():
        try:
            runner = build(module, calls[0])
            check(runner, module, calls)
            runners[tool] = runner
        except Exception as error:
            if tool == "rushlight":
                raise
            reason = str(error).strip().split("\n")[0][:80]
            print(f"{name}: {tool} fails: {type(error).__name__} {reason}", file=sys.stderr)
    row.times = take_turns(runners, calls, idle)
    row.ram = {tool: runner.ram for tool, runner in runners.items() if runner.ram}
    return row


def take_turns(runners: dict[str, Runner], calls, idle: dict[str, float]) -> dict[str, float]:
    """The best net time of each tool. In turns, a slow spell of the machine hits no tool alone."""
    best = dict.fromkeys(runners, float("inf"))
    for _ in range(TURNS):
        for tool, runner in runners.items():
            net = microseconds(runner, calls) - idle[tool]
            best[tool] = min(best[tool], max(net, runner.native_microseconds(calls)))
    return best


def line(name: str, row: Row) -> str:
    times = (f"{row.times[tool]:,.1f}" if tool in row.times else "fails" for tool in TOOLS)
    plans = [size for tool, size in row.ram.items() if tool != "rushlight"]
    ram = [f"{row.ram['rushlight']:,}", f"{min(plans):,}" if plans else "fails"]
    return f"| {' | '.join([name, *times, f'{row.speedup:.2f}', *ram])} |"


def plot(rows: dict[str, Row], path: str) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rushlight"})
    figure = Figure(figsize=(7, 0.32 * len(rows) + 1), layout="tight")
    axes = figure.subplots()
    colours = ["#d98e1b" if name in workloads.STREAMING else "#7f9db9" for name in rows]
    bars = axes.barh(list(rows), [row.speedup for row in rows.values()], color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("times faster than the fastest peer (orange: streaming workloads)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description="Times rushlight beside its peers.")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--variations", action="store_true", help="other shapes of the same kinds")
    parser.add_argument("--plot", metavar="FILE", help="also draw the speed-ups")
    options = parser.parse_args()
    recipes = {**workloads.ALL, **VARIATIONS}
    if unknown := set(options.names) - recipes.keys():
        parser.error(f"no workload {unknown.pop()}; choose from {', '.join(recipes)}")
    names = options.names or (VARIATIONS if options.variations else workloads.ALL)

    torch.set_num_threads(1)
    idle = overheads()
    print("Binding overhead, us:", ", ".join(f"{tool} {us:.1f}" for tool, us in idle.items()))
    headings = ["Microseconds", *TOOLS, "Speed-up", "Our RAM", "ExecuTorch's plan"]
    print(f"| {' | '.join(headings)} |\n| --- {'| ---: ' * (len(headings) - 1)}|")
    rows = {}
    for name in names:
        rows[name] = measure(name, recipes[name], idle)
        print(line(name, rows[name]), flush=True)
    if streaming := [row.speedup for name, row in rows.items() if name not in workloads.TINY]:
        print(
            f"Geometric mean over streaming workloads: {statistics.geometric_mean(streaming):.2f}"
        )
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
