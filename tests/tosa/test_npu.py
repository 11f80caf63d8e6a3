"""Vela's command streams, and the generated C that runs them through a stand-in for the driver."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import rushlight
from benchmarks import workloads
from rushlight import RushlightError
from rushlight.bundle.manifest import Status
from tests.c.programs import run
from tests.graph.harness import module_of
from tests.harness import close
from tests.tools import require
from tests.tosa.stand_in import DRIVER, Board


@cache
def in_int8(name):
    module, calls = workloads.load(name)
    return rushlight.quantize(module, calls, int8_io=True)


@pytest.mark.parametrize(
    "name, npu",
    [
        ("ds_cnn", "ethos-u85-256"),
        ("streaming_tcn", "ethos-u85-256"),
        ("gated_spotter", "ethos-u85-256"),
        ("ds_cnn", "ethos-u55-128"),
        ("streaming_tcn", "ethos-u55-128"),
    ],
)
def test_vela_compiles_a_whole_model(name, npu, tmp_path):
    rushlight.compile(in_int8(name), target="tosa", vela=npu).save(tmp_path)
    manifest = rushlight.load(tmp_path).manifest
    (stream,) = manifest.report.streams
    assert (tmp_path / stream.commands_file).read_bytes().startswith(b"COP1")
    sizes = {memory.region: memory.bytes for memory in stream.memories}
    assert sizes[0] == (tmp_path / stream.weights_file).stat().st_size
    for side in (stream.inputs, stream.outputs):
        assert sum(p.bytes for p in side if p.role == "state") == manifest.report.state_bytes
        assert all(p.offset + p.bytes <= sizes[p.region] for p in side)
    assert stream.cycles > 0 and stream.sram_bytes >= manifest.report.state_bytes
    assert any("both arms" in limit for limit in stream.limits) == (name == "gated_spotter")


def test_on_a_u55_the_branch_stays_in_c_around_the_network():
    program, npu = in_int8("gated_spotter"), "ethos-u55-128"
    with pytest.raises(RushlightError, match=r"(?s)no control flow.*delegate='tosa'"):
        rushlight.compile(program, target="tosa", vela=npu)
    model = rushlight.compile(program, delegate="tosa", vela=npu)
    (network,) = (graph for graph in model.report.graphs if "CONV2D" in dict(graph.operators))
    assert network.regions == ("then",) and dict(network.operators)["DEPTHWISE_CONV2D"] >= 4
    assert [s.source for s in model.report.streams] == [g.path for g in model.report.graphs]
    calls = [(torch.full((10,), code, dtype=torch.int8),) for code in (100, -20, -110)]
    close(model.run(calls), rushlight.compile(program).run(calls), rtol=0, atol=0)


def codes_for(model, name, count):
    scale = model.manifest.signatures[0].inputs[0].quantization
    return [(scale.quantize(x.numpy()),) for (x,) in workloads.load(name)[1][:count]]


WHOLE, DELEGATED = {"target": "tosa"}, {"target": "c", "delegate": "tosa"}
DEDICATED = {"vela_memory_mode": "Dedicated_Sram", "vela_system": "Ethos_U65_High_End"}


@pytest.mark.parametrize(
    "name, options",
    [
        ("streaming_tcn", {**WHOLE, "vela": "ethos-u85-256"}),
        ("streaming_tcn", {**WHOLE, "vela": "ethos-u65-256", **DEDICATED}),
        ("streaming_tcn", {**DELEGATED, "vela": "ethos-u55-128"}),
        ("gated_spotter", {**WHOLE, "vela": "ethos-u85-256"}),
        ("gated_spotter", {**DELEGATED, "vela": "ethos-u55-128"}),
    ],
)
def test_the_generated_code_gives_the_bits_of_c_also_after_a_failure(name, options, tmp_path):
    in_c, model = (rushlight.compile(in_int8(name), **each) for each in ({}, options))
    board = Board(model, tmp_path)
    for number, call in enumerate(codes_for(in_c, name, 9)):
        for successes in range(len(model.report.streams)) if number in (2, 4) else ():
            before, board.successes_left = board.state.copy(), successes
            status, _ = board.call(*call)
            if status:  # a quiet frame does not reach every partition
                assert status == Status.ERROR_KERNEL
                assert np.array_equal(board.state, before)
            board.state[...], board.successes_left = before, None
        status, outputs = board.call(*call)
        assert status == Status.OK
        close(outputs, tree_leaves(in_c(*call)), rtol=0, atol=0)
    close(board.state_dict(), in_c.state_dict(), rtol=0, atol=0)
    assert board.failures >= 2
    assert any(stream.region_bytes[2] for stream in model.report.streams) == (len(options) > 3)


def test_every_copy_is_counted_and_a_delegate_leaves_the_state_in_place():
    program, npu = in_int8("streaming_tcn"), "ethos-u55-128"
    whole, split = (
        rushlight.compile(program, vela=npu, **way).report for way in (WHOLE, DELEGATED)
    )
    assert whole.copied_bytes == 2 * whole.state_bytes + whole.input_bytes + whole.output_bytes
    assert split.copied_bytes < whole.state_bytes / 8
    assert split.scratch_bytes + split.npu_bytes < whole.npu_bytes / 4
    listed = [line for line in str(whole).splitlines() if "the NPU  " in line]
    assert len(listed) == 5 and "16,384" in listed[0] and "and 13 more" in str(whole)


def test_a_failed_check_and_a_wide_integer_leave_the_state_as_it_was(tmp_path):
    def forward(self, row, place):
        self.rows.index_copy_(0, place, row)
        self.count += 1
        return self.rows.clone(), self.count * 2

    rows, row = torch.zeros(4, 16, dtype=torch.int8), np.full((1, 16), 7, np.int8)
    module = module_of(forward, rows=rows, count=torch.tensor([-3]))
    example = torch.from_numpy(row), torch.tensor([0])
    model = rushlight.compile(module, example, vela="ethos-u85-256", **WHOLE)
    board = Board(model, tmp_path)
    for place, expected in [(1, "OK"), (4, "ERROR_INDEX"), (2**32, "ERROR_ASSERTION"), (2, "OK")]:
        status, outputs = board.call(row, np.array([place]))
        assert status == Status[expected]
    assert (outputs[0][:, 0].tolist(), outputs[1].tolist()) == ([0, 7, 7, 0], [-2])


def test_vela_takes_a_configuration_of_ones_own(tmp_path):
    (tmp_path / "board.ini").write_text(
        "[System_Config.Slow]\ninherit=System_Config.Ethos_U55_High_End_Embedded\n"
        "OffChipFlash_clock_scale=0.001\n"
    )
    options = {"vela": "ethos-u55-128", **WHOLE}
    usual = rushlight.compile(in_int8("ds_cnn"), **options).report.streams[0]
    options |= {"vela_system": "Slow", "vela_config": tmp_path / "board.ini"}
    assert (
        rushlight.compile(in_int8("ds_cnn"), **options).report.streams[0].cycles > 2 * usual.cycles
    )
    with pytest.raises(RushlightError, match="Absent"):
        rushlight.compile(in_int8("ds_cnn"), vela_memory_mode="Absent", **options)
    with pytest.raises(RushlightError, match="need an NPU"):
        rushlight.compile(nn.ReLU(), torch.ones(2), vela_memory_mode="Sram_Only")


def test_cmake_links_the_folder_and_its_selftest_with_the_driver(tmp_path):
    require(program="cmake", install="sudo apt-get install cmake")
    model = rushlight.compile(in_int8("gated_spotter"), vela="ethos-u85-256", name="net", **WHOLE)
    model.save(tmp_path / "net", selftest=codes_for(model, "gated_spotter", 3))
    (tmp_path / "main.c").write_text(
        '#include "net_selftest.h"\nstatic net_state state;\nstatic net_scratch scratch;\n'
        "int main(void) { return net_selftest(0, &state, &scratch, 0, 0).status; }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(client C)\nadd_subdirectory(net)\n"
        f'add_library(ethosu_core_driver STATIC "{DRIVER}/ethosu_driver.c")\n'
        f'target_include_directories(ethosu_core_driver PUBLIC "{DRIVER}")\n'
        "add_executable(client main.c)\ntarget_link_libraries(client net)\n"
    )
    run("cmake", "-B", "build", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    run("sh", "-c", f"build/client; test $? = {Status.ERROR_KERNEL:d}", cwd=tmp_path)  # no NPU
    assert Board(model, tmp_path / "board", codes_for(model, "gated_spotter", 3)).passes_selftest()
