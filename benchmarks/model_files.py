"""Times a model compiled from its ONNX file beside ONNX Runtime on that file, on one thread.

    python -m benchmarks.model_files [gtcrn.onnx]

Silero VAD comes with its package. GTCRN's streaming file is in its authors' repository. Both tools
take turns through their Python bindings, and the cost of those is left in.
"""

import sys
import time

import numpy as np
import onnxruntime

import rushlight
from examples.voice_activity.detect import FILE

TURNS, CALLS = 15, 300
GTCRN_STATE = {
    "conv_cache": (2, 1, 16, 16, 33),
    "tra_cache": (2, 3, 1, 1, 16),
    "inter_cache": (2, 1, 33, 16),
}


def compare(name, path, inputs, state, constants):
    """`inputs` has one name and shape. `state` maps an input to its output and its shape."""
    ((port, shape),) = inputs.items()
    shapes = inputs | {key: lengths for key, (_, lengths) in state.items()}
    pairs = {key: output for key, (output, _) in state.items()}
    model = rushlight.compile(
        rushlight.import_model(path, shapes=shapes, state=pairs, constants=constants)
    )
    frames = list(0.1 * np.random.default_rng(0).standard_normal((CALLS, *shape), np.float32))
    rushlight.verify(model, path, frames[:16], rtol=1e-3, atol=1e-3)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    held = {key: np.zeros(shapes[key], np.float32) for key in state} | constants
    outputs = [session.get_outputs()[0].name, *pairs.values()]

    def theirs(frame):
        held[port] = frame
        held.update(zip(pairs, session.run(outputs, held)[1:], strict=True))

    best = dict.fromkeys((model, theirs), float("inf"))
    for _ in range(TURNS):
        for step in best:
            start = time.perf_counter()
            for frame in frames:
                step(frame)
            best[step] = min(best[step], (time.perf_counter() - start) / CALLS * 1e6)
    ours, peer = best.values()
    print(f"| {name} | {ours:.1f} | {peer:.1f} | {peer / ours:.1f} |")
    return model, frames


def main():
    print("| Model | rushlight, us | ONNX Runtime, us | Speed-up |\n| --- | ---: | ---: | ---: |")
    state = {"state": ("stateN", (2, 1, 128))}
    compare("Silero VAD", FILE, {"input": (1, 576)}, state, {"sr": np.array(16000)})
    for path in sys.argv[1:]:
        state = {name: (f"{name}_out", shape) for name, shape in GTCRN_STATE.items()}
        compare("GTCRN", path, {"mix": (1, 257, 1, 2)}, state, {})


if __name__ == "__main__":
    main()
