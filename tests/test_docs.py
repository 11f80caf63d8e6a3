"""The examples in the manual run, in order, and their assertions hold.

`python` blocks run in one namespace for each page, and `console` blocks hold commands. A block
whose first line is `# model.py` is saved under that name first, and so is a `js` block.
A `c` block with a `main` is built against the folder `out`. `sh` blocks install things or call
make, and are not run here.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from docs import generate_reference
from tests.c.programs import link, run

ROOT = Path(os.environ.get("MANUAL") or Path(__file__).parents[1]).absolute()
"""`make test-released` sets MANUAL to the files of the last release."""
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def examples(page):
    return re.findall(r"(?ms)^```(python|console|c|js)\n(.*?)^```", PAGES[page].read_text())


@pytest.mark.parametrize("page", sorted(filter(examples, PAGES)))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.syspath_prepend(ROOT)
    scope = {"__name__": "manual"}
    for language, text in examples(page):
        if language == "python":
            file = tmp_path / (re.match(r"(?:# (\w+\.py)\n)?", text)[1] or f"{len(scope)}.py")
            file.write_text(text)
            exec(compile(text, file, "exec"), scope)
        elif language == "js":
            (tmp_path / re.match(r"// (\S+)", text)[1]).write_text(text)
        elif language == "console":
            for line in re.findall(r"(?m)^\$ (.*)", text):
                run("sh", "-c", line)
        elif "int main(" in text:
            run(link(text, [tmp_path / "out"], *tmp_path.glob("out/*_selftest.c")))


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)",
        re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", PAGES[page].read_text()),
    )
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_reference_is_up_to_date():
    assert PAGES["reference.md"].read_text() == generate_reference.page()


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [path.name for path in ROOT.glob("docs/*.md") if f"docs/{path.name}" not in readme] == []
