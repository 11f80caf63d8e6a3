"""A saved folder's C, built with a stand-in for the Ethos-U's driver.

The stand-in checks what the driver is given, runs the reference model on the tensors in the
regions, and overwrites all that Vela may. It cannot check the command stream itself.
"""

import ctypes
from ctypes import POINTER, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from rushlight.bundle import folder
from rushlight.runtime.runner import aligned_bytes
from rushlight.runtime.state import read_state
from rushlight.runtime.tosa.reference_model import ReferenceModel
from tests.c.programs import STRICT, run

DRIVER = Path(__file__).with_name("driver")
INVOKE = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_uint64), POINTER(c_size_t), c_int)
FIRMWARE = """
#include "npu/{name}_npu.h"
const size_t sizes[] = {{sizeof({name}_state), sizeof({name}_scratch), sizeof({name}_npu)}};
{name}_context context = {{.delegate = {name}_run_on_npu}};
void use_memory(void *npu) {{ context.user = npu; }}
"""
SELFTEST = """
#include "{name}_selftest.h"
int passes(void *state, void *scratch) {{ return {name}_selftest(&context, state, scratch, 0, 0).passed; }}
"""  # noqa: E501


def pointers(*arrays):
    return [c_void_p(array.ctypes.data) for array in arrays]


class Board:
    def __init__(self, model, place, selftest=None):
        model.save(place, selftest=selftest)
        self.bundle, self.manifest, name = folder.load(place), model.manifest, model.manifest.name
        (place / "firmware.c").write_text((FIRMWARE + SELFTEST * bool(selftest)).format(name=name))
        flags = ["-std=c99", "-O2", *STRICT, "-shared", "-fPIC", f"-I{place}", f"-I{DRIVER}"]
        run(
            "gcc", *flags, *place.rglob("*.c"), *DRIVER.glob("*.c"), "-lm", "-o", place / "board.so"
        )
        self.library, self.reference = ctypes.CDLL(place / "board.so"), ReferenceModel(self.bundle)
        self.callback, self.problems = INVOKE(self._reporting), []
        c_void_p.in_dll(self.library, "stand_in").value = ctypes.cast(self.callback, c_void_p).value

        sizes = (c_size_t * 3).in_dll(self.library, "sizes")
        self.state, self.scratch, self.npu = (aligned_bytes(16 + n)[16:] for n in sizes)
        self.library.use_memory(*pointers(self.npu))
        self.is_whole = self.manifest.target == "tosa"
        self.context = (
            None if self.is_whole else ctypes.byref(c_int.in_dll(self.library, "context"))
        )
        self.successes_left, self.failures = None, 0
        """How many runs succeed before one fails, if one is to, and how many have failed."""
        assert not self.library[f"{name}_reset"](self.context, *pointers(self.state))

    def call(self, *inputs):
        outputs = [np.zeros(p.shape, p.dtype) for p in self.manifest.signatures[0].outputs]
        function = self.library[self.manifest.functions[0]]
        status = function(self.context, *pointers(self.state, self.scratch, *inputs, *outputs))
        assert not self.problems
        return status, outputs

    def passes_selftest(self):
        return self.library.passes(*pointers(self.state, self.scratch)) and not self.problems

    def state_dict(self):
        return read_state(self.manifest.states, self.state)

    def _reporting(self, *arguments):
        try:
            return self._invoke(*arguments)
        except Exception as problem:  # which cannot propagate through C
            self.problems.append(problem)
            return -1

    def _invoke(self, payload, size, addresses, sizes, count):
        files, commands = self.bundle.files, ctypes.string_at(payload, size)
        assert commands.startswith(b"COP1") and payload % 16 == 0
        (stream,) = (
            each
            for each in self.manifest.report.streams
            if files[each.commands_file] == commands
            and files[each.weights_file] == ctypes.string_at(addresses[0], sizes[0])
        )
        assert all(addresses[n] % 16 == 0 for n in range(count))
        assert all(m.region < count and sizes[m.region] >= m.bytes for m in stream.memories)

        # The driver invalidates whole cache lines, so those must be the NPU's alone.
        memory, regions, end = self.scratch if self.is_whole else self.npu, {}, 0
        for n in range(1, count):
            start = addresses[n] - memory.ctypes.data
            assert addresses[n] % 32 == 0 and start >= end
            end = start + -(-sizes[n] // 32) * 32
            assert end <= memory.size
            regions[n] = memory[start:end]

        def tensors(placements, ports):
            for at, port in zip(placements, ports, strict=True):
                yield (
                    regions[at.region][at.offset :][: at.bytes].view(port.dtype).reshape(port.shape)
                )

        (file,) = (each for each in self.manifest.tosa_files if each.path == stream.source)
        results = self.reference.run(file, [x.copy() for x in tensors(stream.inputs, file.inputs)])
        for region in regions.values():
            region[...] = np.random.default_rng(0).integers(0, 256, region.size)
        if self.successes_left == 0:
            self.failures += 1
            return -1
        self.successes_left = self.successes_left and self.successes_left - 1
        for room, result in zip(tensors(stream.outputs, file.outputs), results, strict=True):
            room[...] = result
        return 0
