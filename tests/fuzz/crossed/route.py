"""Takes one case through the compiler, and compares the result with eager PyTorch."""

import copy
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch.export import Dim

import rushlight
from benchmarks.tools import StateAsArguments
from rushlight import api, graph
from rushlight.c.kernels import work_sharing
from rushlight.capture import capture
from tests.fuzz.crossed.layers import build
from tests.harness import close, relative_error
from tests.tools import use_target

CALLS = 5
STREAMED_FRAMES = 96
PASSED_ON = ("delegate", "weights", "weight_dtype", "activation_dtype", "threads")


def check(case):
    """Gives the features that the case reached, or the reason for a refusal that the manual has."""
    with (
        pytest.MonkeyPatch.context() as patch,
        TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
    ):
        patch.setattr(work_sharing, "FEWEST_CYCLES", 200)  # so that small kernels are shared too
        if "least_ram" in case.options:
            patch.setattr(api, "fit", lambda generate, *limits: generate(0))
        try:
            return _Route(case, Path(folder), use_target(case.target, patch)).follow()
        except rushlight.RushlightError as error:
            if signs := [sign for sign in _documented_refusals(case) if sign in str(error)]:
                return [f"refused: {signs[0]}"]
            raise


def _documented_refusals(case):
    if case.options.get("quantize", {}).get("integer_only"):
        yield from ("has no integer form", "no float32 layer with weights")
    if case.target == "tosa":
        yield "needs float64"
    if "varies" in case.options and any("down_and_up" in each for each in case.layers):
        yield "cannot work out the strides"


class _Route:
    def __init__(self, case, folder, target):
        torch.manual_seed(0)
        self.case, self.options, self.folder, self.target = case, case.options, folder, target
        self.module = build(case.layers, case.channels).requires_grad_(False)
        if "weight_dtype" in self.options:
            _make_exact_when_narrow(self.module)
        self.source, self.shapes, self.reached = self.module, None, [case.target]

        # Lengths are even, since some layers halve them.
        self.halves = Dim("n", min=3, max=case.frames // 2 + 3)
        lengths = [case.frames] * CALLS
        if "stream" in self.options:
            lengths = [STREAMED_FRAMES]
        elif "varies" in self.options:
            lengths = [2 * n for n in (self.halves.max, 3, 4, self.halves.max - 1, 3)]
            self.shapes = ({2: 2 * self.halves},)
        self.calls = [(torch.randn(1, case.channels, n),) for n in lengths]
        reference = copy.deepcopy(self.module)
        self.expected = torch.cat([reference(*call).clone() for call in self.calls], 2)
        self.delay = 0

    def follow(self):
        options = self.options
        if "onnx" in options:
            self.through_onnx()
        if "stream" in options:
            self.stream(options["stream"])
        if "quantize" in options:
            self.source = rushlight.quantize(
                self.source, self.calls, dynamic_shapes=self.shapes, **options["quantize"]
            )
            self.shapes = None
        is_module = self.source is self.module
        model = rushlight.compile(
            self.source,
            self.calls[0] if is_module else (),
            target=self.target,
            dynamic_shapes=self.shapes,
            **{name: options[name] for name in PASSED_ON if name in options},
        )
        self.compare(model)
        ports = [*model.manifest.signatures[0].inputs, *model.manifest.signatures[0].outputs]
        types = {x[0] for k in model.report.kernels for x in k.operands} | {p.dtype for p in ports}
        self.reached += ["int16"] * ("int16" in types) + ["state"] * bool(model.manifest.states)
        self.reached += ["ring"] * any(state.format.ring for state in model.manifest.states)
        return ["agree", *self.reached, *(name for name in options if name != "onnx")]

    def through_onnx(self):
        """State becomes inputs and outputs of the file. Torch cannot write every case."""
        program = graph.functionalize(capture(self.module, self.calls[0]))
        wrapped, path = StateAsArguments(program), self.folder / "net.onnx"
        state = [wrapped.tensors[name] for name in wrapped.names]
        names = [f"s{n}" for n in range(len(state))]
        varies = bool(self.shapes) or "stream" in self.options
        if state and varies:  # a functional program has fixed sizes
            return
        try:
            torch.onnx.export(
                wrapped if state else self.module,
                (*state, *self.calls[0]),
                path,
                input_names=[*names, "x"],
                output_names=[*(f"next_{name}" for name in names), "y"],
                dynamic_axes={"x": {2: "frames"}} if varies else None,
                dynamo=False,
            )
        except Exception:
            return
        frames = 2 * self.halves if self.shapes else self.calls[0][0].shape[2]
        if "stream" in self.options:
            frames = 2 * Dim("n", min=8, max=4 * STREAMED_FRAMES)
        self.source = rushlight.import_model(
            path,
            shapes={"x": (1, self.case.channels, frames)},
            state={name: f"next_{name}" for name in names},
        )
        self.shapes = None
        self.reached.append("onnx")

    def stream(self, chunk):
        ((clip,),), sizes = self.calls, [chunk]
        chunk *= 2 ** max(sum("down_and_up" in each for each in self.case.layers) - 1, 0)
        if "varies" in self.options:
            chunk, sizes = 2 * Dim("m", max=chunk + 1), [2 * chunk + 2, 2, 2 * chunk]
        self.source, self.delay = rushlight.stream(self.source, (clip,), chunk=chunk)
        sizes = (sizes if "varies" in self.options else [chunk]) * STREAMED_FRAMES
        while sum(sizes) > min(self.delay + 24, STREAMED_FRAMES) and len(sizes) > 2:
            sizes.pop()
        self.calls = [(x.contiguous(),) for x in clip[..., : sum(sizes)].split(sizes, 2)]

    def compare(self, model):
        signature, options = model.default_method.signature, self.options
        taken, given = signature.tensor_inputs[0].quantization, signature.outputs[0].quantization
        calls = [
            (torch.from_numpy(taken.quantize(x.numpy())) if taken else x,) for (x,) in self.calls
        ]
        results = model.run(calls[:2])
        if "reload" in options:
            model.save(self.folder / "out")
            state, model = model.state_dict(), rushlight.load(self.folder / "out")
            model.load_state_dict(state)
        results += model.run(calls[2:])
        if "quantize" in options:
            rushlight.verify(model, self.source, calls[:CALLS])
            model.reset()
            close(model.run(calls), results, rtol=0, atol=0)
        actual = torch.cat(results, 2)[..., self.delay :]
        actual = torch.from_numpy(given.dequantize(actual.numpy())) if given else actual
        expected = self.expected[..., : actual.shape[2]]
        assert actual.numel(), "no frame came after the delay"
        if "quantize" in options or "activation_dtype" in options:
            is_exact = torch.equal(actual, expected)  # all zeros have no relative error
            assert is_exact or relative_error(actual, expected) < self.error_limit()
        else:
            share = 4e-3 if "weight_dtype" in options else 2e-5
            close(actual, expected, atol=share * float(self.expected.abs().max()))

    def error_limit(self):
        """`max_error` is met on all frames, and a stream is compared only after its delay."""
        dynamic = 0.05 * ("activation_dtype" in self.options)
        if "quantize" not in self.options:
            return dynamic
        promised = self.options["quantize"].get("max_error")
        return dynamic + 3 * promised if promised else 0.3


def _make_exact_when_narrow(module):
    """Gives each weight three values, so that rounding it hardly changes it, and hides no fault."""
    for weight in (each for each in module.parameters() if each.ndim > 1):
        step = 2.0 ** weight.abs().max().log2().floor()
        weight.copy_((weight / weight.abs().max() * 1.4).round() * step)
