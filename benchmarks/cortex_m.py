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
OTHER_CORES = ("cortex-m0plus", "cortex-m33", "rv32imc")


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


def measure_in_integers(name: str) -> str:
    """With int8 inputs and outputs, so that a core without an FPU needs no float."""
    module, calls = workloads.load(name)
    program, cells = rushlight.quantize(module, calls, int8_io=True), [name]
    for core in OTHER_CORES:
        model = rushlight.compile(program, target=core)
        codes = model.manifest.signatures[0].inputs[0].quantization.quantize(calls[0][0].numpy())
        count = model.benchmark([(codes,)]).instructions
        multiply_adds = sum(kernel.multiply_adds for kernel in model.report.kernels)
        cells.append(f"{count:,.0f} ({count / multiply_adds:.1f})")
    return f"| {' | '.join(cells)} |"


class Spectrum(torch.nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.fft.rfft(x))


def mel_filters(bins: int, bands: int) -> torch.nn.Linear:
    """Triangles that are evenly spaced on the mel scale, up to 8 kHz."""
    pitch = torch.log1p(torch.linspace(0, 8000, bins) / 700)
    distance = pitch / pitch[-1] * (bands + 1) - torch.arange(1, bands + 1)[:, None]
    layer = torch.nn.Linear(bins, bands, bias=False)
    layer.weight.data = (1 - distance.abs()).relu()
    return layer


def measure_audio(name: str, module: torch.nn.Module, length: int) -> str:
    call = (torch.rand(1, length),)
    models = [rushlight.compile(module.eval(), call, target=core) for core in CORES]
    cells = [model.benchmark([call]).instructions for model in models]
    cells.append(models[0].report.image.flash_bytes)
    return f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |"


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
    print(f"\n| Model | {' | '.join(OTHER_CORES)} |\n| --- | ---: | ---: | ---: |")
    for name in workloads.TINY:
        print(measure_in_integers(name), flush=True)
    print(f"\n| Step | {' | '.join(CORES)} | Flash on the M4 |\n| --- | ---: | ---: | ---: |")
    for length in (400, 512, 1024):
        print(measure_audio(f"`rfft` of {length} samples", Spectrum(), length))
    print(measure_audio("40 mel filters on 513 bins", mel_filters(513, 40), 513))


if __name__ == "__main__":
    main()
