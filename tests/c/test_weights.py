"""Where weights live, and how they are stored."""

import numpy as np
import pytest
import torch

import rushlight
from rushlight.c import backend
from rushlight.c.emit import weight_storage
from tests.c.programs import link, run, run_on_a_board
from tests.harness import agrees, follows
from tests.models import notebook

CLIENT = r"""
#include <stdio.h>
#include <string.h>
#include "m0.h"

#define FAR 0x500000000ull
#define EXPECT(name, change) do { \
        m0_context c = good; change; if (call(&c) != M0_##name) return __LINE__; } while (0)

extern const unsigned char m0_weights[];
static M0_ALIGNED unsigned char window[M0_WINDOW_BYTES], altered[M0_WEIGHTS_BYTES];
static float y[6];

static int reader(void *user, uint64_t address, void *to, size_t size) {
    if (user || address < FAR || address - FAR + size > M0_WEIGHTS_BYTES) return 1;
    memcpy(to, m0_weights + (address - FAR), size);
    return 0;
}

static m0_status call(const m0_context *context) {
    static m0_state state;
    static m0_scratch scratch;
    const float x[6] = {1, 2, 3, 4, 5, 6};
    int64_t position = 0, count;
    const m0_status status = m0_reset(context, &state);
    return status ? status : m0_forward(context, &state, &scratch, x, &position, y, &count);
}

int main(void) {
    m0_context good = {.weights = m0_weights, .weights_size = M0_WEIGHTS_BYTES};
    if (call(NULL) != M0_ERROR_WEIGHTS_MISSING) return __LINE__;
    memcpy(altered, m0_weights, sizeof altered);
    altered[17] ^= 1;
    EXPECT(ERROR_WEIGHTS_TRUNCATED, c.weights_size = 3);
    EXPECT(ERROR_WEIGHTS_TRUNCATED, c.weights_size--);
    EXPECT(ERROR_WEIGHTS_OVERFLOW, c.weights_size = UINT64_MAX);
    EXPECT(ERROR_WEIGHTS_MISALIGNED, c.weights = m0_weights + 4);
    EXPECT(ERROR_WEIGHTS_MISMATCH, c.weights = altered);
    EXPECT(OK, (void)0);
    fwrite(y, sizeof y, 1, stdout);

    good = (m0_context){.weights_size = M0_WEIGHTS_BYTES, .weights_address = FAR, .read = reader,
                        .window = window, .window_size = sizeof window};
    EXPECT(ERROR_WEIGHTS_MISSING, c.window_size--);
    EXPECT(ERROR_WEIGHTS_TRUNCATED, c.weights_size--);
    EXPECT(ERROR_WEIGHTS_OVERFLOW, c.weights_address = UINT64_MAX - 15);
    EXPECT(ERROR_WEIGHTS_MISALIGNED, c.weights_address++);
    EXPECT(ERROR_WEIGHTS_MISMATCH, c.weights_address += 16);
    EXPECT(ERROR_WEIGHTS_READ, c.user = y);
    memset(y, 0, sizeof y);
    EXPECT(OK, (void)0);
    fwrite(y, sizeof y, 1, stdout);
    return 0;
}
"""


@pytest.mark.parametrize("target", ["host", "cortex-m4"])
def test_external_weights_come_by_pointer_or_by_reader_and_bad_ones_get_a_status(target, tmp_path):
    module, calls = notebook()
    folder, blob = tmp_path / "out", tmp_path / "out" / "m0_weights.S"
    rushlight.compile(module, calls[0], target=target, name="m0", weights="external").save(folder)
    on_host = target == "host"
    output = run(link(CLIENT, [folder], blob)) if on_host else run_on_a_board(CLIENT, folder, blob)
    expected = module(torch.arange(1.0, 7)[None], torch.tensor([0]))[0].detach()
    np.testing.assert_allclose(np.frombuffer(output, np.float32), expected.repeat(2), rtol=1e-5)


@pytest.mark.parametrize(("choice", "external"), [(None, True), ("embedded", False)])
def test_large_weights_never_become_an_initialiser(choice, external, tmp_path, monkeypatch):
    for module in (backend, weight_storage):
        monkeypatch.setattr(module, "LARGEST_LITERAL_BYTES", 100_000)
    module, calls = notebook(width=300)
    agrees(module, calls, weights=choice).save(tmp_path)
    assert max(path.stat().st_size for path in tmp_path.glob("*.c")) < 50_000
    loaded = rushlight.load(tmp_path)
    assert bool(loaded.manifest.weights_file) == external
    follows(loaded, module, calls)


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(1003, 130), torch.nn.Linear(130, 1003, False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens).tanh())


@pytest.mark.parametrize("target", ["host", "c"])
@pytest.mark.parametrize(
    ("dtype", "size", "error"), [("float32", 4, 1e-6), ("float16", 2, 1e-3), ("int8", 1, 2e-2)]
)
def test_a_tied_weight_is_stored_once_in_the_type_asked_for(dtype, size, error, target):
    torch.manual_seed(0)
    module, tokens = Tied().eval(), torch.tensor([0, 1002, 77])
    model = rushlight.compile(module, (tokens,), weight_dtype=dtype, target=target)
    expected = module(tokens).detach()
    assert (model(tokens) - expected).norm() < error * expected.norm()
    assert model.report.weight_bytes < 1.06 * size * 1003 * 130
