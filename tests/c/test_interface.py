"""The generated C as its users see it."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rushlight
from tests.c.programs import COMPILERS, STRICT, link, run
from tests.harness import agrees
from tests.models import notebook
from tests.tools import require, use_target

CLIENT = r"""
#include <stdio.h>
#include "book.h"
#include "other.h"

static book_state state, snapshot;
static book_scratch scratch;
static other_state second;

int main(void) {
    float x[BOOK_FORWARD_X_SIZE] = {1, 2, 3, 4, 5, 6}, y[6], history[BOOK_STATE_HISTORY_SIZE];
    int64_t position = 1, count;
    if (book_reset(NULL, &state) || other_reset(NULL, &second)) return 1;
    for (int call = 0; call < 3; call++)
        if (book_forward(NULL, &state, &scratch, x, &position, y, &count)) return 2;
    snapshot = state;
    position = 4;
    if (book_forward(NULL, &state, &scratch, x, &position, y, &count) != BOOK_ERROR_INDEX) return 3;
    for (size_t i = 0; i < BOOK_STATE_BYTES; i++)
        if (state.bytes[i] != snapshot.bytes[i]) return 4;
    book_get_history(&state, history);
    history[0] = -100;
    book_set_history(&state, history);
    position = 2;
    if (book_forward(NULL, &state, &scratch, x, &position, y, &count)) return 5;
    book_get_history(&state, history);
    fwrite(y, sizeof y, 1, stdout);
    fwrite(history, sizeof history, 1, stdout);
    return 0;
}
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    (module, calls), place = notebook(), tmp_path_factory.mktemp("c") / "un dossier à moi"
    for name, target in (("book", "host"), ("other", "c")):
        rushlight.compile(module, calls[0], name=name, target=target).save(place / name)
    return [place / "book", place / "other"]


def assert_is_what_eager_gives(output):
    module, x = notebook()[0], torch.arange(1.0, 7)[None]
    with torch.no_grad():
        for _ in range(3):
            module(x, torch.tensor([1]))
        module.history[0, 0] = -100
        expected = torch.cat([module(x, torch.tensor([2]))[0], module.history.flatten()])
    np.testing.assert_allclose(np.frombuffer(output, np.float32), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_two_models_link_into_one_program_without_a_warning(folders, compiler):
    assert_is_what_eager_gives(run(link(CLIENT, folders, compiler=compiler)))


def test_an_encoder_attends_in_groups_without_a_warning_on_any_vector_target(tmp_path, monkeypatch):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(20, 2, 8, batch_first=True)
    for target in ("host", use_target("neon", monkeypatch)):
        agrees(layer, [(torch.randn(1, 19, 20),)], target=target, name="e").save(tmp_path / target)
        assert "attend_in_groups" in (tmp_path / target / "e.c").read_text()
    for compiler in COMPILERS:
        link("int main(void) { return 0; }\n", [tmp_path / "host"], compiler=compiler)


def test_a_folder_works_through_add_subdirectory_and_from_cplusplus(folders):
    require(program="cmake", install="sudo apt-get install cmake g++")
    place = folders[0].parent
    (place / "client.cpp").write_text(CLIENT)
    (place / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(client C CXX)\n"
        f"add_compile_options({' '.join(STRICT)})\n"
        "add_subdirectory(book)\nadd_subdirectory(other)\n"
        "add_executable(client client.cpp)\ntarget_link_libraries(client book other)\n"
    )
    run("cmake", "-S", place, "-B", place / "build")
    run("cmake", "--build", place / "build")
    assert_is_what_eager_gives(run(place / "build" / "client"))


def test_every_symbol_has_the_prefix_and_nothing_is_global_or_allocated(folders, tmp_path):
    run("gcc", "-O2", "-Wvla", "-Werror", "-c", folders[1] / "other.c", "-o", tmp_path / "other.o")
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "other.o").decode().splitlines()]
    assert not [name for kind, name in symbols if kind in "bBdDC"]
    public = {name for kind, name in symbols if kind.isupper() and not name.startswith("other_")}
    assert public <= {"memcpy", "memmove", "memset", "__stack_chk_fail"}


def test_each_step_is_commented_with_its_layer_and_operator(folders):
    assert "/* mix: aten.linear" in (folders[0] / "book.c").read_text()


def test_another_process_gives_the_same_bytes(folders, tmp_path):
    code = (
        "import sys, rushlight, tests.models; module, calls = tests.models.notebook()\n"
        "rushlight.compile(module, calls[0], name='book').save(sys.argv[1])"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "1234"}
    run(sys.executable, "-c", code, tmp_path, env=environment, cwd=Path(__file__).parents[2])
    for path in folders[0].iterdir():
        assert path.read_bytes() == (tmp_path / path.name).read_bytes()


HOSTILE = [
    "*/ #error /*",
    "ends in \\",
    "??/\n#error",
    'é "${x}"',
    "int",
    "INT",
    "9",
    "state",
    "NULL",
]


@pytest.mark.parametrize("name", [HOSTILE[0], HOSTILE[3], "math", "int"])
def test_names_from_a_model_stay_text(name, tmp_path):
    class Named(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleDict({key: torch.nn.Linear(3, 3) for key in HOSTILE})
            for key in HOSTILE[3:]:
                self.register_buffer(key, torch.ones(3))

        def forward(self, double, scratch):
            for layer in self.layers.values():
                double = layer(double).relu() + scratch
            return {key: getattr(self, key).add_(double) + 1 for key in HOSTILE[3:]}

    model = agrees(Named(), [(torch.ones(3), torch.ones(3))] * 2, name=name)
    model.save(tmp_path / "out")
    prefix = model.manifest.name
    assert re.fullmatch(r"[A-Za-z]\w*", prefix, re.ASCII)
    client = (
        f'#include <math.h>\n#include "{prefix}.h"\nstatic {prefix}_state state;\n'
        f"int main(void) {{ return {prefix}_reset(NULL, &state); }}\n"
    )
    run(link(client, [tmp_path / "out"]))
    require(program="cmake", install="sudo apt-get install cmake")
    run("cmake", "-S", tmp_path / "out", "-B", tmp_path / "build")


def test_the_macros_of_two_methods_never_clash(tmp_path):
    methods = {"a": (lambda b_c: b_c + 1, torch.ones(2)), "a_b": (lambda c: c + 1, torch.ones(3))}
    rushlight.compile(methods, name="net").save(tmp_path)
    macros = re.findall(r"#define (NET_A\w+_SIZE)", (tmp_path / "net.h").read_text())
    assert len(set(macros)) == len(macros) == 4
