"""`dump` writes each stage of a compile, and the architecture page shows what it writes."""

import pytest
import torch

import rushlight
from docs.refresh_dumps import PAGE, refreshed
from rushlight.c import backend
from rushlight.cli import main
from rushlight.ir.passes import pipeline
from rushlight.targets import PORTABLE
from tests import models


def stages(folder):
    return [path.name.partition("-")[2] for path in sorted(folder.iterdir())]


def test_the_flag_writes_every_stage_in_order(tmp_path):
    model, folder = f"{models.__file__}:notebook", tmp_path / "a" / "dump"
    flags = "--target", "c", "--dump", str(folder)
    assert main(["compile", model, "-o", str(tmp_path / "out"), *flags]) == 0
    of_c = backend.passes_for(backend.Options("notebook", PORTABLE))
    passes = [getattr(each, "func", each).__name__ for each in (*pipeline.PASSES, *of_c)]
    ending = ["steps-forward.txt", "plan-forward.txt", "loops.c"]
    assert stages(folder) == ["fx.txt", "ir.txt", *(f"ir-{name}.txt" for name in passes), *ending]
    source = (tmp_path / "out" / "notebook.c").read_text()
    assert next(folder.glob("*loops.c")).read_text() in source


def test_tosa_has_the_stages_that_it_shares_with_c(tmp_path):
    rushlight.compile(torch.nn.ReLU(), (torch.ones(3),), target="tosa", dump=tmp_path)
    assert stages(tmp_path)[:2] == ["fx.txt", "ir.txt"]
    assert stages(tmp_path)[-1] == f"ir-{pipeline.PASSES[-1].__name__}.txt"


def test_a_dump_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "00-notes.txt").touch()
    for target in ("c", "tosa"):
        rushlight.compile(torch.nn.ReLU(), (torch.ones(3),), target=target, dump=tmp_path)
    passes = [f"ir-{each.__name__}.txt" for each in pipeline.PASSES]
    assert stages(tmp_path) == ["notes.txt", "fx.txt", "ir.txt", *passes]


class Everything(torch.nn.Module):
    def forward(self, x, row):
        mixed = torch.nn.functional.scaled_dot_product_attention(x, x, x).sort().values.cumsum(2)
        mixed = torch.cat([mixed, x @ x.mT @ x], 1)[:, row]
        return torch.cond(x.sum() > 0, lambda y: y.argmax(-1), lambda y: y.argmin(-1), (mixed,))


def test_every_kind_of_step_has_a_listing(tmp_path):
    rushlight.compile(Everything(), (torch.randn(1, 2, 6, 8), torch.tensor([1])), dump=tmp_path)
    listing = next(tmp_path.glob("*steps-forward.txt")).read_text()
    words = ["Attend(", "Sort(", "running add", "gemm(", "assert ", "if b", "else:", "arg_maximum("]
    assert [word for word in words if word not in listing] == []


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    for folder, message in ((tmp_path / "file", "Cannot write the dump"), (True, "takes a path")):
        with pytest.raises(rushlight.RushlightError, match=message):
            rushlight.compile(torch.nn.ReLU(), (torch.ones(3),), dump=folder)


def test_the_architecture_page_shows_the_present_dumps():
    page = PAGE.read_text()
    assert page == refreshed(page), "Run: python -m docs.refresh_dumps"
