"""The generated C under AddressSanitizer and UBSan, with garbage in scratch between calls."""

import copy
import json

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import rushlight
from benchmarks import workloads
from rushlight.runtime.arguments import BoundCall
from rushlight.runtime.build.entry_points import entry_header
from tests.c.programs import link, run
from tests.corpus.cases import CASES
from tests.graph.harness import module_of
from tests.harness import build, close

SANITIZE = ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
HOSTILE = [0, -1, -(2**63), 2**63 - 1, -(2**31), 2**31 - 1, 2**32 + 1, 1000]
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "entry.h"

/* Each argument has its exact size, and only its type's alignment. */
int main(void) {
    static const size_t sizes[] = {SIZES}, items[] = {ITEMS};
    enum { COUNT = sizeof sizes / sizeof *sizes - 1 };
    static void *frame[3 + COUNT];
    static char *blocks[1 + COUNT];
    static rl_state state;
    static rl_scratch scratch;
    frame[1] = &state, frame[2] = &scratch;
    for (int n = 0; n < COUNT; n++)
        frame[3 + n] = (blocks[n] = malloc(sizes[n] + items[n])) + items[n];
    memset(&state, 0xa5, sizeof state);
    if (rl_reset_frame(frame)) return 1;
    while (getchar() != EOF) {
        for (int n = 0; n < COUNT; n++)
            if (fread(frame[3 + n], 1, sizes[n], stdin) != sizes[n]) return 2;
        memset(&scratch, 0xff, sizeof scratch);
        const int status = rl_call_frame(0, frame);
        if (status && rl_reset_frame(frame)) return 1;
        putchar(status);
        for (int n = 0; n < COUNT; n++) fwrite(frame[3 + n], 1, sizes[n], stdout);
    }
    return 0;
}
"""


def sanitized(model, calls, folder):
    """The results of each call, or None where it returned a failing status."""
    model.save(folder / "out")
    (folder / "entry.h").write_bytes(entry_header(model.manifest))
    bound = [BoundCall(model.default_method.signature, copy.deepcopy(call), {}) for call in calls]
    driver = DRIVER
    for key, field in (("SIZES", "nbytes"), ("ITEMS", "itemsize")):
        driver = driver.replace(
            key, json.dumps([getattr(a, field) for a in bound[0].arrays] + [0])[1:-1]
        )
    given = b"".join(b"\0" + b"".join(a.tobytes() for a in call.arrays) for call in bound)
    program = link(driver, [folder / "out"], *SANITIZE)
    output = run(program, input=given, env={"ASAN_OPTIONS": "detect_leaks=0"}, timeout=120)
    results = []
    for call, row in zip(
        bound, np.frombuffer(output, np.uint8).reshape(len(bound), -1), strict=True
    ):
        parts = np.split(row[1:], np.cumsum([array.nbytes for array in call.arrays]))
        for array, part in zip(call.arrays, parts, strict=False):
            array[...] = np.frombuffer(part.tobytes(), array.dtype).reshape(array.shape)
        results.append(None if row[0] else (call.results(),))
    return results


def hostile(call):
    """The call, with each of its integer tensors in turn set to each extreme."""
    for number, leaf in enumerate(tree_leaves(call)):
        if torch.is_tensor(leaf) and leaf.dtype in (torch.int64, torch.int32):
            for value in HOSTILE:
                changed = copy.deepcopy(call)
                tree_leaves(changed)[number].copy_(torch.tensor(value))
                yield changed


@pytest.mark.parametrize("name", [*CASES, *workloads.ALL])
def test_a_model_touches_only_its_own_memory(name, tmp_path):
    module, calls = build(CASES[name]) if name in CASES else workloads.load(name)
    model, calls = rushlight.compile(module, copy.deepcopy(calls[0])), calls[:12]
    model.save(tmp_path / "out")
    may_never_end = "for (;;)" in (tmp_path / "out" / f"{model.manifest.name}.c").read_text()
    results = sanitized(model, [*calls, *([] if may_never_end else hostile(calls[0]))], tmp_path)
    with torch.no_grad():
        for result, call in zip(results, calls, strict=False):
            close(result, module(*copy.deepcopy(call)))


class Arithmetic(torch.nn.Module):
    def forward(self, x, y):
        quotients = [torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")]
        wrapping = [x + y, x - y, x * y, -x, x.abs(), x << y, x >> y, (x * 1e30).to(x.dtype)]
        return [x % y, x.fmod(y), *quotients, *wrapping]


class Indexing(torch.nn.Module):
    def forward(self, x, y):
        table, at = torch.arange(12.0).reshape(4, 3), x.long()[:1]
        return table[at], table.index_add(0, y[:1], table[:1]), table.gather(0, at[None])


@pytest.mark.parametrize("target", ["host", "c"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("kind", [Arithmetic, Indexing])
def test_hostile_integers_give_a_result_or_a_status(kind, dtype, target, tmp_path):
    values = [torch.tensor([value] * 9).to(dtype) for value in HOSTILE]
    calls = [(x, y.clone()) for x in values for y in values]
    model = rushlight.compile(kind(), (values[1], values[1].clone()), target=target)
    failed = [result is None for result in sanitized(model, calls, tmp_path)]
    if kind is Arithmetic:
        assert failed == [y[0] == 0 for _, y in calls]
    else:
        assert failed == [not (0 <= x[0] < 4 and 0 <= y[0] < 4) for x, y in calls]


def test_transforms_and_bands_stay_inside_their_arguments(tmp_path):
    def forward(self, x, bins):
        spectrum, signal = torch.fft.rfft(x), torch.fft.irfft(torch.view_as_complex(bins))
        return torch.view_as_real(spectrum), signal, x @ self.bank

    bank = torch.randn(180, 90).tril(2).triu(-9)[torch.arange(180) // 2]
    module, call = module_of(forward, bank=bank), (torch.randn(2, 180) / 9, torch.randn(43, 2))
    (results,) = sanitized(rushlight.compile(module, call), [call], tmp_path)
    close(results, module(*call))
