"""Instructions, code and RAM of int8 models on emulated cores, beside CMSIS-NN.

    python -m benchmarks.cortex_m

The counts are exact and the same on every machine, so CMSIS-NN's are recorded here and not rerun.
They are for its commit 99f736a, with per-channel weights and the best build found for each core,
summed over layers. Ours are for a whole call, with float inputs and outputs.
"""

import os
from dataclasses import dataclass

import torch

import rushlight
from benchmarks import workloads

CORES = ("cortex-m4", "cortex-m55")


@dataclass(frozen=True)
class Anchor:
    instructions: int
    code_bytes: int


CMSIS_NN = {
    ("ds_cnn", "cortex-m4"): Anchor(7_349_695, 22_606),
    ("autoencoder", "cortex-m4"): Anchor(580_436, 7_742),
    ("resnet8", "cortex-m4"): Anchor(28_577_787, 17_592),
    ("ds_cnn", "cortex-m55"): Anchor(1_725_346, 12_192),
    ("autoencoder", "cortex-m55"): Anchor(63_720, 3_080),
    ("resnet8", "cortex-m55"): Anchor(4_600_479, 7_670),
}


def measure(name: str, core: str) -> str:
    module, calls = workloads.load(name)
    program, counts = rushlight.quantize(module, calls), []
    for compiler in ("gcc", "clang"):
        os.environ["RUSHLIGHT_CROSS_COMPILER"] = compiler
        model = rushlight.compile(program, target=core)
        counts.append(model.benchmark(calls[:4]).instructions)
    (gcc, clang), report, anchor = counts, model.report, CMSIS_NN.get((name, core))
    pairs = zip(model.run(calls), [module(*call) for call in calls], strict=True)
    mine, theirs = (
        torch.cat([y.flatten() for each in side for y in each]) for side in zip(*pairs, strict=True)
    )

    def beside(ours: float, field: str) -> str:
        return f"{ours:,.0f}" + (f" ({ours / getattr(anchor, field):.2f})" if anchor else "")

    cells = [name, core, beside(clang, "instructions"), beside(gcc, "instructions")]
    cells += [beside(report.image.code_bytes, "code_bytes")]
    cells += [f"{report.state_bytes + report.scratch_bytes:,}", f"{report.image.stack_bytes:,}"]
    return f"| {' | '.join(cells)} | {(mine - theirs).norm() / theirs.norm():.1%} |"


def main() -> None:
    print("| Model | Core | Clang | GCC | Code | State and scratch | Stack | Error |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name in (*workloads.TINY, "gated_spotter", "streaming_tcn", "gru_denoiser"):
        for core in CORES:
            print(measure(name, core), flush=True)
    module, calls = workloads.load("gated_spotter")
    for core in CORES:
        model = rushlight.compile(rushlight.quantize(module, calls), target=core)
        loud, quiet = (model.benchmark([call]).instructions for call in calls[:2])
        print(f"gated_spotter on {core}: a quiet frame {quiet:,.0f}, a loud one {loud:,.0f}")


if __name__ == "__main__":
    main()
