"""Networks of real size on rushlight, ONNX Runtime and OpenVINO, which take turns in one run.

    python -m benchmarks.large_networks [NETWORK ...]

A time is a tool's fastest call. An error is the distance from eager PyTorch's float32 result, over
that result's length. In int8 a peer runs the faster of ONNX Runtime's two kinds of quantisation.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime import quantization
from torch import Tensor, nn

import rushlight

Run = Callable[[np.ndarray], np.ndarray]
TURNS, SECONDS_A_TURN, CALIBRATION_CALLS = 6, 0.4, 6


class FirstResult(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0]


def classifier(config: transformers.PreTrainedConfig) -> tuple[nn.Module, Tensor]:
    """With random weights, and batch norms fitted to the images so that no layer dies out."""
    network = transformers.AutoModelForImageClassification.from_config(config)
    images = torch.randn(CALIBRATION_CALLS, 3, 224, 224)
    for norm in (each for each in network.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.bias.fill_(1.5)
    network.train()(images)
    return network, images


NETWORKS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "resnet18": lambda: classifier(
        transformers.ResNetConfig(
            layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, num_labels=1000
        )
    ),
    "mobilenet_v2": lambda: classifier(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    ),
    "minilm": lambda: (
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        torch.randint(1000, 9000, (CALIBRATION_CALLS, 128)),
    ),
    "whisper": lambda: (
        transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder,
        torch.randn(1, 80, 3000),
    ),
}
"""Each gives a network and its inputs. With only one there is nothing to calibrate int8 on."""


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs: Tensor) -> None:
        self.feeds = ({"x": x.numpy()} for x in inputs.split(1))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantized_files(path: Path, inputs: Tensor) -> list[Path]:
    """Of a transformer only the linear layers are quantised, since more would ruin it."""
    model, static, dynamic = onnx.load(path), path.with_stem("static"), path.with_stem("dynamic")
    model.graph.ClearField("value_info")
    onnx.save(model, path)
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    if any(node.op_type == "Conv" for node in model.graph.node):
        quantization.quantize_static(path, static, Calibration(inputs), **options)
        return [static]
    weights = {tensor.name for tensor in model.graph.initializer}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    options["nodes_to_quantize"] = [node.name for node in products if node.input[1] in weights]
    options["extra_options"] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    quantization.quantize_static(path, static, Calibration(inputs), **options)
    quantization.quantize_dynamic(path, dynamic, ["MatMul"], per_channel=True)
    return [static, dynamic]


def on_onnxruntime(path: Path, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the others
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def on_openvino(path: Path, threads: int) -> Run:
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def take_turns(runs: list[Run], x: np.ndarray) -> list[float]:
    """Milliseconds."""
    best = [float("inf")] * len(runs)
    for _, (number, run) in itertools.product(range(TURNS), enumerate(runs)):
        end = time.perf_counter() + SECONDS_A_TURN
        while (start := time.perf_counter()) < end:
            run(x)
            best[number] = min(best[number], 1e3 * (time.perf_counter() - start))
    return best


def measure(name: str, folder: Path) -> dict[tuple[str, int], float]:
    """Prints a row for each type and number of threads, and gives the speed-ups."""
    torch.manual_seed(0)
    network, inputs = NETWORKS[name]()
    module, x, path = FirstResult(network).eval(), inputs[:1], folder / "float.onnx"
    torch.onnx.export(module, (x,), path, input_names=["x"], external_data=False, verbose=False)
    sources = {"float32": ((module, (x,)), [path])}
    if len(inputs) > 1:
        program = rushlight.quantize(module, [(each,) for each in inputs.split(1)])
        sources["int8"] = (program,), quantized_files(path, inputs)
    exact, speedups = module(x).numpy(), {}
    for (dtype, (source, files)), threads in itertools.product(sources.items(), (1, 2)):
        runs = [rushlight.compile(*source, threads=threads)]
        runs += (load(file, threads) for load in (on_onnxruntime, on_openvino) for file in files)
        errors = [np.linalg.norm(run(x.numpy()) - exact) / np.linalg.norm(exact) for run in runs]
        ours, *others = zip(take_turns(runs, x.numpy()), errors, strict=True)
        peers = min(others[: len(files)]), min(others[len(files) :])
        speedups[dtype, threads] = speedup = min(peers)[0] / ours[0]
        times = " | ".join(f"{milliseconds:.1f}" for milliseconds, _ in (ours, *peers))
        ending = f"{speedup:.2f} | {ours[1]:.1g} | {min(peers)[1]:.1g}"
        print(f"| {name} | {dtype} | {threads} | {times} | {ending} |", flush=True)
    return speedups


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Times large networks beside two peers.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NETWORKS)}; all by default")
    torch.set_num_threads(1)
    headings = "Type | Threads | rushlight | ONNX Runtime | OpenVINO | Speed-up"
    print(f"| Milliseconds | {headings} | Our error | The faster peer's |")
    columns = defaultdict(list)
    for name in parser.parse_args().names or NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            for key, speedup in measure(name, Path(folder)).items():
                columns[key].append(speedup)
    for (dtype, threads), speedups in columns.items():
        print(f"Geometric mean, {dtype} on {threads}: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()
