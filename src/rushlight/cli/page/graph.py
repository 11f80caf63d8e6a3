"""Draws a method as SVG: its layers from top to bottom, with its state and its regions.

Data that skips layers runs down a lane on the right. Inputs and outputs are in line with them,
and each buffer of the state lies on the left, beside every layer that reads or writes it.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from rushlight.bundle.report import Node, Report
from rushlight.cli.page.layers import Layer
from rushlight.cli.page.markup import shortened

_BOX_WIDTH, _BOX_HEIGHT, _PITCH = 220, 20, 30
_STATE_WIDTH, _STATE_PITCH = 110, 23
_REGION_TITLE, _REGION_MARGIN = 16, 4
_MOST_LANES, _LANE_PITCH = 6, 7


@dataclass(frozen=True)
class _Box:
    nodes: tuple[Node, ...]
    label: str
    row: int | None = None
    """Its layer's place in the table."""
    regions: tuple[tuple[int, str], ...] = ()


def draw_graph(report: Report, method: str, layers: Sequence[Layer]) -> str:
    edges = [(edge.source, edge.destination) for edge in report.edges if edge.method == method]
    linked = dict.fromkeys(node for edge in edges for node in edge)
    boxes = [
        *(_Box((node,), f"in: {node[1]}") for node in linked if node[0] == "input"),
        *_layer_boxes(report, linked, layers),
        *(_Box((node,), f"out: {node[1]}") for node in linked if node[0] == "output"),
    ]
    drawing = _Drawing(boxes, edges)
    shapes = [
        *drawing.regions(),
        *drawing.flows(),
        *drawing.states(),
        *drawing.layers(layers),
    ]
    width, height = drawing.right + 14 + _LANE_PITCH * _MOST_LANES, drawing.bottom + _PITCH
    label = f'role="img" aria-label="The graph of {escape(method)}"'
    return f'<svg class="graph" width="{width}" height="{height}" {label}>{"".join(shapes)}</svg>'


def _layer_boxes(
    report: Report, linked: Container[Node], layers: Sequence[Layer]
) -> Iterator[_Box]:
    """One for each run of a layer's steps. Steps that no data flows through are left out."""
    rows = {step: row for row, each in enumerate(layers) for step in each.steps}
    steps = (step for step in sorted(rows) if ("step", step) in linked)
    for row, run in groupby(steps, rows.get):
        assert row is not None
        own = list(run)
        around = zip(*(report.kernels[step].regions for step in own), strict=False)
        shared = tuple(each[0] for each in around if len(set(each)) == 1)
        yield _Box(tuple(("step", step) for step in own), layers[row].name, row, shared)


class _Drawing:
    def __init__(self, boxes: Sequence[_Box], edges: Sequence[tuple[Node, Node]]) -> None:
        numbers = {node: number for number, box in enumerate(boxes) for node in box.nodes}
        self.readers = [set[int]() for _ in boxes]
        self.touched = [defaultdict[str, set[bool]](set) for _ in boxes]
        """For each box and buffer: True if it reads that, and False if it writes it."""
        for source, destination in edges:
            if source in numbers and destination in numbers:
                self.readers[numbers[source]].add(numbers[destination])
            elif destination in numbers:
                self.touched[numbers[destination]][str(source[1])].add(True)
            elif source in numbers:
                self.touched[numbers[source]][str(destination[1])].add(False)

        self.boxes, self.left = boxes, _STATE_WIDTH + 30 if any(self.touched) else 16
        self.right = self.left + _BOX_WIDTH
        self.tops: list[int] = []
        y, before = 6 - _PITCH, set[tuple[int, str]]()
        for box, touched in zip(boxes, self.touched, strict=True):
            entered, closed = set(box.regions) - before, before - set(box.regions)
            y += _PITCH + _REGION_TITLE * len(entered) + _REGION_MARGIN * len(closed)
            before = set(box.regions)
            self.tops.append(y)
            y += _STATE_PITCH * max(len(touched) - 1, 0)
        self.bottom = y

    def layers(self, layers: Sequence[Layer]) -> Iterator[str]:
        heaviest = max((each.weight for each in layers), default=0) or 1
        for box, y in zip(self.boxes, self.tops, strict=True):
            if box.row is None:
                yield _labelled(self.left, y, _BOX_WIDTH, box.label, 'class="port"')
                continue
            layer = layers[box.row]
            kind = "layer float" if layer.stays_float else "layer"
            look = (
                f'class="{kind}" data-row="{box.row}" style="--heat:{layer.weight / heaviest:.0%}"'
            )
            yield _labelled(self.left, y, _BOX_WIDTH, box.label, look)

    def regions(self) -> Iterator[str]:
        members = defaultdict(list)
        for number, box in enumerate(self.boxes):
            for depth, region in enumerate(box.regions):
                members[region, depth].append(number)
        for ((_, title), depth), numbers in members.items():
            first, last = (len(self.boxes[n].regions) - depth for n in (numbers[0], numbers[-1]))
            top = self.tops[numbers[0]] - _REGION_TITLE * first - 2
            height = self.tops[numbers[-1]] + _BOX_HEIGHT + _REGION_MARGIN * last - top
            margin = max(12 - _REGION_MARGIN * depth, 2)
            x, width = self.left - margin, _BOX_WIDTH + 2 * margin
            yield f'<rect class="region" x="{x}" y="{top}" width="{width}" height="{height}"/>'
            yield f'<text class="title" x="{x + 5}" y="{top + 12}">{title}</text>'

    def flows(self) -> Iterator[str]:
        busy_until = [0] * _MOST_LANES
        for source, readers in enumerate(self.readers):
            if source + 1 in readers:
                start = f"M{self.left + _BOX_WIDTH // 2},{self.tops[source] + _BOX_HEIGHT}"
                yield _arrow(f"{start}V{self.tops[source + 1]}")
            if not (far := sorted(n for n in readers if n > source + 1)):
                continue
            lane = min(range(_MOST_LANES), key=lambda n: max(busy_until[n], source))
            busy_until[lane], x = far[-1], self.right + 16 + _LANE_PITCH * lane
            for reader in far:
                start = f"M{self.right},{self.tops[source] + _BOX_HEIGHT - 5}"
                yield _arrow(f"{start}H{x}V{self.tops[reader] + 6}H{self.right}")

    def states(self) -> Iterator[str]:
        for top, touched in zip(self.tops, self.touched, strict=True):
            for number, (name, directions) in enumerate(touched.items()):
                y = top + number * _STATE_PITCH
                for is_read in sorted(directions):
                    offset = 6 if is_read else _BOX_HEIGHT - 5
                    ends = [f"{2 + _STATE_WIDTH},{y + offset}", f"{self.left},{top + offset}"]
                    yield _arrow("M" + "L".join(ends if is_read else ends[::-1]), "held")
                yield _labelled(2, y, _STATE_WIDTH, name, 'class="state"')


def _labelled(x: int, y: int, width: int, label: str, attributes: str) -> str:
    box = f'<rect x="{x}" y="{y}" width="{width}" height="{_BOX_HEIGHT}"/>'
    text = f'<text x="{x + width // 2}" y="{y + 14}">{escape(shortened(label, width))}</text>'
    return f"<g {attributes}><title>{escape(label)}</title>{box}{text}</g>"


def _arrow(path: str, kind: str = "") -> str:
    return f'<path class="flow {kind}" d="{path}"/>'
