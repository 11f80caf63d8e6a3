"""How run time follows the length of a history, and compile time the depth of a model.

python -m benchmarks.scaling
"""

import os
import tempfile
import time
import timeit
from collections.abc import Callable
from inspect import signature

import numpy as np
import torch
from torch.export import Dim
from transformers import AutoModel

import rushlight
from benchmarks import workloads
from benchmarks.variations import Decoder, Tcn
from benchmarks.workloads import noise

Timer = Callable[[], float]
DILATIONS = [2**i for i in range(8)]


def compiled(recipe: workloads.Recipe) -> tuple[rushlight.Model, workloads.Calls, float]:
    """Also gives the seconds from module to running model, with an empty cache."""
    module, calls = workloads.build(recipe)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RUSHLIGHT_CACHE"] = cache
        start = time.perf_counter()
        model = rushlight.compile(module, calls[0])
        model(*calls[0])
        return model, calls, time.perf_counter() - start


def compare(title: str, unit: str, small: float, large: float) -> None:
    print(f"{title}: {small:.2f} {unit}, then {large:.2f} {unit} ({large / small:.2f} times)")


def in_c(model: rushlight.Model, calls: workloads.Calls) -> Timer:
    return lambda: model.benchmark(calls).microseconds


def in_turn(*timers: Timer, turns: int = 20) -> list[float]:
    """The best of each. They alternate, so that a busy spell on the machine falls on all alike."""
    return np.min([[timer() for timer in timers] for _ in range(turns)], 0).tolist()


def at_position_100(context: int) -> Timer:
    model, calls, _ = compiled(lambda: (workloads.KvDecoder(context), workloads.tokens()))
    model.run(calls[:100])
    return in_c(model, [calls[100]] * 32)


def with_dilations(factor: int) -> Timer:
    """Over enough calls for every ring to go round."""
    dilations = [factor * dilation for dilation in DILATIONS]
    model, calls, _ = compiled(lambda: (Tcn(64, dilations), noise(1, 40, 1)))
    return in_c(model, calls * 160)


class OfflineTcn(workloads.StreamingTcn):
    """The same layers as they would be trained: on whole sequences, with padding on the left."""

    def __init__(self) -> None:
        super().__init__()
        for block in self.blocks:
            padding = torch.nn.ConstantPad1d((block[0].reach, 0), 0.0)
            block[0] = torch.nn.Sequential(padding, block[0].conv)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        x = self.stem(frames)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mT).softmax(2)


def compare_streamed() -> None:
    by_hand, calls, _ = compiled(workloads.ALL["streaming_tcn"])
    module, clips = workloads.build(lambda: (OfflineTcn(), noise(1, 40, 100)))
    models = by_hand, rushlight.compile(rushlight.stream(module, clips[0])[0])
    title = "streaming_tcn by hand, and by `stream`"
    compare(title, "us", *in_turn(*(in_c(model, calls * 16) for model in models)))
    compare(title, "KB", *((m.report.state_bytes + m.report.scratch_bytes) / 1e3 for m in models))


def compare_varying() -> None:
    def beside_fixed(title: str, module: torch.nn.Module, axis: int, most: int, *examples) -> None:
        shapes = {next(iter(signature(module.forward).parameters)): {axis: Dim("n", max=most)}}
        varying = rushlight.compile(module.eval(), (examples[0],), dynamic_shapes=shapes)
        for x in examples:
            timers = (
                in_c(model, [(x,)] * 4) for model in (rushlight.compile(module, (x,)), varying)
            )
            compare(
                f"{title} at {x.shape[axis]}, fixed and up to {most}",
                "us",
                *in_turn(*timers, turns=4),
            )

    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    beside_fixed("MiniLM", encoder, 1, 256, *(torch.randint(9000, (1, n)) for n in (32, 100, 256)))
    beside_fixed("wavenet_amp", workloads.WavenetAmp(), 2, 512, torch.randn(1, 1, 64))


def python_overhead(name: str) -> float:
    model, calls, _ = compiled(workloads.ALL[name])
    arrays = [tuple(np.asarray(x) for x in call) for call in calls]

    def in_python() -> float:
        passes = timeit.repeat(lambda: [model(*call) for call in arrays], number=1, repeat=500)
        return 1e6 * min(passes) / len(calls)

    outside, inside = in_turn(in_python, in_c(model, calls))
    return outside - inside


def main() -> None:
    torch.set_num_threads(1)
    compiled(lambda: (torch.nn.Linear(2, 2), noise(2)))  # finishes the imports
    for name, recipe in workloads.ALL.items():
        model, _, seconds = compiled(recipe)
        report = model.report
        scratch = f"scratch {report.scratch_bytes:,} for {report.scratch_bound_bytes:,} live"
        print(f"{name}: {seconds:.1f} s from module to running model, {scratch}")
    for title, deepened in (
        ("streaming_tcn", lambda n: (Tcn(64, DILATIONS * n), noise(1, 40, 1))),
        ("kv_decoder", lambda n: (Decoder(128, 4, 512, 4 * n), [(torch.tensor([0]),) * 2])),
    ):
        seconds = (compiled(lambda n=n, make=deepened: make(n))[2] for n in (1, 10))
        compare(f"compiling a {title} ten times deeper", "s", *seconds)
    compare(
        "kv_decoder at position 100, context times ten",
        "us",
        *in_turn(*map(at_position_100, (512, 5120))),
    )
    compare("streaming_tcn, dilations times ten", "us", *in_turn(*map(with_dilations, (1, 10))))
    compare_streamed()
    compare_varying()
    for name in ("gru_denoiser", "greedy_loop"):
        print(f"{name}: a Python call costs {python_overhead(name):.1f} us more than its C")


if __name__ == "__main__":
    main()
