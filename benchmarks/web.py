"""Times the target wasm beside onnxruntime-web under Node, and compares what a page downloads.

    python -m benchmarks.web FOLDER

npm must have installed onnxruntime-web in the folder. Silero VAD is its authors' file for 16 kHz
alone, which is the peer's smallest and fastest. Both tools have one thread and take turns.
"""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import rushlight
from benchmarks import workloads
from benchmarks.tools import to_onnx
from examples.voice_activity.detect import FILE

CALLS = 200
RUNTIME = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")
"""The least of onnxruntime-web that a page needs."""


def silero():
    path = FILE.with_name("silero_vad_16k_op15.onnx")
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    program = rushlight.import_model(
        path, shapes=shapes, state={"state": "stateN"}, constants={"sr": 16000}
    )
    ports = {"input": "input", "output": "output", "state": {"state": "stateN"}, "rate": "sr"}
    return (program,), path.read_bytes(), ports | {"shapes": shapes}


def gru_denoiser():
    module, calls = workloads.load("gru_denoiser")
    data, state = to_onnx(module, calls[0])
    graph = onnx.load_from_string(data).graph
    inputs, outputs = ([each.name for each in side] for side in (graph.input, graph.output))
    count = len(state)
    ports = {
        "input": inputs[count],
        "output": outputs[count],
        "state": dict(zip(inputs[:count], outputs, strict=False)),
        "shapes": {
            name: list(x.shape) for name, x in zip(inputs, [*state, *calls[0]], strict=True)
        },
    }
    return (module, calls[0]), data, ports


def download(files):
    """In kilobytes, as the files are and after gzip."""
    contents = [file.read_bytes() for file in files]
    return np.array([sum(map(len, contents)), sum(len(gzip.compress(c)) for c in contents)]) / 1000


def main(folder):
    script = shutil.copy(Path(__file__).with_name("web.mjs"), folder)
    runtime = [folder / "node_modules/onnxruntime-web/dist" / name for name in RUNTIME]
    print("| Model | rushlight, us | onnxruntime-web, us | Speed-up | Download, kB | With gzip |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for build in (silero, gru_denoiser):
        (source, data, ports), place = build(), folder / build.__name__
        rushlight.compile(*source, target="wasm", name="net").save(place)
        (place / "net.onnx").write_bytes(data)
        task = json.dumps({"folder": build.__name__, "calls": CALLS, **ports})
        ours, peer = json.loads(subprocess.check_output(["node", script, task]))
        mine = download([place / "net.wasm", place / "net.mjs"])
        theirs = download([place / "net.onnx", *runtime])
        sizes = (f"{a:,.0f} of {b:,.0f} ({a / b:.2f})" for a, b in zip(mine, theirs, strict=True))
        times = f"{ours:.1f} | {peer:.1f} | {peer / ours:.1f}"
        print(f"| {build.__name__} | {times} | {' | '.join(sizes)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
