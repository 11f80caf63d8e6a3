"""Programs from other quantizers become integer kernels, each within a step of PT2E's own."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch.nn import functional as F
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e

import rushlight
from benchmarks import workloads
from tests.graph.harness import module_of
from tests.harness import relative_error
from tests.quantization.harness import optimised_method

OPERATORS = torch.ops.quantized_decomposed


def converted(module, calls, **options):
    config = xnnpack.get_symmetric_quantization_config(**options)
    trains = options.get("is_qat")
    prepare = quantize_pt2e.prepare_qat_pt2e if trains else quantize_pt2e.prepare_pt2e
    graph = torch.export.export(module.train(bool(trains)), calls[0]).module()
    prepared = prepare(graph, xnnpack.XNNPACKQuantizer().set_global(config))
    for call in calls:
        prepared(*call)
    graph = pt2e.move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
    return torch.export.export(graph, calls[0])


def operations(program):
    return list(optimised_method(program).body.walk())


@pytest.mark.parametrize(
    "name, options",
    [
        ("ds_cnn", {"is_per_channel": True}),
        ("resnet8", {"is_per_channel": True, "is_qat": True}),
        ("autoencoder", {}),
    ],
)
def test_xnnpacks_quantizer_gives_integer_products(name, options):
    module, calls = workloads.load(name)
    program = converted(module, calls[:8], **options)
    products = [
        e for e in operations(program) if type(e.kind).__name__ in ("MatMul", "Convolution")
    ]
    assert {each.result.dtype.name for each in products} == {"int32"}
    reference = program.module()
    assert (
        relative_error(
            rushlight.compile(program).run(calls[:4]), [reference(*c) for c in calls[:4]]
        )
        < 0.03
    )


WIDTHS = {
    "int8": (-128, 127, torch.int8),
    "int16": (-32767, 32767, torch.int16),
    "uint16": (0, 65535, torch.int32),
}


def settings(scale, zero_point, width="int8"):
    """Those of int8, stretched over the codes of another width. Only int16 is symmetric."""
    zero = {"int8": zero_point, "int16": 0, "uint16": 257 * (zero_point + 128)}[width]
    return scale / (1 if width == "int8" else 256), zero, *WIDTHS[width]


def real(codes, *given):
    return OPERATORS.dequantize_per_tensor(codes, *settings(*given))


def weights(self, *shape):
    codes, scales = self.codes[: torch.Size(shape).numel()].view(shape), self.scales[: shape[0]]
    zeros = torch.zeros(shape[0], dtype=torch.int64)
    return OPERATORS.dequantize_per_channel(codes, scales, zeros, 0, -127, 127, torch.int8)


KERNELS = {
    "convolution": lambda s, x, y: F.conv2d(x, weights(s, 5, 6, 3, 2), s.bias[:5], 2, 1).relu(),
    "depthwise": lambda s, x, y: F.conv2d(x, weights(s, 6, 1, 3, 3), s.bias, 1, 2, 2, 6),
    "transposed": lambda s, x, y: F.conv_transpose2d(
        x, real(s.codes[:48].view(6, 2, 2, 2), 0.004, 0), stride=2
    ),
    "linear": lambda s, x, y: F.linear(x, weights(s, 6, 7), s.bias),
    "matmul": lambda s, x, y: x @ y.mT * 0.2,
    "add": lambda s, x, y: x + y,
    "subtract": lambda s, x, y: x - y[:, :1],
    "multiply": lambda s, x, y: x * y,
    "max_pool": lambda s, x, y: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda s, x, y: F.avg_pool2d(x, 3, 2, 1),
    "mean": lambda s, x, y: x.mean((2, 3)),
    "softmax": lambda s, x, y: x.softmax(1),
    "concatenation": lambda s, x, y: torch.cat([x, y], 1),
    "gelu": lambda s, x, y: F.gelu(x),
    "hardswish": lambda s, x, y: F.hardswish(y),
    "comparison": lambda s, x, y: x > y,
}


def between_codes(kernel, width):
    """A program of one operator from codes to codes, and some calls."""
    scale, zero_point = (1 / 256, -128) if kernel == "softmax" else (0.031, -9)

    def forward(self, x, y):
        made = KERNELS[kernel](self, real(x, 0.023, 5, width), real(y, 0.0171, -40, width))
        limits = settings(scale, zero_point, width)
        return made if made.dtype is torch.bool else OPERATORS.quantize_per_tensor(made, *limits)

    def codes(*shape, width=width):
        low, high, dtype = WIDTHS[width]
        return torch.randint(low + 1, high + 1, shape, dtype=dtype)

    torch.manual_seed(0)
    parts = {"scales": torch.rand(6) / 300, "bias": torch.randn(6)}
    module = module_of(forward, codes=codes(200, width="int8"), **parts)
    calls = [(codes(1, 6, 5, 7), codes(1, 6, 5, 7)) for _ in range(4)]
    return module, calls, torch.export.export(module, calls[0])


CURVED = ("softmax", "gelu", "hardswish")
"""For 16 bits these come from tables, which are good to a 4096th of the range."""


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_is_all_integers_and_within_a_step_in_c_and_in_tosa(kernel, width):
    module, calls, program = between_codes(kernel, width)
    steps = 16 if width != "int8" and kernel in CURVED else kernel != "comparison"
    assert all(t.dtype.kind != "f" for each in operations(program) for t in each.types)
    in_c, in_tosa = (rushlight.compile(program, target=t).run(calls) for t in ("host", "tosa"))
    for call, mine, theirs in zip(calls, in_c, in_tosa, strict=True):
        assert (mine.int() - module(*call).int()).abs().max() <= steps
        assert torch.equal(mine, theirs)


@pytest.mark.parametrize("scale", [1.5, 5.0, 1e5])
def test_a_softmax_of_int16_takes_the_coarse_scale_that_a_mask_leaves(scale):
    def forward(self, codes):
        shares = OPERATORS.dequantize_per_tensor(codes, scale, 0, *WIDTHS["int16"]).softmax(-1)
        return OPERATORS.quantize_per_tensor(shares, 2**-15, 0, *WIDTHS["int16"])

    module, codes = module_of(forward), torch.tensor([[3, 2, -32767, 3, 0]], dtype=torch.int16)
    assert (rushlight.compile(module, (codes,))(codes) - module(codes)).abs().max() <= 8
