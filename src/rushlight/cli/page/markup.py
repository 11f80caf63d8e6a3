"""The pieces of HTML that the page's sections share. They escape all text."""

from collections.abc import Iterable, Sequence
from html import escape

_CHARACTER_WIDTH = 6.5


class Bar(float):
    """A figure that is drawn in proportion to the largest in its column."""


class Markup(str):
    """Text that is HTML already."""


def section(title: str, remark: str, body: str = "") -> str:
    return f"<section><h2>{escape(title)}</h2><p>{escape(remark)}</p>{body}</section>"


def shortened(name: str, width: float) -> str:
    """As much of the end of a name as fits in so many pixels."""
    room = int((width - 6) / _CHARACTER_WIDTH)
    return name if len(name) <= room else f"…{name[1 - room :]}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) or value >= 100 else f"{value:.3g}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], ranked_by: str = "") -> str:
    """A click on a heading sorts it. It starts with the largest of `ranked_by`, or in order."""
    numbered = list(enumerate(rows))
    if not numbered:
        return '<p class="none">None.</p>'
    columns = list(zip(*(row for _, row in numbered), strict=True))
    largest = [max((c for c in column if isinstance(c, Bar)), default=0) for column in columns]
    if ranked_by:
        numbered.sort(key=lambda pair: -columns[headings.index(ranked_by)][pair[0]])

    def cell(value: object, column: int) -> str:
        if not isinstance(value, int | float):
            return f"<td>{value if isinstance(value, Markup) else escape(str(value))}</td>"
        share = value / (largest[column] or 1) if isinstance(value, Bar) else 0
        look = f'class="figure" data-value="{value}" style="--share:{share:.1%}"'
        return f"<td {look}>{figure(value)}</td>"

    def heading(text: str, column: Sequence[object]) -> str:
        kind = "figure" * any(isinstance(value, int | float) for value in column)
        order = ' aria-sort="descending"' * (text == ranked_by)
        return f'<th class="{kind}"{order}><button>{escape(text)}</button></th>'

    body = (
        f'<tr data-row="{number}">{"".join(cell(value, n) for n, value in enumerate(row))}</tr>'
        for number, row in numbered
    )
    head = "".join(map(heading, headings, columns))
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(body)}</tbody></table>"
