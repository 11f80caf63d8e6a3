"""`quantize` and `quantization_error`, from the float model to the compiled one."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from tests.graph.harness import module_of, reloaded
from tests.harness import close, relative_error
from tests.quantization.harness import eager, optimised_method
from tests.tools import use_target


@cache
def quantized(name, int8_io=False):
    module, calls = workloads.load(name)
    return module, calls[:32], rushlight.quantize(module, calls[:32], int8_io=int8_io)


@pytest.mark.parametrize(
    "name", [name for name in workloads.ALL if name not in ("silero_vad", "greedy_loop")]
)
def test_a_workload_stays_near_float_and_follows_its_own_program(name):
    module, calls, program = quantized(name)
    model = rushlight.compile(program)
    measured = relative_error(model.run(calls), eager(module, calls))
    assert measured < 0.05
    assert rushlight.quantization_error(program, module, calls).overall == pytest.approx(
        measured, rel=0.3
    )
    assert rushlight.verify(model, program, calls)
    floats = sum(parameter.nbytes for parameter in module.parameters())
    unpadded = rushlight.compile(program, target="c")  # wide vectors pad a narrow layer
    assert unpadded.report.weight_bytes < 0.4 * floats  # a byte a weight, and twelve a channel


@pytest.mark.parametrize("target", ["c", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("name", ["gated_spotter", "streaming_tcn", "gru_denoiser"])
def test_a_device_gives_what_the_host_gives(name, target, monkeypatch):
    _, calls, program = quantized(name)
    device = rushlight.compile(program, target=use_target(target, monkeypatch))
    has_floats = name == "gru_denoiser"
    tolerances = {"rtol": 0, "atol": 2e-3 * has_floats}
    close(device.run(calls[:9]), rushlight.compile(program).run(calls[:9]), **tolerances)


@pytest.mark.parametrize("name", ["gated_spotter", "streaming_tcn", "ds_cnn"])
def test_with_int8_ports_no_float_is_left(name, tmp_path):
    module, calls, program = quantized(name, int8_io=True)
    method = optimised_method(program)
    assert all(t.dtype.kind != "f" for each in method.body.walk() for t in each.types)

    model = rushlight.compile(reloaded(program), name="net")
    (taken,), (given,) = method.signature.inputs, method.signature.outputs
    codes = model.run([(taken.quantization.quantize(x.numpy()),) for (x,) in calls])
    reals = [torch.from_numpy(given.quantization.dequantize(y)) for y in codes]
    assert relative_error(reals, eager(module, calls)) < 0.05
    model.save(tmp_path)
    header, macro = (tmp_path / "net.h").read_text(), f"NET_FORWARD_{given.name.upper()}"
    assert f"#define {macro}_SCALE {np.float32(given.quantization.scale)!s}f" in header
    assert f"#define {macro}_ZERO_POINT ({given.quantization.zero_point})" in header


@pytest.mark.parametrize("name", ["streaming_tcn", "kv_decoder"])
def test_histories_and_caches_are_int8_and_start_as_registered(name):
    _, calls, program = quantized(name)
    model = rushlight.compile(program)
    state = model.state_dict()
    assert model.report.state_bytes < 0.26 * sum(array.nbytes for array in state.values())
    assert not any(array.any() for array in state.values())
    model.run(calls[:5])
    twin = rushlight.compile(program)
    twin.load_state_dict(model.state_dict())
    close(twin.run(calls[5:9]), model.run(calls[5:9]), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gru_denoiser", "lstm_masker"])
def test_recurrent_state_does_not_drift_over_ten_thousand_steps(name):
    module, calls, program = quantized(name)
    long = [(torch.randn_like(calls[0][0]),) for _ in range(10_000)]
    actual, expected = (
        rushlight.compile(program).run(long),
        rushlight.compile(module, calls[0]).run(long),
    )
    early, late = (
        relative_error(actual[part], expected[part])
        for part in (slice(100, 600), slice(-500, None))
    )
    assert late < min(1.2 * early, 0.02)


def test_a_loop_carries_int8_and_is_calibrated_inside():
    def forward(self, x, trips):
        def body(count, h):
            return count + 1, self.layer(h).tanh()

        return torch.while_loop(lambda count, h: count < trips, body, (torch.tensor(0), x))[1]

    module = module_of(forward, layer=nn.Linear(16, 16))
    calls = [(torch.randn(2, 16).tanh(), torch.tensor(n % 4)) for n in range(16)]
    model = rushlight.compile(program := rushlight.quantize(module, calls))
    method = optimised_method(program)
    (loop,) = (each for each in method.body.walk() if each.regions)
    assert [t.dtype.name for t in loop.types] == ["int64", "int8"]
    assert relative_error(model.run(calls), eager(module, calls)) < 0.05


def test_the_source_is_left_as_it_was():
    module, calls = workloads.load("gated_spotter")
    before = copy.deepcopy(module.state_dict())
    rushlight.quantize(module, calls[:5])
    close(tree_leaves(module.state_dict()), tree_leaves(before), rtol=0, atol=0)


def test_a_branch_that_calibration_never_takes_is_named():
    module, calls = workloads.load("gated_spotter")
    with pytest.warns(UserWarning, match=r"\.py:\d+.*never ran during calibration"):
        rushlight.quantize(module, calls[1:4])


def test_verify_allows_for_rounding_but_not_for_another_model():
    module, calls, program = quantized("autoencoder")
    model, other = rushlight.compile(program), copy.deepcopy(module)
    assert max(rushlight.verify(model, module, calls).values()) > 1e-4
    other[-1].bias[3] += 0.05
    with pytest.raises(RushlightError, match="At call 0"):
        rushlight.verify(model, other, calls)


@pytest.mark.parametrize(
    "calls, options, message",
    [
        ([], {}, "is empty"),
        (torch.ones(3, 1, 4), {}, "list of argument tuples"),
        ([(torch.ones(1, 4),), (torch.ones(2, 4),)], {}, "In call 1"),
        ([(torch.full((1, 4), torch.nan),)], {}, "NaN"),
        ([(torch.ones(1, 4),)], {"keep_float": ["00"]}, "no such layer"),
        ([(torch.ones(1, 4),)], {"keep_float": None}, "list of layers"),
        ([(torch.ones(1, 4),), (torch.ones(1, 4).to_sparse(),)], {}, "dense"),
    ],
)
def test_bad_calibration_is_explained(calls, options, message):
    with pytest.raises(RushlightError, match=message):
        rushlight.quantize(nn.Sequential(nn.Linear(4, 4)).eval(), calls, **options)


class Anchored(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)
        self.register_buffer("anchors", torch.tensor([7.5, 30.0]))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        y, last = self.layer(x), self.last.clone()
        self.last.copy_(y)
        chosen = torch.cond(x.sum() > 0, lambda y: y * 2, lambda y: y + 1, (y,))
        constants = self.anchors.clone(), self.anchors, self.layer.bias * 2, torch.zeros(2)
        return y, y, x, x.view(2, 2).T, last, chosen, *constants


@pytest.mark.parametrize("target", ["host", "tosa"])
def test_every_int8_output_has_its_scale(target):
    torch.manual_seed(0)
    module, calls = Anchored().eval(), [(torch.randn(4),) for _ in range(20)]
    model = rushlight.compile(rushlight.quantize(module, calls, int8_io=True), target=target)
    signature, (x,) = model.manifest.signatures[0], calls[0]
    codes = model(torch.from_numpy(signature.inputs[0].quantization.quantize(x.numpy())))
    for port, got, expected in zip(signature.outputs, codes, module(x), strict=True):
        reals = torch.from_numpy(port.quantization.dequantize(got.numpy()))
        torch.testing.assert_close(reals, expected, rtol=0.01, atol=0.06)


def test_the_first_call_has_the_ranges_of_all_calls():
    class Warming(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
            self.last = None

        def forward(self, x):
            self.last = x if self.last is None else 0.5 * (self.last + x)
            return self.layers(self.last)

    torch.manual_seed(0)
    module, loud = Warming().eval(), [(torch.randn(8, 64),) for _ in range(8)]
    model = rushlight.compile(rushlight.quantize(module, [(0.01 * loud[0][0],), *loud]))
    assert relative_error(model(loud[0][0] / 2), module(loud[0][0] / 2)) < 0.04
