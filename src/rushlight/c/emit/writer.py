"""Collects lines of C, indented by their blocks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


def string_literal(text: str) -> str:
    """Any text as a C string, in UTF-8."""
    plain = re.sub(rb'[^ -~]|["\\?]', lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{plain.decode()}"'


class Writer:
    def __init__(self, depth: int = 0) -> None:
        self._lines: list[str] = []
        self._depth = depth

    def line(self, text: str = "") -> None:
        self._lines.append("    " * self._depth + text if text else "")

    def lines(self, *texts: str) -> None:
        for text in texts:
            self.line(text)

    def comment(self, text: str) -> None:
        """The text may come from the model, so it is kept from ending the comment or the line."""
        safe = re.sub(r"[^ -~]|\\|(?<=\*)/|(?<=/)\*|(?<=\?)\?", "_", text)
        self.line(f"/* {safe} */")

    @contextmanager
    def block(self, opening: str = "", closing: str = "}") -> Iterator[None]:
        if opening.startswith("else"):
            opening = f"{self._lines.pop().strip()} {opening}"
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(closing)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)
