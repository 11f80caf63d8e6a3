"""Every two options work together, or the refusal names one of them."""

import warnings
from itertools import combinations

import pytest
import torch
from torch import nn
from torch.export import Dim

import rushlight
from rushlight import RushlightError
from rushlight.c.kernels import work_sharing
from tests.c.test_selftest import selftest as run_selftest
from tests.harness import relative_error
from tests.tools import use_target

CLIP = torch.randn(1, 32, 16, generator=torch.Generator().manual_seed(0))
OPTIONS = {
    "cortex-m4": {"target": "cortex-m4"},
    "wasm": {"target": "wasm"},
    "tosa": {"target": "tosa"},
    "delegate": {"delegate": "tosa"},
    "vela": {"vela": "ethos-u85-256"},
    "weights": {"weights": "external"},
    "weight_dtype": {"weight_dtype": "float16"},
    "activation_dtype": {"activation_dtype": "int8", "weight_dtype": "int8"},
    "threads": {"threads": 2},
    "max_ram": {"max_ram": 1 << 20, "max_flash": 1 << 20},
    "seed": {"seed": 0},
    "kernels": {"kernels": None},
    "dynamic_shapes": {"dynamic_shapes": ({2: Dim("n", min=2, max=16)},)},
    "stream": {"stream": True},
    "quantize": {"quantize": {}},
    "integer_only": {"quantize": {"integer_only": True}},
    "selftest": {"selftest": True},
    "prebuilt": {"prebuilt": True},
    "methods": {"methods": True},
}
EFFECTS = {
    **{
        name: lambda manifest, name=name: manifest.target == name
        for name in ("cortex-m4", "wasm", "tosa")
    },
    "delegate": lambda manifest: manifest.tosa_files or manifest.report.left_in_c,
    "weights": lambda manifest: manifest.weights_file or manifest.tosa_files,
    "weight_dtype": lambda manifest: manifest.weight_dtype == "float16",
    "activation_dtype": lambda manifest: manifest.quantized,
    "threads": lambda manifest: manifest.pool_file,
    "seed": lambda manifest: any("rushlight.random" in s.format.names for s in manifest.states),
    "dynamic_shapes": lambda manifest: manifest.signatures[0].sizes,
    "stream": lambda manifest: manifest.states,
    "quantize": lambda manifest: manifest.quantized,
    "integer_only": lambda manifest: manifest.signatures[0].outputs[0].quantization,
    "prebuilt": lambda manifest: manifest.libraries or manifest.target in ("wasm", "tosa"),
    "methods": lambda manifest: len(manifest.signatures) == 2,
}
"""What shows that an option was not ignored. The test has its own checks for the rest."""
PAIRS = [
    pair
    for pair in combinations(OPTIONS, 2)
    if OPTIONS[pair[0]].keys().isdisjoint(OPTIONS[pair[1]])
]
REFUSED = {
    "cortex-m4": "threads prebuilt",
    "wasm": "threads delegate",
    "tosa": "delegate weights weight_dtype activation_dtype threads max_ram kernels dynamic_shapes "
    "selftest",
    "delegate": "weight_dtype activation_dtype max_ram dynamic_shapes",
    "vela": " ".join(OPTIONS.keys() - {"delegate"}),  # alone with `tosa`, it lacks integer_only
    "seed": "stream integer_only",
    "kernels": "dynamic_shapes integer_only",
}


@torch.library.custom_op("tests::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return -x


negated.register_fake(torch.empty_like)
NEGATED = "int negated(const float *x, float *y) { for (int n = %d; n--;) y[n] = -x[n]; return 0; }"


class Net(nn.Module):
    def __init__(self, has_kernel, has_noise):
        super().__init__()
        self.conv, self.has_kernel, self.has_noise = nn.Conv1d(32, 48, 2), has_kernel, has_noise

    def forward(self, x):
        y = self.conv(nn.functional.pad(x, (1, 0))).relu()
        y = y + torch.rand_like(y) * 1e-7 if self.has_noise else y
        return negated(y) if self.has_kernel else y


def outcome(options, folder):
    """A model with these options after it was saved and loaded, its answer, and eager's."""
    torch.manual_seed(0)
    source = module = Net("kernels" in options, "seed" in options).eval()
    shapes, calls = options.pop("dynamic_shapes", None), [(CLIP,)]
    if "kernels" in options:
        (folder / "negated.c").write_text(NEGATED % (48 * (8 if "stream" in options else 16)))
        options["kernels"] = [rushlight.CKernel(negated, "negated", [folder / "negated.c"])]
    if options.pop("stream", False):
        source, _ = rushlight.stream(source, calls[0], chunk=shapes[0][2] if shapes else 8)
        shapes, calls = None, [(x.contiguous(),) for x in CLIP.split([6, 10] if shapes else 8, 2)]
    elif shapes:
        calls = [(CLIP[..., :10].contiguous(),)]
    if (settings := options.pop("quantize", None)) is not None:
        source, shapes = rushlight.quantize(source, calls, dynamic_shapes=shapes, **settings), None
    selftest, prebuilt = (options.pop(name, False) for name in ("selftest", "prebuilt"))
    example = (CLIP,) if source is module else ()
    if options.pop("methods", False):
        source = {"forward": (source, example), "other": (lambda x: -x, (CLIP,))}
        shapes = shapes and {"forward": shapes}
    model = rushlight.compile(source, example, dynamic_shapes=shapes, **options)

    signature = model.default_method.signature
    taken, given = signature.tensor_inputs[0].quantization, signature.outputs[0].quantization
    calls = [taken.quantize(x.numpy()) if taken else x.numpy() for (x,) in calls]
    model.save(folder / "out", selftest=calls if selftest else None, prebuilt=prebuilt)
    loaded = rushlight.load(folder / "out")
    results = [given.dequantize(y) if given else y for y in loaded.run(calls)]
    frames = sum(x.shape[2] for x in calls)
    return loaded, torch.cat([*map(torch.from_numpy, results)], 2), module(CLIP)[..., :frames]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_pair_works_or_is_refused_by_name(first, second, tmp_path, monkeypatch):
    options = OPTIONS[first] | OPTIONS[second]
    use_target(options.get("target", "host"), monkeypatch)
    monkeypatch.setattr(work_sharing, "FEWEST_CYCLES", 200)  # so that small kernels are shared too
    warnings.simplefilter("ignore")
    if any(b in REFUSED.get(a, "").split() for a, b in ((first, second), (second, first))):
        with pytest.raises(RushlightError, match=f"(?i){first.rstrip('s')}|{second}"):
            outcome(options, tmp_path)
        return
    model, actual, expected = outcome(dict(options), tmp_path)
    is_rounded = not options.keys().isdisjoint(("quantize", "weight_dtype"))
    assert relative_error(actual, expected) < (0.03 if is_rounded else 1e-5)
    assert all(EFFECTS[name](model.manifest) for name in EFFECTS.keys() & {first, second})
    if "max_ram" in options and "weights" not in options:  # external weights take no flash
        with pytest.raises(RushlightError, match="the limit is 100"):
            outcome(options | {"max_flash": 100}, tmp_path)
    if "selftest" in options:
        assert (tmp_path / "out" / f"{model.manifest.name}_selftest.c").exists()
        if options.keys().isdisjoint(("target", "delegate", "weights", "kernels")):
            assert run_selftest(tmp_path / "out", model.manifest.name)[0].startswith("1 ")
