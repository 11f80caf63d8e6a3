"""Varying sizes in C and on the command line, and what is refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import rushlight
from rushlight import RushlightError
from rushlight.cli import main
from tests.c.programs import link, run
from tests.c.test_sanitizers import SANITIZE
from tests.sizes.models import CASES, along, module_of, of_lengths

CLIENT = """
#include <stdlib.h>
#include <string.h>
#include "net.h"

static net_state state, before;
static net_scratch scratch;

int main(void) {
    net_reset(NULL, &state);
    for (int32_t n = NET_FORWARD_N_MIN; n <= NET_FORWARD_N_MAX; n++) {
        /* Each tensor has its exact size. */
        float *x = malloc(2 * n * sizeof *x), *twice = malloc(4 * n * sizeof *x);
        float *positive = malloc(n * sizeof *x);
        int32_t count;
        for (int i = 0; i < 2 * n; i++) x[i] = i % 2 ? -1.0f : (float)(i + 1);
        memset(&scratch, 0xff, sizeof scratch);
        if (net_forward(NULL, &state, &scratch, n, x, twice, positive, &count)) return 1;
        if (count != n || positive[n - 1] != 2 * n - 1) return 2;
        for (int i = 0; i < 4 * n; i++)
            if (twice[i] != x[i / (2 * n) * n + i % n]) return 3;
        free(x), free(twice), free(positive);
    }
    before = state;
    for (int32_t n = -11; n <= 22; n += 11)
        if (n != 11 &&
            net_forward(NULL, &state, &scratch, n, NULL, NULL, NULL, NULL) != NET_ERROR_SIZE)
            return 4;
    return memcmp(&before, &state, sizeof state);
}
"""


def test_c_touches_only_the_actual_size_and_survives_a_bad_one(tmp_path):
    def forward(self, x):
        self.total.add_(x.sum())
        return torch.cat([x, x], 1), x[x > 0]

    module, x = module_of(forward, total=torch.zeros(1)), torch.ones(2, 5)
    rushlight.compile(module, (x,), dynamic_shapes=along(1, 21), name="net").save(tmp_path / "net")
    run(link(CLIENT, [tmp_path / "net"], *SANITIZE), env={"ASAN_OPTIONS": "detect_leaks=0"})


def test_python_names_a_size_that_is_out_of_range():
    module, calls, shapes = CASES["derived_size_and_a_mutated_input"]()
    model = rushlight.compile(module, calls[0], dynamic_shapes=shapes)
    with pytest.raises(RushlightError, match=r"Axis 0 of `x` is 7 long.*`n` must be 1 to 6"):
        model(torch.ones(7, 3), torch.ones(14, 3))
    with pytest.raises(RushlightError, match=r"`y` must have shape \[2 \* n, 3\].*`n` is 2"):
        model(torch.ones(2, 3), torch.ones(5, 3))


def flipped():
    return module_of(lambda self, x: x.flip(1)[:, 1:]), of_lengths((2, None), 4, 9, 3)


def test_the_commands_take_and_give_calls_of_several_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = [f"{__file__}:flipped", "--dynamic", "n=x:1:3-9"]
    x = np.random.default_rng(0).standard_normal((2, 2, 9))
    np.savez("calls.npz", x=x, x_shape=[[2, 4], [2, 9]])
    for command in (["verify"], ["bench", "--profile"], ["report", "--html", "page.html"]):
        assert main([*command, *model, "--inputs", "calls.npz"]) == 0
    assert main(["compile", *model, "-o", "out"]) == 0
    assert main(["run", "out", "--inputs", "calls.npz", "-o", "results.npz"]) == 0
    results = np.load("results.npz")
    assert results["output_shape"].tolist() == [[2, 3], [2, 8]]
    np.testing.assert_allclose(results["output"][0, :, :3], x[0, :, 2::-1], rtol=1e-6)


def packed(self, x):
    return self.rnn(nn.utils.rnn.pack_padded_sequence(x[..., None], torch.tensor([2, 1, 1])))[1]


@pytest.mark.parametrize(
    ("forward", "shapes", "options", "message"),
    [
        (
            None,
            ({0: Dim("n")},),
            {},
            r"Axis 0 of the input `x` .* without a bound.*\n.*Dim\('n', max",
        ),
        (None, ({0: Dim.AUTO},), {}, "without a bound"),
        (None, along(0, 3), {}, "is 4 long, which does not fit its Dim"),
        (None, along(2, 9), {}, "does not fit `x`"),
        (None, {"y": {0: Dim("n", max=9)}}, {}, "an entry for each of x"),
        (None, along(0, 9), {"target": "tosa"}, "TOSA has fixed shapes, and the size `n`"),
        (None, along(0, 9), {"delegate": "tosa"}, "TOSA has fixed shapes"),
        (lambda self, x: x[x > 0], None, {"target": "tosa"}, "TOSA has fixed shapes"),
        (
            lambda self, x: x * (len(x) > 5),
            along(0, 9),
            {},
            r"(?s)in <lambda>: .*Eq\(n, 4\).*len\(\)",
        ),
        (lambda self, x: x * 2 if x.shape[0] < 7 else x, along(0, 99), {}, "min=2, max=6"),
        (lambda self, x: x * 2 if x.shape[0] & 3 else x, along(0, 9), {}, "is traced for"),
        (lambda self, x: x[x > 0].squeeze(0), None, {}, "only when its length.* is 1"),
        (lambda self, x: x.nonzero().squeeze(), None, {}, r"squeeze\(1\)"),
        (lambda self, x: x.T.flatten()[:: x.shape[0]], along(0, 9), {}, "a size that varies"),
        (lambda self, x: x.squeeze(), along(0, 9), {}, "another form when n is 1.*\n.*min=2"),
        (lambda self, x: torch.fft.rfft(x, dim=0).abs(), along(0, 9, 2), {}, "a size that varies"),
        (packed, None, {}, "(?s)in packed: a packed sequence.*each sequence alone"),
    ],
)
def test_a_refusal_names_its_cause(forward, shapes, options, message):
    module = module_of(forward or (lambda self, x: x + 1), rnn=nn.RNN(1, 2))
    with pytest.raises(RushlightError, match=message):
        rushlight.compile(module, (torch.ones(4, 3),), dynamic_shapes=shapes, **options)


def test_state_whose_size_would_vary_is_refused():
    def forward(self, x):
        before, self.last = self.last, x
        return x + before.sum()

    module = module_of(forward)
    module.last = torch.zeros(4, 3)
    with pytest.raises(RushlightError, match="fixed"):
        rushlight.compile(module, (torch.ones(4, 3),), dynamic_shapes=along(0, 9, 2))
