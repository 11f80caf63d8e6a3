"""ONNX files, beside ONNX Runtime and ONNX's own expected values."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from torch.export import Dim

import rushlight
from examples.voice_activity.detect import FILE as SILERO
from rushlight import RushlightError
from rushlight.capture import capture
from rushlight.frontend.lower import lower
from rushlight.ir import kinds
from rushlight.ir.passes.pipeline import optimise
from tests.graph.harness import reloaded
from tests.importers import onnx_suite
from tests.importers.onnx_files import noise, write


def agrees(path, calls, **options):
    """Gives the compiled model and the imported program."""
    program = rushlight.import_model(path, **options)
    model = rushlight.compile(reloaded(program))
    assert rushlight.verify(model, path, calls)
    return model, program


def operations(program):
    """Those of the optimised IR."""
    return list(optimise(lower({"forward": capture(program)})).walk())


def test_a_seeded_slice_of_onnxs_operator_tests():
    names = random.Random(0).sample(onnx_suite.names(), 50)
    verdicts = [onnx_suite.judge(name) for name in names]
    assert "wrong" not in verdicts
    assert verdicts.count("right") >= 0.8 * len(names)


CACHE = """
cached (float[1,4,2] x, float[1,4,6] cache) => (float[1,3,2] y, float[1,4,6] cache_out) {
    seen = Concat<axis=2>(cache, x)
    cache_out = Slice(seen, two, end, two)
    [conv] y = Conv<dilations=[3]>(seen, weight)
}"""


def cached(folder):
    return write(folder, CACHE, weight=(3, 4, 3), two=[2], end=[2**63 - 1])


def test_a_pair_becomes_state_and_its_cache_a_ring(tmp_path):
    text = CACHE.replace("4,6]", "4,64]").replace("[3]", "[32]")
    path = write(tmp_path, text, weight=(3, 4, 3), two=[2], end=[2**63 - 1])
    model, _ = agrees(path, noise((1, 4, 2), calls=40), state={"cache": "cache_out"})
    assert list(model.state_dict()) == ["cache"]
    assert model.manifest.states[0].format.ring
    assert "conv" in {kernel.origin.layer for kernel in model.report.kernels}


def test_a_pair_that_looks_like_state_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="--state cache=cache_out"):
        model = rushlight.compile(cached(tmp_path))
    assert [port.name for port in model.default_method.signature.inputs] == ["x", "cache"]


def test_verify_finds_another_files_weights(tmp_path):
    model = rushlight.compile(
        rushlight.import_model(cached(tmp_path), state={"cache": "cache_out"})
    )
    other = write(tmp_path, CACHE, weight=np.ones((3, 4, 3), "f"), two=[2], end=[99])
    with pytest.raises(RushlightError, match="differs from ONNX Runtime"):
        rushlight.verify(model, other, noise((1, 4, 2)))


def test_stream_and_quantize_take_the_program(tmp_path):
    text = "g (float[1,16,30] x) => (float[1,32,30] y) { y = Conv<pads=[2,0]>(x, weight) }"
    path, ((x,),) = write(tmp_path, text, weight=(32, 16, 3)), noise((1, 16, 30), calls=1)
    program, delay = rushlight.stream(path, (x,), chunk=5)
    calls = [(chunk,) for chunk in torch.from_numpy(x).split(5, -1)]
    streamed = torch.cat(rushlight.compile(rushlight.quantize(program, calls)).run(calls), -1)
    assert delay == 0
    np.testing.assert_allclose(streamed, rushlight.compile(path)(x), atol=0.15)


BRANCH = """
g (float[2,4] x, int64 mode) => (float[2,4] y) {
    total = ReduceSum<keepdims=0>(x)
    zero = Constant<value_float=0.0>()
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[2,4] p) { p = MatMul(x, weight) },
        else_branch = b () => (float[2,4] q) {
            flag = Cast<to=9>(mode)
            q = If(flag) <
                then_branch = c () => (float[2,4] r) {
                    steps = Constant<value_floats=[1.0, 2.0, 3.0, 4.0]>()
                    r = Mul(x, steps)
                },
                else_branch = d () => (float[2,4] s) { s = Identity(x) }>
        }>
}"""


@pytest.mark.parametrize("constants, branches", [({}, 2), ({"mode": 1}, 1)])
def test_a_branch_stays_unless_its_condition_is_constant(tmp_path, constants, branches):
    calls = [
        (x, *[np.array(n % 2)] * (not constants)) for n, (x,) in enumerate(noise((2, 4), calls=12))
    ]
    _, program = agrees(write(tmp_path, BRANCH, weight=(4, 4)), calls, constants=constants)
    assert sum(isinstance(each.kind, kinds.If) for each in operations(program)) == branches


LOOP = """
g (float[4] x) => (float[4] y, float[N,4] rows) {
    yes = Constant<value = bool {1}>()
    y, rows = Loop(five, yes, x) <body = b (int64 i, bool go, float[4] h)
        => (bool more, float[4] g, float[4] r) {
        t = MatMul(h, weight)
        n = Cast<to=1>(i)
        g = Add(t, n)
        r = Tanh(g)
        CONDITION
    }>
}"""
ENDS = "s = ReduceSum<keepdims=0>(g)\n two = Constant<value_float=2.0>()\n more = Less(s, two)"


@pytest.mark.parametrize("condition", ["more = Identity(go)", ENDS])
def test_a_loop_stacks_its_rows(tmp_path, condition):
    path = write(tmp_path, LOOP.replace("CONDITION", condition), weight=(4, 4), five=np.array(5))
    agrees(path, noise((4,), calls=8))


def test_symbolic_dimensions_become_bounded_sizes(tmp_path):
    text = """
    g (float[1,T,8] x, float[1,T,8] gate) => (float[1,T,2,3] y) {
        shape = Shape(x)
        length = Gather(shape, one)
        wanted = Concat<axis=0>(one, length, tail)
        gated = Mul(x, gate)
        by_time = Transpose<perm=[1,0,2]>(gated)
        h = GRU<hidden_size=6, linear_before_reset=1>(by_time, w, r)
        y = Reshape(h, wanted)
    }"""
    path = write(tmp_path, text, one=[1], tail=[2, -1], w=(1, 18, 8), r=(1, 18, 6))
    calls = [noise((1, n, 8), (1, n, 8))[0] for n in (1, 2, 7, 20)]
    agrees(path, calls, shapes={"x": (1, Dim("frames", max=20), 8)})


RECURRENT = {
    "whole_lstm": ("LSTM", 4, 'direction="bidirectional"', ""),
    "peepholes": ("LSTM", 4, 'direction="bidirectional", clip=0.7', ", lengths, , , p"),
    "early_reset": ("GRU", 3, 'direction="bidirectional"', ", lengths"),
    "relu": ("RNN", 1, 'direction="bidirectional", activations=["Relu", "Softsign"]', ""),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(tmp_path, name):
    layer, gates, settings, more = RECURRENT[name]
    text = f"""g (float[5,2,3] x) => (float[5,2,2,4] y, float[2,2,4] last) {{
        y, last = {layer}<hidden_size=4, {settings}>(x, w, r, b{more}) }}"""
    weights = {"w": (2, 4 * gates, 3), "r": (2, 4 * gates, 4), "b": (2, 8 * gates), "p": (2, 12)}
    path = write(tmp_path, text, **weights, lengths=np.array([5, 3], np.int32))
    _, program = agrees(path, noise((5, 2, 3)))
    assert sum(isinstance(each.kind, kinds.While) for each in operations(program)) == 2


def test_functions_are_expanded(tmp_path):
    text = """
    g (float[2,3,4,4] x) => (float[2,3,4,4] y) {
        t = own.Twice(x)
        y = MeanVarianceNormalization(t)
    }
    <domain: "own", opset_import: ["": 18]>
    Twice (a) => (b) { b = Add(a, a) }"""
    agrees(write(tmp_path, text), noise((2, 3, 4, 4)))


NETWORK = """
g (float[1,3,8,8] x) => (float[1,5] y) {
    a = Conv<pads=[1,1,1,1]>(x, first, bias)
    b = Relu(a)
    c = Conv<pads=[0,0,2,2]>(b, second)
    d = Add(b, c)
    e = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)
    f = GlobalAveragePool(e)
    h = Flatten(f)
    y = Gemm<transB=1>(h, third, offset)
}"""


@pytest.mark.parametrize(
    "form, codes", [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")]
)
def test_a_quantised_file_runs_as_integers(tmp_path, form, codes):
    weights = {
        "first": (8, 3, 3, 3),
        "bias": (8,),
        "second": (8, 8, 3, 3),
        "third": (5, 8),
        "offset": (5,),
    }
    calls = noise((1, 3, 8, 8), calls=8)

    class Calls(quantization.CalibrationDataReader):
        pending = iter({"x": x} for (x,) in calls)

        def get_next(self):
            return next(self.pending, None)

    source = write(tmp_path, NETWORK, **weights)
    model = onnx.load(source)
    del model.opset_import[1]
    onnx.save(model, source)
    options = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
    options["activation_type"] = quantization.QuantType[codes]
    quantization.quantize_static(source, tmp_path / "int8.onnx", Calls(), **options)
    _, program = agrees(tmp_path / "int8.onnx", calls)
    sums = (kinds.Convolution, kinds.MatMul, kinds.Pool, kinds.Reduce)
    assert [
        each.result.dtype.kind in "iu"
        for each in operations(program)
        if isinstance(each.kind, sums)
    ] == [True] * 5


def test_silero_takes_a_sequence_from_its_own_file():
    path, shapes = (
        SILERO.with_name("silero_vad_16k_sequence.onnx"),
        {"input": (Dim("n", max=6), 576)},
    )
    calls = [(0.1 * noise((n, 576))[0][0],) for n in (6, 1, 3)]
    agrees(path, calls, shapes=shapes, state={"h": "hn", "c": "cn"})


RESIZED = "resized (float[a,b,c,d] x) => (float[e,f,g,h] y) {{ {} }}"


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "operator", "scales"), [(9, "Upsample", [2, 1.5]), (10, "Resize", [0.4, 2.5])]
)
def test_old_opsets_resize_from_the_corner(tmp_path, opset, operator, scales, mode):
    text = RESIZED.format(f'y = {operator}<mode="{mode}">(x, scales)')
    path = write(tmp_path, text, opset, scales=np.array([1, 1, *scales], "f"))
    agrees(path, noise((1, 2, 11, 6)), shapes={"x": (1, 2, 11, 6)})


def test_a_resized_length_is_computed_in_float32(tmp_path):
    scales = np.array([1, 1, 0.7, 0.9], "f")
    path = write(tmp_path, RESIZED.format('y = Resize(x, "", scales)'), scales=scales)
    agrees(path, noise((1, 1, 10, 20)), shapes={"x": (1, 1, 10, 20)})


def test_resizing_to_sizes_leaves_a_batch_that_varies(tmp_path):
    nodes = """
        kept = Shape<end=2>(x)
        sizes = Concat<axis=0>(kept, image)
        y = Resize<mode="linear">(x, "", "", sizes)"""
    path = write(tmp_path, RESIZED.format(nodes), image=[7, 9])
    calls = noise((1, 2, 4, 4)) + noise((5, 2, 4, 4))
    agrees(path, calls, shapes={"x": (Dim("n", min=1, max=5), 2, 4, 4)})


def test_a_length_that_varies_is_resized_only_by_repeating(tmp_path):
    shapes, scales = {"x": (1, 2, 3, Dim("n", min=1, max=9))}, np.array([1, 1, 1, 3], "f")
    path = write(tmp_path, RESIZED.format('y = Resize(x, "", scales)'), scales=scales)
    agrees(path, noise((1, 2, 3, 1)) + noise((1, 2, 3, 9)), shapes=shapes)
    shifted = RESIZED.format('y = Resize<nearest_mode="floor">(x, "", scales)')
    with pytest.raises(RushlightError, match="not by repeating"):
        rushlight.import_model(write(tmp_path, shifted, scales=scales), shapes=shapes)


def test_sizes_that_vary_may_pass_through_int32(tmp_path):
    """Files that were converted from TensorFlow compute their shapes so."""
    text = """
    flat (float[n,2,3] x) => (float[m,3] y, int32[2] lengths, int32[1] columns) {
        shape = Shape(x)
        narrow = Cast<to=6>(shape)
        batch, pair, columns = Split<num_outputs=3>(narrow)
        rows = Mul(batch, pair)
        lengths = Concat<axis=0>(rows, columns)
        wide = Cast<to=7>(lengths)
        y = Reshape(x, wide)
    }"""
    calls, shapes = noise((1, 2, 3)) + noise((5, 2, 3)), {"x": (Dim("n", min=1, max=5), 2, 3)}
    model, _ = agrees(write(tmp_path, text), calls, shapes=shapes)
    assert [np.asarray(y).dtype for y in model(*calls[0])] == ["float32", "int32", "int32"]


def test_squeezing_an_empty_list_of_axes_squeezes_all(tmp_path):
    text = "squeezed (float[1,3,1] x) => (float[n] y) { y = Squeeze(x, axes) }"
    model, _ = agrees(write(tmp_path, text, axes=np.zeros(0, np.int64)), noise((1, 3, 1)))
    assert model.default_method.signature.outputs[0].shape == (3,)


def test_verify_takes_an_output_that_is_given_twice(tmp_path):
    text = "twice (float[3] x) => (float[3] y, float[3] x, float[3] y) { y = Relu(x) }"
    agrees(write(tmp_path, text), noise((3,)))
