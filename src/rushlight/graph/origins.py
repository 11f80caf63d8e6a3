"""Finds the line of the user's model that an FX node came from."""

import contextlib
import inspect
import linecache
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from traceback import FrameSummary, walk_stack

import torch
from torch.fx import Node

from rushlight.errors import Origin
from rushlight.graph.operators import name_of

_FRAME = re.compile(r'File "([^\n]*)", line (\d+), in ([^\n]*)(?:\n(?!\s*File ")([^\n]*))?')
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "torch/",
    contextlib.__file__,
)
_PROVENANCE = ("nn_module_stack", "stack_trace", "torch_fn", "source_fn_stack")
_EXPORT = torch.export.__file__
_INSTALLED_TORCH = re.compile(r"-packages[/\\]torch[/\\]")
"""A saved program names the files of the machine that exported it."""


def origin_of(node: Node) -> Origin:
    """The innermost line of the user's own code behind `node`, with its layer and operator."""
    layers = node.meta.get("nn_module_stack") or {"": ("", "")}
    layer, kind = next(reversed(layers.values()))
    place = _parse(node.meta.get("stack_trace") or "")
    if layer and is_library(place.file):  # the layer's name says more than a line of torch
        place = Origin(place.file)
    module = str(getattr(kind, "__name__", kind)).rpartition(".")[2] if layer else ""
    module = "" if module == "Module" else module  # as torch calls every layer inside a region
    return replace(place, layer=layer, operator=_operator_name(node), module=module)


def copy_origin(source: Node, made: Node) -> None:
    """Gives a new node the source line and the layer of an existing one."""
    made.meta["nn_module_stack"] = {}
    made.meta |= {key: source.meta[key] for key in _PROVENANCE if key in source.meta}


def innermost(frames: Iterable[FrameSummary]) -> Origin:
    """The last frame in the user's code, or failing that the last in any real file."""
    written = [frame for frame in frames if not _is_generated(frame)]
    own = [frame for frame in written if not is_library(frame.filename)]
    if not written:
        return Origin()
    frame = (own or written)[-1]
    return Origin(frame.filename, frame.lineno or 0, frame.name, (frame.line or "").strip())


def running_model_frames() -> list[FrameSummary]:
    """While a model is being traced, the innermost line of its code that is running."""
    for frame, line in walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if file.startswith(_EXPORT):
            break
        if file.startswith("<eval"):
            # The body of a branch or loop runs as generated code, whose nodes know the real line.
            name = linecache.getline(file, line).strip().partition(" ")[0]
            nodes = getattr(getattr(frame.f_locals.get("self"), "graph", None), "nodes", ())
            traces = (node.stack_trace or "" for node in nodes if node.name == name)
            frames = parse_frames(next(traces, ""))
        else:
            frames = [FrameSummary(file, line, frame.f_code.co_name, lookup_line=False)]
        if own := [
            each for each in frames if not (is_library(each.filename) or _is_generated(each))
        ]:
            return own[-1:]
    return []


def is_library(file: str) -> bool:
    """Whether `file` belongs to torch or rushlight, and so is no part of the user's model."""
    return file.startswith(_LIBRARIES) or bool(_INSTALLED_TORCH.search(file))


def parse_frames(stack_trace: str) -> list[FrameSummary]:
    """The frames of a printed traceback, outermost first."""
    return [
        FrameSummary(file, int(line), function, line=code)
        for file, line, function, code in _FRAME.findall(stack_trace)
    ]


def _is_generated(frame: FrameSummary) -> bool:
    """Whether the code has no source. Torch wraps a traced function in a lambda made from text."""
    is_wrapper = (frame.filename, frame.name) == ("<string>", "<lambda>")
    return is_wrapper or frame.filename.startswith(("<eval", "<frozen"))


@lru_cache(maxsize=4096)
def _parse(stack_trace: str) -> Origin:
    return innermost(parse_frames(stack_trace))


def _operator_name(node: Node) -> str:
    if node.op != "call_function":
        return ""
    return name_of(node).replace("::", ".") or str(getattr(node.target, "__name__", node.target))
