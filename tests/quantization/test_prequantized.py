"""Models that torchao has quantised keep their small weights, and match it."""

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import rushlight
from rushlight.ir import kinds
from tests.frontend.harness import Function
from tests.harness import relative_error

WIDTH, GROUPS, ASYMMETRIC = 128, ao.PerGroup(32), ao.MappingType.ASYMMETRIC
WEIGHTS = 2 * WIDTH * WIDTH
Weights, Dynamic = ao.IntxWeightOnlyConfig, ao.Int8DynamicActivationIntxWeightConfig
CONFIGS = {  # each with the most bits for a weight, and the routine that must multiply them
    "int8": (ao.Int8WeightOnlyConfig(), 9, "v_load_i8"),
    "int8 in groups": (Weights(torch.int8, GROUPS), 10, "g_add_floats"),
    "int4": (Weights(torch.int4, GROUPS), 5.5, "g_add_floats"),
    "int4 by channel": (Weights(torch.int4, ao.PerAxis(0)), 5, "g_add_floats"),
    "int4 with zero points": (Weights(torch.int4, GROUPS, ASYMMETRIC), 6, "g_add_floats"),
    "dynamic int8": (ao.Int8DynamicActivationInt8WeightConfig(), 9, "q_dots"),
    "8da4w": (Dynamic(torch.int4, GROUPS), 6, "g_add_codes"),
    "8da4w with zero points": (Dynamic(torch.int4, ao.PerGroup(64), ASYMMETRIC), 6, "g_add_codes"),
    "8da8w": (Dynamic(torch.int8, ao.PerAxis(0)), 9, "g_add_codes"),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).eval()


@torch.no_grad()
def check(model, reference, x, bits, routine, folder):
    error = 1e-3 if routine in ("g_add_codes", "q_dots") else 1e-5  # a code may round the other way
    for each in (x, 100 * x.abs(), 0 * x):
        assert relative_error(model(each), reference(each)) < error
    assert model.report.weight_bytes < WEIGHTS * bits / 8
    model.save(folder)
    assert routine in (folder / f"{model.manifest.name}.c").read_text()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantised_module_keeps_its_codes(name, tmp_path, monkeypatch):
    monkeypatch.delattr(kinds.EncodedConstant, "data")
    (config, *expected), module, x = CONFIGS[name], network(), torch.randn(2, 3, WIDTH)
    ao.quantize_(module, config)
    model = rushlight.compile(module, (x,))
    check(model, module, x, *expected, tmp_path)
    rushlight.verify(model, module, [(x,)])


def test_a_product_of_uint8_by_int8_keeps_its_codes():
    """On a machine with AVX-512 VNNI, torchao's dynamic int8 takes this form."""
    weights = torch.randint(-128, 128, (WIDTH, WIDTH), dtype=torch.int8)
    x = torch.randint(0, 256, (24, WIDTH), dtype=torch.uint8)
    model = rushlight.compile(Function(lambda x: torch._int_mm(x, weights)), (x,))
    assert torch.equal(model(x), x.int() @ weights.int())
    assert model.report.weight_bytes < weights.nbytes * 9 / 8


@pytest.mark.parametrize(
    "options", [{}, {"weight_qmin": -8, "weight_qmax": 7}, {"is_per_channel": False}]
)
def test_dynamic_pt2e_multiplies_integers(options, tmp_path):
    x = torch.randn(3, WIDTH)
    config = xnnpack.get_symmetric_quantization_config(
        **{"is_per_channel": True, "is_dynamic": True, **options}
    )
    captured = torch.export.export(network(), (x,)).module()
    prepared = prepare_pt2e(captured, xnnpack.XNNPACKQuantizer().set_global(config))
    prepared(x)
    reference = convert_pt2e(prepared)
    model = rushlight.compile(torch.export.export(reference, (x,)))
    check(model, reference, x, 6 if "weight_qmin" in options else 9.5, "g_add_codes", tmp_path)


@pytest.mark.parametrize("choice", ["per_token", "per_token_asymmetric"])
def test_tokens_by_groups_of_weights_multiply_integers(choice, tmp_path):
    ops = torch.ops.quantized_decomposed
    codes = torch.randint(-8, 8, (2 * WIDTH, WIDTH), dtype=torch.int8)
    scales, limits = torch.rand(2 * WIDTH, 4), (-128, 127, torch.int8)

    def layer(x):
        chosen = getattr(ops, f"choose_qparams_{choice}")(x, torch.int8)
        x = ops.dequantize_per_token(
            ops.quantize_per_token(x, *chosen, *limits), *chosen, *limits, torch.float32
        )
        groups = -8, 7, torch.int8, 32, torch.float32
        return x @ ops.dequantize_per_channel_group(codes, scales, None, *groups).T

    x = torch.randn(3, WIDTH)
    model = rushlight.compile(Function(lambda x: layer(x) + 1).eval(), (x,))
    check(model, lambda x: layer(x) + 1, x, 6, "g_add_codes", tmp_path)


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ASYMMETRIC])
def test_embeddings_and_convolutions_keep_their_codes(mapping):
    layers = nn.Embedding(256, 64), nn.Conv2d(32, 32, 3, padding=1)
    module, tokens = nn.Sequential(*layers).eval(), torch.randint(256, (1, 32, 2))
    config = Weights(torch.int4, GROUPS, mapping)
    ao.quantize_(module, config, lambda layer, _: layer in layers)
    model = rushlight.compile(module, (tokens,))
    assert relative_error(model(tokens), module(tokens)) < 1e-5
    assert model.report.weight_bytes < (256 * 64 + 32 * 32 * 9) * 6 / 8


def test_tosa_takes_weights_in_groups():
    module, x = network(), torch.randn(2, WIDTH)
    ao.quantize_(module, CONFIGS["int4 with zero points"][0])
    assert relative_error(rushlight.compile(module, (x,), target="tosa")(x), module(x)) < 1e-5


def test_a_stream_of_a_quantised_module_runs_in_pytorch_too():
    module, x = nn.Sequential(nn.Linear(96, 64)).eval(), torch.randn(3, 96)
    ao.quantize_(module, ao.Int8WeightOnlyConfig())
    program, _ = rushlight.stream(module, (x,), axis=0)
    model = rushlight.compile(program)
    rushlight.verify(model, program, [(x[:1],)])
    assert model.report.weight_bytes < 1.2 * 96 * 64
