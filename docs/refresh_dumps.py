"""Brings the dumps in architecture.md up to date.

    python -m docs.refresh_dumps

It runs the page's example. A block after `<!-- dump NAME: PATTERN -->` then gets the parts of the
file NAME that the pattern matches, or all of it if there is no pattern.
"""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path
from textwrap import dedent

PAGE = Path(__file__).with_name("architecture.md")
_BLOCK = re.compile(r"(<!-- dump (\S+)(?:: (.*))? -->\n```\w*\n)(?s:.*?)(?=^```)", re.MULTILINE)


def refreshed(page: str) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("model.py").write_text(re.findall(r"(?ms)^```python\n(.*?)^```", page)[0])
        runpy.run_path("model.py")
        dumps = {path.name.partition("-")[2]: path.read_text() for path in Path("stages").iterdir()}

    def block(match: re.Match[str]) -> str:
        opening, name, pattern = match.groups()
        parts = re.findall(pattern, dumps[name], re.MULTILINE) if pattern else [dumps[name]]
        if not parts:
            raise ValueError(f"Nothing in {name} matches {pattern}.")
        return opening + dedent("\n".join(parts)).rstrip() + "\n"

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
