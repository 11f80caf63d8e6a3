"""How `quantize` chooses each activation's type, and what the table of errors then says."""

import warnings

import pytest
import torch
from torch import nn

import rushlight
from rushlight import RushlightError
from tests.graph.harness import module_of, reloaded
from tests.harness import relative_error
from tests.tools import use_target


def measured(module, calls, **options):
    program = rushlight.quantize(module, calls, **options)
    return rushlight.quantization_error(reloaded(program), module, calls)


def log_of_bands(decades):
    """Sums of a power spectrum, over so many decades of loudness, go into a logarithm."""

    def forward(self, x):
        return self.head(self.hidden((self.bands(x.square()) + 1e-12).log10()).relu())

    torch.manual_seed(0)
    layers = {"bands": nn.Linear(64, 32, bias=False), "hidden": nn.Linear(32, 32)}
    layers["bands"].weight.data.abs_()
    calls = [(torch.randn(1, 64) * 10 ** (-n / 64 * decades),) for n in range(32)]
    return module_of(forward, **layers, head=nn.Linear(32, 4)), calls


def with_an_outlier(size):
    """One huge input, which the second layer ignores, takes most of that layer's steps."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 32)), nn.Linear(32, 4))
    with torch.no_grad():
        module[0].bias[0], module[1][0].weight[:, 0] = size, 0
    return module.eval(), [(torch.randn(4, 32),) for _ in range(8)]


def test_a_spectrum_ahead_of_its_logarithm_stays_float():
    error = measured(*log_of_bands(8))
    assert error.overall < 0.02
    assert "even as int16" in error.floats["bands"]
    assert {name: layer.activations for name, layer in error.layers.items()} == {
        "hidden": "int8",
        "head": "int8",
    }


def test_int16_is_taken_where_it_is_enough():
    error = measured(*with_an_outlier(200))
    assert error.overall < 0.02
    assert [layer.activations for layer in error.layers.values()] == ["int8", "int16", "int8"]
    assert not error.floats


def test_the_table_ranks_by_what_keep_float_gains():
    module, calls = with_an_outlier(4)
    error = measured(module, calls)
    assert error.ranking[0] == max(error.layers, key=lambda name: error.layers[name].own) == "1.0"
    assert [line.split()[0] for line in str(error).splitlines() if "largest" in line] == ["1.0"]
    for name, layer in error.layers.items():
        kept = measured(module, calls, keep_float=[name])
        assert error.overall - kept.overall == pytest.approx(layer.gain, abs=3e-4)
        assert kept.floats[name] == "keep_float names it"


def test_a_large_error_is_a_warning():
    with pytest.warns(UserWarning, match=r"overall error on the calls is \d+%.*max_error"):
        rushlight.quantize(*log_of_bands(8), int8_io=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        rushlight.quantize(*log_of_bands(8))


def test_max_error_widens_no_more_than_it_must():
    module, calls = with_an_outlier(4)
    errors = {limit: measured(module, calls, max_error=limit) for limit in (0.1, 0.012, 1e-4)}
    assert all(error.overall <= limit for limit, error in errors.items())
    loose, tight, exact = ([e.activations for e in x.layers.values()] for x in errors.values())
    assert (loose, tight, exact) == (["int8"] * 3, ["int8", "int16", "int8"], [])
    assert set(errors[1e-4].floats.values()) == {"max_error needs it"}


def test_a_limit_that_integers_cannot_reach_is_refused_with_one_that_they_can():
    module, calls = with_an_outlier(4)
    with pytest.raises(RushlightError, match="out of reach with integer_only") as caught:
        rushlight.quantize(module, calls, max_error=1e-4, integer_only=True)
    with pytest.raises(RushlightError, match="leave int8_io out"):
        rushlight.quantize(module, calls, max_error=0.008, integer_only=True, int8_io=True)
    assert measured(module, calls, max_error=0.008, integer_only=True).overall <= 0.008
    least = float(str(caught.value).split("error is ")[1].split(". ")[0])
    assert measured(module, calls, max_error=least * 1.01, integer_only=True).overall < 0.01


@pytest.mark.parametrize(
    "options, message",
    [
        *(({"max_error": bad}, "between 0 and 1") for bad in (0, -1, 5, "1%", True, float("nan"))),
        ({"integer_only": True, "keep_float": ["0"]}, "cannot go with keep_float"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(RushlightError, match=message):
        rushlight.quantize(*with_an_outlier(4), **options)


def thin_stack():
    layers = [nn.Conv2d(12, 12, 1), nn.Conv2d(12, 12, (1, 5), padding=(0, 2), groups=12)]
    layers.append(nn.ConvTranspose2d(12, 4, (1, 3), (1, 2), groups=2))
    module = nn.Sequential(*[each for layer in layers for each in (layer, nn.PReLU())])
    return module, (1, 12, 1, 40)


def recurrent():
    return module_of(lambda self, x: self.layer(x)[0], layer=nn.LSTM(24, 48)), (4, 1, 24)


def thin_recurrent():
    return module_of(lambda self, x: self.layer(x)[0], layer=nn.LSTM(4, 8)), (30, 1, 4)


@pytest.mark.filterwarnings("ignore:Nothing was quantised")
@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("build", [thin_stack, recurrent, thin_recurrent])
def test_by_default_it_is_no_slower_than_float(build, core, monkeypatch):
    (module, shape), target = build(), use_target(core, monkeypatch)
    calls = [(torch.randn(shape),) for _ in range(4)]
    sources = (rushlight.quantize(module.eval(), calls),), (module, calls[0])
    int8, real = (rushlight.compile(*each, target=target).benchmark(calls[:1]) for each in sources)
    assert int8.instructions <= real.instructions


@pytest.mark.parametrize("dtype, gain", [(torch.int16, 8000), (torch.uint8, 250)])
def test_samples_and_pixels_need_not_come_out_exactly(dtype, gain):
    def forward(self, x):
        return (self.layer(x).sigmoid() * gain).to(dtype)

    calls = [(torch.randn(4, 32),) for _ in range(4)]
    error = measured(module_of(forward, layer=nn.Linear(32, 32)), calls)
    assert error.layers["layer"].activations == "int8"
    assert 0 < error.overall < 0.02


def test_many_ruinous_roundings_are_widened_though_none_stands_out():
    torch.manual_seed(0)
    layers = [nn.Linear(48, 48) for _ in range(16)]
    for number, layer in enumerate(layers):
        nn.init.orthogonal_(layer.weight.data[1:, 1:])
        layer.weight.data[:, 0], layer.bias.data[0] = 0, 200 * 0.8**number
    module, calls = nn.Sequential(*layers), [(torch.randn(8, 48),) for _ in range(2)]
    with torch.no_grad():
        actual = rushlight.quantize(module, calls).module()(*calls[0])
        assert relative_error([actual], [module(*calls[0])]) < 0.1


def test_a_recurrent_layer_that_stays_float_stays_whole():
    layers = {"first": nn.Linear(32, 32), "layer": nn.GRU(32, 32), "head": nn.Linear(32, 32)}
    module = module_of(lambda s, x: s.head(s.layer(s.first(x))[0]), **layers)
    calls = [(torch.randn(3, 1, 32),) for _ in range(3)]
    program = rushlight.quantize(module, calls, keep_float=["layer", "first"])
    assert program.graph.find_nodes(op="call_function", target=torch.ops.aten.gru.input)
    error = rushlight.quantization_error(reloaded(program), module, calls)
    assert list(error.layers) == ["head"]
    assert error.floats == dict.fromkeys(["first", "layer"], "keep_float names it")


def test_an_embedding_excuses_no_slow_layer_after_it():
    module = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 4))
    error = measured(module, [(torch.randint(20, (200,)),) for _ in range(3)])
    assert list(error.layers) == ["0"]
    assert error.floats["1"] == "integers would be slower"


@pytest.mark.filterwarnings("ignore:Nothing was quantised")
def test_a_layer_that_only_int8_would_speed_up_is_float_and_not_int16():
    module, calls = nn.Sequential(nn.Linear(28, 28)), [(torch.randn(200, 28),) for _ in range(2)]
    module[0].weight.data[:, 0] = 0
    assert list(measured(module, calls).layers) == ["0"]
    calls[0][0][:, 0] = 200
    assert measured(module, calls).floats == {"0": "integers would be slower"}
