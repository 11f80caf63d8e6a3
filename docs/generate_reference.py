"""Writes docs/reference.md from the docstrings: `python -m docs.generate_reference`."""

import inspect
import re
from pathlib import Path

import rushlight
from rushlight.runtime.model import ModelMethod

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference

<!-- Written by python -m docs.generate_reference. -->

Each name is in the package `rushlight`. [The usage page](usage.md) shows them at work.
"""
FUNCTIONS = "compile load verify import_model stream quantize quantization_error to_executorch"
MODEL = "__call__ run reset state_dict load_state_dict clone benchmark save report default_method"
METHOD = "__call__ run benchmark profile"
ATTRIBUTES = """\
**`model.manifest`**

What `save` records: its `name` and `target`, its `states`, and each method's ports in `signatures`.
A method's own are also `model.methods[name].signature`.
"""


def entry(name, thing):
    title = f"`{name}`"
    if not isinstance(thing, property) and not (inspect.isclass(thing) and name != "CKernel"):
        given = inspect.signature(thing).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
        title = f"`{name.removesuffix('.__call__')}{inspect.Signature(bare)}`"
    text = inspect.getdoc(thing)
    assert text, f"{name} has no docstring"
    arguments = re.sub(r"(?<=\.)\n(?=[`A-Z])", "\\\\\n", text)  # a line for each argument
    return f"**{title}**\n\n{arguments}\n"


def page():
    def section(title, prefix, owner, names):
        return [f"## {title}\n", *(entry(prefix + name, getattr(owner, name)) for name in names)]

    others = sorted(set(rushlight.__all__) - {*FUNCTIONS.split(), "Model"})
    parts = [
        INTRODUCTION,
        *section("Functions", "", rushlight, FUNCTIONS.split()),
        *section("A compiled model", "model.", rushlight.Model, MODEL.split()),
        ATTRIBUTES,
        *section("One of its methods", "model.methods[name].", ModelMethod, METHOD.split()),
        *section("Other classes", "", rushlight, others),
        *section("Graph passes", "graph.", rushlight.graph, rushlight.graph.__all__),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
