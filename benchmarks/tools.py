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


def onnxruntime(module, args) -> Runner:
    import onnxruntime as ort

    keep = torch.export.default_decompositions()
    for op in (torch.ops.aten.linear, torch.ops.aten.scaled_dot_product_attention):
        keep.pop(op.default, None)
    wrapped = StateAsArguments(export(module, args).run_decompositions(keep)).eval()
    state = [wrapped.tensors[name] for name in wrapped.names]
    model = torch.onnx.export(wrapped, (*state, *args), dynamo=True, verbose=False).model_proto
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    held = [tensor.numpy() for tensor in state]

    def step(*inputs):
        results = session.run(None, dict(zip(names, (*held, *inputs), strict=True)))
        held[:] = results[: len(held)]
        return results[len(held) :]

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
    "AOTInductor": aot_inductor,
}
