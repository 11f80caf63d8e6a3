"""Variables, branches, loops and recurrent layers, call after call against LiteRT."""

import numpy as np
import pytest

import rushlight
from rushlight.ir import kinds
from tests.importers.tflite_files import Net, agrees, layers_in_float, litert, operations

TANH, RELU = 4, 1


def with_initial(net, **values):
    """Each value is what `constant` takes."""
    once = net.subgraph()
    for name, (data, dtype) in values.items():
        once.op("ASSIGN_VARIABLE", once.handle(name), once.constant(data, dtype), to=[])
    net.op("CALL_ONCE", to=[], initSubgraphIndex=once.number)


def add_to(net, handle, x, shape=(3,)):
    total = net.op("ADD", net.op("READ_VARIABLE", handle, to=net.tensor(shape)), x)
    net.op("ASSIGN_VARIABLE", handle, total, to=[])
    return total


def count(program, kind):
    return sum(isinstance(each.kind, kind) for each in operations(program))


def streaming_convolution(precision):
    net = Net(precision)
    x = net.input((1, 1, 1, 8), span=(-4, 5), name="frame")
    with_initial(net, history=(np.linspace(-1, 1, 32).reshape(1, 4, 1, 8), precision))
    handle = net.handle("history")
    seen = net.move("CONCATENATION", net.op("READ_VARIABLE", handle), x, axis=1)
    net.op("ASSIGN_VARIABLE", handle, net.move("SLICE", seen, [0, 1, 0, 0], [1, 4, 1, 8]), to=[])
    w = net.weights(6, 5, 1, 8, axis=0, size=0.1)
    return net.give(net.op("CONV_2D", seen, w, net.bias(6, x, w), padding=1, strideH=1, strideW=1))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_resource_variable_is_state_that_starts_as_call_once_leaves_it(precision, tmp_path):
    net = streaming_convolution(precision)
    steps = {each.name: 1 for each in net.graph.tensors}
    program = agrees(net.save(tmp_path), net.calls(8), steps)
    assert program.state_dict["history"].numpy().dtype == precision
    assert precision == "float32" or not layers_in_float(program)


def test_call_once_may_compute_and_a_variable_that_is_only_read_is_no_state(tmp_path):
    net = Net()
    once = net.subgraph()
    filled = once.op("FILL", [3], once.constant(1.5, "float32"))
    once.op("ASSIGN_VARIABLE", once.handle("gain"), filled, to=[])
    net.op("CALL_ONCE", to=[], initSubgraphIndex=once.number)
    net.give(net.op("MUL", net.input((3,)), net.op("READ_VARIABLE", net.handle("gain"))))
    assert not agrees(net.save(tmp_path), net.calls()).state_dict


def test_a_variable_with_no_initial_value_starts_at_zero(tmp_path):
    """So it is in TFLite Micro. LiteRT refuses such a file."""
    net = Net("int8")
    x = net.input((3,), span=(-4, 5), within=(-1, 1))
    model = rushlight.compile(net.give(add_to(net, net.handle("total"), x)).save(tmp_path))
    calls = net.calls(3)
    sums = np.cumsum([codes.astype(int) - x.zero_point for (codes,) in calls], 0)
    assert np.array_equal(model.run(calls), sums + x.zero_point)


def branching():
    """One arm is given a handle, and the other makes its own, of another variable."""
    net = Net()
    with_initial(net, first=([1, 2, 3], "float32"), second=([-1, 0, 4], "float32"))
    x, flag, handle = net.input((3,)), net.input((1,), "bool"), net.handle("first")
    then, otherwise = net.subgraph(), net.subgraph()
    then.give(then.op("TANH", add_to(then, then.input((), "resource"), then.input((3,)))))
    otherwise.input((), "resource")
    scaled = otherwise.op("MUL", otherwise.input((3,)), otherwise.constant([2, 3, 4], "float32"))
    otherwise.give(add_to(otherwise, otherwise.handle("second"), scaled))
    arms = {"thenSubgraphIndex": then.number, "elseSubgraphIndex": otherwise.number}
    return net.give(net.op("IF", flag, handle, x, **arms), net.op("READ_VARIABLE", handle))


def test_a_branch_writes_variables(tmp_path):
    net = branching()
    calls = [(x, np.array([n % 3 == 1])) for n, (x, _) in enumerate(net.calls(7))]
    assert count(agrees(net.save(tmp_path), calls), kinds.If) == 1


def loop(net, limit, starts, shapes, step):
    """Counts from zero to the limit. `step` takes the body, the counter and the other carries."""
    test, body = net.subgraph(), net.subgraph()

    def parameters(graph):
        carries = (graph.input(shape, like=x) for x, shape in zip(starts, shapes, strict=True))
        return [graph.input((), "int32"), graph.input((), "int32"), *carries]

    test.give(test.op("LESS", *parameters(test)[:2], to=test.tensor((), "bool")))
    trip, last, *carries = parameters(body)
    body.give(body.move("ADD", trip, 1), last, *step(body, trip, *carries))
    outputs = [net.tensor((), "int32"), net.tensor((), "int32")]
    outputs += [net.tensor(shape, like=x) for x, shape in zip(starts, shapes, strict=True)]
    graphs = {"condSubgraphIndex": test.number, "bodySubgraphIndex": body.number}
    return net.op("WHILE", 0, limit, *starts, to=outputs, **graphs)[2:]


def looping():
    net = Net()
    with_initial(net, total=([1, 2, 3], "float32"))
    x, limit, handle = net.input((3,)), net.input((), "int32", (0, 5)), net.handle("total")

    def step(body, trip, x, handle):
        w = body.weights(3, 3)
        y = body.move("RESHAPE", body.op("FULLY_CONNECTED", add_to(body, handle, x), w, None), [3])
        return body.op("TANH", y), handle

    y, _ = loop(net, limit, [x, handle], [(3,), ()], step)
    return net.give(y, net.op("READ_VARIABLE", handle))


def test_a_loop_writes_variables(tmp_path):
    net = looping()
    calls = [
        (x, np.array(n, np.int32)) for n, (x, _) in zip((2, 0, 4, 1), net.calls(), strict=True)
    ]
    assert count(agrees(net.save(tmp_path), calls), kinds.While) == 1


def test_a_quantised_loop_stays_integer(tmp_path):
    net = Net("int8")
    x = net.input((1, 8), span=(-1, 1))

    def step(body, trip, x):
        y = body.op("FULLY_CONNECTED", x, body.weights(8, 8), None, to=body.tensor(span=(-2, 2)))
        return [body.op("TANH", y, to=body.tensor(like=x))]

    (y,) = loop(net, 2, [x], [(1, 8)], step)
    program = agrees(net.give(y).save(tmp_path), net.calls(), {y.name: 2})
    assert count(program, kinds.While) == 1 and not layers_in_float(program)


def rows_in_a_loop(limit=4):
    """As the converter writes a row of a sequence: between the rows before it and those after."""
    net = Net()
    x = net.input((4, 3))

    def step(body, trip, rows):
        def pair(first, second):
            return body.op("PACK", first, second, to=body.tensor((2,), "int32"), valuesCount=2)

        before = body.op("SLICE", rows, [0, 0], pair(trip, 3))
        after = body.op("SLICE", rows, pair(body.move("ADD", trip, 1), 0), [-1, 3])
        return [body.op("CONCATENATION", before, body.op("SUM", rows, [0], keepDims=True), after)]

    return net.give(*loop(net, limit or net.input((), "int32"), [x], [(4, 3)], step))


def test_a_loop_whose_shapes_follow_its_counter_is_unrolled(tmp_path):
    net = rows_in_a_loop()
    assert count(agrees(net.save(tmp_path), net.calls()), kinds.While) == 0
    with pytest.raises(rushlight.RushlightError, match=r"\(SLICE\) needs its size at compile time"):
        rushlight.import_model(rows_in_a_loop(None).save(tmp_path))


def lstm(net, x, *, features=(), steps_first=False, activation=TANH, **options):
    """Features are any of coupled, peepholes, projection and norms."""
    units, width = 6, 4 if "projection" in features else 6
    gates, batch = ["coupled" not in features, True, True, True], x.record.shape[int(steps_first)]
    weights = [net.weights(units, x.record.shape[2]) if has else None for has in gates]
    recurrences = [net.weights(units, width) if has else None for has in gates]
    peepholes = [net.weights(units) if has and "peepholes" in features else None for has in gates]
    biases = [w and net.bias(units, x, w) for w in weights]
    projection = [net.weights(width, units), net.weights(width)] if width < units else [None] * 2
    norms = [net.weights(units, size=1) if has and "norms" in features else None for has in gates]
    hidden = net.variable((batch, width), span=(-0.9, 1))
    memory = net.variable((batch, units), x.scale and "int16", span=(-16, 16))
    inputs = [*weights, *recurrences, *peepholes[:2], peepholes[3], *biases, *projection]
    y = net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *inputs, hidden, memory, *norms,
               to=net.tensor(like=hidden), timeMajor=steps_first,
               fusedActivationFunction=activation, **options)  # fmt: skip
    if x.scale:
        inner = [net.tensor((0,), "int16", (-8, 8)) for _ in gates] + [net.tensor((0,), like=y)]
        net.graph.operators[-1].intermediates = [each.index for each in inner]
    return y


def test_a_plain_lstm_stays_whole(tmp_path):
    net = Net()
    x = net.input((2, 3, 5))
    net.give(lstm(net, x), lstm(net, x, steps_first=True))
    program = agrees(net.save(tmp_path), net.calls())
    assert [str(node.target) for node in program.graph.nodes].count("aten.lstm.input") == 2


def test_the_other_forms_of_lstm(tmp_path):
    net = Net()
    x = net.input((2, 3, 5))
    net.give(
        lstm(net, x, cellClip=0.3, steps_first=True),
        lstm(net, x, features=["coupled", "peepholes"], activation=RELU),
        lstm(net, x, features=["peepholes", "projection", "norms"], projClip=0.3),
    )
    agrees(net.save(tmp_path), net.calls())


def test_a_quantised_lstm_stays_integer(tmp_path):
    net = Net("int8")
    x = net.input((2, 4, 5))
    outputs = lstm(net, x, cellClip=0.7), lstm(net, x, features=["coupled"], steps_first=True)
    steps = {y.name: 2 for y in outputs}  # one step's rounding feeds the next
    assert not layers_in_float(agrees(net.give(*outputs).save(tmp_path), net.calls(), steps))


def test_a_16x8_lstm_follows_the_float_one(tmp_path):
    """Only TFLite Micro has its kernel, so LiteRT runs the same weights in float."""
    net = Net("int16")
    x = net.input((1, 4, 5))
    y = lstm(net, x)
    program, calls = rushlight.import_model(net.give(y).save(tmp_path)), net.calls()
    net.graph.operators[0].intermediates = None
    for tensor in net.graph.tensors:
        if (buffer := net.model.buffers[tensor.buffer]).data is not None:
            codes = buffer.data.view(np.int8 if len(tensor.shape) == 2 else np.int64)
            buffer.data = (codes * tensor.quantization.scale[0]).astype(np.float32).view(np.uint8)
        tensor.type, tensor.quantization = 0, None
    wanted = litert(net.save(tmp_path), [(np.float32(x.scale) * codes,) for (codes,) in calls])
    got = np.stack(rushlight.compile(program).run(calls)) * y.scale
    assert (
        abs(got - [theirs for ((_, theirs),) in wanted]).max() < 2**-10
    )  # the cell's step is half
    assert not layers_in_float(program)


def svdf(net, x, rank):
    filters, memory, wide = 6, 5, x.scale and "int16"
    features, times = net.weights(filters, 8), net.weights(filters, memory, dtype=wide)
    if wide:  # the ends of the type are the hardest to split into bytes
        net.model.buffers[-1].data = net.model.buffers[-1].data.copy()
        net.model.buffers[-1].data.view(np.int16)[:2] = 32767, -32767
    state = net.variable((2, filters * memory), wide, span=(-32, 32))
    inputs = features, times, net.bias(filters // rank, state, times), state
    return net.op("SVDF", x, *inputs, rank=rank, fusedActivationFunction=RELU)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_svdf(precision, tmp_path):
    net = Net(precision)
    x = net.input((2, 8))
    outputs = svdf(net, x, 1), svdf(net, x, 2)
    program = agrees(net.give(*outputs).save(tmp_path), net.calls(9), {y.name: 1 for y in outputs})
    assert precision == "float32" or not layers_in_float(program)
