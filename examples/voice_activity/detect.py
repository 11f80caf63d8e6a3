"""Compiles Silero VAD from its own ONNX file to C, and finds the speech in a recording.

python -m examples.voice_activity.detect [RECORDING] [--save DIR]
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr
import torch

import rushlight
from examples.voice_activity.silero import CHUNK, SAMPLE_RATE

SAMPLE = Path(__file__).with_name("speech.wav")  # spoken by espeak-ng
FILE = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"
"""The network and its weights are by the Silero team (MIT)."""
CONTEXT, STATE_SHAPE = 64, (2, 1, 128)
STARTS_ABOVE, ENDS_BELOW = 0.5, 0.35
SHORTEST_PAUSE_SECONDS = 0.25


class Detector(torch.nn.Module):
    """The file wants each chunk behind the end of the one before, which this keeps."""

    def __init__(self) -> None:
        super().__init__()
        self.network = rushlight.import_model(
            FILE,
            shapes={"input": (1, CONTEXT + CHUNK), "state": STATE_SHAPE},
            state={"state": "stateN"},
            constants={"sr": SAMPLE_RATE},
        ).module()
        self.context = torch.zeros(1, CONTEXT)

    def forward(self, chunk: torch.Tensor) -> torch.Tensor:
        window, self.context = torch.cat([self.context, chunk], 1), chunk[:, -CONTEXT:]
        return self.network(window)


def on_onnx_runtime(chunks: np.ndarray) -> np.ndarray:
    session, found = onnxruntime.InferenceSession(FILE), []
    window, state = np.zeros((1, CONTEXT), np.float32), np.zeros(STATE_SHAPE, np.float32)
    for chunk in chunks:
        window = np.concatenate([window[:, -CONTEXT:], chunk], 1)
        inputs = {"input": window, "state": state, "sr": np.array(SAMPLE_RATE)}
        probability, state = session.run(None, inputs)
        found.append(probability.item())
    return np.array(found)


def read_chunks(path: Path) -> np.ndarray:
    """Any rate and number of channels, as `[calls, 1, CHUNK]` at 16 kHz."""
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        reason = error.error_string if path.exists() else "there is no such file."
        raise SystemExit(f"Cannot read {path}: {reason}") from None
    if not len(samples):
        raise SystemExit(f"{path} holds no sound.")
    mono = soxr.resample(samples.mean(axis=1), rate, SAMPLE_RATE)
    return np.pad(mono, (0, -len(mono) % CHUNK)).reshape(-1, 1, CHUNK)


def segments(probabilities: np.ndarray) -> list[tuple[float, float]]:
    """The start and end of each stretch of speech, in seconds."""
    found: list[tuple[float, float]] = []
    speaking, seconds = False, CHUNK / SAMPLE_RATE
    for number, probability in enumerate(probabilities):
        speaking = probability >= (ENDS_BELOW if speaking else STARTS_ABOVE)
        if speaking:
            start = number * seconds
            continues = found and start - found[-1][1] < SHORTEST_PAUSE_SECONDS
            found.append((found.pop()[0] if continues else start, start + seconds))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Finds the speech in a recording.")
    parser.add_argument("recording", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--save", type=Path, metavar="DIR", help="also save the C library here")
    options = parser.parse_args()
    chunks = read_chunks(options.recording)

    model = rushlight.compile(Detector(), torch.zeros(1, CHUNK), name="vad")
    probabilities = np.array([model(chunk).item() for chunk in chunks])
    expected = on_onnx_runtime(chunks)

    print(f"{options.recording.name}: {len(chunks)} chunks of {CHUNK} samples")
    for start, end in segments(probabilities):
        print(f"  speech from {start:5.2f} s to {end:5.2f} s")
    report = model.report
    print(f"largest difference from ONNX Runtime: {np.abs(probabilities - expected).max():.1e}")
    print(f"time per chunk: {model.benchmark(chunks[:256]).microseconds:.1f} us")
    print(f"RAM: {report.state_bytes:,} bytes of state and {report.scratch_bytes:,} of scratch")
    if options.save:
        model.save(options.save)


if __name__ == "__main__":
    main()
