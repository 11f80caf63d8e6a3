"""What a `Model` promises in Python."""

import copy
import gc
import pickle
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import rushlight
from rushlight import RushlightError
from tests.graph.harness import module_of
from tests.harness import close, follows
from tests.models import LateIndex, notebook


@pytest.fixture(scope="module")
def built():
    module, calls = notebook()
    return rushlight.compile(module, calls[0]), module, calls


@pytest.fixture
def model(built):
    return built[0].clone()


@pytest.fixture
def calls(built):
    return built[2]


def as_arrays(call):
    return tuple(tensor.numpy() for tensor in call)


def test_compiling_changes_neither_the_module_nor_the_arguments(built):
    fresh, calls = notebook()
    close((built[1].state_dict(), built[2]), (fresh.state_dict(), calls), rtol=0, atol=0)


def test_arrays_give_arrays_and_tensors_give_tensors(model, calls):
    tensors, arrays = model.clone()(*calls[0]), model(*as_arrays(calls[0]))
    assert [type(each) for each in (*tensors, *arrays)] == [torch.Tensor] * 2 + [np.ndarray] * 2
    close(tuple(map(torch.as_tensor, arrays)), tensors, rtol=0, atol=0)


def test_run_is_successive_calls_whose_outputs_stay_valid(model, built, calls):
    eager = copy.deepcopy(built[1])
    expected = [eager(*call) for call in calls]
    close(model.clone().run(calls), expected)
    close([model(*call) for call in calls], expected)


def test_arguments_may_be_named_strided_unaligned_or_read_only(model, calls):
    x, position = as_arrays(calls[0])
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    forms = [np.repeat(x, 2, 1)[:, ::2], unaligned, x.astype(">f4"), np.broadcast_to(x, x.shape)]
    expected = model.clone()(x, position)[0]
    for form in forms:
        np.testing.assert_array_equal(model.clone()(position=position, x=form)[0], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(1, 6),), r"takes 2 arguments \(x, position\), and got 1"),
        ((torch.ones(6), torch.tensor([0])), r"`x` must have shape \[1, 6\], and got \[6\]"),
        ((np.ones((1, 6)), np.array([0])), "`x` must have type float32, and got float64"),
        ((torch.ones(1, 6), "first"), "`position` must be a tensor or an array, and got a str"),
    ],
)
def test_a_bad_call_names_its_cause(model, calls, arguments, message):
    with pytest.raises(RushlightError, match=message):
        model(*arguments)
    with pytest.raises(RushlightError, match=f"Call 1: .*{message}"):
        model.run([calls[0], arguments])
    assert model.state_dict()["count"] == 5


@pytest.mark.parametrize("position", [4, -5, 2**32, -(2**63)])
def test_the_state_survives_an_index_out_of_range(model, built, calls, position):
    with pytest.raises(RushlightError, match=r"(?s)models.py:\d+.*index_copy_.*state is as it was"):
        model(calls[0][0], torch.tensor([position]))
    follows(model, built[1], calls)


def test_a_failure_after_a_write_asks_for_a_reset():
    model = rushlight.compile(LateIndex(), (torch.tensor(1),))
    for _ in range(2):
        with pytest.raises(RushlightError, match="reset"):
            model(torch.tensor(9))
    model.reset()
    follows(model, LateIndex(), [(torch.tensor(2),)] * 2)


def test_a_state_dict_restores_the_state_exactly(model, calls):
    model.run(calls[:3])
    saved = model.state_dict()
    expected = model.run(calls[3:])
    for form in (saved, {name: torch.as_tensor(value) for name, value in saved.items()}):
        model.load_state_dict(form)
        close(model.run(calls[3:]), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("cache"), r"lacks \['cache'\]"),
        (lambda state: state.update(extra=np.ones(1)), r"unknown \['extra'\]"),
        (lambda state: state.update(cache=np.ones(3)), "`cache` must have shape"),
        (lambda state: state.update(count=np.array(0.5)), "`count` must have type int64"),
    ],
)
def test_a_bad_state_dict_changes_nothing(model, built, calls, change, message):
    state = {name: value + 1 for name, value in model.state_dict().items()}
    change(state)
    with pytest.raises(RushlightError, match=message):
        model.load_state_dict(state)
    follows(model, built[1], calls)


def test_a_benchmark_leaves_the_state_as_it_was(model, built, calls):
    assert model.benchmark(calls).microseconds > 0
    assert len(model.default_method.profile(calls)) == len(model.report.kernels)
    follows(model, built[1], calls)


def test_clones_on_several_threads_do_not_interfere(model, calls):
    def work(seed):
        own, x = model.clone(), np.full((1, 6), seed, np.float32)
        return [own(x * step, np.array([step % 4]))[0] for step in range(3000)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(4)))
    np.testing.assert_array_equal(together, [work(seed) for seed in range(4)])


def test_a_call_releases_the_interpreter():
    class Waits(torch.nn.Module):
        """Loops until another thread clears the flag, or for a few seconds."""

        def forward(self, flag):
            def body(n, x):
                return n + 1, x.sin() + 1

            def goes_on(n, x):
                return (n < 200_000_000) & (flag.gather(0, x.long()[:1] % 2).sum() > 0)

            return torch.while_loop(goes_on, body, (torch.tensor(0), torch.ones(8)))[0]

    flag = np.ones(2, np.int64)
    model = rushlight.compile(Waits(), (torch.zeros(2, dtype=torch.int64),))
    threading.Thread(target=lambda: (time.sleep(0.05), flag.fill(0))).start()
    assert model(flag) < 200_000_000


def test_a_million_calls_leak_nothing(model, calls):
    def resident_bytes(count):
        for _ in range(count):
            model(*arrays)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    arrays = as_arrays(calls[0])
    before = resident_bytes(10_000)
    assert resident_bytes(1_000_000) - before < 1_000_000


def test_verify_names_the_first_call_and_tensor_that_differ(model, built, calls):
    assert max(rushlight.verify(model, built[1], calls).values()) < 1e-4
    other = copy.deepcopy(built[1])
    other.history[0, 2] += 1
    with pytest.raises(RushlightError, match=r"At call 0 .*state history differs"):
        rushlight.verify(model, other, calls)
    with pytest.raises(RushlightError, match="at least one call"):
        rushlight.verify(model, built[1], [])


class Methods(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.mix = step, torch.nn.Linear(64, 64)
        self.register_buffer("total", torch.ones(64))

    def forward(self, x):
        if self.step:
            self.total += self.mix(x).sum(0)
        return self.mix(self.total + x)


def test_methods_share_their_state_and_weights():
    rows = {"add": torch.ones(3, 64), "read": torch.ones(1, 64)}
    programs = {key: torch.export.export(Methods(key == "add"), (x,)) for key, x in rows.items()}
    model = rushlight.compile(programs)
    calls = [(key, (rows[key],)) for key in ("read", "add", "read", "add")]
    assert set(rushlight.verify(model, programs, calls)) >= {"state total"}
    assert model.report.weight_bytes < 1.1 * 4 * 65 * 64
    with pytest.raises(RushlightError, match=r"methods\['add'\], model.methods\['read'\]"):
        model(rows["add"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": 5}, "must be a string"),
        ({"kernels": [1]}, "of CKernel"),
        ({"kernels": [rushlight.CKernel("relu", torch.ops.aten.relu)]}, "not a C identifier"),
        ({"kernels": [rushlight.CKernel("aten::relu", "relu", None)]}, "takes a path"),
        ({"kernels": [rushlight.CKernel("aten::relu", "relu", [], [3])]}, "takes a path"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(rushlight.RushlightError, match=message):
        rushlight.compile(torch.nn.ReLU(), (torch.ones(1),), **options)


def test_a_compiled_model_is_no_source():
    model = rushlight.compile(torch.nn.ReLU(), (torch.ones(1),))
    with pytest.raises(RushlightError, match="compiled already"):
        rushlight.compile(model, (torch.ones(1),))


def test_a_constant_beyond_any_memory_is_a_clear_error():
    module = module_of(lambda self, x: x + torch.arange(2**56).sum())
    with pytest.raises(rushlight.RushlightError, match="more memory"):
        rushlight.compile(module, (torch.ones(1),))


@pytest.mark.parametrize(
    "options", [{}, {"weights": "external"}, {"target": "tosa"}, {"target": "cortex-m4"}], ids=str
)
def test_a_model_pickles_with_its_state(built, calls, options):
    model = rushlight.compile(built[1], calls[0], **options)
    model(*calls[0])
    restored, method = pickle.loads(pickle.dumps((model, model.methods["forward"])))
    close([restored(*calls[1]), method(*calls[2])], model.run(calls[1:3]), rtol=0, atol=0)


def test_a_pickle_needs_no_torch(model, calls):
    model(*calls[0])
    code = "import pickle, sys; m = pickle.load(sys.stdin.buffer); print(m.state_dict()['count'])"
    command = [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"]
    assert subprocess.check_output(command, input=pickle.dumps(model)) == b"6\n"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.methods["step"], "no method 'step'. It has: forward"),
        (lambda model: model.run(None), "Calls are a list"),
        (lambda model: model.benchmark({"x": 1}), "Calls are a list"),
        (lambda model: model.save(None), "save takes a path"),
        (lambda model: model.save("a\0b"), "null character"),
        (lambda model: rushlight.load(model), "load takes a path"),
        (lambda model: rushlight.load(__file__), "not a saved model"),
        (lambda model: rushlight.Model("out"), "rushlight.load"),
        (lambda model: model(torch.ones(1, 6).to_sparse(), torch.tensor([0])), "sparse"),
        (
            lambda model: model.load_state_dict(model.state_dict() | {"count": [[1], []]}),
            "not an array",
        ),
    ],
)
def test_a_mistake_gets_a_clear_error(model, mistake, message):
    with pytest.raises(RushlightError, match=message):
        mistake(model)


def test_methods_are_still_a_mapping(model):
    assert model.methods.get("step") is None
    with pytest.raises(KeyError):
        model.methods["step"]
