"""Takes an offline keyword network to a Cortex-M4, one frame a call.

    python -m examples.keyword_stream.spot [FOLDER]

The network sees one second of features: 49 frames of 10 coefficients. Its weights are seeded and
random, since the example is about cost. With a FOLDER, the streamed model is saved there, with
a self-test for examples/firmware.
"""

import sys

import torch
from torch import Tensor, nn

import rushlight

FEATURES, FRAMES, WIDTH, WORDS = 10, 49, 48, 12


def network() -> nn.Module:
    """Written for whole clips, as it would be trained. Each output frame scores the last second."""
    torch.manual_seed(0)
    layers: list[nn.Module] = [nn.Conv1d(FEATURES, WIDTH, 3), nn.ReLU()]
    for dilation in (2, 4, 8):
        layers += [
            nn.Conv1d(WIDTH, WIDTH, 3, dilation=dilation, groups=WIDTH),
            nn.Conv1d(WIDTH, WIDTH, 1),
            nn.BatchNorm1d(WIDTH),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AvgPool1d(19, 1), nn.Conv1d(WIDTH, WORDS, 1)).eval()


def frames_of(clip: Tensor) -> list[tuple[Tensor]]:
    return [(frame.contiguous(),) for frame in clip.split(1, -1)]


def main(folder: str | None = None) -> float:
    """Returns how many times cheaper a frame is than the window."""
    module, clip = network(), torch.randn(1, FEATURES, 3 * FRAMES)
    frames = frames_of(clip)
    program, delay = rushlight.stream(module, (clip,), axis=-1, chunk=1)
    streamed = rushlight.compile(
        rushlight.quantize(program, frames), target="cortex-m4", name="kws"
    )

    windows = [(window.contiguous(),) for window in clip.split(FRAMES, -1)]
    offline = rushlight.compile(rushlight.quantize(module, windows), target="cortex-m4")

    scores, expected = torch.cat(streamed.run(frames), -1)[..., delay:], module(clip).detach()
    costs = [
        m.benchmark(calls).instructions for m, calls in ((offline, windows), (streamed, frames))
    ]
    print(f"The first scores come after {delay} frames.")
    print(
        f"Error against float on the whole clip: {(scores - expected).norm() / expected.norm():.1%}"
    )
    for label, model, cost in zip(
        ("window again", "one frame"), (offline, streamed), costs, strict=True
    ):
        print(f"{label}: {cost:,.0f} instructions, {model.report.image.ram_bytes:,} bytes of RAM")
    print(
        f"A frame costs {costs[0] / costs[1]:.0f} times fewer instructions (emulated, not cycles)."
    )
    if folder:
        streamed.save(folder, selftest=frames[: 2 * FRAMES])
    return costs[0] / costs[1]


if __name__ == "__main__":
    main(*sys.argv[1:2])
