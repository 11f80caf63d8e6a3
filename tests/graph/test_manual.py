"""The examples in the manual run, and their assertions hold."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["graph-passes.md", "executorch.md"])
def test_examples_run(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text())
    assert blocks
    scope = {"__name__": "manual"}
    for block in blocks:
        exec(block, scope)
