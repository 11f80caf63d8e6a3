"""Whole files: their layouts, names, scales, shapes and ways to store weights."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import rushlight
from rushlight.ir import kinds
from tests.importers.test_tflite_state import streaming_convolution
from tests.importers.tflite_files import Net, agrees, layers_in_float, litert, operations, schema
from tests.tools import use_target


def classifier(precision):
    """A strided convolution, a residual block, pools and a head."""
    net = Net(precision)
    x, once = (
        net.input((1, 12, 10, 3), name="serving_default_image:0"),
        {"strideH": 1, "strideW": 1},
    )
    w = net.weights(8, 3, 3, 3, axis=0, size=0.3)
    x = net.op("CONV_2D", x, w, net.bias(8, x, w), to=net.tensor(name="stem/Relu"), strideH=2,
               strideW=2, fusedActivationFunction=1)  # fmt: skip
    w = net.weights(1, 3, 3, 8, axis=3)
    y = net.op("DEPTHWISE_CONV_2D", x, w, net.bias(8, x, w), depthMultiplier=1, **once)
    x = net.move("CONCATENATION", net.op("ADD", x, y), y, axis=3)
    x = net.move("MAX_POOL_2D", x, filterHeight=2, filterWidth=2, strideH=2, strideW=2)
    x = net.move("PAD", x, [[0, 0], [1, 0], [0, 1], [0, 0]])
    x = net.move("AVERAGE_POOL_2D", x, filterHeight=2, filterWidth=2, padding=1, **once)
    w = net.weights(4, 3 * 3 * 16, size=0.05)
    x = net.op("FULLY_CONNECTED", net.move("RESHAPE", x, [1, -1]), w, net.bias(4, x, w))
    return net.give(net.op("SOFTMAX", x, to=net.tensor(span=(0, 1), name="scores"), beta=1.0))


@pytest.mark.parametrize("precision", ["float32", "int8", "uint8", "int16"])
def test_no_transposes_remain_nor_float_between_codes(precision, tmp_path):
    net = classifier(precision)
    steps = {"scores": 16 if precision == "int16" else 2}  # an int16 softmax interpolates
    program = agrees(net.save(tmp_path), net.calls(), steps)
    found = operations(program)
    assert not any(isinstance(each.kind, kinds.Transpose) for each in found)
    assert precision == "float32" or not layers_in_float(program)
    convolutions = (each for each in found if isinstance(each.kind, kinds.Convolution))
    assert next(convolutions).origin.layer == "stem/Relu"


@pytest.mark.parametrize("target", ["host", "c", "cortex-m4", "cortex-m55", "tosa"])
def test_int8_layers_give_the_bits_of_litert(target, tmp_path, monkeypatch):
    net, once = Net("int8"), {"strideH": 1, "strideW": 1}
    x = net.input((1, 16, 16, 2))
    for kind, w, options in (
        ("CONV_2D", net.weights(16, 1, 1, 2, axis=0, size=2), {}),
        ("DEPTHWISE_CONV_2D", net.weights(1, 3, 3, 16, axis=3), {"fusedActivationFunction": 1}),
        ("CONV_2D", net.weights(16, 1, 1, 16, axis=0), {}),
    ):
        x = net.op(kind, x, w, net.bias(16, x, w), **once, **options)
    w = net.weights(64, 16, size=0.2)
    x = net.op("FULLY_CONNECTED", x, w, net.bias(64, x, w))
    path, calls = net.give(x).save(tmp_path), net.calls()
    torch.export.save(rushlight.import_model(path), saved := tmp_path / "model.pt2")
    model = rushlight.compile(saved, target=use_target(target, monkeypatch))
    wanted = [y for ((_, y),) in litert(path, calls)]
    np.testing.assert_array_equal(model.run(calls), wanted)


def test_a_quantised_file_runs_on_executorch(tmp_path):
    runtime = pytest.importorskip("executorch.runtime").Runtime.get()
    net = Net("int8")
    x, w = net.input((2, 8)), net.weights(5, 8)
    path = net.give(net.op("FULLY_CONNECTED", x, w, net.bias(5, x, w))).save(tmp_path)
    loaded = runtime.load_program(rushlight.to_executorch(path).buffer)
    ((_, wanted),) = litert(path, calls := net.calls(1))[0]
    (found,) = loaded.load_method("forward").execute([torch.tensor(calls[0][0])])
    np.testing.assert_allclose(found.int(), wanted, atol=1)


def test_a_float_file_that_is_quantised_here_rounds_once(tmp_path):
    net = classifier("float32")
    source, calls = rushlight.import_model(net.save(tmp_path)), net.calls()
    program = rushlight.quantize(source, calls, integer_only=True)  # also its padded max-pool
    assert rushlight.quantization_error(program, source, calls).overall < 0.05
    found = (each.kind for each in operations(program))
    assert {kind.function for kind in found if isinstance(kind, kinds.Requantize)} == {"rescale"}


def test_ports_have_the_files_own_scales(tmp_path):
    net = Net("int8")
    x = net.input((4,), scale=(0.25, -3))
    y = net.op("CAST", x, to=net.tensor(scale=(0.5, 7)))
    signature = rushlight.compile(net.give(y).save(tmp_path)).default_method.signature
    found = (port.quantization for port in (*signature.inputs, *signature.outputs))
    assert [(each.scale, each.zero_point) for each in found] == [(0.25, -3), (0.5, 7)]


def with_an_open_axis():
    """It computes a shape from its input's, as the converter does for such a model."""
    net = Net()
    x = net.input((1, 3, 1, 4), name="frames")
    x.record.shapeSignature = [1, -1, 1, 4]
    w = net.weights(6, 3, 1, 4)
    y = net.op("CONV_2D", x, w, net.bias(6, x, w), strideH=1, strideW=1)
    shape = net.op("SHAPE", y, to=net.tensor((4,), "int32"), outType=schema.TensorType.INT32)
    length = net.move("STRIDED_SLICE", shape, [1], [2], [1], shrinkAxisMask=1)
    wanted = net.move("PACK", net.move("MUL", length, 2), 3, valuesCount=2)
    return net.give(net.op("RESHAPE", y, wanted), wanted)


@pytest.mark.parametrize(
    "given, lengths", [(None, [3]), (7, [7]), (Dim("n", min=2, max=9), [2, 9, 5])], ids=str
)
def test_an_open_axis_has_its_default_or_another_length(given, lengths, tmp_path):
    net = with_an_open_axis()
    calls = [net.calls(1, {"frames": (1, length, 1, 4)})[0] for length in lengths]
    agrees(net.save(tmp_path), calls, shapes=given and {"frames": (1, given, 1, 4)})


def test_an_axis_that_is_not_open_keeps_its_length(tmp_path):
    with pytest.raises(
        rushlight.RushlightError, match=r"has the shape \[1, \?, 1, 4\] in the file"
    ):
        rushlight.import_model(with_an_open_axis().save(tmp_path), shapes={"frames": (2, 3, 1, 4)})


def test_names_may_be_missing_or_repeated(tmp_path):
    net = Net()
    x, y = net.input((3,)), net.input((3,))
    net.give(net.op("SUB", net.op("MUL", x, y), y), x)
    for number, tensor in enumerate(net.graph.tensors):
        tensor.name = "x" if number % 2 else None
    agrees(path := net.save(tmp_path), net.calls())
    rushlight.verify(rushlight.compile(path), path, net.calls())


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_verify_compares_with_litert(precision, tmp_path):
    net = streaming_convolution(precision)
    model = rushlight.compile(path := net.save(tmp_path))
    rushlight.verify(model, path, calls := net.calls(8))
    weights = max(net.model.buffers[1:], key=lambda each: len(each.data))
    weights.data = np.zeros_like(weights.data)
    with pytest.raises(rushlight.RushlightError, match="output differs"):
        rushlight.verify(model, net.save(tmp_path), calls)


def test_weights_of_four_bits(tmp_path):
    net = Net("int8")
    x, codes = net.input((2, 6)), net.rng.integers(-7, 8, (5, 6)).astype(np.int8)
    packed = (codes.reshape(-1)[::2] & 15) | (codes.reshape(-1)[1::2] << 4)
    w = net.holding(net.tensor((5, 6), "int4", scale=(0.05, 0)), packed)
    y = net.op("FULLY_CONNECTED", x, w, net.bias(5, x, w))
    assert not layers_in_float(agrees(net.give(y).save(tmp_path), net.calls(), {y.name: 1}))


def test_int8_weights_with_float_activations(tmp_path):
    """LiteRT rounds the activations on each call, to 255 levels. These inputs lie on those."""
    net = Net()
    w = net.weights(5, 8, dtype="int8")
    rows = net.op("EMBEDDING_LOOKUP", [3, 0], w)
    net.give(net.op("FULLY_CONNECTED", net.input((1, 8)), w, None), rows)
    agrees(net.save(tmp_path), [(np.float32([[127, -5, 80, 3, 0, -127, 64, 9]]) / 64,)])


def test_weights_after_the_flatbuffer(tmp_path):
    net = Net()
    path = net.give(net.op("FULLY_CONNECTED", net.input((1, 8)), net.weights(5, 8), None)).save(
        tmp_path
    )
    ((_, wanted),) = litert(path, calls := net.calls(1))[0]
    buffer = net.model.buffers[1]
    data, buffer.data, buffer.offset, buffer.size = buffer.data.tobytes(), None, 1001, 160
    path.write_bytes(net.content().ljust(1001, b"\0") + data)
    np.testing.assert_allclose(rushlight.compile(path)(*calls[0]), wanted, atol=1e-5)


@pytest.mark.parametrize(("taps", "codes_off"), [(1, 0), (3, 1)])
def test_a_streamed_int8_convolution_follows_litert(taps, codes_off, tmp_path):
    """Without history it rounds twice, as LiteRT does. With history it runs in float."""
    net = Net("int8")
    x, w = net.input((1, 64, 16, 2)), net.weights(16, taps, 1, 2, axis=0, size=2)
    y = net.op("CONV_2D", x, w, net.bias(16, x, w), strideH=1, strideW=1, padding=1)
    path, calls = net.give(y).save(tmp_path), net.calls(1)
    program, delay = rushlight.stream(path, axis=1, chunk=4)
    chunks = [(each,) for each in np.split(calls[0][0], 16, 1)]
    streamed = np.concatenate(rushlight.compile(program).run(chunks), 1)
    ((_, wanted),) = litert(path, calls)[0]
    np.testing.assert_allclose(streamed[:, delay:].astype(int), wanted, rtol=0, atol=codes_off)
