"""Models whose sizes vary give eager PyTorch's answers, and cost what their actual size does."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import rushlight
from tests.fuzz import varying
from tests.harness import close, follows, relative_error
from tests.sizes.models import CASES, along, module_of, of_lengths
from tests.tools import use_target


def built(name, **options):
    torch.manual_seed(0)
    module, calls, shapes = CASES[name]()
    example = copy.deepcopy(calls[0])
    return rushlight.compile(module, example, dynamic_shapes=shapes, **options), module, calls


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "host") for name in CASES),
        *((name, "cortex-m55") for name in ("subsampling", "audio_blocks", "detections")),
        ("image_classifier", "avx512"),
        ("cache_with_a_python_counter", "c"),
    ],
)
def test_a_model_follows_eager(name, target, monkeypatch):
    model, module, calls = built(name, target=use_target(target, monkeypatch))
    rushlight.verify(model, module, calls)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_eager(seed):
    assert varying.check(seed) == "agree with eager PyTorch"


def test_history_is_a_ring_and_survives_saving(tmp_path):
    model, module, calls = built("audio_blocks")
    assert model.manifest.states[0].format.ring
    model.save(tmp_path)
    follows(rushlight.load(tmp_path), module, calls)
    close(pickle.loads(pickle.dumps(model)).run(calls), model.run(calls))


def test_time_follows_the_actual_size(monkeypatch):
    target = use_target("cortex-m55", monkeypatch)
    layers = nn.Conv1d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv1d(16, 16, 3, 2, 1)
    members = {"net": nn.Sequential(*layers), "gru": nn.GRU(16, 8), "mix": nn.Linear(16, 16)}

    def forward(self, x):
        y = self.mix(self.net(x).permute(2, 0, 1))
        return self.gru(y)[0].mean(0), y.softmax(0)

    module, calls = module_of(forward, **members), of_lengths((1, 8, None), 32)
    fixed, varies = (
        rushlight.compile(module, calls[0], target=target, dynamic_shapes=shapes).benchmark(calls)
        for shapes in (None, along(2, 512, 4))
    )
    assert varies.instructions < 1.25 * fixed.instructions


@pytest.mark.parametrize("options", [{"threads": 3}, {"weight_dtype": "int4"}], ids=str)
def test_other_options_give_what_they_give_at_a_fixed_size(options):
    module = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.Linear(256, 64)).eval()
    calls = of_lengths((2, None, 64), 90, 1, 7)
    model = rushlight.compile(module, calls[0], dynamic_shapes=along(1, 200), **options)
    for call in calls:
        close(model(*call), rushlight.compile(module, call, **options)(*call))


def test_int8_layers_stay_in_integers(tmp_path):
    layers = nn.Conv1d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv1d(16, 16, 5, 2, 2)
    module, calls = nn.Sequential(*layers).eval(), of_lengths((1, 8, None), 30, 64, 5, 17)
    program = rushlight.quantize(module, calls, dynamic_shapes=along(2, 64, 4))
    model = rushlight.compile(program, dump=tmp_path)
    assert "v_fma" not in next(tmp_path.glob("*loops.c")).read_text()
    rushlight.verify(model, program, calls)
    assert relative_error(model.run(calls), [module(*call) for call in calls]) < 0.03


def test_an_exported_program_has_its_own_bounds(tmp_path):
    module, calls, shapes = CASES["audio_blocks"]()
    torch.export.save(
        torch.export.export(module, calls[0], dynamic_shapes=shapes), tmp_path / "a.pt2"
    )
    model = rushlight.compile(tmp_path / "a.pt2")
    assert [(size.name, size.bounds) for size in model.default_method.signature.sizes] == [
        ("x_dim2", (1, 100))
    ]
    follows(model, module, calls)


def test_methods_over_one_state_each_have_their_own_sizes():
    def remember(x):
        module.total.add_(x.sum(0))

    module = module_of(lambda self, x: x + self.total, total=torch.zeros(3))
    methods = {
        "remember": (remember, (torch.ones(4, 3),)),
        "forward": (module, (torch.ones(1, 3),)),
    }
    shapes = {"remember": along(0, 9), "forward": along(0, 4)}
    model = rushlight.compile(methods, dynamic_shapes=shapes)
    calls = zip([*methods] * 2, of_lengths((None, 3), 9, 4, 1, 1), strict=True)
    assert list(model.methods) == list(methods)
    rushlight.verify(model, methods, list(calls))


def test_moonshine_takes_a_clip_of_any_length():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 20}
    layers = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    heads = {"encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
    config = transformers.MoonshineConfig(**sizes, **layers, **heads)
    encoder = transformers.MoonshineModel(config).encoder.eval()
    calls = of_lengths((1, None), 4000, 16_000, 1300, 7777)
    shapes = {"input_values": {1: Dim("samples", min=1300, max=16_000)}}
    rushlight.verify(rushlight.compile(encoder, calls[0], dynamic_shapes=shapes), encoder, calls)
