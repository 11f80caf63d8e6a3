"""Builds a workload on rushlight, and on each tool that a user would pick instead."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import rushlight


@dataclass
class Runner:
    step: Callable
    convert: Callable = lambda tensor: tensor
    ram: int | None = None
    native_microseconds: Callable = lambda calls: 0.0


class Named(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *args):
        return self.net(*args)


def export(module, args):
    """The named wrapper spares XNNPACK parameter names that start with a digit."""
    return torch.export.export(Named(copy.deepcopy(module)).eval(), args)


def executorch(module, args, xnnpack: bool, reinplace: bool = True) -> Runner:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
    edge = to_edge_transform_and_lower(
        export(module, args), partitioner=[XnnpackPartitioner()] if xnnpack else None
    )
    config = ExecutorchBackendConfig(
        run_reinplace_pass=reinplace, passes=[InitializedMutableBufferPass([""])]
    )
    program = edge.to_executorch(config)
    if reinplace:  # its in-place kernel refuses some index patterns only when it runs
        try:
            portable_lib._load_for_executorch_from_buffer(program.buffer).forward(args)
        except RuntimeError:
            return executorch(module, args, xnnpack, reinplace=False)
    loaded = portable_lib._load_for_executorch_from_buffer(program.buffer)
    planned = sum(program.executorch_program.execution_plan[0].non_const_buffer_sizes)
    return Runner(lambda *inputs, keep=program: loaded.forward(inputs), ram=planned)


class StateAsArguments(torch.nn.Module):
    """ONNX has no mutable buffers: takes them as arguments and returns their next values."""

    def __init__(self, program) -> None:
        super().__init__()
        signature = program.graph_signature
        self.graph_module = program.graph_module
        self.specs = signature.input_specs
        self.names = list(signature.buffers_to_mutate.values())
        self.tensors = {**program.state_dict, **program.constants}

    def forward(self, *args):
        state = dict(zip(self.names, args, strict=False))
        user = iter(args[len(self.names) :])
        tensors = self.tensors | state
        return self.graph_module(
            *[tensors[s.target] if s.target else next(user) for s in self.specs]
        )


def to_onnx(module, args) -> tuple[bytes, list]:
    """The file's bytes, and the initial value of the state, which leads its inputs and outputs."""
    keep = torch.export.default_decompositions()
    for op in (torch.ops.aten.linear, torch.ops.aten.scaled_dot_product_attention):
        keep.pop(op.default, None)
    wrapped = StateAsArguments(export(module, args).run_decompositions(keep)).eval()
    state = [wrapped.tensors[name] for name in wrapped.names]
    model = torch.onnx.export(wrapped, (*state, *args), dynamo=True, verbose=False).model_proto
    return model.SerializeToString(), [tensor.numpy() for tensor in state]


def onnxruntime(module, args) -> Runner:
    import onnxruntime as ort

    model, held = to_onnx(module, args)
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    names = [value.name for value in session.get_inputs()]

    def step(*inputs):
        results = session.run(None, dict(zip(names, (*held, *inputs), strict=True)))
        held[:] = results[: len(held)]
        return results[len(held) :]

    return Runner(step, torch.Tensor.numpy)


def openvino(module, args) -> Runner:
    """It keeps the state itself, which is its fastest way."""
    import openvino as ov
    from openvino.passes import MakeStateful, Manager

    data, state = to_onnx(module, args)
    core = ov.Core()
    model = core.read_model(data)
    pairs = list(zip(model.get_parameters(), model.get_results(), strict=False))[: len(state)]
    initial = {
        parameter.friendly_name + result.friendly_name: value
        for (parameter, result), value in zip(pairs, state, strict=True)
    }
    if pairs:
        manager = Manager()
        manager.register_pass(MakeStateful(pairs))
        manager.run_passes(model)
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    for variable in request.query_state():
        variable.state = ov.Tensor(initial[variable.name])

    def step(*inputs):
        return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return Runner(step, torch.Tensor.numpy)


def aot_inductor(module, args) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(
            export(module, args), package_path=str(Path(folder, "model.pt2"))
        )
        loader = torch._inductor.aoti_load_package(path, run_single_threaded=True).loader
    return Runner(lambda *inputs: loader.boxed_run(list(inputs)))


def ours(module, args) -> Runner:
    model = rushlight.compile(module, args)
    ram = model.report.state_bytes + model.report.scratch_bytes
    return Runner(model, torch.Tensor.numpy, ram, lambda calls: model.benchmark(calls).microseconds)


TOOLS: dict[str, Callable[..., Runner]] = {
    "rushlight": ours,
    "ExecuTorch": lambda module, args: executorch(module, args, xnnpack=False),
    "with XNNPACK": lambda module, args: executorch(module, args, xnnpack=True),
    "ONNX Runtime": onnxruntime,
    "OpenVINO": openvino,
    "AOTInductor": aot_inductor,
}
