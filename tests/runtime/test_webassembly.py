"""The target wasm: under wasmtime, and through its ES module under Node."""

import json

import numpy as np
import pytest
import torch
import wasmtime
from torch.utils._pytree import tree_leaves

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from tests.c.programs import run
from tests.graph.harness import module_of
from tests.harness import close, follows
from tests.models import LateIndex, notebook
from tests.tools import require

PROLOGUE = """
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { Model, load } from "./net.mjs";
const wasm = readFileSync("net.wasm");
const print = (x) =>
  console.log(JSON.stringify(x, (_, v) => (ArrayBuffer.isView(v) ? Array.from(v, Number) : v)));
"""


def on_node(model, folder, script):
    """What the script gave to `print`."""
    require(program="node", install="sudo apt-get install nodejs")
    model.save(folder)
    (folder / "main.mjs").write_text(PROLOGUE + script)
    return [*map(json.loads, run("node", "main.mjs", cwd=folder).splitlines())]


def compiled(*source, **options):
    return rushlight.compile(*source, target="wasm", name="net", **options)


@pytest.mark.parametrize("name", workloads.ALL)
def test_a_workload_follows_eager(name):
    module, calls = workloads.load(name)
    follows(compiled(module, calls[0]), module, calls[:6], atol=1e-4)


@pytest.mark.parametrize("weights", ["embedded", "external"])
def test_node_gives_the_bits_of_wasmtime_and_can_move_the_state(weights, tmp_path):
    module, calls = notebook()
    model = compiled(module, calls[0], weights=weights)
    blob = 'readFileSync("net.weights")' if weights == "external" else "undefined"
    script = f"""
    const calls = {json.dumps([(x[0].tolist(), int(n)) for x, n in calls])};
    const call = (model, [x, n]) => model.forward(Float32Array.from(x), BigInt64Array.of(BigInt(n)));
    const first = await load(wasm, {blob}), second = new Model(wasm, {blob});
    print(calls.slice(0, 3).map((each) => call(first, each)));
    assert.throws(() => call(first, [calls[0][0], 9]), {{ status: "ERROR_INDEX", message: /models.py/ }});
    second.setState(first.getState());
    print(calls.slice(3).map((each) => call(second, each)));
    print(second.getState());
    second.reset();
    assert.deepEqual(second.getState(), new Model(wasm, {blob}).getState());
    """  # noqa: E501
    early, late, state = on_node(model, tmp_path, script)
    assert early + late == [[y.flatten().tolist() for y in ys] for ys in model.run(calls)]
    assert state == {name: x.flatten().tolist() for name, x in model.state_dict().items()}
    assert not wasmtime.Module.from_file(wasmtime.Engine(), tmp_path / "net.wasm").imports
    assert "import " not in (tmp_path / "net.mjs").read_text()


def test_sizes_mutated_inputs_and_room_for_results(tmp_path):
    def forward(self, x, total, mask):
        total += x.sum()
        return x[x > 0], torch.cat([x, x])[1:] * mask

    example = torch.ones(3), torch.zeros(1), torch.tensor([True])
    shapes = {0: torch.export.Dim("n", max=8)}, None, None
    script = """
    const model = new Model(wasm), total = Float32Array.of(10), on = Uint8Array.of(1);
    const room = new Float32Array(8), x = Float32Array.of(1, -2);
    print([model.forward(2, x, total, on, room), total, room[0]]);
    assert.throws(() => model.forward(9, x, total, on), /from 1 to 8/);
    assert.throws(() => model.forward(3, x, total, on), /x must be a Float32Array\\(3\\)/);
    assert.throws(() => model.forward(2, [1, 2], total, on), /is Array\\(2\\)/);
    assert.throws(() => model.forward(2, x, total, Uint8Array.of(2)), /0 or 1/);
    """
    model = compiled(module_of(forward), example, dynamic_shapes=shapes)
    script = script.replace(
        "from 1 to", f"from {model.manifest.signatures[0].sizes[0].bounds[0]} to"
    )
    assert on_node(model, tmp_path, script) == [[[[1], [-2, 1, -2], 1], [9], 1]]


def test_a_late_failure_needs_a_reset_and_other_files_are_noticed(tmp_path):
    retrained = LateIndex()
    retrained.table += 1
    compiled(retrained, torch.tensor(1)).save(tmp_path / "other")
    script = """
    const model = new Model(wasm), steps = (n) => model.forward(BigInt64Array.of(n));
    assert.throws(() => steps(9n), { status: "ERROR_NEEDS_RESET" });
    assert.throws(() => steps(1n), /Call reset/);
    model.reset();
    print(steps(1n));
    for (const given of [undefined, "net.wasm"]) await assert.rejects(load(given), /readFileSync/);
    assert.throws(() => new Model(readFileSync("other/net.wasm")), /is not the net.wasm/);
    """
    assert on_node(compiled(LateIndex(), torch.tensor(1)), tmp_path, script) == [[7]]


def test_the_declarations_pass_typescript_and_catch_a_wrong_array(tmp_path):
    require(program="npm", install="sudo apt-get install npm")
    module, calls = notebook()
    compiled({"then": module, "forward": module}, calls[0]).save(tmp_path)
    (tmp_path / "use.mts").write_text("""
    import { load } from "./net.mjs";
    const model = await load();
    const [y, count]: [Float32Array, BigInt64Array] = model.forward(new Float32Array(6), new BigInt64Array(1));
    model.setState({ ...model.getState(), count });
    // @ts-expect-error
    model.then_2(y, y);
    """)  # noqa: E501
    options = ["--strict", "--noEmit", "--module", "nodenext", "--target", "es2022", "use.mts"]
    run("npx", "--yes", "--package", "typescript@5", "tsc", *options, cwd=tmp_path)


def test_int8_gives_the_bits_of_c():
    module, calls = workloads.load("ds_cnn")
    program = rushlight.quantize(module, calls[:4], int8_io=True)
    codes = list(np.random.default_rng(0).integers(-128, 128, (3, *calls[0][0].shape), np.int8))
    ours, theirs = (rushlight.compile(program, target=t).run(codes) for t in ("wasm", "c"))
    close(tree_leaves(ours), tree_leaves(theirs), rtol=0, atol=0)


def test_an_endless_loop_is_an_error_and_the_model_goes_on(monkeypatch):
    def forward(self, x):
        return torch.while_loop(lambda x: x > 1, lambda x: (x * 0.5,), (x,))[0]

    model = compiled(module_of(forward), torch.tensor(1.0))
    monkeypatch.setenv("RUSHLIGHT_EMULATOR_TIMEOUT", "1")
    with pytest.raises(RushlightError, match="may be endless"):
        model(torch.tensor(torch.inf))
    assert model(torch.tensor(3.0)) == 0.75
