"""A pass that replaces each linear layer with a stateful int8 operator, and the C behind it.

With inputs quantised as `x = scale * (q - zero_point)`, a layer needs `sum(w * (q - zero_point))`
for each output. Kernel libraries for Cortex-M compute `sum(w * q) - zero_point * sum(w)` instead,
and ask for a buffer in which to keep `sum(w)`. The pass gives each layer that buffer.

    python examples/custom_operator/int8_linear.py
"""

import importlib.util
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

import rushlight
from rushlight.graph import create_mutable_buffer, fold_noops, functionalize
from rushlight.graph.operators import name_of

HERE = Path(__file__).parent


@torch.library.custom_op("example::int8_linear", mutates_args=("sums", "ready"))
def int8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sums: Tensor,
    ready: Tensor,
    rows: int,
    inputs: int,
    outputs: int,
    input_scale: float,
    zero_point: int,
    weight_scale: float,
) -> Tensor:
    """What int8_linear.c does, in PyTorch. The sizes are arguments because C sees no shapes."""
    if not ready:
        sums.copy_(weight.sum(1))
        ready.fill_(True)
    quantized = ((x / input_scale).round() + zero_point).clamp(-128, 127).int()
    y = (quantized @ weight.int().T - zero_point * sums).float() * (input_scale * weight_scale)
    return y if bias is None else y + bias


@int8_linear.register_fake
def _(x, weight, *rest):
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def use_int8_linear(
    program: ExportedProgram, input_range: tuple[float, float] = (-4.0, 6.0)
) -> ExportedProgram:
    """A new ATen or edge program whose linear layers take inputs within `input_range`."""
    program = functionalize(program)  # a copy, so that the caller's weights stay as they are
    low, high = input_range
    input_scale = (high - low) / 255
    zero_point = round(-128 - low / input_scale)

    for weight in program.graph.find_nodes(op="placeholder"):
        target = program.graph_signature.inputs_to_parameters.get(weight.name)
        layers = linear_layers(weight) if target else []
        if not layers:
            continue
        weight_scale = quantize_weight(program, weight, target)
        outputs, inputs = weight.meta["val"].shape
        sums = create_mutable_buffer(
            program, f"{target}_sums", torch.zeros(outputs, dtype=torch.int32)
        )
        ready = create_mutable_buffer(program, f"{target}_ready", torch.tensor(False))
        for layer, x, bias in layers:
            sizes = (x.meta["val"].numel() // inputs, inputs, outputs)
            layer.target = torch.ops.example.int8_linear.default
            layer.args = (
                x,
                weight,
                bias,
                sums,
                ready,
                *sizes,
                input_scale,
                zero_point,
                weight_scale,
            )

    # The operator writes its buffers in place. This makes those writes outputs of the program.
    return fold_noops(functionalize(program))


def lower_to_edge(program: ExportedProgram):
    """ExecuTorch's edge manager for `program`, after its own `transform` has run the pass."""
    from executorch.exir import to_edge
    from executorch.exir.pass_base import ExportPass, PassResult

    class UseInt8Linear(ExportPass):
        def __init__(self, edge_program: ExportedProgram):
            super().__init__()
            self.edge_program = edge_program

        def call(self, graph_module):
            return PassResult(use_int8_linear(self.edge_program).graph_module, True)

    edge = to_edge(program)
    return edge.transform([UseInt8Linear(edge.exported_program())])


def linear_layers(weight: Node) -> list[tuple[Node, Node, Node | None]]:
    """Each layer that uses `weight`, with its input and bias. None if anything else uses it too."""
    layers = []
    for user in weight.users:
        if name_of(user) == "aten::linear" and user.args[1] is weight:
            layers.append((user, user.args[0], user.args[2] if len(user.args) > 2 else None))
        elif name_of(user) == "aten::permute_copy" and user.args[1] == [1, 0]:
            for product in user.users:  # `to_edge` has made the layer a transpose and a product
                is_product = name_of(product) in ("aten::mm", "aten::addmm") and not product.kwargs
                if not is_product or product.args[-1] is not user:
                    return []
                *bias, x, _ = product.args
                layers.append((product, x, bias[0] if bias else None))
        else:
            return []
    return layers


def quantize_weight(program: ExportedProgram, weight: Node, target: str) -> float:
    """Stores the weight as int8, and returns its scale."""
    data = program.state_dict[target].detach()
    scale = data.abs().max().item() / 127 or 1.0
    program.state_dict[target] = nn.Parameter((data / scale).round().to(torch.int8), False)
    weight.meta["val"] = weight.meta["val"].to(torch.int8)
    return scale


def compile_with_kernel(program: ExportedProgram, **options):
    kernel = rushlight.CKernel(
        torch.ops.example.int8_linear.default,
        "int8_linear",
        [HERE / "int8_linear.c"],
        [HERE / "include"],
    )
    return rushlight.compile(program, kernels=[kernel], **options)


def network() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4, bias=False))
    return layers.eval(), torch.randn(2, 16)


def main() -> None:
    module, x = network()
    exported = torch.export.export(module, (x,))
    programs = {"ATen": use_int8_linear(exported)}
    if importlib.util.find_spec("executorch"):
        programs["edge"] = lower_to_edge(exported).exported_program()
    else:
        print("Install the `executorch` extra to run the edge program too.")

    for dialect, program in programs.items():
        model = compile_with_kernel(program)
        before = model.state_dict()["2.weight_sums"]
        error = (model(x) - module(x)).abs().max()
        after = model.state_dict()["2.weight_sums"]
        print(
            f"{dialect}: weight sums {before} -> {after}, largest error against float {error:.4f}"
        )


if __name__ == "__main__":
    main()
