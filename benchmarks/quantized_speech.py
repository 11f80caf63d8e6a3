"""Silero VAD, quantised to a `max_error`, beside its float self on speech that it has not heard.

    python -m benchmarks.quantized_speech [MAX_ERROR ...]

A limit of 0.9 gives plain int8. The program espeak-ng speaks the sentences.
Calibration and the test share no sentence, voice or noise.
"""

import io
import subprocess
import sys
from itertools import cycle, product

import numpy as np
import soundfile
import soxr
import torch

import rushlight
from examples.voice_activity.silero import CHUNK, SAMPLE_RATE, build

CALIBRATION = {
    "en-us": "The ferry leaves at nine, so pack the blue bag tonight.",
    "en-gb+f3": "Would you turn the kitchen lights off? Thank you.",
    "de+m2": "Morgen früh fahren wir über die Brücke zum Markt.",
}
TEST = {
    "en-gb-scotland+m4": "Seven geese crossed the road. Nobody stopped, and the bus was late.",
    "en-us+f2": "Remind me to water the plants on Thursday. No, make that Friday.",
    "fr+f4": "Il pleut depuis ce matin, et le jardin est plein de boue.",
    "es+m7": "La tienda de la esquina cierra a las ocho. Ven antes.",
    "en-029+m3": "Set a timer for twelve minutes, then play some jazz.",
}
PEAKS_DB = (-3, -15, -30)
SIGNAL_TO_NOISE_DB = (40, 20, 5)


def spoken(voice, text):
    """With a pause before and after, and a peak of one."""
    wav = subprocess.run(["espeak-ng", "-v", voice, "--stdout", text], capture_output=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    samples = np.pad(soxr.resample(samples, rate, SAMPLE_RATE), SAMPLE_RATE // 2)
    return samples[: len(samples) // CHUNK * CHUNK] / np.abs(samples).max()


def mixed(speech, peak_db, ratio_db, rng):
    """As calls, with noise of a random colour from white to brown."""
    spectrum = np.fft.rfft(rng.standard_normal(len(speech)))
    noise = np.fft.irfft(spectrum / (50 + np.arange(len(spectrum))) ** rng.random())
    noisy = speech + noise * speech.std() / noise.std() * 10 ** (-ratio_db / 20)
    chunks = (noisy * 10 ** (peak_db / 20)).astype(np.float32).reshape(-1, 1, CHUNK)
    return [(chunk,) for chunk in torch.from_numpy(chunks)]


def recordings():
    """The calls to calibrate on, and those to test on for each loudness and noise."""
    rng, conditions = np.random.default_rng(0), list(product(PEAKS_DB, SIGNAL_TO_NOISE_DB))
    heard, unheard = ([spoken(*pair) for pair in each.items()] for each in (CALIBRATION, TEST))
    pairs = zip(cycle(heard), conditions)
    calibration = [call for speech, levels in pairs for call in mixed(speech, *levels, rng)]
    tests = {c: [call for s in unheard for call in mixed(s, *c, rng)] for c in conditions}
    return calibration, tests


def decisions(model, calls):
    model.reset()
    return torch.cat(model.run(calls)).flatten().numpy() > 0.5


def main():
    module, example = build()
    calibration, tests = recordings()
    exact = rushlight.compile(module, example)
    expected = {levels: decisions(exact, calls) for levels, calls in tests.items()}
    floats = rushlight.compile(module, example, target="cortex-m4").benchmark(calibration[:2])
    print(f"{len(calibration):,} calls calibrate, and {sum(map(len, tests.values())):,} test.")
    for limit in [float(each) for each in sys.argv[1:]] or [0.9, None, 0.045]:
        program = rushlight.quantize(module, calibration, max_error=limit)
        model, device = (rushlight.compile(program, target=t) for t in ("host", "cortex-m4"))
        agreed = [decisions(model, tests[levels]) == each for levels, each in expected.items()]
        share = device.benchmark(calibration[:2]).instructions / floats.instructions
        print(
            f"max_error={limit}: {np.concatenate(agreed).mean():.2%} of the decisions agree, and "
            f"{min(each.mean() for each in agreed):.2%} at the worst levels. On a Cortex-M4: "
            f"{share:.2f} of float's instructions, {device.report.image.flash_bytes:,} "
            "bytes of flash."
        )


if __name__ == "__main__":
    main()
