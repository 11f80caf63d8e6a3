"""Draws the scratch arena as SVG: each tensor at its offset, over the steps in which it is live."""

from collections.abc import Iterator, Sequence
from html import escape

from rushlight.bundle.report import ScratchTensor
from rushlight.cli.page.markup import shortened

_WIDTH, _HEIGHT, _MARGIN = 1000, 320, 80
_NARROWEST_NAME = 32


def draw_arena(tensors: Sequence[ScratchTensor]) -> str:
    frame = f'class="arena" viewBox="0 0 {_WIDTH + _MARGIN} {_HEIGHT + 30}" role="img"'
    return f"<svg {frame}>{''.join(_shapes(tensors))}</svg>"


def _shapes(tensors: Sequence[ScratchTensor]) -> Iterator[str]:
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
            if height >= 13 and width >= _NARROWEST_NAME:
                shown = escape(shortened(name, width))
                start_of_name = f'x="{x + 3:.1f}" y="{y + height / 2 + 4:.1f}"'
                yield f'<text {start_of_name} class="name">{shown}</text>'
