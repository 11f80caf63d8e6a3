"""`rushlight report --html`: one page that needs no script and no other file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rushlight.bundle.manifest import Manifest
from rushlight.bundle.report import Report, ScratchTensor
from rushlight.cli.output import replacing
from rushlight.cli.profile import profile
from rushlight.errors import RushlightError
from rushlight.ir.types import TensorType, inverse

if TYPE_CHECKING:
    from rushlight.cli.models import Compiled

_WIDTH, _HEIGHT, _MARGIN = 1000, 320, 70
_CHARACTER_WIDTH = 6.5


class _Bar(float):
    """A figure that is drawn in proportion to the largest in its column."""


def write_page(path: Path, compiled: "Compiled", calls: Sequence[Any]) -> None:
    manifest = compiled.model.manifest
    report = manifest.report
    sections = [
        _totals(report),
        *(_arena(report, signature.name) for signature in manifest.signatures),
        _state(manifest),
        _layers(report),
        *_code(report),
        _copies(report),
        _costs(compiled, calls),
        *_errors(compiled),
    ]
    title = escape(f"{manifest.name} for {manifest.target}")
    frame = files(__package__).joinpath("page.html").read_text("utf-8").replace("@title@", title)
    with replacing(path) as file:
        file.write_text(frame.replace("@body@", "\n".join(sections)), "utf-8")


def _section(title: str, remark: str, body: str = "") -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(remark)}</p>{body}</section>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """An HTML table. All text from the model is escaped here or in `_section`."""
    rows = list(rows)
    if not rows:
        return '<p class="none">None.</p>'
    columns = list(zip(*rows, strict=True))
    largest = [max((c for c in column if isinstance(c, _Bar)), default=0) for column in columns]

    def cell(value: object, column: int) -> str:
        if not isinstance(value, int | float):
            return f"<td>{escape(str(value))}</td>"
        figure = f"{value:,.0f}" if value == int(value) or value >= 100 else f"{value:.3g}"
        share = value / (largest[column] or 1) if isinstance(value, _Bar) else 0
        return f'<td class="figure" style="--share:{share:.1%}">{figure}</td>'

    numeric = [any(isinstance(c, int | float) for c in column) for column in columns]
    head = "".join(
        f'<th class="{"figure" * numeric[n]}">{escape(text)}</th>'
        for n, text in enumerate(headings)
    )
    body = ("".join(cell(value, n) for n, value in enumerate(row)) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in body)}</table>"


def _totals(report: Report) -> str:
    totals = {
        "state": report.state_bytes,
        "scratch": report.scratch_bytes,
        "most live in scratch": report.scratch_bound_bytes,
        "inputs": report.input_bytes,
        "outputs": report.output_bytes,
        "weights": report.weight_bytes,
        "copied": report.copied_bytes,
    }
    if image := report.image:
        totals |= {"flash": image.flash_bytes, "RAM": image.ram_bytes, "stack": image.stack_bytes}
    cards = (f"<div><b>{size:,} B</b>{label}</div>" for label, size in totals.items())
    return f'<div class="totals">{"".join(cards)}</div>'


def _arena(report: Report, method: str) -> str:
    tensors = [tensor for tensor in report.arena if tensor.method == method and tensor.spans]
    rows = [
        (t.origin.label, t.type, t.origin.place, t.origin.code, t.offset, _Bar(t.bytes))
        for t in tensors
    ]
    listed = _table(("tensor", "type", "at", "source", "offset", "bytes"), rows)
    if tensors:
        listed = (
            f'<svg viewBox="0 0 {_WIDTH + _MARGIN} {_HEIGHT + 30}" role="img">'
            f"{''.join(_chart(tensors))}</svg>"
            f"<details><summary>All {len(rows)} tensors</summary>{listed}</details>"
        )
    remark = "A block is a tensor, or several that share it in place. Point at one for its line."
    return _section(f"The arena over time: {method}", remark, listed)


def _chart(tensors: Sequence[ScratchTensor]) -> Iterator[str]:
    size = max(tensor.offset + tensor.bytes for tensor in tensors)
    ticks = max(tensor.spans[-1][1] for tensor in tensors)
    for share in (0, 0.5, 1):
        y = 10 + _HEIGHT * (1 - share)
        yield f'<line x1="{_MARGIN}" x2="{_MARGIN + _WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{size * share:,.0f} B</text>'
    corner = f'x="{_MARGIN + _WIDTH}" y="{_HEIGHT + 26}"'
    yield f'<text {corner} text-anchor="end">steps of one call &#8594;</text>'
    for number, tensor in enumerate(tensors):
        origin, height = tensor.origin, max(_HEIGHT * tensor.bytes / size, 1)
        y = 10 + _HEIGHT * (1 - tensor.offset / size) - height
        lines = (origin.label, f"{tensor.type}, {tensor.bytes:,} B", origin.place, origin.code)
        tip = escape("\n".join(line for line in lines if line))
        for start, stop in tensor.spans:
            x, width = _MARGIN + _WIDTH * max(start, 0) / ticks, _WIDTH * (stop - start) / ticks
            box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
            yield f'<rect {box} class="c{number % 5}"><title>{tip}</title></rect>'
            name = origin.layer or origin.operator.removeprefix("aten.")
            if height >= 13 and (room := int((width - 6) / _CHARACTER_WIDTH)) >= 4:
                shown = escape(name if len(name) <= room else f"…{name[1 - room :]}")
                start_of_name = f'x="{x + 3:.1f}" y="{y + height / 2 + 4:.1f}"'
                yield f'<text {start_of_name} class="name">{shown}</text>'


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
            rows.append((names, f"{state.dtype} {shape}", ", ".join(forms), _Bar(stored.nbytes)))
    listed = _table(("buffer", "type", "stored as", "bytes"), rows)
    return _section("State", "What outlives a call.", listed)


def _layers(report: Report) -> str:
    flash, ram = Counter[str](), Counter[str]()
    for kernel in report.kernels:
        flash[kernel.origin.layer] += kernel.weight_bytes
    for tensor in report.arena:
        ram[tensor.origin.layer] = max(ram[tensor.origin.layer], tensor.bytes)
    layers = (layer for layer in {**flash, **ram} if flash[layer] or ram[layer])
    rows = [(layer or "(top level)", _Bar(flash[layer]), _Bar(ram[layer])) for layer in layers]
    remark = "Flash is the weights that a layer reads. RAM is its largest tensor in the arena."
    return _section("Flash and RAM by layer", remark, _table(("layer", "flash", "RAM"), rows))


def _code(report: Report) -> Iterator[str]:
    if image := report.image:
        uses = Counter(kernel.function for kernel in report.kernels)
        functions = sorted(image.function_bytes, key=lambda function: -function[1])
        rows = [(name, uses[name] or "", _Bar(size)) for name, size in functions]
        remark = f"As linked by {image.compiler}. Steps of one shape share a kernel."
        yield _section("Flash by kernel", remark, _table(("function", "steps", "bytes"), rows))


def _copies(report: Report) -> str:
    rows = [(c.what, c.origin.place, c.reason, _Bar(c.bytes)) for c in report.copies]
    listed = _table(("copy", "at", "why", "bytes"), rows)
    return _section("Copies", "Bytes that move without being computed.", listed)


def _costs(compiled: "Compiled", calls: Sequence[Any]) -> str:
    try:
        costs = profile(compiled.model, calls)
    except RushlightError as error:
        return _section("Cost by kernel", f"Not measured. {error}")
    rows = [(k.layer, k.operator, k.place, k.kernel, _Bar(k.cost)) for k in costs.kernels]
    listed = _table(("layer", "operator", "at", "kernel", costs.unit), rows)
    return _section("Cost by kernel", f"The mean over {len(calls)} calls.", listed)


def _errors(compiled: "Compiled") -> Iterator[str]:
    if error := compiled.error:
        layers = error.layers.items()
        rows = [(name, _Bar(100 * each.own), _Bar(100 * each.accumulated)) for name, each in layers]
        remark = (
            f"Relative L2 error against float: {error.overall:.2%} overall. A layer with a large "
            "error of its own is the one to keep in float."
        )
        yield _section(
            "int8 error by layer", remark, _table(("layer", "own %", "accumulated %"), rows)
        )
