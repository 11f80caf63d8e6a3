"""Writes the lists of operators at the end of model-files.md, from the importers' tables."""

import textwrap
from pathlib import Path

from onnx import defs

from rushlight.importers import onnx, tflite
from rushlight.importers.onnx.reading import is_expanded

PAGE = Path(__file__).with_name("model-files.md")
MARK = "<!-- The rest is written by python -m docs.list_file_operators. -->\n"
INTO_REFUSED = {"Bernoulli", "SequenceMap"}
"""Their functions draw random numbers or make sequences."""


def page():
    newest = defs.onnx_opset_version()
    standard = {s.name for s in defs.get_all_schemas() if not s.domain and not s.deprecated}
    expanded = {name for name in standard if is_expanded(name, newest)} - INTO_REFUSED
    ruled = {"Constant", *onnx.RULES.table}
    lists = {
        "ONNX, by a rule": ruled,
        "ONNX, by its standard function": expanded,
        "ONNX, refused": standard - ruled - expanded,
        "TensorFlow Lite": tflite.RULES.table,
    }
    paragraphs = (f"**{title}:** {', '.join(sorted(names))}." for title, names in lists.items())
    text = "".join(f"\n{textwrap.fill(each, 100)}\n" for each in paragraphs)
    return PAGE.read_text().partition(MARK)[0] + MARK + text


if __name__ == "__main__":
    PAGE.write_text(page())
