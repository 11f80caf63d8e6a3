"""Writes the page, section by section."""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rushlight.bundle.manifest import Manifest
from rushlight.bundle.report import Report
from rushlight.cli.output import replacing
from rushlight.cli.page.arena import draw_arena
from rushlight.cli.page.graph import draw_graph
from rushlight.cli.page.layers import Layer, layers_of
from rushlight.cli.page.markup import Bar, Markup, figure, section, table
from rushlight.errors import RushlightError
from rushlight.ir.types import TensorType, inverse

if TYPE_CHECKING:
    from rushlight.cli.models import Compiled


def write_page(path: Path, compiled: "Compiled", calls: Sequence[Any]) -> None:
    manifest, report = compiled.model.manifest, compiled.model.report
    sections = [
        _totals(report),
        *_layers(compiled, calls),
        *_tosa(report),
        _state(manifest),
        *(part for each in manifest.signatures for part in _arena(report, each.name)),
        _copies(report),
        *_code(report),
    ]
    frame, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js")
    )
    values = {
        "title": escape(f"{manifest.name} for {manifest.extension or manifest.target}"),
        "body": "\n".join(sections),
        "script": script,
        "digest": b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    with replacing(path) as file:
        file.write_bytes(re.sub(r"@(\w+)@", lambda match: values[match[1]], frame).encode())


def _totals(report: Report) -> str:
    totals = {
        "state": report.state_bytes,
        "scratch": report.scratch_bytes,
        "inputs": report.input_bytes,
        "outputs": report.output_bytes,
        "weights": report.weight_bytes,
        "copied": report.copied_bytes,
    }
    if report.streams:
        totals["NPU memory"] = report.npu_bytes
    if image := report.image:
        totals |= {"flash": image.flash_bytes, "RAM": image.ram_bytes, "stack": image.stack_bytes}
    cards = (f"<div><b>{size:,} B</b>{label}</div>" for label, size in totals.items())
    return f'<div class="totals">{"".join(cards)}</div>'


def _measured(compiled: "Compiled", calls: Sequence[Any]) -> tuple[Manifest, list[Layer], str, str]:
    """The model that the layers are from, the layers, the unit of their cost, and the method."""
    model, mean = compiled.model, f"the mean of {len(calls)} calls"
    with suppress(RushlightError):
        costs = model.default_method.profile(calls)
        layers = layers_of(model.manifest, costs, compiled.error)
        return model.manifest, layers, costs[0].unit if costs else "", f"Costs are {mean}."
    model = compiled.in_portable_c()
    method = (
        "This machine cannot time the target. So the layers, with their flash and RAM, are those "
        "of the same model in portable C, and they are ranked by their multiply-adds"
    )
    try:
        timings, method = model.default_method.profile(calls), f"{method}, as {mean}."
    except RushlightError as failure:
        timings, method = None, f"{method}, with each loop counted once. A call failed: {failure}"
    layers = [
        replace(each, cost=None) for each in layers_of(model.manifest, timings, compiled.error)
    ]
    return model.manifest, layers, "multiply-adds", method


def _layers(compiled: "Compiled", calls: Sequence[Any]) -> Iterator[str]:
    (manifest, layers, unit, method), error = _measured(compiled, calls), compiled.error
    if not layers:
        return
    costliest, total = max(layers, key=lambda each: each.weight), sum(e.weight for e in layers)
    if total:
        yield (
            f'<p class="headline">The costliest layer is <b>{escape(costliest.name)}</b>, with '
            f"<b>{costliest.weight / total:.0%}</b> of a call: {figure(costliest.weight)} of "
            f"{figure(total)} {unit}.</p>"
        )
    remark = (
        f"{method} Darker boxes cost more, and green ones are state. Click a heading to sort, or a "
        "row to find its box. Flash is weights and any linked code, and RAM the largest tensor "
        "that the layer writes. Shapes are as stored, often with channels last."
    )
    if any(title == "loop" for each in manifest.report.kernels for _, title in each.regions):
        remark += " In a loop they are those of one trip, which may be a band of an image's rows."
    if error:
        remark += (
            f" The error against float is {error.overall:.2%}, and each layer's is what its own "
            "rounding would cause alone."
        )
    graphs = "".join(
        f"<h3>{escape(each.name)}</h3>{draw_graph(manifest.report, each.name, layers)}"
        for each in manifest.signatures
    )
    panes = f'<div class="pane">{graphs}</div><div class="pane">{_layer_table(layers, unit)}</div>'
    yield section("Layers", remark, f'<div id="layers">{panes}</div>')


def _layer_table(layers: Sequence[Layer], unit: str) -> str:
    def name(layer: Layer) -> Markup:
        breakable = escape(layer.name).replace(".", ".<wbr>").replace("/", "/<wbr>")
        mark = f' <mark title="{escape(layer.stays_float)}">stays float</mark>'
        place = f"<small>{escape(layer.place)}</small>"
        return Markup(breakable + mark * bool(layer.stays_float) + place)

    total = sum(each.weight for each in layers) or 1
    columns: dict[str, list[Any]] = {
        "order": list(range(1, len(layers) + 1)),
        "layer": [name(each) for each in layers],
        "% of call": [Bar(100 * each.weight / total) for each in layers],
        unit: [each.weight for each in layers],
        "multiply-adds": [Bar(round(each.multiply_adds)) for each in layers],
        "operator": [each.operators for each in layers],
        "shapes": [each.shapes.replace(" →", "\N{NO-BREAK SPACE}→") for each in layers],
        "types": [each.types for each in layers],
        "flash, B": [Bar(each.flash_bytes) for each in layers],
        "RAM, B": [Bar(each.ram_bytes) for each in layers],
    }
    if any(each.error is not None for each in layers):
        columns["error, %"] = ["" if e.error is None else Bar(100 * e.error) for e in layers]
    return table(list(columns), zip(*columns.values(), strict=True), ranked_by="% of call")


def _tosa(report: Report) -> Iterator[str]:
    if report.graphs:
        listed = table(("file", "in", "needs", "operators"), [each.row for each in report.graphs])
        yield section("TOSA", "What each file holds, and what a device needs to run it.", listed)
    if report.streams:
        rows = [
            (s.commands_file, s.accelerator, s.sram_bytes, Bar(s.cycles)) for s in report.streams
        ]
        remark = " ".join(dict.fromkeys(limit for each in report.streams for limit in each.limits))
        yield section("NPU", remark, table(("command stream", "NPU", "SRAM, B", "cycles"), rows))


def _state(manifest: Manifest) -> str:
    rows = []
    for state in manifest.states:
        stored, order = TensorType(np.dtype(state.dtype), state.shape), state.format.permutation
        shape = [state.shape[axis] for axis in inverse(order)]
        forms = ["a ring"] * bool(state.format.ring) + ["channels last"] * (
            list(order) != sorted(order)
        )
        if state.format.names:
            names = " = ".join(state.format.names)
            rows.append((names, f"{state.dtype} {shape}", ", ".join(forms), Bar(stored.nbytes)))
    listed = table(("buffer", "type", "stored as", "bytes"), rows, "bytes")
    return section("State", "What outlives a call.", listed)


def _arena(report: Report, method: str) -> Iterator[str]:
    if not (tensors := [each for each in report.arena if each.method == method and each.spans]):
        return
    rows = [
        (t.origin.label, t.type, t.origin.place, t.origin.code, t.offset, Bar(t.bytes))
        for t in tensors
    ]
    listed = table(("tensor", "type", "at", "source", "offset", "bytes"), rows)
    remark = (
        "A block is a tensor, or several that share it in place. Point at one for its line. "
        f"At most {report.scratch_bound_bytes:,} bytes are live at once."
    )
    body = draw_arena(tensors) + _folded(f"All {len(rows)} tensors", listed)
    yield section(f"The scratch over time: {method}", remark, body)


def _copies(report: Report) -> str:
    rows = [(c.what, c.origin.place, c.reason, Bar(c.bytes)) for c in report.copies]
    listed = table(("copy", "at", "why", "bytes"), rows, "bytes")
    body = _folded(f"All {len(rows)} copies", listed) if rows else listed
    return section("Copies", "Bytes that move without being computed.", body)


def _code(report: Report) -> Iterator[str]:
    if image := report.image:
        uses = Counter(kernel.function for kernel in report.kernels)
        rows = [(name, uses[name] or "", Bar(size)) for name, size in image.function_bytes]
        listed = table(("function", "steps", "bytes"), rows, "bytes")
        remark = f"As linked by {image.compiler}. Steps of one shape share a kernel."
        yield section("Code", remark, _folded(f"All {len(rows)} functions", listed))


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>{body}</details>"
